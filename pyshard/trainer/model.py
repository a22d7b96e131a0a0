"""The backbone, the head and their optimizer, and one step of training them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import pyshard
from pyshard.models import ImageInput, create_module
from pyshard.trainer.ranks import Ranks
from pyshard.trainer.recipe import Recipe, TrainingError

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


@torch.no_grad()
def _embedding_size(backbone: nn.Module, input: ImageInput, device: torch.device) -> int:
    """Run the backbone once, which also shows that it takes the recipe's images."""
    try:
        output = backbone.eval()(torch.zeros(2, *input.size, device=device))
    except RuntimeError as error:
        raise TrainingError(
            f"The backbone does not take images of input_size {list(input.size)}. If it has an "
            f"input_size among its params, give both the same value. torch says: {error}"
        ) from None
    if not isinstance(output, Tensor) or output.ndim != 2:
        raise TrainingError(
            "The backbone must return one tensor, with an embedding for each image."
        )
    backbone.train()
    return output.shape[1]


@contextmanager
def _fixed_statistics(block: nn.Module) -> Iterator[None]:
    """Keep a recomputed forward pass from entering BatchNorm's statistics a second time."""
    momenta = {norm: norm.momentum for norm in block.modules() if isinstance(norm, _NORMS)}
    for norm in momenta:
        norm.momentum = 0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum


def _contexts(block: nn.Module) -> tuple[Any, Any]:
    """Return the contexts of a block's first forward pass, and of its recomputation."""
    return nullcontext(), _fixed_statistics(block)


def _checkpoint_blocks(backbone: nn.Module) -> None:
    """Recompute each block in the backward pass. The state dict keeps its keys."""
    stages = [
        each for each in backbone.children() if isinstance(each, nn.Sequential | nn.ModuleList)
    ]
    blocks = [block for stage in stages for block in stage if any(True for _ in block.children())]
    if not blocks:
        raise TrainingError(
            "checkpoint_activations needs a backbone that keeps its blocks in a Sequential or a "
            "ModuleList."
        )
    for block in blocks:
        block.forward = partial(
            checkpoint,
            block.forward,
            use_reentrant=False,
            context_fn=partial(_contexts, block),
        )


class Model:
    def __init__(self, recipe: Recipe, num_classes: int, ranks: Ranks) -> None:
        self._recipe, self._device = recipe, ranks.device
        self.input = ImageInput(recipe.input_size)
        self.backbone: nn.Module = create_module(recipe.backbone).to(ranks.device)
        if ranks.device.type == "cuda":
            self.backbone.to(memory_format=torch.channels_last)
        self.head = pyshard.PartialFC(
            _embedding_size(self.backbone, self.input, ranks.device),
            num_classes,
            margin=recipe.new_margin(),
            sub_centres=recipe.sub_centres,
            sample_rate=recipe.sample_rate,
            seed=recipe.seed,
            device=ranks.device,
        )
        if recipe.checkpoint_activations:
            _checkpoint_blocks(self.backbone)
        parameters = [*self.backbone.parameters(), *self.head.parameters()]
        self.optimizer: torch.optim.Optimizer
        if recipe.optimizer == "sgd":
            self.optimizer = pyshard.optim.SGD(parameters, recipe.lr, momentum=recipe.momentum)
        else:
            self.optimizer = pyshard.optim.AdamW(parameters, recipe.lr)
        self._dtype = getattr(torch, recipe.precision)
        self.scaler = torch.amp.GradScaler(
            ranks.device.type, growth_interval=100, enabled=self._dtype == torch.float16
        )
        self._parallel: DistributedDataParallel | None = None
        self._were_losses_finite = torch.tensor(True, device=ranks.device)

    @property
    def weights(self) -> dict[str, Any]:
        """What a checkpoint needs in order to be evaluated, exported or fine-tuned."""
        return {"backbone": self.backbone, "head": self.head, "input": self.input}

    def distribute(self, ranks: Ranks) -> None:
        """Call this after loading, which may freeze some of the backbone's parameters."""
        if ranks.size > 1:
            self._parallel = DistributedDataParallel(self.backbone, gradient_as_bucket_view=True)

    def has_diverged(self) -> bool:
        """Whether a loss has not been finite, or the backbone is not. This waits for the device."""
        tensors = [*self.backbone.parameters(), *self.backbone.buffers()]
        flags = [each.isfinite().all() for each in tensors]
        return not torch.stack([self._were_losses_finite, *flags]).all()

    def _set_rate(self, rate: float) -> None:
        """The recipe decides, and not the settings that a checkpoint has brought."""
        recipe = self._recipe
        for group in self.optimizer.param_groups:
            group.update(lr=rate, weight_decay=recipe.weight_decay)
            if recipe.optimizer == "sgd":
                group["momentum"] = recipe.momentum
            else:
                group["betas"] = recipe.momentum, group["betas"][1]

    def step(self, images: Tensor, labels: Tensor, rate: float) -> Tensor:
        """Train on one step's images. Return the sums of their losses and of their hits."""
        recipe, sums = self._recipe, torch.zeros(2, device=self._device)
        network = self._parallel or self.backbone
        parts = (each.tensor_split(recipe.accumulate) for each in (images, labels))
        for number, (own_images, own_labels) in enumerate(zip(*parts, strict=True), 1):
            is_last = number == recipe.accumulate
            with nullcontext() if is_last or not self._parallel else self._parallel.no_sync():
                with torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32):
                    found = self.head(network(own_images), own_labels, details=True)
                self.scaler.scale(found.loss).backward()
            sums += torch.stack([found.losses.sum(), (found.predictions == own_labels).sum()])

        self.scaler.unscale_(self.optimizer)
        if recipe.clip_norm is not None:
            pyshard.optim.clip_grad_norm_(self.backbone.parameters(), recipe.clip_norm)
        self._set_rate(rate)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self._were_losses_finite &= sums[0].isfinite()
        return sums

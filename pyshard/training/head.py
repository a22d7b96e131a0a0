"""The classification layer, split by class across ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.head import sampling
from pyshard.head.batch import Request
from pyshard.head.layer import CENTRE_DTYPES, HeadLayer, own_shard
from pyshard.head.loss import Results
from pyshard.head.search import Nearest
from pyshard.head.shard import Shard, require_own
from pyshard.head.softmax import Allocator
from pyshard.partition import Partition
from pyshard.private_api import nncf_tracing
from pyshard.resharding.dtypes import dtype_name
from pyshard.training import ownership, replay
from pyshard.training.backend import TorchBackend, arithmetic_dtype, empty, written_natively
from pyshard.training.batch import Gatherer
from pyshard.training.collectives import Ranks
from pyshard.training.ddp import require_excluded, require_excluded_in_time
from pyshard.training.margins import OPERATORS, ArcFace, Margin
from pyshard.training.placement import (
    first_ranks,
    require_same_processes,
    require_unsharded,
    warn_of_other_saver,
    warn_of_other_strategy,
)
from pyshard.training.recycler import Recycler
from pyshard.training.shard import keep_gradient_sharded, mark
from pyshard.training.softmax import CosineSoftmax
from pyshard.training.stock_optimizers import guard_stock_optimizers

_DTYPES = [getattr(torch, name) for name in CENTRE_DTYPES]


def _require_supported(dtype: Any) -> None:
    if dtype not in _DTYPES:
        raise ArgumentTypeError(
            f"Centres must be torch.float32, bfloat16 or float64, not {dtype!r}. For float16 "
            "arithmetic, use autocast."
        )


class PartialFC(HeadLayer, nn.Module):
    """A margin softmax over classes that are split across the ranks of a process group.

    `head(embeddings, labels)` is a collective call. It takes this rank's part of the batch, and
    returns the mean loss over all of it. The gradient of the embeddings is multiplied by the world
    size, so that DDP's average gives the backbone what one process would get on the whole batch.

    Args:
        margin: By default `ArcFace()`.
        sample_rate: The share of the other classes that a training step looks at.
        seed: Decides the first centres and the samples, whatever the world size and device.
        group: By default all processes, or this one alone if there is no process group.
        dtype: Of the centres. With bfloat16 the arithmetic is still float32, outside autocast.
        logit_budget: Bytes of logits to keep for the backward pass. The rest are computed again.
        label_smoothing: This share of the target is spread evenly over the classes that a step
            looks at.
        ignore_index: Samples with this label do not count.
    """

    _package = "pyshard"
    _margin_type = Margin
    _operators = OPERATORS

    weight: nn.Parameter
    margin: Margin
    _shard: Shard[Ranks]
    # See `packets.Header`. Heads that were pickled by older releases lack it.
    _unverified = 0

    def __init__(
        self,
        embedding_size: int,
        num_classes: int,
        *,
        margin: Margin | None = None,
        sample_rate: float = 1.0,
        seed: int = 0,
        group: Any = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        logit_budget: int = 1 << 30,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__()
        self._set_up(
            embedding_size,
            num_classes,
            margin=margin,
            sample_rate=sample_rate,
            seed=seed,
            logit_budget=logit_budget,
            label_smoothing=label_smoothing,
            ignore_index=ignore_index,
            ranks=first_ranks(group),
        )
        dtype = dtype or torch.get_default_dtype()
        _require_supported(dtype)
        self._gather = Gatherer()
        self._memory = Recycler(), Recycler()
        # Not a buffer: it stays on the host, where reading it waits for nothing.
        self._draw = torch.zeros((), dtype=torch.int64, device="cpu")
        self.weight = nn.Parameter(empty((len(self._shard.classes), embedding_size), dtype, device))
        self.margin = (ArcFace() if margin is None else margin).to(self.weight.device)
        self.reset_parameters()

    @property
    def draw(self) -> int:
        """How many training forwards there have been. Each has its own sample."""
        return int(self._draw)

    def reset_parameters(self) -> None:
        self._mark()
        if not self.weight.is_meta:
            with written_natively(self.weight) as weight:
                sampling.draw_centres(weight, self._shard, TorchBackend(weight.device))

    def _mark(self) -> None:
        """Copying a module, or loading into it, can give it a new Parameter."""
        mark(self.weight, self._shard)
        guard_stock_optimizers()

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP is stopped here, before it has mixed anything.
        if name == "weight" and self._shard.ranks.size > 1:
            require_unsharded(value)
        super().__setattr__(name, value)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        # DDP asks each module for them before it touches any.
        if self._shard.ranks.size > 1:
            require_excluded_in_time(self.weight)
        return super().named_parameters(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # Every Lightning strategy moves the module to its device before it trains.
        if self._shard.ranks.size > 1:
            warn_of_other_strategy()
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        weights: Tensor | None = None,
        details: bool = False,
    ) -> Any:
        """The mean loss over all ranks' samples.

        Args:
            weights: One for each sample. The mean is then sum(weights * losses) / sum(weights).
            details: Return `.loss`, and for this rank's samples `.losses`, `.cosines` and
                `.predictions`.
        """
        with self._computing() as narrow:
            return self._loss(self._request(embeddings, labels, weights, details), narrow)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def topk(self, embeddings: Tensor, k: int) -> Nearest:
        """Each embedding's k highest cosines over all ranks' classes, and those classes.

        A collective call. Nothing is sampled, and there is no margin and no gradient.
        """
        with self._computing() as narrow, torch.no_grad():
            backend = TorchBackend(self.weight.device)
            return self._topk(embeddings, k, self._shard_on_device(), backend, dtype_name(narrow))

    def _shard_on_device(self) -> Shard[Ranks]:
        return replace(self._shard, ranks=self._shard.ranks.on(self.weight.device))

    @contextmanager
    def _computing(self) -> Iterator[torch.dtype]:
        """Gives the dtype of the products."""
        weight, device = self.weight, self.weight.device.type
        _require_supported(weight.dtype)
        require_same_processes(self._shard.ranks, "head")
        require_excluded(weight)
        if self._shard.ranks.size > 1:
            require_unsharded(weight)
            keep_gradient_sharded(weight)
        self._mark()
        dtype = arithmetic_dtype(weight.dtype)
        if torch.is_autocast_enabled(device) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        with nncf_tracing(enabled=False), torch.autocast(device, enabled=False):
            yield dtype

    def _loss(self, request: Request, narrow: torch.dtype) -> Any:
        weight, margin = self.weight.contiguous(), self.margin
        backend = TorchBackend(weight.device)
        is_sampled = self.training and self.sample_rate < 1
        repeated = None
        if self.training:
            repeated = replay.begin_pass(self, margin, self.draw, is_sampled=is_sampled)
        draw = None
        if is_sampled:
            draw = sampling.Draw(repeated.draw if repeated else self.draw, self.sample_rate)
        shard = self._shard_on_device()
        batch = self._gather(request, weight, shard, draw, backend, unverified=self._unverified)
        if self._unverified:
            self._unverified = 0
        if self.training and not repeated:
            self._draw.add_(1)
        embeddings = request.embeddings
        if batch.needs_gradient and not embeddings.requires_grad:
            embeddings = embeddings.detach().requires_grad_()  # The others wait for our share.

        has_backward = torch.is_grad_enabled() and (batch.needs_gradient or weight.requires_grad)
        step = self._step(
            backend, dtype_name(narrow), has_backward=has_backward, predicts=batch.wants_details
        )
        results = Results(*CosineSoftmax.apply(embeddings, weight, batch, step))  # type: ignore[no-untyped-call]

        def apply_margin(cosines: Tensor, norms: Tensor) -> Any:
            if not repeated:
                return margin(cosines, norms)
            buffers = replay.copies(repeated.margin_buffers)
            return torch.func.functional_call(margin, buffers, (cosines, norms))

        return self._loss_function(backend, apply_margin)(batch, results, details=request.details)

    def _allocators(self, backend: TorchBackend) -> tuple[Allocator, Allocator]:
        for_logits, for_rows = (partial(each.empty, device=backend.device) for each in self._memory)
        return for_logits, for_rows

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}draw"] = self._draw
        ownership.record(destination, prefix, self._shard)
        if self._shard.ranks.size > 1:
            warn_of_other_saver()

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        name, entry = f"{prefix}weight", state.pop(prefix + ownership.RECORD, None)
        if isinstance(weight := state.get(name), Tensor):
            # torch's own list of errors would be raised only after the copy.
            if (found := ownership.recorded(weight, entry, metadata)) is not None:
                require_own(found, self._shard, name, self._package)
            state[name] = ownership.as_plain(weight)
        # Other trainers' heads have none.
        if (draw := state.pop(f"{prefix}draw", None)) is not None:
            self._draw.copy_(draw)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._mark()
        if isinstance(weight, Tensor) and self._shard.ranks.size > 1:
            self._unverified = ownership.digest(self.weight)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._mark()


# What saving, loading and Lightning need of a head. As its methods, these would be public.


def resumable_state(head: PartialFC) -> dict[str, Any]:
    """Its state dict for any world size, with the count of draws even if a subclass omits that."""
    state = {name: ownership.as_plain(value) for name, value in head.state_dict().items()}
    state.pop(ownership.RECORD, None)
    return state | {"draw": head._draw}  # noqa: SLF001


def split(head: PartialFC, ranks: Ranks) -> None:
    """Keep this rank's classes of a whole head. One on the meta device draws them, on the host."""
    partition = Partition.balanced(head.num_classes, ranks.size)
    shard = head._shard = replace(own_shard(head), partition=partition, ranks=ranks)  # noqa: SLF001
    weight, classes = head.weight, shard.classes
    if weight.is_meta:
        if any(each.is_meta for each in head.margin.state_dict().values()):
            raise ArgumentError(
                "The head's margin has state on the meta device. Build it in setup."
            )
        rows = empty((len(classes), head.embedding_size), weight.dtype, "cpu")
        head.weight = nn.Parameter(rows, weight.requires_grad)
        head.reset_parameters()
    elif not ranks.is_alone:
        weight.grad = None
        weight.data = weight.data[classes.start : classes.stop].clone()
    mark(head.weight, shard)

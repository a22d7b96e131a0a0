"""`PartialFC` for torch: the classification layer, split by class across ranks."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import Self

from pyshard.checkpoint.contents import SUB_CENTRES
from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.head import sampling
from pyshard.head.base import CENTRE_DTYPES, BaseHead, class_buffers, own_shard
from pyshard.head.batch import LocalBatch, gather_batch
from pyshard.head.forward import SavedTensors
from pyshard.head.hard_negatives import hard_negatives_of
from pyshard.head.loss import MarginSoftmax
from pyshard.head.margins import kernel_parameters
from pyshard.head.ops import accumulate_dtype_of
from pyshard.head.shard import Shard, require_same_classes, shard_of
from pyshard.head.topk import TopK
from pyshard.partition import Partition
from pyshard.private_api import nncf_tracing
from pyshard.resharding.dtypes import dtype_name
from pyshard.training import private_api, recompute
from pyshard.training.backend import (
    TorchBackend,
    empty,
    faults_of,
    faults_on,
    refuse_capture,
    written_natively,
)
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.guards import ownership
from pyshard.training.guards.ddp import require_excluded, require_excluded_in_time
from pyshard.training.guards.ownership import refuse_dcp
from pyshard.training.guards.placement import (
    initial_communicator,
    refuse_other_saver,
    refuse_other_strategy,
    require_same_processes,
    require_unsharded,
)
from pyshard.training.guards.stock_optimizers import guard_stock_optimizers
from pyshard.training.margins.base import ArcFace, Margin
from pyshard.training.row_gradient import GradientRows, RowGradient

_DTYPES = [getattr(torch, name) for name in CENTRE_DTYPES]


def _require_supported(dtype: Any) -> None:
    if dtype not in _DTYPES:
        raise ArgumentTypeError(
            f"Centres must be torch.float32, bfloat16 or float64, not {dtype!r}. For float16 "
            "arithmetic, use autocast."
        )


class _MarginSoftmaxFunction(torch.autograd.Function):
    """Wraps a `MarginSoftmax` for autograd."""

    @staticmethod
    def forward(
        ctx: Any, own_embeddings: Tensor, weight: Tensor, loss: MarginSoftmax
    ) -> tuple[Tensor, ...]:
        saved, outputs = loss.forward(weight)
        ctx.save_for_backward(*saved)
        ctx.loss = loss
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        loss, saved = ctx.loss, SavedTensors(*ctx.saved_tensors)
        d_embeddings, d_centres = loss.backward(
            saved, d_outputs, needs_centre_grad=ctx.needs_input_grad[1]
        )
        if d_centres is None:
            return d_embeddings, None, None
        rows = GradientRows(
            d_centres.rows, loss.tiling.sampled.index, loss.batch.comm, d_centres.row_norms
        )
        return d_embeddings, RowGradient(rows, saved.weight), None


_watched: Any = WeakIdKeyDictionary()


def _mark_parameter(parameter: Tensor, shard: Shard[TorchCommunicator]) -> None:
    shard.mark(parameter)
    if shard.comm.world_size > 1:
        vars(parameter)[private_api.DCP_SAVE_HOOK] = refuse_dcp
    # `torch.load` would refuse these attributes. An unpickled head marks its parameter again.
    private_api.keep_out_of_pickles(parameter, ["pyshard", private_api.DCP_SAVE_HOOK])


def _keep_gradient_sharded(weight: Tensor) -> None:
    """Keep `weight.grad` a `RowGradient`, even if another term of the loss makes it dense."""
    if weight.requires_grad and weight.is_leaf and weight not in _watched:
        _watched[weight] = weight.register_post_accumulate_grad_hook(_as_row_gradient)


def _as_row_gradient(weight: Tensor) -> None:
    gradient, shard = weight.grad, shard_of(weight)
    if shard and type(gradient) is Tensor and not (gradient.is_sparse or gradient.requires_grad):
        weight.grad = RowGradient(GradientRows(gradient, None, shard.comm), weight)


class PartialFC(BaseHead, nn.Module):
    """A margin softmax over classes that are split across the ranks of a process group.

    `head(embeddings, labels)` is a collective call. It takes this rank's part of the batch, and
    returns the mean loss over the whole batch. The gradient of the embeddings is multiplied by the
    world size, so that DDP's average gives the backbone what one process would get on the whole
    batch.

    Args:
        embedding_size: The length of an embedding, and of a class's centre.
        num_classes: The number of classes over all ranks.
        margin: The margin, by default `ArcFace()`.
        sample_rate: The share of the negative classes that a training step uses. The batch's labels
            are always used.
        seed: Decides the first centres and the sampled classes, whatever the world size and device.
        group: The process group that shares the classes. By default all processes, or this one
            alone if there is no process group.
        dtype: The centres' dtype: float32, bfloat16 or float64. With bfloat16 the arithmetic is
            still float32, outside autocast.
        device: Where the centres are made.
        logit_budget: Bytes of logits to keep for the backward pass. The rest are computed again.
        label_smoothing: The share of the target that is spread evenly over the sampled classes.
        ignore_index: Samples with this label do not count.
        sub_centres: How many centres each class has. A class's cosine is that of its nearest
            centre, as in Sub-center ArcFace.

    Attributes:
        weight: This rank's centres: for each class, a row of `sub_centres * embedding_size`.
        margin: The margin, as a submodule.
    """

    __module__ = "pyshard"
    _package = "pyshard"
    _tensor_type = Tensor
    _communicator_type = TorchCommunicator
    _margin_type = Margin

    weight: nn.Parameter
    margin: Margin
    _shard: Shard[TorchCommunicator]
    # Whether the ranks have yet to compare the centres that they loaded. Older pickles lack it.
    _unverified = False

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
        sub_centres: int = 1,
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
            sub_centres=sub_centres,
            comm=initial_communicator(group),
        )
        dtype = dtype or torch.get_default_dtype()
        _require_supported(dtype)
        # Not a buffer, which DDP would broadcast and a subclass might leave out of its state.
        self._draw = torch.zeros((), dtype=torch.int64, device="cpu")
        self.weight = nn.Parameter(empty(self._weight_shape, dtype, device))
        self.margin = (ArcFace() if margin is None else margin).to(self.weight.device)
        self.reset_parameters()

    @property
    def draw(self) -> int:
        """The number of training forward passes so far. Each pass samples other classes."""
        return int(self._draw)

    def _draws(self) -> Tensor:
        """Return `draw` on the centres' device, where kernels count a graph's replays too."""
        device = self.weight.device
        if self._draw.device != device and device.type != "meta":
            refuse_capture("it is the first. Run a few steps before the capture")
            with torch.inference_mode(False):
                self._draw = self._draw.to(device)
        return self._draw

    def reset_parameters(self) -> None:
        """Draw the centres from the head's seed again."""
        self._mark()
        if not self.weight.is_meta:
            with written_natively(self.weight) as weight:
                sampling.init_centres(weight, self._shard, TorchBackend(weight.device))

    def _mark(self) -> None:
        """Mark `weight` again, since copying or loading a module can give it a new Parameter."""
        _mark_parameter(self.weight, self._shard)
        guard_stock_optimizers()

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP is stopped here, before it has mixed anything.
        if name == "weight" and self._shard.comm.world_size > 1:
            require_unsharded(value)
        super().__setattr__(name, value)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        # DDP asks each module for them before it touches any.
        if self._shard.comm.world_size > 1:
            require_excluded_in_time(self.weight)
        return super().named_parameters(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # Every Lightning strategy moves the module to its device before it trains.
        if self._shard.comm.world_size > 1:
            refuse_other_strategy()
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._draws()
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        weights: Tensor | None = None,
        details: bool = False,
    ) -> Any:
        """Return the mean loss over all ranks' samples. A collective call.

        Args:
            embeddings: This rank's samples, [batch, embedding_size]. They need not be normalized.
            labels: Each sample's class, from 0 to `num_classes - 1`.
            weights: A weight for each sample. The mean is then sum(weights * losses) /
                sum(weights).
            details: Return a tuple with `.loss`, and for this rank's samples `.losses`, `.cosines`
                and `.predictions`.
        """
        compute_dtype = self._compute_dtype()
        with nncf_tracing(enabled=False):
            return self._loss(
                self._local_batch(embeddings, labels, weights, details), compute_dtype
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def topk(self, embeddings: Tensor, k: int) -> TopK:
        """Return each embedding's nearest classes over all ranks, as `.cosines` and `.classes`.

        This is a collective call. Nothing is sampled, and there is no margin and no gradient.

        Args:
            embeddings: This rank's samples, [batch, embedding_size].
            k: How many classes to return for each sample, nearest first.
        """
        compute_dtype, device = self._compute_dtype(), self.weight.device
        with nncf_tracing(enabled=False), torch.autocast(device.type, enabled=False):
            return self._topk(
                embeddings, k, self._shard_on(device), TorchBackend(device), compute_dtype
            )

    def with_dominant_sub_centres(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """Return a new head that has only each class's dominant sub-centre. A collective call.

        Each sample votes for the nearest sub-centre of its class. The one with the most votes is
        dominant, and of equals the first. This head is not changed. The new one is in training
        mode, and needs a new optimizer.

        Args:
            batches: Pairs of embeddings and labels: this rank's share of one pass over the data.
                Ranks may have different numbers of batches.
        """
        self._compute_dtype()
        device = self.weight.device
        with torch.no_grad():
            centres = self._dominant_centres(batches, self._shard_on(device), TorchBackend(device))
        with torch.inference_mode(False):  # Or the new head could not be trained.
            centres = centres.clone() if centres.is_inference() else centres
            return self._copy_with_centres(nn.Parameter(centres, self.weight.requires_grad))

    def _shard_on(self, device: torch.device) -> Shard[TorchCommunicator]:
        shard = self._shard
        return shard if shard.comm.is_alone else replace(shard, comm=shard.comm.on_device(device))

    def _compute_dtype(self) -> str:
        """Check that the head is usable here, and return the dtype of its matrix products."""
        weight, shard = self.weight, self._shard
        _require_supported(weight.dtype)
        require_same_processes(shard.comm, "head")
        require_excluded(weight)
        if shard.comm.world_size > 1:
            require_unsharded(weight)
            _keep_gradient_sharded(weight)
        if shard_of(weight) is not shard:
            self._mark()
        compute_dtype, device = accumulate_dtype_of(weight), weight.device.type
        if compute_dtype == "float32" and torch.is_autocast_enabled(device):
            return dtype_name(torch.get_autocast_dtype(device))
        return compute_dtype

    def _loss(self, local: LocalBatch, compute_dtype: str) -> Any:
        weight, margin = self.weight.contiguous(), self.margin
        device = weight.device
        backend = TorchBackend(device)
        # A head that has left its GPU must still raise what went wrong there.
        faults = faults_on(device, self._shard) if backend.is_async else faults_of(self._shard)
        draws = repeated = buffers = None
        if self.training:
            draws = self._draws()
            repeated = recompute.begin_forward(self, margin, draws, is_sampled=self._is_sampled)
        if repeated:
            draws, buffers = repeated.draws, recompute.copies(repeated.margin_buffers)
        batch = gather_batch(
            local,
            weight,
            self._shard_on(device),
            backend,
            faults=faults,
            unverified=ownership.digest(weight) if self._unverified else 0,
        )
        if self._unverified:
            self._unverified = False
        embeddings = local.embeddings
        if batch.needs_gradient and not embeddings.requires_grad:
            embeddings = embeddings.detach().requires_grad_()  # The others wait for our share.

        loss = MarginSoftmax(
            self._tiling(
                batch, backend, compute_dtype, draws, is_grad_enabled=torch.is_grad_enabled()
            ),
            batch,
            kernel_parameters(margin, buffers),
            hard_negatives_of(margin, buffers),
            draws=None if repeated else draws,
            faults=faults if backend.is_async else None,
        )
        outputs = _MarginSoftmaxFunction.apply(embeddings, weight, loss)  # type: ignore[no-untyped-call]

        def apply_margin(cosines: Tensor, norms: Tensor) -> Any:
            with torch.autocast(device.type, enabled=False):
                if buffers is None:
                    return margin(cosines, norms)
                return torch.func.functional_call(margin, buffers, (cosines, norms))

        return loss.finish(outputs, apply_margin, details=local.details)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}draw"] = self._draws()
        if self.sub_centres > 1:
            destination[prefix + SUB_CENTRES] = torch.tensor(self.sub_centres, device="cpu")
        ownership.record(destination, prefix, self._shard)
        if self._shard.comm.world_size > 1:
            refuse_other_saver()

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        name, entry = f"{prefix}weight", state.pop(prefix + ownership.CLASS_RANGE_KEY, None)
        # With no entry, a head of ours has one centre a class. Another trainer's does not say.
        stored = state.pop(prefix + SUB_CENTRES, 1 if f"{prefix}draw" in state else None)
        if isinstance(weight := state.get(name), Tensor):
            if stored is not None:
                self._require_same_sub_centres(int(stored))
            # torch's own list of errors would be raised only after the copy.
            if (found := ownership.recorded(weight, entry, metadata)) is not None:
                require_same_classes(found, self._shard, name, self._package)
            state[name] = ownership.as_plain(weight)
            if weight.shape == (len(self.weight) * self.sub_centres, self.embedding_size):
                state[name] = state[name].reshape(self.weight.shape)
        # Other trainers' heads have no count of draws.
        if (draw := state.pop(f"{prefix}draw", None)) is not None:
            self._draw.copy_(draw)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._mark()
        if isinstance(weight, Tensor) and self._shard.comm.world_size > 1:
            self._unverified = True

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._mark()


# Helpers for saving, loading and Lightning. As methods of the head, they would be public.


def resumable_state(head: PartialFC) -> dict[str, Any]:
    """Return the state dict for any world size, with `draw` even if a subclass omits that."""
    state = {name: ownership.as_plain(value) for name, value in head.state_dict().items()}
    state.pop(ownership.CLASS_RANGE_KEY, None)
    return state | {"draw": head._draws()}  # noqa: SLF001


def split(head: PartialFC, comm: TorchCommunicator) -> None:
    """Keep only this rank's classes of a whole head. A meta head draws them on the host."""
    partition = Partition.balanced(head.num_classes, comm.world_size)
    shard = head._shard = replace(own_shard(head), partition=partition, comm=comm)  # noqa: SLF001
    weight, classes = head.weight, shard.classes
    if weight.is_meta:
        if class_buffers(head) or any(each.is_meta for each in head.margin.state_dict().values()):
            raise ArgumentError("The head has buffers on the meta device. Build it in setup.")
        rows = empty((len(classes), weight.shape[1]), weight.dtype, "cpu")
        head.weight = nn.Parameter(rows, weight.requires_grad)
        head.reset_parameters()
    elif not comm.is_alone:
        weight.grad = None
        for tensor in (weight, *map(head.get_buffer, class_buffers(head))):
            tensor.data = tensor.data[classes.start : classes.stop].clone()
    _mark_parameter(head.weight, shard)

"""`PartialFC` for Paddle: the classification layer, split by class across ranks."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from typing_extensions import Self

from pyshard.checkpoint.contents import SUB_CENTRES
from pyshard.errors import ArgumentError, ArgumentTypeError, UnavailableError
from pyshard.head import sampling
from pyshard.head.base import CENTRE_DTYPES, BaseHead
from pyshard.head.batch import LocalBatch, gather_batch
from pyshard.head.forward import SavedTensors
from pyshard.head.hard_negatives import hard_negatives_of
from pyshard.head.loss import MarginSoftmax
from pyshard.head.margins import kernel_parameters
from pyshard.head.ops import accumulate_dtype_of
from pyshard.head.shard import Shard
from pyshard.head.topk import TopK
from pyshard.paddle import ownership, private_api
from pyshard.paddle.backend import PaddleBackend, concatenate, empty, from_numpy
from pyshard.paddle.centres import Centres, PaddleGradientRows, Parameter, mark
from pyshard.paddle.communicator import PaddleCommunicator
from pyshard.paddle.margins import ArcFace, Margin
from pyshard.resharding.dtypes import dtype_name
from pyshard.resharding.frameworks import PADDLE


def _supported(dtype: Any) -> str:
    if (name := dtype_name(dtype)) not in CENTRE_DTYPES:
        raise ArgumentTypeError(
            f"Centres must be float32, bfloat16 or float64, not {name}. For float16 arithmetic, "
            "use paddle.amp.auto_cast."
        )
    return name


@private_api.paddle_graph_break
class PartialFC(BaseHead, private_api.PaddleStateEntries, nn.Layer):
    """A margin softmax over classes that are split across the ranks of a process group.

    `head(embeddings, labels)` is a collective call. It takes this rank's part of the batch, and
    returns the mean loss over all of it. The gradient of the embeddings is multiplied by the world
    size, which DataParallel's average undoes. DataParallel leaves the centres alone.

    The arguments are those of `pyshard.PartialFC`, and a seed gives the same centres and samples.
    """

    __module__ = "pyshard.paddle"
    _package = ownership.PACKAGE
    _tensor_type = Tensor
    _communicator_type = PaddleCommunicator
    _margin_type = Margin

    weight: Centres
    margin: Margin
    _shard: Shard[PaddleCommunicator]

    def __init__(
        self,
        embedding_size: int,
        num_classes: int,
        *,
        margin: Margin | None = None,
        sample_rate: float = 1.0,
        seed: int = 0,
        group: Any = None,
        dtype: Any = None,
        device: Any = None,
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
            comm=PaddleCommunicator.from_group(group),
        )
        dtype = _supported(paddle.get_default_dtype() if dtype is None else dtype)
        private_api.keep_from_paddle_amp(self)
        self._draw = 0
        self.margin = ArcFace() if margin is None else margin
        on_device = paddle.empty([1])
        if device is not None:
            on_device = on_device.to(device)
            self.margin.to(device)
        with PADDLE.operating_on(on_device):
            centres = empty(self._weight_shape, dtype)
        name = f"{self.full_name()}@rank@{self.rank:05}.w"
        self.weight = Parameter.from_tensor(centres, name=name)
        self.reset_parameters()

    @property
    def draw(self) -> int:
        """The number of training forward passes so far. Each pass samples other classes."""
        return self._draw

    def reset_parameters(self) -> None:
        """Draw the centres from the head's seed again."""
        with PADDLE.operating_on(self.weight):
            sampling.init_centres(self.weight.detach(), self._shard, PaddleBackend(self.weight))
        PADDLE.mark_written(self.weight)

    def _mark(self) -> None:
        mark(self.weight, self._shard)

    def __setattr__(self, name: str, value: Any) -> None:
        shape = list(self._weight_shape) if name == "weight" else None
        if shape and list(getattr(value, "shape", ())) != shape:
            raise ArgumentError(
                f"weight must be a Parameter of shape {shape}: this rank's classes."
            )
        super().__setattr__(name, value)
        if shape:
            self._mark()

    def __setstate__(self, state: Any) -> None:
        """Mark the centres again: a copy has a plain Parameter, and a pickle a plain Tensor."""
        super().__setstate__(state)
        if not isinstance(self.weight, Parameter):
            self.weight = Parameter.from_tensor(self.weight, name=self.weight.name)
        self._mark()

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        *,
        weights: Tensor | None = None,
        details: bool = False,
    ) -> Any:
        """Return the mean loss over all ranks' samples, as `pyshard.PartialFC.forward` does."""
        compute_dtype = self._compute_dtype()
        with PADDLE.operating_on(self.weight):
            return self._loss(
                self._local_batch(embeddings, labels, weights, details), compute_dtype
            )

    def topk(self, embeddings: Tensor, k: int) -> TopK:
        """Return each embedding's k nearest classes, as `pyshard.PartialFC.topk` does."""
        compute_dtype = self._compute_dtype()
        with PADDLE.operating_on(self.weight), paddle.no_grad():
            return self._topk(embeddings, k, self._shard, PaddleBackend(self.weight), compute_dtype)

    def with_dominant_sub_centres(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """Return a new head with one centre a class, as the same method of torch's head does."""
        self._compute_dtype()
        weight = self.weight
        with PADDLE.operating_on(weight), paddle.no_grad():
            centres = self._dominant_centres(batches, self._shard, PaddleBackend(weight))
        return self._copy_with_centres(
            Parameter.from_tensor(centres, name=weight.name, trainable=weight.trainable)
        )

    def _compute_dtype(self) -> str:
        """Check that the head is usable here, and return the dtype of its matrix products."""
        weight = self.weight
        _supported(weight.dtype)
        self._shard.comm.require_current()
        self._require_eager()
        compute_dtype = accumulate_dtype_of(weight)
        # On the host, Paddle has no products of 16-bit floats.
        if compute_dtype == "float32" and not weight.place.is_cpu_place():
            compute_dtype = private_api.paddle_autocast_dtype() or compute_dtype
        return compute_dtype

    def _require_eager(self) -> None:
        if not paddle.in_dynamic_mode():
            raise ArgumentError(
                "The head cannot be part of a static graph. Give paddle.jit.to_static the backbone "
                "alone."
            )
        if self.training and private_api.is_in_paddle_recompute():
            raise ArgumentError(
                "recompute would run the head twice in a step, each time with another sample. Give "
                "it the backbone alone: logit_budget bounds the head's own memory."
            )

    def _loss(self, local: LocalBatch, compute_dtype: str) -> Any:
        weight, embeddings = self.weight, local.embeddings
        backend = PaddleBackend(weight)
        batch = gather_batch(local, weight, self._shard, backend)
        draws = backend.from_host(np.array([self._draw], np.int64))
        tiling = self._tiling(
            batch, backend, compute_dtype, draws, is_grad_enabled=paddle.is_grad_enabled()
        )
        if self.training:
            self._draw += 1
        if batch.needs_gradient and embeddings.stop_gradient:
            embeddings = embeddings.detach()
            embeddings.stop_gradient = False  # The others wait for our share.

        if local.details and self.training and tiling.step.has_backward:
            weight.pending.is_awaited = True
        margin = self.margin
        loss = MarginSoftmax(tiling, batch, kernel_parameters(margin), hard_negatives_of(margin))
        outputs = _apply_margin_softmax(embeddings, weight, loss)
        return loss.finish(outputs, margin, details=local.details)

    def _other_entries(self) -> dict[str, Tensor]:
        """Return entries that are not buffers, which DataParallel broadcasts and `to` casts."""
        name, draw = self.full_name(), from_numpy(np.array(self._draw, np.int64))
        check = partial(ownership.require_own_class_range, shard=self._shard, name="weight")
        entries = {
            ownership.CLASS_RANGE_KEY: ownership.entry(
                ownership.class_range_tensor(self._shard), f"{name}.classes", check
            ),
            "draw": ownership.entry(draw, f"{name}.draw", self._load_draw),
        }
        if self.sub_centres > 1:
            count = from_numpy(np.array(self.sub_centres, np.int64))
            entries[SUB_CENTRES] = ownership.entry(
                count, f"{name}.{SUB_CENTRES}", lambda x: self._require_same_sub_centres(x.item())
            )
        return entries

    def set_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        # Paddle would skip a weight of another shape, and load the rest.
        if "weight" in state_dict and "draw" in state_dict:
            self._require_same_sub_centres(int(state_dict.get(SUB_CENTRES, 1)))
        return super().set_state_dict(state_dict, *args, **kwargs)

    set_dict = load_dict = set_state_dict

    def _load_draw(self, value: Any) -> None:
        self._draw = int(value.item())


def _apply_margin_softmax(embeddings: Tensor, weight: Centres, loss: MarginSoftmax) -> list[Tensor]:
    """Run `loss.forward`, and return its outputs as part of autograd's graph."""
    with paddle.no_grad():
        forward = loss.forward(weight.detach().contiguous())
    results = _MarginSoftmaxFunction.apply(embeddings, weight, loss, lambda: forward)
    passes = itertools.count()

    def refuse_a_second_pass(_: Tensor) -> None:
        """Paddle frees a PyLayer's context after one, and would crash in the next."""
        if next(passes):
            raise UnavailableError(
                "Paddle can go back through the head only once, even with retain_graph. Add up "
                "the losses, and call backward on their sum."
            )

    if not results.stop_gradient:
        results.register_hook(refuse_a_second_pass)
    return _parts(results)


def _as_one(outputs: Sequence[Tensor]) -> Tensor:
    """Pack the outputs: in Paddle 3.0, `paddle.grad` crashes on a PyLayer with several."""
    return outputs[0] if len(outputs) == 1 else concatenate([outputs[0].reshape([1]), *outputs[1:]])


def _parts(results: Tensor) -> list[Tensor]:
    """Unpack the result of `_as_one`."""
    if results.ndim == 0:
        return [results]
    size = results.shape[0] // 2
    return [results[0], results[1 : 1 + size], results[1 + size :]]


class _MarginSoftmaxFunction(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        weight: Centres,
        loss: MarginSoftmax,
        get_forward: Callable[[], tuple[SavedTensors, Sequence[Tensor]]],
    ) -> Tensor:
        ctx.saved, outputs = get_forward()  # Paddle would take a tuple of tensors for more inputs.
        ctx.loss, ctx.embeddings_dtype = loss, embeddings.dtype
        ctx.weight, ctx.version = weight, weight.inplace_version
        ctx.needs_centre_grad = not weight.stop_gradient
        return _as_one(outputs)

    @staticmethod
    def backward(ctx: Any, d_results: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight: Centres = ctx.weight
        weight.pending.is_awaited = False
        if weight.inplace_version != ctx.version:
            raise UnavailableError(
                "The centres have changed since the forward pass, so its gradient is lost. Call "
                "backward before the optimizer's step."
            )
        # `paddle.grad` stores no gradient, and must get None for those that it is not after.
        wanted = private_api.inputs_of_paddle_grad()
        needs_centre_grad = ctx.needs_centre_grad and (
            wanted is None or any(each is weight for each in wanted)
        )
        with PADDLE.operating_on(weight):
            d_embeddings, d_centres = ctx.loss.backward(
                ctx.saved, _parts(d_results), needs_centre_grad=needs_centre_grad
            )
            if wanted is not None and all(each is weight for each in wanted):
                d_embeddings = None
            if d_embeddings is not None:
                d_embeddings = d_embeddings.astype(ctx.embeddings_dtype)
            if d_centres is None:
                return d_embeddings, None
            rows = PaddleGradientRows(
                d_centres.rows, ctx.loss.tiling.sampled.index, d_centres.row_norms
            )
            if weight.pending.optimizers and wanted is None:
                weight.pending.add(rows, weight)
                return d_embeddings, None
            return d_embeddings, rows.dense(weight.shape[0]).astype(weight.dtype)

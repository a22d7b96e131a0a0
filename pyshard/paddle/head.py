"""The classification layer, split by class across ranks."""

from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.head import sampling
from pyshard.head.base import CENTRE_DTYPES, BaseHead
from pyshard.head.batch import LocalBatch
from pyshard.head.forward import Allocators, Tiling, accumulate_dtype_of
from pyshard.head.loss import MarginSoftmax
from pyshard.head.recycler import BufferPool
from pyshard.head.shard import Shard
from pyshard.head.topk import TopK
from pyshard.paddle import ownership, private_api, tensors
from pyshard.paddle.backend import PaddleBackend
from pyshard.paddle.batch import Gatherer
from pyshard.paddle.centres import Centres, Parameter, mark
from pyshard.paddle.communicator import PaddleCommunicator
from pyshard.paddle.margins import ArcFace, Margin, kernel_parameters
from pyshard.paddle.softmax import cosine_softmax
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

    _package = ownership.PACKAGE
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
            comm=PaddleCommunicator.from_group(group),
        )
        dtype = _supported(paddle.get_default_dtype() if dtype is None else dtype)
        private_api.keep_from_paddle_amp(self)
        self._gather = Gatherer()
        self._memory = [BufferPool() for _ in Allocators._fields]
        self._draw = 0
        self.margin = ArcFace() if margin is None else margin
        on_device = paddle.empty([1])
        if device is not None:
            on_device = on_device.to(device)
            self.margin.to(device)
        with PADDLE.operating_on(on_device):
            centres = tensors.empty([len(self._shard.classes), self.embedding_size], dtype)
        name = f"{self.full_name()}@rank@{self.rank:05}.w"
        self.weight = Parameter.from_tensor(centres, name=name)
        self.reset_parameters()

    @property
    def draw(self) -> int:
        """How many training forwards there have been. Each has its own sample."""
        return self._draw

    def reset_parameters(self) -> None:
        with PADDLE.operating_on(self.weight):
            sampling.init_centres(self.weight.detach(), self._shard, PaddleBackend(self.weight))
        PADDLE.mark_written(self.weight)

    def _mark(self) -> None:
        mark(self.weight, self._shard)

    def __setattr__(self, name: str, value: Any) -> None:
        shape = [len(self._shard.classes), self.embedding_size] if name == "weight" else None
        if shape and list(getattr(value, "shape", ())) != shape:
            raise ArgumentError(
                f"weight must be a Parameter of shape {shape}: this rank's classes."
            )
        super().__setattr__(name, value)
        if shape:
            self._mark()

    def __setstate__(self, state: Any) -> None:
        """A copy has a plain Parameter, and after pickling a plain Tensor."""
        super().__setstate__(state)
        self._memory = [BufferPool() for _ in Allocators._fields]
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
        compute_dtype = self._compute_dtype()
        with PADDLE.operating_on(self.weight):
            return self._loss(
                self._local_batch(embeddings, labels, weights, details), compute_dtype
            )

    def topk(self, embeddings: Tensor, k: int) -> TopK:
        """As in `pyshard.PartialFC`."""
        compute_dtype = self._compute_dtype()
        with PADDLE.operating_on(self.weight), paddle.no_grad():
            return self._topk(embeddings, k, self._shard, PaddleBackend(self.weight), compute_dtype)

    def _compute_dtype(self) -> str:
        """That of the products, once the head is seen to be usable here."""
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
        batch = self._gather(local, weight, self._shard, backend)
        sample = self._sample(batch, backend.from_host(np.array([self._draw], np.int64)), backend)
        if self.training:
            self._draw += 1
        if batch.needs_gradient and embeddings.stop_gradient:
            embeddings = embeddings.detach()
            embeddings.stop_gradient = False  # The others wait for our share.

        has_backward = paddle.is_grad_enabled()
        step = self._step(
            backend,
            compute_dtype,
            needs_embedding_grad=has_backward and batch.needs_gradient,
            needs_centre_grad=has_backward and not weight.stop_gradient,
            predicts=batch.wants_details,
        )
        if local.details and self.training and step.has_backward:
            weight.pending.is_awaited = True
        tiling = Tiling(step, weight, sample, batch.labels.shape[0])
        loss = MarginSoftmax(tiling, batch, kernel_parameters(self.margin))
        outputs = cosine_softmax(embeddings, weight, loss)
        return loss.finish(outputs, self.margin, details=local.details)

    def _allocators(self, backend: PaddleBackend) -> Allocators:
        return Allocators(*[partial(backend.recycled, each) for each in self._memory])

    def _other_entries(self) -> dict[str, Tensor]:
        """Not buffers, which DataParallel would broadcast and `to` would cast."""
        name, draw = self.full_name(), tensors.from_numpy(np.array(self._draw, np.int64))
        check = partial(ownership.require_own_class_range, shard=self._shard, name="weight")
        return {
            ownership.CLASS_RANGE_KEY: ownership.entry(
                ownership.class_range_tensor(self._shard), f"{name}.classes", check
            ),
            "draw": ownership.entry(draw, f"{name}.draw", self._load_draw),
        }

    def _load_draw(self, value: Any) -> None:
        self._draw = int(value.item())

"""The centres' Parameter and its sampled gradient, for which Paddle has no sparse enough form.

While one of our optimizers has the centres, the backward pass leaves their gradient in a
`PendingGradient`, and not in `grad`. That optimizer shows Paddle a *proxy* for the centres: a
parameter of one element, which is never trained, and whose gradient is 1. GradScaler unscales the
proxy's gradient with all the others, which leaves there the factor that the centres' gradient still
lacks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import paddle
from paddle import Tensor, nn

from pyshard.errors import ArgumentError
from pyshard.head.backward import expand
from pyshard.head.ops import FactoredGradient, accumulate_dtype_of
from pyshard.head.shard import Shard
from pyshard.paddle import private_api
from pyshard.paddle.backend import PaddleBackend, concatenate, to_device_of
from pyshard.paddle.communicator import PaddleCommunicator
from pyshard.resharding.frameworks import PADDLE


class PaddleGradientRows(NamedTuple):
    """Some rows of the centres' gradient. The other rows are zero."""

    # The update reads either form directly.
    stored: Tensor | FactoredGradient
    # The rows' classes, ascending, counted from this rank's first. None means all.
    classes: Tensor | None
    # Each row's norm, if the backward pass has computed it.
    norms: Tensor | None = None

    @property
    def values(self) -> Tensor:
        if not isinstance(self.stored, FactoredGradient):
            return self.stored
        with PADDLE.operating_on(self.stored.factors):
            return expand(self.stored, PaddleBackend(self.stored.factors))

    @property
    def is_empty(self) -> bool:
        return bool((self.values if self.norms is None else self.norms).shape[0] == 0)

    def squared_norm(self) -> Tensor:
        if self.is_empty:
            return paddle.zeros([], self.values.dtype)
        # By rows first: one float32 sum over all of a shard would lose digits.
        squares = paddle.dot(self.values, self.values) if self.norms is None else self.norms**2
        return squares.sum()

    def times(self, factor: Tensor) -> "PaddleGradientRows":
        if self.is_empty:
            return self
        values = self.values
        return PaddleGradientRows(values * factor.astype(values.dtype), self.classes)

    def dense(self, num_classes: int) -> Tensor:
        values = self.values
        if self.classes is None:
            return values
        total = paddle.zeros([num_classes, values.shape[1]], values.dtype)
        return total if self.is_empty else total.index_add_(self.classes, 0, values)

    def plus(self, other: "PaddleGradientRows") -> "PaddleGradientRows":
        if self.is_empty or other.is_empty:
            return other if self.is_empty else self
        ours, theirs = (PaddleGradientRows(each.values, each.classes) for each in (self, other))
        if ours.classes is None or theirs.classes is None:
            count = max(ours.values.shape[0], theirs.values.shape[0])
            return PaddleGradientRows(ours.dense(count) + theirs.dense(count), None)
        classes = union([ours.classes, theirs.classes])
        total = paddle.zeros([classes.shape[0], ours.values.shape[1]], ours.values.dtype)
        for part in (ours, theirs):
            total.index_add_(paddle.searchsorted(classes, part.classes), 0, part.values)
        return PaddleGradientRows(total, classes)


def union(lists: Sequence[Tensor]) -> Tensor:
    classes = concatenate(lists)
    return paddle.unique(classes) if classes.shape[0] else classes


def _dense(weight: Tensor) -> Tensor | None:
    """Return the gradient that Paddle holds, from other terms of the loss or from `expand`."""
    return Tensor.grad.__get__(weight)


class PendingGradient:
    """The centres' gradient: its rows plus Paddle's dense part, times the proxy's factor."""

    def __init__(self, weight: Tensor) -> None:
        self.optimizers: WeakSet[Any] = WeakSet()
        self.rows: PaddleGradientRows | None = None
        # Whether a forward pass that returned details still awaits its backward pass.
        self.is_awaited = False
        # The classes of the rows that have gone into the dense part. None is all.
        self._expanded: list[Tensor | None] = []
        with PADDLE.operating_on(weight):
            zero = paddle.zeros([1], accumulate_dtype_of(weight))
            self.proxy = private_api.paddle_parameter_type().from_tensor(zero, trainable=False)
            self.proxy.grad = paddle.ones([1], "float32")

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the centres starts with no gradient."""

    def factor(self, weight: Tensor) -> Tensor:
        return to_device_of(self.proxy.grad, weight).astype(accumulate_dtype_of(weight))

    def clear(self) -> None:
        self.rows, self._expanded = None, []
        self.proxy.grad.fill_(1)

    def require_present(self, weight: Tensor) -> None:
        """Raise if backward was called on a result that has no gradient, which Paddle allows."""
        if self.is_awaited and self.rows is None and _dense(weight) is None:
            self.is_awaited = False
            raise ArgumentError(
                "The head has no gradient, so this step would not train it. Of what details=True "
                "returns, only `loss` has one: call backward on that. To weigh samples, pass "
                "`weights`."
            )

    def add(self, rows: PaddleGradientRows, weight: Tensor) -> None:
        self._apply_factor(weight)
        self.rows = rows if self.rows is None else self.rows.plus(rows)

    def _apply_factor(self, weight: Tensor) -> None:
        factor = self.factor(weight)
        if self.rows is not None:
            self.rows = self.rows.times(factor)
        if (dense := _dense(weight)) is not None and 0 not in dense.shape:
            dense.detach().multiply_(factor.astype(dense.dtype))
        self.proxy.grad.fill_(1)

    def expand(self, weight: Tensor) -> None:
        """Move the whole gradient into the dense tensor that Paddle holds."""
        if not self.optimizers and self.rows is None:
            return
        with PADDLE.operating_on(weight), paddle.no_grad():
            self._apply_factor(weight)
            if self.rows is not None:
                total = self._total(weight)
                assert total is not None
                Tensor.grad.__set__(weight, total.dense(weight.shape[0]).astype(weight.dtype))
                self._expanded.append(self.rows.classes)
                self.rows = None

    def _total(self, weight: Tensor) -> PaddleGradientRows | None:
        if (dense := _dense(weight)) is None:
            return self.rows
        whole = PaddleGradientRows(
            dense.detach().astype(accumulate_dtype_of(weight)).contiguous(), None
        )
        return whole if self.rows is None else whole.plus(self.rows)

    def for_update(self, weight: Tensor, *, only_sampled: bool) -> PaddleGradientRows | None:
        """Return the rows without the factor. Rows that other losses move count as sampled."""
        total = self._total(weight)
        sampled = self._expanded if self.rows is None else [*self._expanded, self.rows.classes]
        if total is None or total.classes is not None or total.is_empty or not only_sampled:
            return total
        if any(classes is None for classes in sampled):
            return total
        moved = (total.values != 0).any(axis=1).nonzero().flatten()
        classes = union([moved, *sampled])
        values = total.values.index_select(classes) if classes.shape[0] else total.values[:0]
        return PaddleGradientRows(values, classes)


Parameter: Any = private_api.paddle_parameter_type()


class Centres(private_api.PaddleGradientReads, Parameter):
    """A head's Parameter, which refuses the uses of its gradient that would be wrong."""

    pyshard: Shard[PaddleCommunicator]
    pending: PendingGradient

    @property
    def grad(self) -> Tensor | None:
        """The gradient, which stays dense from the first time it is read until it is cleared."""
        self.pending.expand(self)
        return Tensor.grad.__get__(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.clear_gradient(False)
        if value is not None:
            Tensor.grad.__set__(self, value)

    def clear_gradient(self, set_to_zero: bool = True) -> None:
        self.pending.clear()
        # Our optimizers would take zeros for a dense gradient, in every later step.
        super().clear_gradient(set_to_zero and not self.pending.optimizers)

    @property
    def need_clip(self) -> bool:
        if not self.pyshard.comm.is_alone:
            clip = private_api.calling_paddle_clip()
            if isinstance(clip, nn.ClipGradByGlobalNorm | nn.ClipGradByNorm):
                raise _partial_norm(f"In Paddle's own optimizers, {type(clip).__name__}")
        return bool(self.__dict__["need_clip"])

    @need_clip.setter
    def need_clip(self, value: bool) -> None:
        self.__dict__["need_clip"] = value

    def _before_clip_grad_norm_reads(self) -> None:
        if not self.pyshard.comm.is_alone:
            raise _partial_norm("clip_grad_norm_")
        self.pending.expand(self)

    def _before_optimizer_reads(self) -> None:
        self.pyshard.usage.record_step()
        self.pending.require_present(self)
        if self.pending.rows is not None:
            raise ArgumentError(
                "The head was given to one of pyshard.paddle's optimizers, and so has no gradient "
                "that Paddle's own could use. Give it to only one of them."
            )


def _partial_norm(who: str) -> ArgumentError:
    return ArgumentError(
        f"{who} would see only this rank's classes of the head, so each rank would clip by another "
        "factor. Use pyshard.paddle.Momentum or AdamW, with "
        "grad_clip=paddle.nn.ClipGradByGlobalNorm(...)."
    )


def mark(parameter: Tensor, shard: Shard[PaddleCommunicator]) -> None:
    """Make a Parameter into `Centres`."""
    shard.mark(parameter)
    # DataParallel reads `no_sync`, and PLSC reads `is_distributed`.
    parameter.no_sync = True
    parameter.is_distributed = not shard.comm.is_alone
    if not isinstance(parameter, Centres):
        parameter.pending = PendingGradient(parameter)
        parameter.__class__ = Centres

"""The gradient of a head's centres, for which Paddle's tensors have no sparse enough form.

While one of our optimizers has the centres, the backward pass leaves its rows here, and not in
`grad`. That optimizer shows Paddle a *stand-in* for the centres: a parameter of one element, which
is never trained, and whose gradient is 1. GradScaler unscales that with all the others, and what it
leaves there is the factor that the centres' gradient still lacks.
"""

from typing import Any
from weakref import WeakSet

import paddle
from paddle import Tensor

from pyshard.errors import ArgumentError
from pyshard.head.forward import accumulate_dtype_of
from pyshard.paddle import private_api
from pyshard.paddle.rows import PaddleGradientRows, union
from pyshard.paddle.tensors import to_device_of
from pyshard.resharding.frameworks import PADDLE


def _dense(weight: Tensor) -> Tensor | None:
    """What Paddle itself holds: from other terms of the loss, or from `PendingGradient.expand`."""
    return Tensor.grad.__get__(weight)


class PendingGradient:
    """It is the rows and the dense part together, times the factor."""

    def __init__(self, weight: Tensor) -> None:
        self.optimizers: WeakSet[Any] = WeakSet()
        self.rows: PaddleGradientRows | None = None
        # Whether a pass that gave details has not been gone back through.
        self.is_awaited = False
        # The classes of the rows that have gone into the dense part. None is all.
        self._expanded: list[Tensor | None] = []
        with PADDLE.operating_on(weight):
            zero = paddle.zeros([1], accumulate_dtype_of(weight))
            self.proxy = private_api.paddle_parameter_type().from_tensor(zero, trainable=False)
            self.proxy.grad = paddle.ones([1], "float32")

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the centres starts with none."""

    def factor(self, weight: Tensor) -> Tensor:
        return to_device_of(self.proxy.grad, weight).astype(accumulate_dtype_of(weight))

    def clear(self) -> None:
        self.rows, self._expanded = None, []
        self.proxy.grad.fill_(1)

    def require_present(self, weight: Tensor) -> None:
        """Unlike torch, Paddle lets `backward` pass on a tensor that has no gradient."""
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
        """Put all of it into the tensor that Paddle holds."""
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
        """Without the factor. A row that another term of the loss moves counts as sampled."""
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

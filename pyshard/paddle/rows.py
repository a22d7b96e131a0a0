"""Some rows of the centres' gradient. The others are zero."""

from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from pyshard.paddle.tensors import joined


class Rows(NamedTuple):
    values: Tensor
    # Their classes, ascending, counted from this rank's first. None is all.
    classes: Tensor | None
    # Of each row, where the backward pass has found them.
    norms: Tensor | None = None

    @property
    def is_empty(self) -> bool:
        return bool(self.values.shape[0] == 0)

    def squared_norm(self) -> Tensor:
        if self.is_empty:
            return paddle.zeros([], self.values.dtype)
        # By rows first: one float32 sum over all of a shard would lose digits.
        squares = paddle.dot(self.values, self.values) if self.norms is None else self.norms**2
        return squares.sum()

    def times(self, factor: Tensor) -> "Rows":
        if self.is_empty:
            return self
        return Rows(self.values * factor.astype(self.values.dtype), self.classes)

    def dense(self, num_classes: int) -> Tensor:
        if self.classes is None:
            return self.values
        total = paddle.zeros([num_classes, self.values.shape[1]], self.values.dtype)
        return total if self.is_empty else total.index_add_(self.classes, 0, self.values)

    def plus(self, other: "Rows") -> "Rows":
        if self.is_empty or other.is_empty:
            return other if self.is_empty else self
        if self.classes is None or other.classes is None:
            count = max(self.values.shape[0], other.values.shape[0])
            return Rows(self.dense(count) + other.dense(count), None)
        classes = union([self.classes, other.classes])
        total = paddle.zeros([classes.shape[0], self.values.shape[1]], self.values.dtype)
        for part in (self, other):
            total.index_add_(paddle.searchsorted(classes, part.classes), 0, part.values)
        return Rows(total, classes)


def union(lists: Sequence[Tensor]) -> Tensor:
    classes = joined(lists)
    return paddle.unique(classes) if classes.shape[0] else classes

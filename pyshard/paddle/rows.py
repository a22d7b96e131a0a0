"""Some rows of the centres' gradient. The others are zero."""

from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from pyshard.head.backward import expand
from pyshard.head.ops import FactoredGradient
from pyshard.paddle.backend import PaddleBackend
from pyshard.paddle.tensors import concatenate
from pyshard.resharding.frameworks import PADDLE


class PaddleGradientRows(NamedTuple):
    # The update takes either form as it is.
    stored: Tensor | FactoredGradient
    # Their classes, ascending, counted from this rank's first. None is all.
    classes: Tensor | None
    # Of each row, where the backward pass has found them.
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

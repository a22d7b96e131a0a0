"""The stored rows of a head's gradient."""

import torch
from torch import Tensor

from pyshard.training.collectives import Ranks


class Rows:
    """Shared by a gradient and its detached twins, as memory is between plain tensors.

    The backward pass also finds each row's norm. With those, checking the gradient for overflow and
    finding its norm read no row, and a factor can wait for the update to apply it. Whoever takes
    `values` might change them, so that applies the factor and drops the norms.
    """

    def __init__(
        self, values: Tensor, index: Tensor | None, ranks: Ranks, norms: Tensor | None = None
    ) -> None:
        self._values, self._norms = values, norms
        self._factor: Tensor | None = None
        # The sampled classes, ascending. None is all.
        self.index = index
        self.ranks = ranks
        # Whether `values` has a row for every class all the same, since someone asked for a view.
        self.is_expanded = False

    @property
    def values(self) -> Tensor:
        if self._factor is not None:
            self._values.mul_(self._factor)
        self._norms = self._factor = None
        return self._values

    def replace(self, values: Tensor, index: Tensor | None, *, is_expanded: bool = False) -> None:
        self._values, self.index, self.is_expanded = values, index, is_expanded
        self._norms = self._factor = None

    def clear(self) -> None:
        nothing = self._values.new_empty(0, self._values.shape[1])
        self.replace(nothing, nothing.new_empty(0, dtype=torch.int64))

    def clone(self) -> "Rows":
        twin = Rows(self.values.clone(), self.index, self.ranks)
        twin.is_expanded = self.is_expanded
        return twin

    @property
    def is_dense(self) -> bool:
        return self.index is None or self.is_expanded

    def norm(self, order: float) -> Tensor:
        if self._norms is None or order != 2:
            return norm_of_rows(self.values, order)
        return self._times_factor(torch.linalg.vector_norm(self._norms))

    def total(self) -> Tensor:
        """A number that is finite only if every value is."""
        if self._norms is None:
            return self._values.sum()
        return self._times_factor(self._norms.sum())

    def _times_factor(self, number: Tensor) -> Tensor:
        return number if self._factor is None else number * self._factor

    def scale(self, factor: Tensor) -> None:
        """Multiply by one number, which is not negative."""
        factor = factor.reshape(()).to(self._values.device)
        if self._norms is None:
            self._values.mul_(factor)
        elif self._factor is None:
            self._factor = factor.to(self._values, copy=True)
        else:
            self._factor *= factor.to(self._values)

    def unscaled(self) -> tuple[Tensor, Tensor | None]:
        """The values, only to be read, and the factor that they still lack."""
        return self._values, self._factor


def norm_of_rows(values: Tensor, order: float) -> Tensor:
    if values.numel() == 0:
        return values.new_zeros(())
    # By rows first: one float32 sum over all of a shard would lose digits.
    by_row = torch.linalg.vector_norm(values, order, dim=1)
    norm: Tensor = torch.linalg.vector_norm(by_row, order)
    return norm

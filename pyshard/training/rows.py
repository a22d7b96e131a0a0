"""The stored rows of a head's gradient."""

import torch
from torch import Tensor

from pyshard.head.backward import expand
from pyshard.head.ops import FactoredGradient
from pyshard.training.backend import TorchBackend
from pyshard.training.communicator import TorchCommunicator


class GradientRows:
    """Shared by a gradient and its detached twins, as memory is between plain tensors.

    The backward pass also finds each row's norm. With those, checking the gradient for overflow and
    finding its norm read no row, and a factor can wait for the update to apply it. Whoever takes
    `values` might change them, so that writes them out, applies the factor and drops the norms.
    """

    def __init__(
        self,
        values: Tensor | FactoredGradient,
        index: Tensor | None,
        comm: TorchCommunicator,
        row_norms: Tensor | None = None,
    ) -> None:
        self.comm = comm
        self.replace(values, index)
        self._row_norms = row_norms

    def replace(
        self, values: Tensor | FactoredGradient, index: Tensor | None, *, is_expanded: bool = False
    ) -> None:
        self._values = values
        # The sampled classes, ascending. None is all. On a GPU it may end in padding, which is the
        # number of classes, and whose rows are zero.
        self.index = index
        # Whether `values` has a row for every class all the same, since someone asked for a view.
        self.is_expanded = is_expanded
        self._row_norms = None
        # A number that is finite only if all of those are.
        self._finite_check: Tensor | None = None
        self._factor: Tensor | None = None

    @property
    def _like(self) -> Tensor:
        """A tensor of the values' dtype and device, with rows as wide."""
        values = self._values
        like: Tensor = values.label_rows if isinstance(values, FactoredGradient) else values
        return like

    @property
    def values(self) -> Tensor:
        values = self._values
        if isinstance(values, FactoredGradient):
            with torch.inference_mode(False):  # They are kept, and changed outside it.
                values = expand(values, TorchBackend(self._like.device))
        assert isinstance(values, Tensor)
        if self._factor is not None:
            values.mul_(self._factor)
        self.replace(values, self.index, is_expanded=self.is_expanded)
        return values

    def clear(self) -> None:
        nothing = self._like.new_empty(0, self._like.shape[1])
        self.replace(nothing, nothing.new_empty(0, dtype=torch.int64))

    def clone(self) -> "GradientRows":
        copy = GradientRows(self.values.clone(), self.index, self.comm)
        copy.is_expanded = self.is_expanded
        return copy

    @property
    def is_dense(self) -> bool:
        return self.index is None or self.is_expanded

    def norm(self, order: float) -> Tensor:
        if self._row_norms is None or order != 2:
            return norm_of_rows(self.values, order)
        norm: Tensor = torch.linalg.vector_norm(self._row_norms)
        return norm if self._factor is None else norm * self._factor.abs()

    def finite_checks(self) -> list[Tensor]:
        """Numbers that are all finite only if every value is. They are only to be read."""
        if self._row_norms is None:
            return [self.values.sum()]
        if self._finite_check is None:
            self._finite_check = self._row_norms.sum()
        return [self._finite_check] if self._factor is None else [self._finite_check, self._factor]

    def set_finite_check(self, number: Tensor) -> None:
        """Save finding one. The caller must not change it afterwards."""
        self._finite_check = number.to(self._like.device)

    def scale(self, factor: Tensor) -> None:
        """Multiply by one number, which the caller must not change afterwards."""
        factor = factor.reshape(()).to(self._like.device)
        if self._row_norms is None:
            self.values.mul_(factor)
        else:
            factor = factor.to(self._like.dtype)
            self._factor = factor if self._factor is None else self._factor * factor

    def unscaled(self) -> tuple[Tensor | FactoredGradient, Tensor | None]:
        """The values as they are stored, only to be read, and the factor that they still lack."""
        return self._values, self._factor


def norm_of_rows(values: Tensor, order: float) -> Tensor:
    if values.numel() == 0:
        return values.new_zeros(())
    # By rows first: one float32 sum over all of a shard would lose digits.
    by_row = torch.linalg.vector_norm(values, order, dim=1)
    norm: Tensor = torch.linalg.vector_norm(by_row, order)
    return norm

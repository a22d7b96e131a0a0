"""The few operations on small arrays that frameworks spell differently."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from pyshard.head.passes import Array


class Arrays(Protocol):
    """None of them waits for the device. Dtypes go by name."""

    def cast(self, array: Array, dtype: str) -> Array:
        """On this backend's device."""

    def from_host(self, array: NDArray[Any]) -> Array: ...

    def concatenate(self, parts: Sequence[Array], axis: int = 0) -> Array: ...

    def column_sums(self, matrix: Array, dtype: str) -> Array: ...

    def take_along(self, array: Array, index: Array, axis: int) -> Array: ...

    def highest(self, matrix: Array, count: int) -> tuple[Array, Array]:
        """Of each row, in descending order, with their columns."""

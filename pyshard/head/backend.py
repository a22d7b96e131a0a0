"""What the head needs of a framework."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from pyshard.head.ops import Array

Transposed = Literal["left", "right"] | None


class Backend(Protocol):
    """A framework on one device and its current stream. Dtypes go by name, such as "float32"."""

    @property
    def is_host(self) -> bool: ...

    @property
    def is_async(self) -> bool:
        """Whether a step leaves what it finds out on the device, so as never to wait for it."""

    def empty(self, shape: Sequence[int], dtype: str) -> Array: ...

    def zeros(self, shape: Sequence[int], dtype: str) -> Array: ...

    def matmul(self, left: Array, right: Array, out: Array, transposed: Transposed = None) -> None:
        """A matrix product in the framework's BLAS, with at most one operand transposed."""

    def run(self, op: Any) -> None:
        """One of the records of `ops`."""

    # The few operations on small arrays that frameworks spell differently.

    def cast(self, array: Array, dtype: str) -> Array:
        """On this backend's device."""

    def from_host(self, array: NDArray[Any]) -> Array: ...

    def to_host(self, array: Array) -> NDArray[Any]:
        """The only method that waits for the device."""

    def concatenate(self, parts: Sequence[Array], axis: int = 0) -> Array: ...

    def column_sums(self, matrix: Array, dtype: str) -> Array: ...

    def take_along(self, array: Array, index: Array, axis: int) -> Array: ...

    def topk(self, matrix: Array, count: int) -> tuple[Array, Array]:
        """Of each row, in descending order, with their columns."""

"""What the head needs of a framework."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import OutOfRangeError
from pyshard.head.ops import Array

Transposed = Literal["left", "right"] | None


# Below this, malloc keeps memory itself. Above it, each step would fault every page in again.
MIN_POOLED_BYTES = 4 << 20
_ALIGNMENT = 64


class BufferPool:
    """Holds one block, which comes back once the last tensor that uses it is gone."""

    def __init__(self) -> None:
        self._spare: NDArray[np.uint8] | None = None

    def take(self, size: int) -> NDArray[np.uint8]:
        block, self._spare = self._spare, None
        if block is None or not size + _ALIGNMENT <= len(block) <= 2 * size:
            block = np.empty(size + size // 16, np.uint8)  # Samples vary a little in size.
        view = block[-block.ctypes.data % _ALIGNMENT :][:size]
        weakref.finalize(view, setattr, self, "_spare", block)
        return view


class BufferPools(NamedTuple):
    """A head's pools, one for each array that grows with the sampled classes."""

    logits: BufferPool
    centres: BufferPool
    products: BufferPool

    @staticmethod
    def new() -> "BufferPools":
        return BufferPools(BufferPool(), BufferPool(), BufferPool())


class Backend(Protocol):
    """A framework on one device and its current stream. Dtypes go by name, such as "float32"."""

    @property
    def tensor_type(self) -> type[Any]: ...

    @property
    def is_host(self) -> bool: ...

    @property
    def is_async(self) -> bool:
        """Whether a step leaves what it finds out on the device, so as never to wait for it."""

    def empty(self, shape: Sequence[int], dtype: str) -> Array: ...

    def zeros(self, shape: Sequence[int], dtype: str) -> Array: ...

    def pooled(self, pool: BufferPool, shape: Sequence[int], dtype: str) -> Array:
        """Like `empty`, but a large host array reuses the memory of the last step."""

    def matmul(self, left: Array, right: Array, out: Array, transposed: Transposed = None) -> None:
        """A matrix product in the framework's BLAS, with at most one operand transposed."""

    def run(self, op: Any) -> None:
        """One of the records of `ops`."""

    # What checking and gathering the batch needs to know of a user's tensor.

    def device_of(self, tensor: Array) -> Any: ...

    def is_readable(self, tensor: Array) -> bool:
        """Whether the host can read the values without waiting for an asynchronous device."""

    def requires_grad(self, tensor: Array) -> bool: ...

    def as_inputs(self, embeddings: Array, labels: Array, dtype: str) -> tuple[Array, Array]:
        """Return detached embeddings of `dtype`, and int64 labels, contiguous on this device."""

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


class FaultFlag(Protocol):
    """A head's flag on its device. While that is set, no step changes anything."""

    flag: Array
    cause: Array

    def publish(self) -> None:
        """Have the device tell the host of the flag, once it gets to this point."""

    def is_seen(self) -> bool:
        """Whether the host has been told by now that it is set. This does not wait."""

    def report(self, num_classes: int) -> None:
        """Wait for the device, clear the flag, and raise if this rank caused it."""


def wrong_label(label: int, num_classes: int, holder: str) -> OutOfRangeError:
    return OutOfRangeError(
        f"Labels must be from 0 to {num_classes - 1}, but {holder} {label}. Is num_classes right? "
        "To leave samples out, set ignore_index."
    )

"""The interface between the head and a framework: memory, matrix products and native ops."""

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
    """Keeps one large host buffer for the next step, as a framework's allocator does on a GPU."""

    def __init__(self) -> None:
        self._spare: NDArray[np.uint8] | None = None

    def take(self, size: int) -> NDArray[np.uint8]:
        """Return aligned bytes, which go back to the pool when their last tensor is freed."""
        block, self._spare = self._spare, None
        if block is None or not size + _ALIGNMENT <= len(block) <= 2 * size:
            block = np.empty(size + size // 16, np.uint8)  # The sampled classes vary in number.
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
    """A framework on one device and its current stream. Dtypes are names, such as "float32"."""

    @property
    def tensor_type(self) -> type[Any]: ...

    @property
    def is_host(self) -> bool: ...

    @property
    def is_async(self) -> bool:
        """Whether sizes and flags stay on the device, so that the host never waits for it."""

    def empty(self, shape: Sequence[int], dtype: str) -> Array: ...

    def zeros(self, shape: Sequence[int], dtype: str) -> Array: ...

    def pooled(self, pool: BufferPool, shape: Sequence[int], dtype: str) -> Array:
        """Like `empty`, but a large host array reuses the memory of the last step."""

    def matmul(self, left: Array, right: Array, out: Array, transposed: Transposed = None) -> None:
        """Write a matrix product to `out`, with at most one operand transposed."""

    def run(self, op: Any) -> None:
        """Run one of the ops of `pyshard.head.ops`."""

    # What checking and gathering the batch needs to know of a user's tensor.

    def device_of(self, tensor: Array) -> Any: ...

    def is_readable(self, tensor: Array) -> bool:
        """Whether the host can read the values without waiting for an asynchronous device."""

    def requires_grad(self, tensor: Array) -> bool: ...

    def as_inputs(self, embeddings: Array, labels: Array, dtype: str) -> tuple[Array, Array]:
        """Return detached embeddings of `dtype`, and int64 labels, contiguous on this device."""

    # The few operations on small arrays that frameworks spell differently.

    def cast(self, array: Array, dtype: str) -> Array:
        """Convert an array to `dtype`, on this backend's device."""

    def from_host(self, array: NDArray[Any]) -> Array: ...

    def to_host(self, array: Array) -> NDArray[Any]:
        """Return an array's values. No other method waits for the device."""

    def concatenate(self, parts: Sequence[Array], axis: int = 0) -> Array: ...

    def column_sums(self, matrix: Array, dtype: str) -> Array: ...

    def take_along(self, array: Array, index: Array, axis: int) -> Array: ...

    def topk(self, matrix: Array, count: int) -> tuple[Array, Array]:
        """Return each row's largest values in descending order, and their columns."""


class FaultFlag(Protocol):
    """A flag that a GPU sets on finding a bad batch, for the host to raise an error later.

    While the flag is set, no step changes anything. `ops.CrossEntropy` lists the causes.
    """

    flag: Array
    cause: Array

    def publish(self) -> None:
        """Queue a copy of the flag to the host, without waiting for it."""

    def is_seen(self) -> bool:
        """Whether a set flag has reached the host by now. This does not wait."""

    def report(self, num_classes: int) -> None:
        """Wait for the device, clear the flag, and raise if this rank caused the fault."""


def wrong_label(label: int, num_classes: int, where: str) -> OutOfRangeError:
    return OutOfRangeError(
        f"Labels must be from 0 to {num_classes - 1}, but {where} {label}. Is num_classes right? "
        "To leave samples out, set ignore_index."
    )

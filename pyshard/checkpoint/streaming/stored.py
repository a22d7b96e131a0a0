"""A strided array inside a file."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint.streaming.lazy import InMemory, LazyArray
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.source import Payload
from pyshard.resharding import mover

MAX_DIMENSIONS = 32


@lru_cache(1024)
def compact_strides(shape: tuple[int, ...], itemsize: int = 1) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) * itemsize for i in range(len(shape)))


def _are_sizes(numbers: Sequence[Any]) -> bool:
    for number in numbers:  # noqa: SIM110  A generator would double the time, for every tensor.
        if type(number) is not int or not 0 <= number < 2**63:
            return False
    return True


def _extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if len(shape) != len(strides):
        raise ValueError("a tensor's shape and strides differ in length")
    return itemsize + sum(map(mul, shape, strides)) - sum(strides)


def _is_compact(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    steps = zip(shape, strides, compact_strides(tuple(shape), itemsize), strict=True)
    return all(n == 1 or stride == compact for n, stride, compact in steps)


class StoredArray(LazyArray):
    """`strides` and `offset` are in bytes, and are checked against the payload here."""

    def __init__(
        self,
        payload: Payload,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> None:
        self.payload = payload
        self.offset = offset
        self.shape, self.dtype = tuple(shape), dtype
        numbers = (offset, *self.shape, *(strides or ()))
        if len(self.shape) > MAX_DIMENSIONS:
            raise payload.file.error(
                f"has a tensor of {len(self.shape)} dimensions; the limit is {MAX_DIMENSIONS}."
            )
        if not _are_sizes(numbers):
            raise payload.file.error("is damaged: a tensor has an impossible shape or layout.")
        if strides is None:
            strides = compact_strides(self.shape, dtype.itemsize)
        self.strides = tuple(strides)
        end = offset + _extent(self.shape, self.strides, dtype.itemsize)
        if end > payload.size and 0 not in self.shape:
            raise payload.file.error(
                f"is truncated or damaged: a tensor of shape {self.shape} needs {end} bytes, "
                f"but {payload.size} are stored."
            )

    @classmethod
    def at(
        cls, payload: Payload, dtype: Any, shape: Sequence[int], *, fortran: bool = False
    ) -> LazyArray:
        """A compact array that is the whole of `payload`."""
        array = cls(payload, dtype, shape[::-1] if fortran else shape)
        if array.nbytes != payload.size:
            raise payload.file.error(
                f"is damaged: {payload.size} bytes are stored for a {dtype} tensor of shape "
                f"{shape}."
            )
        return transposed(array) if fortran else array

    @property
    def row_major(self) -> bool:  # type: ignore[override]
        return _is_compact(self.shape, self.strides, self.dtype.itemsize)

    def payloads(self) -> Iterator[Payload]:
        yield self.payload

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        if out.size == 0:
            return
        size = self.dtype.itemsize
        strides = list(self.strides or [0])
        first = self.offset + start * strides[0]
        is_compact = self.strides == compact_strides(self.shape, size)
        if is_compact and out.dtype == self.dtype and out.flags.c_contiguous:
            return reader.read(self.payload, [first], out)

        # Seen in the file's order, the rows are one span, or one for each step of the outer axis.
        order = sorted(range(out.ndim), key=lambda axis: -strides[axis])
        out = out.transpose(order)
        strides = [strides[axis] for axis in order]
        span = _extent(out.shape[1:], strides[1:], size)
        if strides[0] > span:
            offsets = range(first, first + len(out) * strides[0], strides[0])
            strides[0] = span  # The gaps are not read.
        else:
            offsets = range(first, first + 1)
            span = _extent(out.shape, strides, size)

        same_bytes = out.dtype == self.dtype and _is_compact(out.shape, strides, size)
        if same_bytes and out.flags.c_contiguous:
            return reader.read(self.payload, offsets, out)
        buffer = reader.scratch("stored", [len(offsets) * span], np.uint8)
        reader.read(self.payload, offsets, buffer)
        return mover.copy(np.ndarray(out.shape, self.dtype, buffer, 0, strides), out)

    def take(self, index: NDArray[np.int64], out: NDArray[Any], reader: Reader) -> None:
        if not self.row_major:
            return super().take(index, out, reader)
        return reader.read_scattered(self.payload, self.offset + index * self.row_bytes, out)


def transposed(array: LazyArray) -> LazyArray:
    """An array straight from a container, with its axes reversed."""
    if isinstance(array, InMemory):
        return InMemory(array.array.T)
    assert isinstance(array, StoredArray)
    return StoredArray(
        array.payload, array.dtype, array.shape[::-1], array.strides[::-1], array.offset
    )


def bytes_of(payload: Payload) -> StoredArray:
    return StoredArray(payload, np.dtype(np.uint8), [payload.size])

"""Lazy arrays, whose values are fetched a range of rows at a time, and views of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint.io.reader import CHUNK_BYTES, Reader
from pyshard.checkpoint.io.source import Payload
from pyshard.errors import ArgumentError
from pyshard.partition import Partition, locate
from pyshard.resharding import mover

# Where each type begins to round to infinity.
_OVERFLOWS = {"float16": 65520.0, "bfloat16": 3.396e38, "float32": 3.4028235e38}

MAX_DIMENSIONS = 32


class LazyArray(ABC):
    """An array with a known shape and dtype, whose rows are read on demand."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # False if a range of rows is scattered over its file, as in a [D, n] shard.
    row_major = True

    @abstractmethod
    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        """Put rows from `start` on into `out`, which has any strides and may convert them.

        A scalar counts as one row.
        """

    def take(self, index: NDArray[np.int64], out: NDArray[Any], reader: Reader) -> None:
        """Put the rows of an ascending index into a contiguous `out` of the same dtype."""
        breaks = np.flatnonzero(np.diff(index) != 1) + 1
        for run in np.split(np.arange(len(index)), breaks):
            self.fill(int(index[run[0]]), out[run[0] : run[-1] + 1], reader)

    def payloads(self) -> Iterator[Payload]:
        """Yield the byte ranges of the source files that hold this array."""
        return iter(())

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def block_rows(self) -> int:
        """The number of rows that make about 4 MiB."""
        return max(1, CHUNK_BYTES // max(1, self.row_bytes))

    def chunks(self, *, scattered: bool = False) -> list[range]:
        """Split the rows into whole blocks, or into longer ranges if the rows are scattered."""
        if self.nbytes == 0:
            return []
        step = self.block_rows
        if scattered or not self.row_major:
            step *= 4
        return [range(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def chunk(self, rows: range, reader: Reader, slot: str, dtype: Any = None) -> NDArray[Any]:
        """Read these rows into one of the reader's buffers."""
        out = reader.scratch(slot, (len(rows), *self.shape[1:]), dtype or self.dtype)
        self.fill(rows.start, out, reader)
        return out

    def read(self, reader: Reader, out: NDArray[Any] | None = None) -> NDArray[Any]:
        out = np.empty(self.shape, self.dtype) if out is None else out
        target = out if self.shape else out[None]

        def fill_chunk(rows: range) -> None:
            self.fill(rows.start, target[rows.start : rows.stop], reader)

        reader.each(fill_chunk, self.chunks())
        return out

    def load(self) -> NDArray[Any]:
        """Read all of a small array, and check its checksums."""
        with Reader() as reader:
            return self.read(reader)


class InMemory(LazyArray):
    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.shape, self.dtype = array.shape, array.dtype

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        mover.copy(np.atleast_1d(self.array)[start : start + len(out)], out)

    def take(self, index: NDArray[np.int64], out: NDArray[Any], reader: Reader) -> None:
        mover.take(self.array, index, out)


def zeros(shape: tuple[int, ...], dtype: Any) -> LazyArray:
    return InMemory(np.broadcast_to(np.zeros((), dtype), shape))


class Joined(LazyArray):
    """The concatenation of shards along the first axis. Rows past `rows` are hidden padding."""

    def __init__(self, parts: Sequence[LazyArray], rows: int | None = None) -> None:
        self.parts = parts
        self.partition = Partition(part.rows for part in parts)
        self.shape = (self.partition.num_classes if rows is None else rows, *parts[0].shape[1:])
        self.dtype = parts[0].dtype
        self.row_major = all(part.row_major for part in parts)

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        for rank, first, stop, _, offset in locate(self.partition, start, start + len(out)):
            self.parts[rank].fill(first, out[offset : offset + stop - first], reader)

    def take(self, index: NDArray[np.int64], out: NDArray[Any], reader: Reader) -> None:
        low = 0
        while low < len(index):
            rank = self.partition.owner(index[low])
            classes = self.partition.range(rank)
            high = int(np.searchsorted(index, classes.stop))
            self.parts[rank].take(index[low:high] - classes.start, out[low:high], reader)
            low = high

    def payloads(self) -> Iterator[Payload]:
        return (payload for part in self.parts for payload in part.payloads())


class Slice(LazyArray):
    """A range of another array's rows."""

    def __init__(self, source: LazyArray, rows: range) -> None:
        self.source, self.first = source, rows.start
        self.shape, self.dtype = (len(rows), *source.shape[1:]), source.dtype
        self.row_major = source.row_major

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        self.source.fill(self.first + start, out, reader)


class Converted(LazyArray):
    """Another array in another float type, and perhaps multiplied by a factor."""

    def __init__(self, source: LazyArray, dtype: np.dtype[Any], factor: float = 1.0) -> None:
        self.source, self.factor = source, factor
        self.shape, self.dtype, self.row_major = source.shape, dtype, source.row_major

    def payloads(self) -> Iterator[Payload]:
        return self.source.payloads()

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        narrows = self.dtype != self.source.dtype and (
            self.dtype == np.float16 or self.source.dtype == np.float64
        )
        if self.factor == 1 and not narrows:
            return self.source.fill(start, out, reader)
        wide = np.float64 if self.source.dtype == np.float64 else np.float32
        values = self.source.chunk(range(start, start + len(out)), reader, "scaled", wide)
        if self.factor != 1:
            values *= self.factor
        _require_in_range(values, self.dtype)
        return mover.copy(values, out)


def _require_in_range(values: NDArray[Any], dtype: np.dtype[Any]) -> None:
    limit = _OVERFLOWS.get(dtype.name, math.inf)
    if -limit < values.min(initial=0) <= values.max(initial=0) < limit:
        return
    too_large = values[np.isfinite(values) & (abs(values) >= limit)]
    if len(too_large):
        raise ArgumentError(
            f"{too_large[0]:g} would become infinite in {dtype}. Pass a wider dtype (--dtype)."
        )


class Columns:
    """Marks an `[n, D]` array that a container should write as `[D, n]`."""

    def __init__(self, source: LazyArray) -> None:
        self.source = source
        self.shape, self.dtype, self.nbytes = source.shape[::-1], source.dtype, source.nbytes


Writable = LazyArray | Columns


@lru_cache(1024)
def compact_strides(shape: tuple[int, ...], itemsize: int = 1) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) * itemsize for i in range(len(shape)))


def _are_sizes(numbers: Sequence[Any]) -> bool:
    for number in numbers:  # noqa: SIM110  A generator would double the time, for every tensor.
        if type(number) is not int or not 0 <= number < 2**63:
            return False
    return True


def _extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    if len(shape) != len(strides):
        raise ValueError("a tensor's shape and strides differ in length")
    return itemsize + sum(map(mul, shape, strides)) - sum(strides)


def _is_compact(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    steps = zip(shape, strides, compact_strides(tuple(shape), itemsize), strict=True)
    return all(n == 1 or stride == compact for n, stride, compact in steps)


class StoredArray(LazyArray):
    """A strided array inside a file. `strides` and `offset` are in bytes."""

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
        """Describe a compact array that fills the whole of `payload`."""
        array = cls(payload, dtype, shape[::-1] if fortran else shape)
        if array.nbytes != payload.size:
            raise payload.file.error(
                f"is damaged: {payload.size} bytes are stored for a {dtype} tensor of shape "
                f"{shape}."
            )
        return reversed_axes(array) if fortran else array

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


def reversed_axes(array: LazyArray) -> LazyArray:
    """Transpose an array that comes straight from a container, by swapping its strides."""
    if isinstance(array, InMemory):
        return InMemory(array.array.T)
    assert isinstance(array, StoredArray)
    return StoredArray(
        array.payload, array.dtype, array.shape[::-1], array.strides[::-1], array.offset
    )


def bytes_of(payload: Payload) -> StoredArray:
    return StoredArray(payload, np.dtype(np.uint8), [payload.size])


class _View(LazyArray):
    def __init__(self, source: LazyArray, shape: tuple[int, ...]) -> None:
        self.source = source
        self.shape, self.dtype, self.row_major = shape, source.dtype, source.row_major

    def payloads(self) -> Iterator[Payload]:
        return self.source.payloads()

    def _source_rows(self, rows: range, reader: Reader) -> NDArray[Any]:
        """Read rows into new memory. A view of a view would ask for one buffer twice."""
        values = np.empty((len(rows), *self.source.shape[1:]), self.dtype)
        self.source.fill(rows.start, values, reader)
        return values


class _Reshaped(_View):
    def __init__(self, source: LazyArray, shape: tuple[int, ...], first: int) -> None:
        super().__init__(source, shape)
        self.first = first

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        width = math.prod(self.source.shape[1:])
        first = self.first + start * math.prod(self.shape[1:])
        rows = range(first // width, -(-(first + out.size) // width))
        values = self._source_rows(rows, reader).reshape(-1)
        mover.copy(values[first % width :][: out.size].reshape(out.shape), out)


class _Transposed(_View):
    """A transposed matrix. One pass over the source is quicker than a read for each column."""

    def __init__(self, source: LazyArray) -> None:
        super().__init__(source, source.shape[::-1])
        self.row_major = False

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        for rows in self.source.chunks():
            columns = self._source_rows(rows, reader)[:, start : start + len(out)]
            mover.copy(columns.T, out[:, rows.start : rows.stop])


class Repeated(_View):
    """A vector that repeats the source's one value."""

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        out[...] = self._source_rows(range(1), reader).item()


def reshaped(source: LazyArray, shape: tuple[int, ...], first: int = 0) -> LazyArray:
    """View the source's values in another shape, in C order, from element `first` on."""
    if (shape, first) == (source.shape, 0):
        return source
    if isinstance(source, StoredArray) and source.row_major:
        offset = source.offset + first * source.dtype.itemsize
        return StoredArray(source.payload, source.dtype, shape, offset=offset)
    return _Reshaped(source, shape, first)


def flattened(source: LazyArray) -> LazyArray:
    return reshaped(source, (math.prod(source.shape),))


def transposed(matrix: LazyArray) -> LazyArray:
    return InMemory(matrix.array.T) if isinstance(matrix, InMemory) else _Transposed(matrix)

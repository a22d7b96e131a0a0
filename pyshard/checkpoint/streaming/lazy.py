"""Arrays whose values are fetched a range of rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint.streaming.reader import CHUNK_BYTES, Reader
from pyshard.checkpoint.streaming.source import Payload
from pyshard.errors import ArgumentError
from pyshard.partition import Partition, locate
from pyshard.resharding import mover

# Where each type begins to round to infinity.
_OVERFLOWS = {"float16": 65520.0, "bfloat16": 3.396e38, "float32": 3.4028235e38}


class LazyArray(ABC):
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
        """The ranges of source files that hold this array."""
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
        """How many rows make about 4 MiB."""
        return max(1, CHUNK_BYTES // max(1, self.row_bytes))

    def chunks(self, *, scattered: bool = False) -> list[range]:
        """Ranges of whole blocks. Scattered rows take longer ones, so that spans are long."""
        if self.nbytes == 0:
            return []
        step = self.block_rows
        if scattered or not self.row_major:
            step *= 4
        return [range(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def chunk(self, rows: range, reader: Reader, slot: str, dtype: Any = None) -> NDArray[Any]:
        """These rows, in one of the reader's buffers."""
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
        """All of a small array, checked."""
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
    """Shards as the one array that they make. Rows past `rows` are padding, and are hidden."""

    def __init__(self, parts: Sequence[LazyArray], rows: int | None = None) -> None:
        self.parts = parts
        self.partition = Partition(part.rows for part in parts)
        self.shape = (self.partition.num_classes if rows is None else rows, *parts[0].shape[1:])
        self.dtype = parts[0].dtype
        self.row_major = all(part.row_major for part in parts)

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        for run in locate(self.partition, start, start + len(out)):
            target = out[run.offset : run.offset + run.stop - run.start]
            self.parts[run.source].fill(run.start, target, reader)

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
    """In a tree to be written: `[D, n]`, from a lazy array that is `[n, D]`."""

    def __init__(self, source: LazyArray) -> None:
        self.source = source
        self.shape, self.dtype, self.nbytes = source.shape[::-1], source.dtype, source.nbytes


Writable = LazyArray | Columns

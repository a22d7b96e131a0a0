"""A lazy array's values in another arrangement."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint.streaming.lazy import InMemory, LazyArray
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.source import Payload
from pyshard.checkpoint.streaming.stored import StoredArray
from pyshard.resharding import mover


class _View(LazyArray):
    def __init__(self, source: LazyArray, shape: tuple[int, ...]) -> None:
        self.source = source
        self.shape, self.dtype, self.row_major = shape, source.dtype, source.row_major

    def payloads(self) -> Iterator[Payload]:
        return self.source.payloads()

    def _source_rows(self, rows: range, reader: Reader) -> NDArray[Any]:
        """Not in one of the reader's buffers, which a view of a view would ask for twice."""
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
    """Any range of rows takes a pass over the source, which beats a short read for each column."""

    def __init__(self, source: LazyArray) -> None:
        super().__init__(source, source.shape[::-1])
        self.row_major = False

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        for rows in self.source.chunks():
            columns = self._source_rows(rows, reader)[:, start : start + len(out)]
            mover.copy(columns.T, out[:, rows.start : rows.stop])


class Repeated(_View):
    """A vector, from a source that has one value."""

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        out[...] = self._source_rows(range(1), reader).item()


def reshaped(source: LazyArray, shape: tuple[int, ...], first: int = 0) -> LazyArray:
    """The source's values in C order, from number `first` on."""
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

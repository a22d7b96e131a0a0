"""Where each image of a RecordIO file is: from its `.idx`, or else from a pass over it."""

import warnings
from array import array
from bisect import bisect_left
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard.data.recordio import BadRecordError, Record, RecordFile, TruncatedError
from pyshard.errors import DataError, storage_errors

Numbers = NDArray[np.int64]
# An index that is another file's is found out at once, and not hours into an epoch.
_SPOT_CHECKS = 64


class Index(NamedTuple):
    """Of the images, in ascending order of their keys."""

    offsets: Numbers
    # A range, if they have no gaps.
    keys: Numbers | range


def damage(file: RecordFile, key: int, offset: int, error: BadRecordError) -> DataError:
    problem = f"{file.path}: record {key}, at byte {offset:,}, {error}."
    if isinstance(error, TruncatedError):
        return DataError(
            f"{problem} The file is truncated, or its index is another's. Copy both again."
        )
    return DataError(f"{problem} The file is damaged, or its index is stale. {_rebuild(file)}")


def _rebuild(file: RecordFile) -> str:
    return f"Without {file.path.with_suffix('.idx').name}, the records are found by a pass over it."


def _table(path: Path) -> Numbers:
    """A row for each line: its key, and its offset."""
    try:
        with storage_errors("read", path), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # That it is empty, which is said below.
            table: Numbers = np.loadtxt(path, np.int64, ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise DataError(f"{path} is not an index of keys and offsets: {error!s:.200}") from None
    if table.size == 0 or table.shape[1] != 2 or table[:, 1].min() < 0:
        raise DataError(f"{path} is not an index: it needs lines of a key and an offset.")
    return table


def _sorted(path: Path) -> Index:
    """In as little memory as it can: this sets the peak."""
    table = _table(path)
    offsets = table[:, 1][np.argsort(table[:, 0], kind="stable")]
    keys = table[:, 0].copy()
    del table
    keys.sort()
    if len(repeated := np.flatnonzero(keys[1:] == keys[:-1])):
        raise DataError(f"{path} has the key {keys[repeated[0]]} twice. It is from two files.")
    return Index(offsets, _compact(keys))


def _compact(keys: Numbers) -> Numbers | range:
    first, last = int(keys[0]), int(keys[-1])
    return range(first, last + 1) if last - first + 1 == len(keys) else keys


def _record(file: RecordFile, index: Index, position: Any) -> Record:
    offset = int(index.offsets[position])
    try:
        return file.record(offset)
    except BadRecordError as error:
        raise damage(file, int(index.keys[position]), offset, error) from None


def _require_agreement(file: RecordFile, index: Index, path: Path) -> None:
    inside = index.offsets < file.size
    # The last that begins inside a truncated file is usually the one that was cut.
    last = int(np.argmax(index.offsets == index.offsets.max(initial=0, where=inside)))
    _record(file, index, last)
    _record(file, index, np.argmin(inside))
    for position in np.linspace(0, len(inside) - 1, _SPOT_CHECKS, dtype=np.int64):
        _record(file, index, position)
    _, end = file.joined(int(index.offsets[last]))
    if end < file.size:
        raise DataError(
            f"{path} is stale or incomplete: its last record, {index.keys[last]}, ends at byte "
            f"{end:,}, but {file.path.name} has {file.size:,}. {_rebuild(file)}"
        )


def read(file: RecordFile, path: Path) -> Index:
    """Only a few records are looked at."""
    index = _sorted(path)
    _require_agreement(file, index, path)

    def is_marker(position: int) -> bool:
        return _record(file, index, position).is_marker

    # The header says where the images end, but in float32, which is inexact from 2**24 on.
    start, stop = int(is_marker(0)), len(index.offsets)
    if is_marker(stop - 1):
        stop = bisect_left(range(stop), True, start, key=is_marker)
    return Index(index.offsets[start:stop], index.keys[start:stop])


def scan(file: RecordFile) -> Index:
    """A record's `id` is known to be its key only in files with insightface's header."""
    offsets, ids, has_header = array("q"), array("Q"), False
    for offset, record in file.walk():
        if record.is_marker:
            has_header = True
        else:
            offsets.append(offset)
            ids.append(record.id)
    found = np.array(offsets, np.int64)
    if not has_header or not offsets:
        return Index(found, range(len(found)))
    keys = np.array(ids).astype(np.int64)
    order = np.argsort(keys, kind="stable")
    return Index(found[order], keys[order])

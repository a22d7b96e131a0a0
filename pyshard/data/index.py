"""Finds each image of a RecordIO file: from its `.idx`, or else by a pass over the file."""

import warnings
from array import array
from itertools import chain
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
    """The offsets and the keys of the images, in ascending order of the keys."""

    offsets: Numbers
    # A range, if they have no gaps.
    keys: Numbers | range
    # Whether an index or a header has shown that no image is missing at the end of the file.
    is_confirmed: bool = True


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
    """Read an `.idx` file as a row of key and offset for each line."""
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
    """Read and sort an index. This sets the peak of memory, so it keeps few copies."""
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


def _spread(start: int, stop: int) -> list[int]:
    """Choose positions for spot checks, the first and the last among them."""
    return list(map(int, np.linspace(start, stop - 1, min(_SPOT_CHECKS, stop - start))))


def _require_records(file: RecordFile, index: Index) -> None:
    """Check that the file has records where the index says."""
    inside = index.offsets < file.size
    # The last that begins inside a truncated file is usually the one that was cut.
    last = np.argmax(index.offsets == index.offsets.max(initial=0, where=inside))
    for position in (last, np.argmin(inside), *_spread(0, len(inside))):
        _record(file, index, position)


def _require_all_listed(file: RecordFile, index: Index, path: Path, has_header: bool) -> None:
    """Check that each listed record ends where the next one begins.

    A few are enough where a lost line would have left a gap in the keys or at an end of the file.
    """
    starts = np.sort(index.offsets)
    if len(repeated := np.flatnonzero(starts[1:] == starts[:-1])):
        raise DataError(f"{path} lists byte {starts[repeated[0]]:,} twice. {_rebuild(file)}")
    is_in_order = isinstance(index.keys, range) and np.array_equal(starts, index.offsets)
    checked = _spread(0, len(starts)) if has_header or is_in_order else range(len(starts))
    for position in chain([-1], checked):
        try:
            end = 0 if position < 0 else file.end(starts.item(position))
        except BadRecordError as error:
            key = index.keys[int(np.argmax(index.offsets == starts[position]))]
            raise damage(file, int(key), starts.item(position), error) from None
        following = starts.item(position + 1) if position + 1 < len(starts) else file.size
        if end < following:
            raise DataError(
                f"{path} is stale or incomplete: it lists no record from byte {end:,} to "
                f"{following:,} of {file.path.name}. {_rebuild(file)}"
            )


def _header(file: RecordFile, index: Index) -> Record | None:
    """Return insightface's header, if key 0 is one."""
    first = _record(file, index, 0)
    return first if index.keys[0] == 0 and first.is_marker else None


def _images_by_header(file: RecordFile, index: Index, header: Record) -> Index:
    """Return the keys from 1 to the header's end of the images, once the records bear that out."""
    count = len(index.offsets)
    claim = f"Record 0 of {file.path} is a header, by which the images end before key "
    claim += f"{header.label:,.0f}"
    if not (header.label.is_integer() and 1 <= header.label < 2**32):
        raise DataError(f"{claim}, which is impossible. If it is an empty image, remove it.")
    # The number is a float32, so from 2**24 on it stands for several keys.
    stated, step = int(header.label), int(np.spacing(np.float32(header.label)))
    ends = [key for key in range(stated - step, stated + step + 1) if np.float32(key) == stated]
    missing = count
    if not isinstance(index.keys, range):
        missing = int(np.argmax(index.keys != np.arange(count)))
    if missing < max(count, ends[0]):
        raise DataError(
            f"{claim}, but record {missing:,} is missing. The file or its index is incomplete. "
            "Copy both again."
        )
    boundaries = (end for end in ends if end == count or _record(file, index, end).is_marker)
    stop = next(boundaries, stated)
    if stop > 1 and _record(file, index, stop - 1).is_marker:
        raise DataError(f"{claim}, but record {stop - 1:,} has no image. Pack the set again.")
    for key in _spread(stop, count):
        if not _record(file, index, key).is_marker:
            raise DataError(
                f"{claim}, but record {key:,} is an image. Pack the set again, with all its images."
            )
    return Index(index.offsets[1:stop], range(1, stop))


def _without_header(file: RecordFile, key: int) -> DataError:
    return DataError(
        f"{file.path}: record {key} has labels and no image, and there is no header at key 0. "
        "Copy the set again if it had a header, or else pack it again without the empty image."
    )


def read(file: RecordFile, path: Path) -> Index:
    """Read the index at `path`, and check it against the file."""
    index = _sorted(path)
    _require_records(file, index)
    header = _header(file, index)
    images = index if header is None else _images_by_header(file, index, header)
    _require_all_listed(file, index, path, has_header=header is not None)
    if header is None and _record(file, index, -1).is_marker:
        raise _without_header(file, int(index.keys[-1]))
    return images


def scan(file: RecordFile) -> Index:
    """Find the images by a pass over the file. Only with a header is a record's `id` its key."""
    offsets, ids, first_marker = array("q"), array("Q"), None
    for offset, record in file.walk():
        if record.is_marker and first_marker is None:
            first_marker = len(offsets)
        offsets.append(offset)
        ids.append(record.id)
    found, keys = np.array(offsets, np.int64), np.array(ids).astype(np.int64)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    repeated = np.flatnonzero(keys[1:] == keys[:-1])
    # Some writers give every image the same id, and so record none.
    if len(repeated) and (keys[0] != keys[-1] or first_marker is not None):
        first, second = found[order[repeated[0] :][:2]]
        raise DataError(
            f"{file.path} has the id {keys[repeated[0]]} twice, at bytes {first:,} and {second:,}. "
            "If sets were joined, different people share a label: pack them again as one set. If "
            f"it is one set, put its {file.path.with_suffix('.idx').name} beside it."
        )
    if first_marker is None:
        return Index(found, range(len(found)), is_confirmed=False)
    index = Index(found[order], _compact(keys))
    if (header := _header(file, index)) is None:
        raise _without_header(file, first_marker)
    return _images_by_header(file, index, header)

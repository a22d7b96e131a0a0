"""The lists that people type to remap classes, or save from a spreadsheet."""

import codecs
import csv
import io
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint import containers
from pyshard.checkpoint.opened import Checkpoint
from pyshard.checkpoint.operations.convert import filling, require_apart
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.sink import Meter
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import ArgumentError, storage_errors
from pyshard.storage.local.staging import Staging

Row = tuple[int, list[str]]


def _rows(path: Path, columns: int) -> list[Row]:
    """Each line that is not blank: its number, and its cells without stray spaces or quotes."""
    with storage_errors("read", path):
        data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise ArgumentError(f"{path}, line {number}, is not UTF-8. Save it as UTF-8.") from None
    rows = []
    # macOS spells accents in file names with separate marks, and lists are often made from those.
    for number, line in enumerate(io.StringIO(unicodedata.normalize("NFC", text), None), 1):
        line = line.replace("\ufeff", "").strip()
        if columns > 1:
            delimiter = next((mark for mark in "\t,;" if mark in line), " ")
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        else:  # A name may hold commas. A spreadsheet quotes it then, and pads short rows.
            line = line.rstrip(",;\t ")
            is_quoted = len(line) > 1 and line[0] == line[-1] == '"'
            cells = [line[1:-1].replace('""', '"') if is_quoted else line]
        cells = [cell.strip() for cell in cells if cell.strip()]
        if cells and len(cells) != columns:
            raise ArgumentError(f"{path}, line {number}, has {len(cells)} columns, not {columns}.")
        if cells:
            rows.append((number, cells))
    return rows


def _unique(rows: list[Row], path: Path) -> dict[str, int]:
    """The position of each row by its first cell."""
    positions: dict[str, int] = {}
    for position, (number, (name, *_)) in enumerate(rows):
        if positions.setdefault(name, position) != position:
            first = rows[positions[name]][0]
            raise ArgumentError(f"{path}, line {number}, repeats {name!r} from line {first}.")
    return positions


def _require_count(found: int, path: Path, num_classes: int) -> None:
    if found != num_classes:
        raise ArgumentError(
            f"{path} has {found} entries, but the checkpoint has {num_classes} classes."
        )


def _integer(row: Row, path: Path, low: int, high: int) -> int:
    number, (text,) = row
    if not (text.removeprefix("-").isdecimal() and len(text) < 20 and low <= int(text) < high):
        raise ArgumentError(
            f"{path}, line {number}: {text!r} is not an integer from {low} to {high - 1}."
        )
    return int(text)


def read_mapping(path: Path, num_classes: int) -> NDArray[np.int64]:
    """A line for each old class, with its new class or -1."""
    rows = _rows(path, 1)
    _require_count(len(rows), path, num_classes)
    return np.array([_integer(row, path, -1, 2**32) for row in rows], np.int64)


def read_selection(path: Path, num_classes: int, keep: bool) -> NDArray[np.int64]:
    """The mapping from a list of the classes to keep, in their new order, or of those to drop."""
    rows = [(row[0], [str(_integer(row, path, 0, num_classes))]) for row in _rows(path, 1)]
    listed = np.array([int(name) for name in _unique(rows, path)], np.int64)
    kept = listed if keep else np.setdiff1d(np.arange(num_classes), listed)
    mapping = np.full(num_classes, -1, np.int64)
    mapping[kept] = np.arange(len(kept))
    return mapping


def match_names(
    old: Path, new: Path, joins: Path | None, num_classes: int
) -> tuple[NDArray[np.int64], int]:
    """The mapping between two lists of identities, and the new count. `joins` has old, new rows."""
    before, after = (_unique(_rows(path, 1), path) for path in (old, new))
    _require_count(len(before), old, num_classes)
    mapping = np.array([after.get(name, -1) for name in before], np.int64)
    if joins:
        duplicates = _unique(rows := _rows(joins, 2), joins)
        for number, (duplicate, name) in rows:
            for wanted, names, path in ((duplicate, before, old), (name, after, new)):
                if wanted not in names:
                    raise ArgumentError(f"{joins}, line {number}: {wanted!r} is not in {path}.")
            if name != duplicate and name in duplicates and rows[duplicates[name]][1][1] != name:
                raise ArgumentError(
                    f"{joins}, line {number}: {name!r} is itself joined to another. Name that one."
                )
            mapping[before[duplicate]] = after[name]
    if mapping.max() < 0:
        raise ArgumentError(f"No name in {new} is in {old}, so nothing would be kept.")
    return mapping, len(after)


def read_centres(path: Path) -> NDArray[Any]:
    file = SourceFile(path)
    if not isinstance(array := containers.load(file), LazyArray):
        raise file.error("must hold one array, with a row for each new class.")
    return array.load()


@contextmanager
def writing_label_map(
    mapping: NDArray[np.int64], path: Path | None, output: Path, source: Checkpoint, overwrite: bool
) -> Iterator[None]:
    """Checks `path` first, and writes it, as `read_mapping` reads it, once `output` is there."""
    if path is None:
        yield
        return
    require_apart(path, [source._contents], is_folder=False)
    if path.resolve().is_relative_to(output.resolve()) and path.suffix not in (".txt", ".csv"):
        raise ArgumentError(f"{path} could replace part of the new checkpoint. Name a .txt file.")
    if not next(parent for parent in path.resolve().parents if parent.exists()).is_dir():
        raise ArgumentError(f"{path} cannot be written: part of it is a file, not a folder.")
    staging = Staging(path, overwrite).checked()
    yield
    with filling(staging, Meter(None)) as sink:
        sink.write(
            staging.destination.name, "".join(f"{new}\n" for new in mapping.tolist()).encode()
        )

"""The lists that people type to remap classes, or save from a spreadsheet."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint import containers
from pyshard.checkpoint.opened import Opened
from pyshard.checkpoint.operations.publish import require_apart
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import ArgumentError
from pyshard.storage.paths import locate_path
from pyshard.storage.text import Undecodable, decode, write_text


class Row(NamedTuple):
    line: int
    cells: list[str]


def _text(path: Path) -> str:
    try:
        text = decode(locate_path(path, "A list").read_bytes())
    except Undecodable as error:
        raise ArgumentError(f"{path}, line {error.line}, is not UTF-8. Save it as UTF-8.") from None
    # macOS spells accents in file names with separate marks, and lists are often made from those.
    return unicodedata.normalize("NFC", text)


def _cells(line: str, columns: int) -> list[str]:
    if columns > 1:
        delimiter = next((mark for mark in "\t,;" if mark in line), " ")
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    # A name may hold commas. A spreadsheet quotes it then, and pads short rows.
    line = line.rstrip(",;\t ")
    is_quoted = len(line) > 1 and line[0] == line[-1] == '"'
    return [line[1:-1].replace('""', '"') if is_quoted else line]


def _rows(path: Path, columns: int) -> list[Row]:
    """Each line that is not blank, with no stray spaces or quotes in its cells."""
    rows = []
    for number, line in enumerate(io.StringIO(_text(path), newline=None), 1):
        line = line.replace("\ufeff", "").strip()  # Files that were joined have several.
        cells = [cell.strip() for cell in _cells(line, columns) if cell.strip()]
        if not cells:
            continue
        if len(cells) != columns:
            raise ArgumentError(f"{path}, line {number}, has {len(cells)} columns, not {columns}.")
        rows.append(Row(number, cells))
    return rows


def _unique(rows: list[Row], path: Path) -> dict[str, int]:
    """The position of each row by its first cell."""
    positions: dict[str, int] = {}
    for position, (number, (name, *_)) in enumerate(rows):
        if positions.setdefault(name, position) != position:
            first = rows[positions[name]].line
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
    rows = [Row(row.line, [str(_integer(row, path, 0, num_classes))]) for row in _rows(path, 1)]
    listed = np.array([int(name) for name in _unique(rows, path)], np.int64)
    kept = listed if keep else np.setdiff1d(np.arange(num_classes), listed)
    mapping = np.full(num_classes, -1, np.int64)
    mapping[kept] = np.arange(len(kept))
    return mapping


def match_names(
    old: Path, new: Path, joins: Path | None, num_classes: int
) -> tuple[NDArray[np.int64], int]:
    """The mapping between two lists of identities, and the new count. `joins` has old, new rows."""
    before = _unique(_rows(old, 1), old)
    after = _unique(_rows(new, 1), new)
    _require_count(len(before), old, num_classes)
    mapping = np.array([after.get(name, -1) for name in before], np.int64)
    if joins:
        rows = _rows(joins, 2)
        _unique(rows, joins)
        joined_to = {duplicate: name for _, (duplicate, name) in rows}
        for number, (duplicate, name) in rows:
            if duplicate not in before:
                raise ArgumentError(f"{joins}, line {number}: {duplicate!r} is not in {old}.")
            if name not in after:
                raise ArgumentError(f"{joins}, line {number}: {name!r} is not in {new}.")
            if joined_to.get(name, name) != name:
                raise ArgumentError(
                    f"{joins}, line {number}: {name!r} is itself joined to another. Name that one."
                )
            mapping[before[duplicate]] = after[name]
    if mapping.max() < 0:
        raise ArgumentError(f"No name in {new} is in {old}, so nothing would be kept.")
    return mapping, len(after)


def read_centres(path: Path) -> NDArray[Any]:
    file = SourceFile(locate_path(path, "new_centres"))
    array = containers.load(file)
    if not isinstance(array, LazyArray):
        raise file.error("must hold one array, with a row for each new class.")
    return array.load()


@contextmanager
def writing_label_map(
    mapping: NDArray[np.int64], path: Path | None, output: Path, source: Opened, overwrite: bool
) -> Iterator[None]:
    """Checks `path` first, and writes it, as `read_mapping` reads it, once `output` is there."""
    if path is None:
        yield
        return
    destination = locate_path(path, "label_map")
    require_apart(destination, [source.reading], is_folder=False)
    if path.resolve().is_relative_to(output.resolve()) and path.suffix not in (".txt", ".csv"):
        raise ArgumentError(f"{path} could replace part of the new checkpoint. Name a .txt file.")
    if not next(parent for parent in path.resolve().parents if parent.exists()).is_dir():
        raise ArgumentError(f"{path} cannot be written: part of it is a file, not a folder.")
    staging = destination.stage_file(overwrite=overwrite)
    staging.check()
    yield
    write_text(staging, "".join(f"{new}\n" for new in mapping.tolist()))

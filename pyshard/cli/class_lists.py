"""The files of the remap command that hold numbers: classes, centres and the label map."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint import containers
from pyshard.checkpoint.opened import Opened
from pyshard.checkpoint.operations.publish import require_apart
from pyshard.checkpoint.operations.remap import MAX_ADDED
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.cli.lists import titles
from pyshard.cli.lists.entries import Entries, read_entries, shown, unquoted
from pyshard.errors import ArgumentError, warn
from pyshard.storage.paths import locate
from pyshard.storage.store import Location
from pyshard.storage.text import write_text

# Not 1.000, which may be a thousand.
_WHOLE = re.compile(r"([-+]?\d{1,19})(?:\.(?!000$)0*)?")
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d{1,30}))?[eE]\+?(\d{1,2})")
_GROUPED = re.compile(r"\d{1,3}(?:[.,'\s]\d{3})+")


def _integer(text: str) -> int | None:
    """As people, spreadsheets and `numpy.savetxt` write one, unless digits may have been lost."""
    if text.isdecimal() and len(text) < 20:
        return int(text)
    text = unquoted(text).replace("\N{MINUS SIGN}", "-")
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if (parts := _SCIENTIFIC.fullmatch(text)) and len(parts[1] or "") >= int(parts[2]):
        value = Decimal(text.replace(",", "."))
        return int(value) if value == int(value) else None
    return None


def _remedy(text: str, is_first: bool) -> str:
    """For a line that is not an integer."""
    if _SCIENTIFIC.fullmatch(text):
        return "A spreadsheet has rounded it. Save the column as text, with all its digits."
    if _GROUPED.fullmatch(text):
        return "Write one number on each line, with no separator between thousands."
    if is_first and not re.search(r"^\d|\d$", text):
        return "If it is a title, remove it. Names go in --old-names and --new-names."
    if re.search(r"[\s,;|]", text):
        return "Write one number on each line, with no other column."
    return "Write one class number on each line."


def _read_integers(path: Location, num_classes: int) -> tuple[Entries, list[int | None]]:
    entries = read_entries(path, num_classes)
    top = entries.texts[: titles.MAX_LINES + 1]
    above = next((i for i, text in enumerate(top) if _integer(text) is not None), len(top))
    if not titles.are_titles(top, above):
        above = titles.header_length(top[:above])
    entries = entries.after(above)
    return entries, list(map(_integer, entries.texts))


def _within(entries: Entries, values: list[int | None], low: int, high: int) -> NDArray[np.int64]:
    for position, value in enumerate(values):
        if value is not None and low <= value < high:
            continue
        text = unquoted(entries.texts[position])
        if value is None:
            remedy = _remedy(text, is_first=position == 0)
        elif value < low:
            remedy = "Classes count from 0."
        elif low < 0:
            remedy = f"One remap adds at most {MAX_ADDED:,} classes, so correct the number."
        else:
            remedy = f"The checkpoint has {high} classes, which count from 0."
        raise ArgumentError(
            f"{entries.place(position)}: {shown(text)} is not an integer from {low} to "
            f"{high - 1}. {remedy}"
        )
    return np.array(values, np.int64)


def read_mapping(path: Location, num_classes: int) -> NDArray[np.int64]:
    """A line for each old class, with its new class or -1."""
    entries, values = _read_integers(path, num_classes)
    mapping = _within(entries, values, -1, num_classes + MAX_ADDED)
    entries.require_count(num_classes)
    if mapping.max() < 0:
        raise ArgumentError(f"{path} has -1 on every line, so nothing would be kept.")
    return mapping


def read_selection(path: Location, num_classes: int, keep: bool) -> NDArray[np.int64]:
    """The mapping from a list of the classes to keep, in their new order, or of those to drop."""
    entries, values = _read_integers(path, num_classes)
    listed = _within(entries, values, 0, num_classes)
    is_listed = np.zeros(num_classes, bool)
    is_listed[listed] = True
    if is_listed.sum() < len(listed):
        entries.positions([str(value) for value in values])  # Raises, and names the lines.
    kept = listed if keep else np.flatnonzero(~is_listed)
    if len(kept) == 0:
        found = "no class" if keep else "every class"
        raise ArgumentError(f"{path} lists {found}, so nothing would be kept.")
    if len(listed) == 0:
        warn(f"{path} lists no class, so none is dropped.")
    mapping = np.full(num_classes, -1, np.int64)
    mapping[kept] = np.arange(len(kept))
    return mapping


def read_centres(path: Location) -> NDArray[Any]:
    file = SourceFile(path)
    array = containers.load(file)
    if not isinstance(array, LazyArray):
        raise file.error("must hold one array, with a row for each new class.")
    return array.load()


@contextmanager
def writing_label_map(
    mapping: NDArray[np.int64], path: Path | None, output: Location, source: Opened, overwrite: bool
) -> Iterator[None]:
    """Checks `path` first, and writes it, as `read_mapping` reads it, once `output` is there."""
    if path is None:
        yield
        return
    destination = locate(path, "label_map")
    require_apart(destination, [source.reading], is_folder=False)
    if destination.resolved().is_within(output.resolved()) and path.suffix not in (".txt", ".csv"):
        raise ArgumentError(f"{path} could replace part of the new checkpoint. Name a .txt file.")
    if not next(parent for parent in path.resolve().parents if parent.exists()).is_dir():
        raise ArgumentError(f"{path} cannot be written: part of it is a file, not a folder.")
    staging = destination.stage_file(overwrite=overwrite)
    staging.check()
    yield
    write_text(staging, "".join(f"{new}\n" for new in mapping.tolist()))

"""Read a mapping of classes from a list of class numbers."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyshard.data import joins
from pyshard.data.lists import MAPPING_WORDS, SEPARATORS, Rows, read_rows, whole_number, words
from pyshard.errors import ArgumentError, warn
from pyshard.storage.store import Location

# The first columns of suspects.csv.
SUSPECTS = ("record", "label", "nearest")
# A separator, or a space that is not the one in a spreadsheet's "1 200;".
_CELL_END = re.compile(rf"[{SEPARATORS}]| (?!\d{{3}}(?: \d{{3}})*[{SEPARATORS}])")


def _read_integers(all_rows: Rows, skip_lines: int, valid: range) -> tuple[Rows, NDArray[np.int64]]:
    rows = all_rows.body(MAPPING_WORDS, skip_lines)
    # Two lists that were joined have a header below numbers, and those are no title.
    for row, text in enumerate(all_rows.texts[: len(all_rows) - len(rows)]):
        if all_rows.lines[row] > skip_lines and whole_number(text.strip(" \t,;")) is not None:
            raise all_rows.error(row, "stands above the header. Remove one of the two.")
    values = list(map(whole_number, rows.whole()))
    for row, value in enumerate(values):
        if value is None or value not in valid:
            remedy = "Write one class on each line, with all its digits and no other column."
            if row == 0 and value is None:
                remedy += f" If this is a title, pass --skip-lines {rows.lines[0]}."
            raise rows.error(row, f"is not an integer from {valid[0]} to {valid[-1]}. {remedy}")
    return rows, np.array(values, np.int64)


def read_mapping(
    path: Location,
    num_classes: int,
    max_added: int,
    skip_lines: int = 0,
    *,
    names: Sequence[str] = (),
) -> NDArray[np.int64]:
    """Read a line for each old class, with its new class or -1. An audit's duplicates do too."""
    if joins.is_from_an_audit(rows := read_rows(path)):
        return joins.joining_mapping(joins.read_groups(rows, num_classes, names))
    _, mapping = _read_integers(rows, skip_lines, range(-1, num_classes + max_added))
    if len(mapping) != num_classes:
        raise ArgumentError(
            f"{path} has {len(mapping)} entries, but there are {num_classes} classes. It "
            "needs a line for each class, in their order."
        )
    if mapping.max() < 0:
        raise ArgumentError(f"{path} has -1 on every line, so nothing would be kept.")
    return mapping


def read_selection(
    path: Location, num_classes: int, keep: bool, skip_lines: int = 0
) -> NDArray[np.int64]:
    """Read the classes to keep, in their new order, or those to drop, as a mapping."""
    rows, listed = _read_integers(read_rows(path), skip_lines, range(num_classes))
    is_listed = np.zeros(num_classes, bool)
    is_listed[listed] = True
    if is_listed.sum() < len(listed):
        rows.positions(list(map(str, listed)))  # Raises, and names the lines.
    kept = listed if keep else np.flatnonzero(~is_listed)
    if len(kept) == 0:
        found = "no class" if keep else "every class"
        raise ArgumentError(f"{path} lists {found}, so nothing would be kept.")
    if len(listed) == 0:
        warn(f"{path} lists no class, so none is dropped.")
    mapping = np.full(num_classes, -1, np.int64)
    mapping[kept] = np.arange(len(kept))
    return mapping


def read_record_indices(path: Location, labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Read the index that begins each line, for images that have these labels.

    The other columns are the user's own notes, except that an audit's labels are checked.
    """
    rows = read_rows(path)
    if rows.has_titles(SUSPECTS):
        listed = [(row, cells["record"], cells["label"]) for row, cells in rows.by_title()]
    else:
        titles = next(rows.cells(), [""])
        if words(titles[0])[:1] in (["record"], ["records"], ["index"], ["idx"]):
            rows = rows.below_header()
        starts = (_CELL_END.split(text.strip(), maxsplit=1)[0] for text in rows.texts)
        listed = [(row, start, "") for row, start in enumerate(starts)]
    indices = []
    for row, text, label in listed:
        if (index := whole_number(text)) is None or not 0 <= index < len(labels):
            problem = f"does not begin with an index from 0 to {len(labels) - 1}."
            raise rows.error(row, f"{problem} A header must begin with 'record' or 'index'.")
        if whole_number(label) not in (None, labels[index]):
            raise rows.error(
                row,
                f"names an image whose label is {labels[index]}. Use the file only on the data "
                "that was audited.",
            )
        indices.append(index)
    return np.array(indices, np.int64)

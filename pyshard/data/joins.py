"""Reads which classes are one person, from pairs of class numbers such as an audit's."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pyshard.data.lists import MAPPING_WORDS, Rows, shown, whole_number
from pyshard.errors import printable

Numbers = NDArray[np.int64]

# The columns of duplicates.csv. The last three tell if it is for another list of classes.
HEADER = ("class", "duplicate", "cosine", "class_name", "duplicate_name", "num_classes")
_REMEDY = "Use the file only on the checkpoint and the sets that were audited, in their order."


def is_from_an_audit(rows: Rows) -> bool:
    return rows.has_titles(HEADER[:3])


def lowest_of_groups(first: Numbers, second: Numbers, count: int) -> Numbers:
    """Return for each class the lowest class that a chain of the pairs links it to."""
    parents = np.arange(count)
    while (is_apart := parents[first] != parents[second]).any():
        ends = parents[first[is_apart]], parents[second[is_apart]]
        np.minimum.at(parents, np.maximum(*ends), np.minimum(*ends))
        while ((grandparents := parents[parents]) != parents).any():
            parents = grandparents
    return parents


def _pair(rows: Rows, row: int, cells: Sequence[str], num_classes: int) -> list[int]:
    pair = [n for n in map(whole_number, cells) if n is not None and 0 <= n < num_classes]
    if len(pair) < 2:
        raise rows.error(
            row,
            f"does not begin with two classes from 0 to {num_classes - 1}. To join people by name, "
            "give `remap` --old-names and --new-names too.",
        )
    return pair


def _letters(name: str) -> str:
    """Keep the part of a name that survives a spreadsheet."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", printable(name))).lstrip("0")


def _audited_pairs(rows: Rows, num_classes: int, names: Sequence[str]) -> Iterator[list[int]]:
    for row, cells in rows.by_title():
        if (stated := whole_number(cells["num_classes"])) not in (None, num_classes):
            raise rows.error(row, f"is for {stated} classes, not {num_classes}. {_REMEDY}")
        pair = _pair(rows, row, [cells["class"], cells["duplicate"]], num_classes)
        for number, name in zip(pair, [cells["class_name"], cells["duplicate_name"]], strict=True):
            if name and names and _letters(name) != _letters(names[number]):
                raise rows.error(
                    row,
                    f"has another name than class {number}, which is {shown(names[number])}. "
                    f"{_REMEDY} If the numbers are right, clear the names.",
                )
        yield pair


def _typed_pairs(rows: Rows, num_classes: int) -> Iterator[list[int]]:
    for row, cells in enumerate(rows.cells()):
        pair = _pair(rows, row, cells[:2], num_classes)
        if "".join(cells[2:3]).isdecimal():
            raise rows.error(row, "has a third whole number. Write two classes on each line.")
        yield pair


def read_groups(
    rows: Rows, num_classes: int, names: Sequence[str] = (), skip_lines: int = 0
) -> Numbers:
    """Return each class's lowest duplicate. `names` are checked against an audit's table."""
    if is_from_an_audit(rows):
        pairs = list(_audited_pairs(rows, num_classes, names))
    else:
        pairs = list(_typed_pairs(rows.body(MAPPING_WORDS, skip_lines), num_classes))
    first, second = np.array(pairs, np.int64).reshape(-1, 2).T
    return lowest_of_groups(first, second, num_classes)


def joining_mapping(groups: Numbers) -> Numbers:
    """Return each class's new class. A group takes its lowest class's place, and gaps close."""
    return np.unique(groups, return_inverse=True)[1]

"""Finds the index in lines of `name index` or `index name`."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyshard.cli.lists import titles
from pyshard.cli.lists.entries import Entries, is_quoted, shown, unquoted
from pyshard.errors import ArgumentError

# A space stands for any white space.
_DELIMITERS = (",", ";", "|", ":", "=", ". ", ") ", " ")


@dataclass(frozen=True, kw_only=True)
class Numbering:
    # How many entries stand above the numbered ones.
    above: int
    # In the order of the lines.
    names: list[str]
    # Each of 0 to n - 1 once, after `first` is subtracted.
    classes: NDArray[np.int64]
    first: int

    @property
    def is_in_order(self) -> bool:
        return bool((np.diff(self.classes) == 1).all())


def _split(text: str, delimiter: str, index_leads: bool) -> tuple[str, int] | None:
    separator = None if delimiter == " " else delimiter
    cells = text.split(separator, 1) if index_leads else text.rsplit(separator, 1)[::-1]
    if len(cells) != 2:
        return None
    index, name = cells[0].strip(), cells[1].strip().strip(",;\t ")
    if '"' in text:
        if is_quoted(text):
            return None
        index, name = unquoted(index), unquoted(name)
    index = index.removesuffix(".0")  # pandas makes floats of a column that had a gap.
    if not (name and index.isdecimal() and len(index) < 12):
        return None
    return name, int(index)


def _numbering(texts: list[str], delimiter: str, index_leads: bool) -> Numbering | None:
    names, indices = [], []
    for text in reversed(texts):
        row = _split(text, delimiter, index_leads)
        if row is None or row[1] > len(texts):
            break
        names.append(row[0])
        indices.append(row[1])
    above = len(texts) - len(names)
    if not names or above > min(titles.MAX_LINES, len(names) - 1):
        return None
    first = min(indices)
    classes = np.array(indices[::-1], np.int64) - first
    if first > 1 or not np.array_equal(np.sort(classes), np.arange(len(names))):
        return None
    if len(set(names)) < len(names):  # As in "person 1", "person 2".
        return None
    return Numbering(above=above, names=names[::-1], classes=classes, first=first)


def _likelier(entries: Entries, one: Numbering, other: Numbering) -> Numbering:
    """Where the names count from 0 or 1 too."""
    if one.is_in_order != other.is_in_order:
        return one if one.is_in_order else other
    padded = [n for n in (one, other) if any(re.match(r"0\d", name) for name in n.names)]
    if len(padded) == 1:
        return padded[0]
    if one.names != other.names:
        raise ArgumentError(
            f"{entries.place(-1)}: either column of {shown(entries.texts[-1])} could be the index, "
            "since both count the lines. Leave only the names."
        )
    return one


def find_numbering(entries: Entries) -> Numbering | None:
    """If one column, split off by one delimiter, counts the lines from 0 or 1 in some order."""
    for delimiter in [entries.delimiter] if entries.delimiter else _DELIMITERS:
        trailing = _numbering(entries.texts, delimiter, index_leads=False)
        leading = _numbering(entries.texts, delimiter, index_leads=True)
        if trailing and leading:
            return _likelier(entries, trailing, leading)
        if trailing or leading:
            return trailing or leading
    return None

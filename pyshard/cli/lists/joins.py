"""The list of duplicates: lines of an old name and a new name."""

import csv
import re

from pyshard.cli.lists import near_misses, titles
from pyshard.cli.lists.entries import Entries, read_entries, shown, unquoted
from pyshard.cli.lists.identities import Identities
from pyshard.errors import ArgumentError, warn
from pyshard.storage.store import Location

_DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
# How many lines the delimiter is chosen by.
_SAMPLE = 1000
_REVERSED_HEADER = re.compile(
    r"\W*(?:new.*old|to\W+from|target.*source|name\W+duplicate)", re.IGNORECASE
)


def _cells(text: str, delimiter: str) -> list[str]:
    if '"' in text:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=delimiter != " "))
    else:
        cells = text.split(delimiter)
    return [unquoted(cell.strip()) for cell in cells if cell.strip()]


def _delimiter(entries: Entries, old: Identities, new: Identities) -> str:
    """The one that gives the most known names, since a name may hold any of the others."""

    def fit(delimiter: str) -> tuple[int, int, int]:
        rows = [_cells(text, delimiter) for text in entries.texts[:_SAMPLE]]
        pairs = [row for row in rows if len(row) == 2]
        known = sum((a in old.classes) + (b in new.classes) for a, b in pairs)
        # The others only decide how a file that fits no delimiter is described.
        return known, sum(len(row) > 1 and row[0] in old.classes for row in rows), len(pairs)

    return max(_DELIMITERS, key=fit)


class _Finder:
    """Looks names up in one list, whatever spaces they were typed with."""

    def __init__(self, identities: Identities, entries: Entries) -> None:
        self._identities = identities
        self._entries = entries
        self._by_spacing: dict[str, list[str]] = {}

    def find(self, name: str, position: int) -> str:
        names = self._identities.classes
        if name in names:
            return name
        if not self._by_spacing:
            for each in names:
                self._by_spacing.setdefault(near_misses.spacing(each), []).append(each)
        alike = self._by_spacing.get(near_misses.spacing(name), [])
        if len(alike) == 1:
            return alike[0]
        remedy = "Each line needs an old name and then a new name."
        if miss := near_misses.find(names, {name}):
            remedy = f"It has {shown(miss.old)}: {miss.cause}. Spell it as it is there."
        elif position == 0:
            remedy += " If this one is a header, remove it."
        raise ArgumentError(
            f"{self._entries.place(position)}: {shown(name)} is not in "
            f"{self._identities.entries.path}. {remedy}"
        )


def _without_titles(entries: Entries, delimiter: str, old: Identities, new: Identities) -> Entries:
    above = 0
    for text in entries.texts[: titles.MAX_LINES]:
        if any(cell in old.classes or cell in new.classes for cell in _cells(text, delimiter)):
            break
        above += 1
    if above == 0 or not titles.are_titles(entries.texts, above):
        return entries
    if _REVERSED_HEADER.match(header := entries.texts[above - 1]):
        raise ArgumentError(
            f"{entries.place(above - 1)}: the header {shown(header)} puts the new name first, but "
            "the old name must come first. Swap the columns."
        )
    return entries.after(above)


def read_joins(path: Location, old: Identities, new: Identities) -> dict[str, str]:
    """From each duplicate to the name that it joins."""
    entries = read_entries(path, len(old.classes))
    delimiter = entries.delimiter if entries.delimiter in _DELIMITERS else None
    delimiter = delimiter or _delimiter(entries, old, new)
    entries = _without_titles(entries, delimiter, old, new)
    if not entries:
        warn(f"{path} lists no duplicate, so no classes are joined.")

    old_finder, new_finder = _Finder(old, entries), _Finder(new, entries)
    duplicates, names = [], []
    for position, text in enumerate(entries.texts):
        cells = _cells(text, delimiter)
        if len(cells) != 2:
            raise ArgumentError(
                f"{entries.place(position)}: {shown(text)} needs 2 columns, an old name and a new "
                f"name, but has {len(cells)}. This file is split at {_DELIMITERS[delimiter]}: use "
                "those on every line, and put a name that holds one in double quotes."
            )
        duplicates.append(old_finder.find(cells[0], position))
        names.append(new_finder.find(cells[1], position))
    entries.positions(duplicates)

    joins = dict(zip(duplicates, names, strict=True))
    for position, name in enumerate(names):
        if joins.get(name, name) != name:
            raise ArgumentError(
                f"{entries.place(position)}: {shown(name)} is itself joined to another. Name that "
                "one."
            )
    return joins

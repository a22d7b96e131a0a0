"""Reads the old and the new list of names. Each is evidence for how the other is meant."""

from dataclasses import dataclass, replace
from itertools import chain, product

import numpy as np

from pyshard.cli.lists import titles
from pyshard.cli.lists.entries import Entries, read_entries, shown, unquoted
from pyshard.cli.lists.numbering import Numbering, find_numbering
from pyshard.errors import ArgumentError, warn
from pyshard.storage.store import Location


@dataclass(frozen=True, kw_only=True)
class Identities:
    """In the order of the classes, and so are the entries."""

    entries: Entries
    classes: dict[str, int]

    def place(self, name: str) -> str:
        return self.entries.place(self.classes[name])


@dataclass(frozen=True, kw_only=True)
class _Reading:
    """One way to take a file: its whole lines, or those without their index."""

    entries: Entries
    names: list[str]
    numbering: Numbering | None = None

    @property
    def is_shuffled(self) -> bool:
        return self.numbering is not None and not self.numbering.is_in_order

    def identities(self) -> Identities:
        entries, names = self.entries, self.names
        if self.numbering and self.is_shuffled:
            order = np.argsort(self.numbering.classes)
            names = [names[position] for position in order.tolist()]
            entries = replace(entries, texts=names, lines=entries.lines[order])
        return Identities(entries=entries, classes=entries.positions(names))


def _readings(entries: Entries, numbering: Numbering | None) -> list[_Reading]:
    """The likelier comes first."""
    whole = _Reading(entries=entries, names=list(map(unquoted, entries.texts)))
    if numbering is None:
        return [whole]
    numbered = entries.after(numbering.above)
    return [_Reading(entries=numbered, names=numbering.names, numbering=numbering), whole]


def _old_readings(entries: Entries, num_classes: int) -> list[_Reading]:
    """The count of classes says how many lines stand above the names."""
    extra = len(entries) - num_classes
    if 0 < extra <= titles.MAX_LINES:
        below = entries.after(extra)
        numbering = find_numbering(below)
        is_numbered = numbering is not None and numbering.above == 0
        # From 1, the line above may be class 0, and the list one too long.
        counts_from_0 = numbering is not None and is_numbered and numbering.first == 0
        if counts_from_0 or titles.are_titles(entries.texts, extra):
            return _readings(below, numbering if is_numbered else None)
    if extra:
        entries.positions(list(map(unquoted, entries.texts)))  # A repeat is the likelier cause.
        entries.require_count(num_classes)
    numbering = find_numbering(entries)
    if titles.header_length(entries.texts[:1]):
        warn(
            f"{entries.place(0)}: {shown(entries.texts[0])} is taken as the name of class 0. If it "
            "is a header, the list lacks a name: correct it and remap again."
        )
    return _readings(entries, numbering if numbering and numbering.above == 0 else None)


def _new_readings(entries: Entries, old_titles: list[str], known: list[str]) -> list[_Reading]:
    top = entries.texts[: titles.MAX_LINES]
    unknown = next((i for i, text in enumerate(top) if unquoted(text) in known), len(top))
    above = titles.header_length(top[:unknown])
    while above < unknown and top[above] in old_titles:
        above += 1
    _warn_of_skipped(entries, above, old_titles)
    entries = entries.after(above)
    if not entries:
        raise ArgumentError(f"{entries.path} lists no name, so nothing would be kept.")
    numbering = find_numbering(entries)
    if numbering and numbering.above:
        as_numbered = len(set(numbering.names).intersection(known))
        if as_numbered <= len(set(map(unquoted, entries.texts)).intersection(known)):
            return _readings(entries, None)
        _require_titles(entries, numbering.above, known)
        _warn_of_skipped(entries, numbering.above, old_titles)
    return _readings(entries, numbering)


def _require_titles(entries: Entries, count: int, known: list[str]) -> None:
    """Of the lines above the numbered ones."""
    is_known = any(unquoted(text) in known for text in entries.texts[:count])
    if is_known or not titles.are_titles(entries.texts, count):
        raise ArgumentError(
            f"{entries.place(count - 1)}: {shown(entries.texts[count - 1])} has no index, unlike "
            "the lines below it. If it is a title, remove it. If it is a name, number it."
        )


def _warn_of_skipped(entries: Entries, count: int, old_titles: list[str]) -> None:
    if any(text not in old_titles for text in entries.texts[:count]):
        above = ", and so is what stands above it" if count > 1 else ""
        last = shown(entries.texts[count - 1])
        warn(f"{entries.place(count - 1)}: {last} is taken as a header and left out{above}.")


def _best(old: list[_Reading], new: list[_Reading]) -> tuple[_Reading, _Reading]:
    """The readings that have the most names in common."""
    if len(old) == len(new):  # If both are numbered, whole lines can have no more in common.
        return old[0], new[0]
    pairs = list(product(old, new))
    shared = [len(set(before.names).intersection(after.names)) for before, after in pairs]
    return pairs[shared.index(max(shared))]


def _unclear_order(reading: _Reading) -> ArgumentError:
    assert reading.numbering is not None
    classes = reading.numbering.classes
    position = int(np.flatnonzero(classes != np.arange(len(classes)))[0])
    return ArgumentError(
        f"{reading.entries.place(position)}: {shown(reading.entries.texts[position])} is class "
        f"{position} by its place, but {classes[position]} by its number. If the numbers are the "
        "classes, sort the lines by them. If they are part of the names, put each line in double "
        "quotes. Otherwise remove them."
    )


def read_identities(
    old: Location, new: Location, num_classes: int
) -> tuple[Identities, Identities]:
    old_entries = read_entries(old, num_classes)
    old_readings = _old_readings(old_entries, num_classes)
    old_titles = old_entries.texts[: len(old_entries) - num_classes]
    # Only a few lines are looked up, which takes less time than hashing millions of names.
    known = list(chain.from_iterable(reading.names for reading in old_readings))
    new_readings = _new_readings(read_entries(new, None), old_titles, known)

    chosen = _best(old_readings, new_readings)
    before, after = (reading.identities() for reading in chosen)
    for reading, (likelier, *_) in zip(chosen, (old_readings, new_readings), strict=True):
        if not likelier.is_shuffled:
            continue
        # Numbers that are the same in both lists may just have moved with their names.
        shared = [name for name in before.classes if name in after.classes]
        is_unchanged = all(before.classes[name] == after.classes[name] for name in shared)
        if reading is not likelier or (shared and is_unchanged):
            raise _unclear_order(likelier)
    return before, after

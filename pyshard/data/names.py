"""Match two lists of identities by name, to map the old classes to the new ones."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse, repeat

import numpy as np
from numpy.typing import NDArray

from pyshard.data.joins import is_from_an_audit, read_groups
from pyshard.data.lists import (
    COLUMN_WORDS,
    MAPPING_WORDS,
    MAX_HEADER_ROWS,
    SEPARATORS,
    Columns,
    Rows,
    read_rows,
    shown,
    unquoted,
    words,
)
from pyshard.errors import ArgumentError, listed, printable, warn
from pyshard.storage.store import Location

# These come with text that is copied from a web page, and mean nothing in a name.
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u202a-\u202c\u2060]")
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
NAMES_FILE = "identities.txt"
_WHOLE_LINES = 0
_MAX_SHOWN = 20


def _key(name: str) -> str:
    """Fold a name's case, and collapse its spaces."""
    return " ".join(_INVISIBLE.sub("", name).casefold().split())


def _as_index(column: list[str]) -> NDArray[np.int64] | None:
    """Return each row's class, if the column is exactly 0 to n - 1 or 1 to n, in any order."""
    if not column[0][:1].isdecimal():
        return None
    try:
        # pandas writes 3.0 in a column that had a gap.
        numbers = np.fromiter(map(int, map(str.removesuffix, column, repeat(".0"))), np.int64)
    except (ValueError, OverflowError):
        return None
    first = int(numbers.min())
    is_index = first in (0, 1) and (np.sort(numbers - first) == np.arange(len(numbers))).all()
    return numbers - first if is_index else None


def _split_at_spaces(rows: Rows, column: int | None) -> Columns:
    """Split off a last or first word that is an index, or else the words that `column` counts.

    Names hold spaces, so a space separates nothing else.
    """
    texts = rows.whole()
    for split, index in ((str.rsplit, 1), (str.split, 0)):
        if not split(texts[0], None, 1)[-index].removesuffix(".0").isdecimal():
            continue
        flat = [part for text in texts for part in split(text, None, 1)]
        halves = flat[::2], flat[1::2]
        # "person 1" and "person 2" are whole names.
        is_split = len(flat) == 2 * len(texts) and len(set(halves[1 - index])) == len(texts)
        if is_split and _as_index(halves[index]) is not None:
            return {number: list(map(unquoted, half)) for number, half in enumerate(halves, 1)}
    if column is not None:
        with suppress(ArgumentError):
            return rows.split(" ")
    return {}


def _names_and_classes(rows: Rows, column: int | None) -> tuple[list[str], NDArray[np.int64]]:
    """Return each row's name, and its class: by an index column, or else by its position."""
    columns = {}
    if rows and column != _WHOLE_LINES:
        columns = rows.columns() or _split_at_spaces(rows, column)
    if len(columns) < 2:
        return list(map(unquoted, rows.whole())), np.arange(len(rows))
    indices = {n: index for n in columns if (index := _as_index(columns[n])) is not None}
    candidates = [number for number in columns if number not in indices]
    if column is None and len(candidates) == 1:
        column = candidates[0]
    if column is None or column not in columns:
        problem = "has several columns that could be the names"
        choices = listed(f"{number} for {shown(cells[0])}" for number, cells in columns.items())
        raise ArgumentError(
            f"{rows.path} {problem if column is None else f'has no column {column}'}. Pass "
            f"--column {choices}, or 0 for whole lines."
        )
    indices.pop(column, None)
    classes = next(iter(indices.values()), np.arange(len(rows)))
    if any(not np.array_equal(classes, other) for other in indices.values()):
        raise ArgumentError(
            f"Columns {listed(indices)} of {rows.path} each number the classes, in different "
            "orders. Leave only one of them."
        )
    return columns[column], classes


class _NameList:
    """The names of one list, and the class of each, both in the order of the rows."""

    def __init__(self, rows: Rows, column: int | None) -> None:
        self.rows = rows
        self.names, self.classes = _names_and_classes(rows, column)
        for name in filterfalse(_LETTER_OR_DIGIT.search, self.names):
            raise rows.error(
                self.names.index(name),
                "has no name: a name needs a letter or a digit. Remove that line, and any "
                "settings or totals below it.",
            )
        self.positions = rows.positions(self.names)

    @cached_property
    def by_key(self) -> dict[str, int]:
        """The row of each folded name, or -1 if several names fold alike."""
        rows: dict[str, int] = {}
        for row, key in enumerate(map(_key, self.names)):
            rows[key] = -1 if key in rows else row
        return rows

    def in_class_order(self) -> list[str]:
        return [self.names[row] for row in np.argsort(self.classes)]

    def find(self, name: str) -> int:
        """Return the row of a name, exactly or else folded, or -1."""
        return self.positions[name] if name in self.positions else self.by_key.get(_key(name), -1)


def _read_old(path: Location, count: int, skip_lines: int, column: int | None) -> _NameList:
    rows = read_rows(path)
    body = rows.body(COLUMN_WORDS)
    if len(body) > count:
        body = rows.body(COLUMN_WORDS, skip_lines)
    old = _NameList(body, column)
    if len(body) == count:
        return old
    remedy = "It needs a line for each class."
    if len(body) > count:
        remedy += (
            " If a title stands above the names, pass --skip-lines with its number of lines, and "
            "a second --skip-lines if the new list has another number."
        )
    elif body.header:
        remedy += f" If {shown(body.header)} is a name, add a column that numbers the lines."
    raise ArgumentError(
        f"{path} has {len(body)} entries, but the checkpoint has {count} classes. {remedy}"
    )


def _read_body(rows: Rows, known: re.Pattern[str], skip_lines: int, old: _NameList) -> Rows:
    """Read the rows below a list's title and header, and raise if those hold an old name."""
    body = rows.body(known, skip_lines)
    for row, text in enumerate(rows.texts[: len(rows) - len(body)]):
        unnumbered = re.sub(r"^\s*\d+\s|\s\d+\s*$", "", text)
        cells = [text, unnumbered, *re.split(f"[{SEPARATORS}]", text)]
        if any(unquoted(cell.strip()) in old.positions for cell in cells):
            raise rows.error(
                row,
                f"would be skipped as a title or a header, but has a name from {old.rows.path}. "
                "Lower --skip-lines, or add a column that numbers the names.",
            )
    return body


def _join_groups(rows: Rows, old: _NameList, matches: NDArray[np.int64]) -> dict[int, int]:
    """Map the old rows in each group of an audit's duplicates to the one that the new list has."""
    groups = read_groups(rows, len(old.names), old.in_class_order())[old.classes]
    members = np.flatnonzero(np.bincount(groups)[groups] > 1).tolist()
    kept: dict[int, int] = {}
    for row in members:
        if matches[row] >= 0 and (other := kept.setdefault(groups[row], row)) != row:
            raise ArgumentError(
                f"{rows.path} joins {shown(old.names[other])} and {shown(old.names[row])}, but "
                "the new list has both. Remove one of them from it."
            )
    return {row: matches[kept[groups[row]]] for row in members if groups[row] in kept}


def _join_names(rows: Rows, old: _NameList, new: _NameList) -> dict[int, int]:
    """Map the old row of each duplicate to the new row that it joins."""
    path, rows = rows.path, _read_body(rows, MAPPING_WORDS, 0, old)
    if re.match(r"(new|to|target)\b|name duplicate", " ".join(words(rows.header or ""))):
        raise ArgumentError(
            f"{path} has the header {shown(rows.header or '')}, but the old name must come first. "
            "Swap the columns."
        )
    if not rows:
        warn(f"{path} lists no duplicate, so no classes are joined.")
        return {}
    # With no separator that fits, the top row's own says best which row differs.
    top = re.sub(r'"[^"]*"', "", rows.texts[0]).strip()
    fallback = next((each for each in SEPARATORS if each in top), " ")
    columns = rows.columns() or rows.split(fallback)
    if len(columns) != 2:
        raise rows.error(0, f"needs 2 columns, an old and a new name, but has {len(columns)}.")

    def find(row: int, name: str, names: _NameList) -> int:
        if (found := names.find(name)) < 0:
            raise ArgumentError(
                f"{rows.place(row)}: {shown(name)} is not in {names.rows.path}. Each line needs "
                "an old name and then a new name, as those lists spell them. Remove any title."
            )
        return found

    pairs = [
        (find(row, duplicate, old), find(row, name, new))
        for row, (duplicate, name) in enumerate(zip(*columns.values(), strict=True))
    ]
    rows.positions([old.names[duplicate] for duplicate, _ in pairs])
    joins = dict(pairs)
    for row, (_, target) in enumerate(pairs):
        if joins.get(old.find(new.names[target]), target) != target:
            raise rows.error(row, "names an identity that is itself joined. Name the last one.")
    return joins


def _unmatched(matches: NDArray[np.int64], new: _NameList) -> tuple[list[int], list[int]]:
    """Return the old rows that match no new row, and the new rows that no old row matches."""
    is_added = np.ones(len(new.names), bool)
    is_added[matches[matches >= 0]] = False
    return np.flatnonzero(matches < 0).tolist(), np.flatnonzero(is_added).tolist()


def _match_rows(old: _NameList, new: _NameList) -> NDArray[np.int64]:
    """Return the new row of each old row, or -1: by its name, or by a key that is unique."""
    matches = np.fromiter(map(new.positions.get, old.names, repeat(-1)), np.int64)
    dropped, added = _unmatched(matches, new)
    keys = {_key(old.names[row]) for row in dropped} & {_key(new.names[row]) for row in added}
    for key in keys:
        if old.by_key[key] >= 0:
            matches[old.by_key[key]] = new.by_key[key]
    return matches


def _listed_names(names: _NameList, rows: list[int]) -> str:
    return listed((shown(names.names[row]) for row in rows), _MAX_SHOWN)


def match_names(
    old_path: Location,
    new_path: Location,
    joins_path: Location | None,
    num_classes: int,
    *,
    columns: Sequence[int] = (),
    skip_lines: Sequence[int] = (),
    different_people: bool = False,
) -> tuple[NDArray[np.int64], int, list[str]]:
    """Return each old class's new class or -1, the new class count, and the added names.

    Args:
        columns: The names' column, or 0 for whole lines: one for both lists, or one for each.
        skip_lines: The lines above the names, likewise. They are skipped in the old list only if
            it has more than `num_classes` entries.
        different_people: Confirms that no dropped name is an added name, spelled another way.
    """
    column: Sequence[int | None] = columns or (None,)
    skip = skip_lines or (0,)
    old = _read_old(old_path, num_classes, skip[0], column[0])
    new = _NameList(_read_body(read_rows(new_path), COLUMN_WORDS, skip[-1], old), column[-1])
    if not new.names:
        raise ArgumentError(f"{new_path} lists no name, so nothing would be kept.")
    matches = _match_rows(old, new)
    if joins_path is not None:
        if is_from_an_audit(rows := read_rows(joins_path)):
            joins = _join_groups(rows, old, matches)
        else:
            joins = _join_names(rows, old, new)
        matches[list(joins)] = list(joins.values())
    dropped, added = _unmatched(matches, new)
    if added[:1] == [0] and not skip_lines and new.rows.header is None:
        raise new.rows.error(
            0,
            f"is not in {old_path}, so it may be a title or a new identity. Pass --skip-lines "
            f"{new.rows.lines[0]} for a title, more for a longer one, or 0 for an identity.",
        )
    if len(dropped) == num_classes:
        raise ArgumentError(
            f"No name in {new_path} is in {old_path}, so nothing would be kept. They begin with "
            f"{shown(new.names[0])} and {shown(old.names[0])}. Write the names alike, or choose "
            "them with --column."
        )
    if dropped and added and not different_people:
        raise ArgumentError(
            "Names are both dropped and added, so a renamed identity could lose its centre. "
            f"Dropped from {old_path}: {_listed_names(old, dropped)}. "
            f"Added in {new_path}: {_listed_names(new, added)}. "
            "Spell a renamed identity alike in both lists, or pair its names in --join. If these "
            "are all different people, pass --different-people."
        )
    mapping = np.empty(num_classes, np.int64)
    mapping[old.classes] = np.where(matches < 0, -1, new.classes[matches])
    return mapping, len(new.names), [new.names[row] for row in added]


def read_names(path: Location, num_classes: int) -> list[str]:
    """Return each class's name."""
    return _read_old(path, num_classes, 0, None).in_class_order()


def names_as_text(names: Sequence[str]) -> str:
    """Write the classes' names as a list that `match_names` reads back."""
    cells = []
    for name in names:
        cell = printable(name)
        if re.search(rf'[\s"#{SEPARATORS}]', cell):
            cell = '"' + cell.replace('"', '""') + '"'
        cells.append(cell)
    top = [words(name) for name in names[:MAX_HEADER_ROWS]]
    is_comment = bool(names) and names[0].startswith("#")
    if is_comment or any(all(map(COLUMN_WORDS.fullmatch, each)) for each in top):
        # It would be taken for a header or a comment, but for a number beside it.
        cells = [f"{number}\t{cell}" for number, cell in enumerate(cells)]
    return "".join(f"{cell}\n" for cell in cells)

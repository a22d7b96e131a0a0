"""Names that would be dropped and added, though they are probably one name that was changed."""

import datetime
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

from pyshard.cli.lists.entries import INVISIBLE, ROUNDED

_VISIBLE = dict.fromkeys(map(ord, INVISIBLE))
_PLAIN = {
    **dict.fromkeys([*range(0x300, 0x370), 0x200C, 0x200D]),  # Accents and joiners.
    **dict.fromkeys(range(0x2010, 0x2016), "-"),
    **dict.fromkeys((0x2018, 0x2019), "'"),
    **dict.fromkeys((0x201C, 0x201D), '"'),
}
_NUMBER = re.compile(r"'?\+?(\d*)(?:[.,](\d*))?")
_GROUPED = re.compile(r"\d{1,3}(?:[.,'\s]\d{3})+(?:[.,]00?)?")
_EXPONENT = re.compile(r"\d+(?:\.\d+)?[eE]\d{1,3}")
# A spreadsheet keeps this many digits, and makes the rest zero.
_PRECISION = 15
_ERRORS = ("#NAME?", "#VALUE!", "#REF!", "#N/A", "#NUM!", "#DIV/0!", "#ERROR!")

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]{{0,6}}"
_PART = rf"(?:\d{{1,4}}(?!\d)|{_MONTH})"
_TIME = r"(?:[ T]00?:00(?::00)?)?"
_TAKEN_FOR_DATE = re.compile(rf"{_PART}(?:[-/., ]{{0,2}}{_PART}){{1,2}}{_TIME}", re.IGNORECASE)
_WRITTEN_DATE = re.compile(
    rf"(?:\d\d?[-. ]+{_MONTH}(?:[- ]\d+)?|{_MONTH}[- ]\d\d?(?:, \d+)?|\d+([-/.])\d\d?\1\d+){_TIME}",
    re.IGNORECASE,
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DAY_ZERO = datetime.date(1899, 12, 30)
_NUMBER_BEFORE = re.compile(r'"?\d+"?[.)]?[\s,;:|=]+')
# Matched against the reversed line, which is linear where a search from the left is not.
_NUMBERS_AFTER = re.compile(r'(?:"?\d+(?:\.\d+)?"?[\s,;:|=]+)+')
_NUMBER_BETWEEN = re.compile(r"(?<![\s,|])[\s,|]+\d+[\s,|]")
# What programs commonly take UTF-8 for.
_WRONG_ENCODINGS = ("cp1252", "latin-1", "mac-roman", "cp1251", "gbk")


class NearMiss(NamedTuple):
    old: str
    new: str
    cause: str


def spacing(name: str) -> str:
    """The same for names that look the same."""
    return " ".join((name if name.isascii() else name.translate(_VISIBLE)).split())


def _folded(name: str) -> str:
    if not name.isascii():
        name = unicodedata.normalize("NFKD", spacing(name)).translate(_PLAIN)
    return name.casefold().strip("'\"")


def _underscored(name: str) -> str:
    # Not by removing underscores: Freebase has both m.01_7f and m.017_f.
    return "_".join(_folded(name).split())


def _unspaced(name: str) -> str:
    words = _folded(name).split()
    for left, right in pairwise(words):
        if left[-1].isdecimal() and right[0].isdecimal():  # "1 23" is not "12 3".
            return " ".join(words)
    return "".join(words)


def _without_slashes(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./").strip("/")


def _value(name: str) -> str | None:
    if name.isdecimal():
        return name.lstrip("0")
    if name[:1].isalpha():
        return None
    if _GROUPED.fullmatch(name):
        return re.sub(r"[.,]00?$|\D", "", name).lstrip("0")
    if parts := _NUMBER.fullmatch(name):
        return f"{parts[1].lstrip('0')}.{(parts[2] or '').rstrip('0')}".rstrip(".")
    return None


_KEYS: list[tuple[Callable[[str], Hashable], str]] = [
    (_value, "they are the same number, as when a spreadsheet strips leading zeros"),
    (_unspaced, "they differ only in letter case, accents, quotes or spaces"),
    (_underscored, "one has underscores where the other has spaces"),
    (_without_slashes, "they differ only in the slashes of a folder's path"),
]


def _pairs(
    old: Iterable[str], new: Collection[str], key: Callable[[str], Hashable]
) -> Iterator[tuple[str, str]]:
    by_key = dict(zip(map(key, new), new, strict=True))
    by_key.pop(None, None)
    if by_key:
        for name in old:
            if (match := by_key.get(key(name))) is not None:
                yield name, match


def _date_parts(name: str) -> list[int]:
    parts = re.findall(r"\d+|[a-z]+", re.sub(rf"{_TIME}$", "", name).lower())
    return sorted(int(p) % 100 if p.isdecimal() else _MONTHS.index(p[:3]) + 1 for p in parts)


def _layout(name: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[A-Za-z]+", "a", name))


def _as_dates(originals: Collection[str], changed: Collection[str]) -> Iterator[tuple[str, str]]:
    dates = {}
    for name in filter(_WRITTEN_DATE.fullmatch, changed):
        if not name.isascii() or len(name) > 40:
            continue
        parts = _date_parts(name)
        # The spreadsheet supplies a year or a day that is missing.
        for some in (tuple(parts), *combinations(parts, 2)):
            dates[some] = name
    if not dates:
        return
    for name in filter(_TAKEN_FOR_DATE.fullmatch, originals):
        date = dates.get(tuple(_date_parts(name))) if name.isascii() else None
        if date and _layout(date) != _layout(name):
            yield name, date


def _as_days(originals: Collection[str], changed: Collection[str]) -> Iterator[tuple[str, str]]:
    for name in filter(_ISO_DATE.fullmatch, originals):
        try:
            days = str((datetime.date.fromisoformat(name) - _DAY_ZERO).days)
        except ValueError:
            continue
        if days in changed:
            yield name, days


def _as_rounded(originals: Collection[str], changed: Collection[str]) -> Iterator[tuple[str, str]]:
    for name in originals:
        if len(name) > _PRECISION and name.isdecimal():
            digits = name.lstrip("0")
            if (cut := digits[:_PRECISION].ljust(len(digits), "0")) in changed:
                yield name, cut
    rounded = list(filter(ROUNDED.fullmatch, changed))
    if not rounded:
        return
    # Its digits are gone, so any number may have been the original. The nearest is named.
    numbers = [name for name in originals if name.isdecimal() or _EXPONENT.fullmatch(name)]
    if numbers:
        value = float(rounded[0].replace(",", "."))
        yield min(numbers, key=lambda name: abs(float(name) - value)), rounded[0]


def _as_errors(originals: Collection[str], changed: Collection[str]) -> Iterator[tuple[str, str]]:
    for error in _ERRORS:
        if error in changed:
            yield from ((name, error) for name in originals if name.startswith(tuple("=+-@")))


def _as_garbled(originals: Collection[str], changed: Collection[str]) -> Iterator[tuple[str, str]]:
    for name in originals:
        if name.isascii():
            continue
        forms = [name.encode().decode(encoding, "replace") for encoding in _WRONG_ENCODINGS]
        questioned = name.encode("ascii", "replace").decode()
        forms += [questioned, questioned.replace("?", "\ufffd")]
        yield from ((name, form) for form in forms if form in changed)


_CHANGES = [
    (_as_garbled, "a program has read or saved a list in the wrong encoding"),
    (_as_rounded, "a spreadsheet has rounded a long number"),
    (_as_dates, "a spreadsheet has turned a name into a date"),
    (_as_days, "a spreadsheet has turned a date into its count of days"),
    (_as_errors, "a spreadsheet has taken a name for a formula"),
]


def find(dropped: Collection[str], added: Collection[str]) -> NearMiss | None:
    """Both need a quick `in`. Either list may be the one that was changed."""
    if not dropped or not added:
        return None
    for key, cause in _KEYS:
        for old, new in _pairs(dropped, added, key):
            return NearMiss(old, new, cause)
    for change, cause in _CHANGES:
        for old, new in change(dropped, added):
            return NearMiss(old, new, cause)
        for new, old in change(added, dropped):
            return NearMiss(old, new, cause)
    return None


def _stem(name: str) -> str:
    """Without what may be other columns."""
    if name.isalnum():
        return name
    if (before := _NUMBER_BEFORE.match(name)) and not name[before.end() :].isdecimal():
        name = name[before.end() :]
    if after := _NUMBERS_AFTER.match(name[::-1]):
        name = name[: -after.end()]
    if between := _NUMBER_BETWEEN.search(name):
        name = name[: between.start()]
    return name.partition("\t")[0].partition(";")[0].strip('"')


def _last_cell(name: str) -> str:
    """For `index name`, where the name is a number too."""
    before = _NUMBER_BEFORE.match(name)
    return name[before.end() :] if before else name


class ColumnMisses(NamedTuple):
    pairs: list[tuple[str, str]]
    # Whether most lines of a list have such a column.
    is_usual: bool


def in_other_columns(
    dropped: Collection[str], added: Collection[str], old: Collection[str], new: Collection[str]
) -> ColumnMisses:
    """Pairs that differ only in a column, such as a count or an index with gaps.

    No other line may have the same name before it: where there is a "person 1" and a "person 2",
    the number is part of the name.
    """
    unusual: list[tuple[str, str]] = []
    for stem in (_stem, _last_cell):
        # Counting among the added alone is quicker, and mostly leaves nothing.
        counts = Counter(map(stem, added))
        if 1 not in counts.values():
            continue
        pairs = [(a, b) for a, b in _pairs(dropped, added, stem) if counts[stem(b)] == 1]
        if not pairs:
            continue
        in_old, in_new = Counter(map(stem, old)), Counter(map(stem, new))
        pairs = [(a, b) for a, b in pairs if in_old[stem(a)] == in_new[stem(a)] == 1]
        if pairs and any(2 * sum(stem(n) != n for n in names) > len(names) for names in (old, new)):
            return ColumnMisses(pairs, is_usual=True)
        unusual += pairs
    return ColumnMisses(unusual, is_usual=False)

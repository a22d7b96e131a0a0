"""Tells a title or a header at the top of a list from an identity."""

import re
from collections.abc import Iterable, Sequence

from pyshard.cli.lists.entries import Entries, shown, unquoted
from pyshard.errors import ArgumentError, warn

# How many lines may stand above a list.
MAX_LINES = 10

# A line of nothing but these names columns.
_COLUMN_WORDS = re.compile(
    r"(?:class|index)(?:es)?|identit(?:y|ies)|people|indices|idx"
    r"|(?:name|id|identifier|label|person|subject|folder|number|classname|username)s?"
)
# Headers have these too, but so might a name: "new person".
_QUALIFIERS = re.compile(
    r"old|new|from|to|full|no|nr|num|keep|drop|mapping|source|target|duplicate|user|value|unnamed"
)
_TITLE_WORDS = re.compile(
    r"names?|identit(?:y|ies)|ids|labels|classes|people|list|table|sheet|report|title|header"
    r"|export(?:ed)?|generated|created|updated|dataset|roster|total|rows"
)
_REMARK = re.compile(r"(?:#+|//)(?:\s.*)?|[-=_*]{3}[-=_*\s]*|```\w*|sep=.?|[][{}]")
_TRAITS = [re.compile(trait) for trait in (r"\s", r"\d", r"[^\W\d_]", r"[A-Z]", r"[^\w\s.'-]")]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def _is_header(text: str) -> bool:
    words = _words(text)
    return bool(words) and all(map(_COLUMN_WORDS.fullmatch, words))


def is_remark(text: str) -> bool:
    """A comment, a rule under a heading, or the like."""
    return bool(_REMARK.fullmatch(unquoted(text)))


def header_length(texts: Sequence[str]) -> int:
    """How many of these first lines are surely no entries: a header and all above, and remarks."""
    length = 0
    for position, text in enumerate(texts[:MAX_LINES]):
        if _is_header(text):
            length = position + 1
            break
    while length < len(texts) and is_remark(texts[length]):
        length += 1
    return length


def _may_be_header(text: str) -> bool:
    words = _words(text)
    return bool(words) and all(
        _COLUMN_WORDS.fullmatch(w) or _QUALIFIERS.fullmatch(w) for w in words
    )


def are_titles(texts: Sequence[str], count: int) -> bool:
    """Of the first `count` lines, where there is other evidence that they are no entries."""
    for text in reversed(texts[:count]):
        if _may_be_header(text):
            return True
        if not is_remark(text) and not _has_own_title_word(text, texts[count:]):
            return False
    return True


def _traits(text: str) -> list[bool]:
    return [bool(trait.search(text)) for trait in _TRAITS]


def _has_own_title_word(name: str, others: Iterable[str]) -> bool:
    """Not so in "name 7", if there is a "name 8"."""
    if name.endswith(":"):
        return not any(other.endswith(":") for other in others)
    word = next(filter(_TITLE_WORDS.fullmatch, _words(name)), None)
    return word is not None and not any(word in other.lower() for other in others)


def _is_set_apart(entries: Entries) -> bool:
    """Whether blank lines follow one of the first lines, and there are none further down."""
    gaps = (entries.lines[1:] - entries.lines[:-1] > 1).nonzero()[0]
    return len(gaps) == 1 and gaps[0] < min(3, len(entries) - 2)


def check_first(entries: Entries, name: str, others: Sequence[str]) -> None:
    """For a first name that would be added. A title there would move every class by one."""
    traits = _traits(name)
    is_unlike = not any(_traits(other) == traits for other in others[:10_000])
    # A count, or the 0 that pandas writes above a column, over numbers of another length.
    is_unlike |= name.isdecimal() and all(len(other) != len(name) for other in others)
    is_set_apart = _is_set_apart(entries)
    if _has_own_title_word(name, others) or (is_unlike and is_set_apart):
        raise ArgumentError(
            f"{entries.place(0)}: {shown(name)} looks like a title, and would become class 0. "
            "Remove it. If it is a new identity, name it like the others in this list."
        )
    if is_unlike or is_set_apart:
        warn(
            f"{entries.place(0)}: {shown(name)} becomes class 0, as a new identity. If it is a "
            "title, remove it and remap again."
        )


def check_last(entries: Entries, name: str, others: Sequence[str]) -> None:
    if _has_own_title_word(name, others):
        warn(
            f"{entries.place(-1)}: {shown(name)} becomes the last class, as a new identity. If it "
            "is a footer, remove it and remap again."
        )

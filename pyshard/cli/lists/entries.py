"""From a file to its lines, without the padding and quotes that editors and spreadsheets add."""

import re
import unicodedata
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ArgumentError
from pyshard.storage.store import Location
from pyshard.storage.text import Undecodable, decode

# docs/remapping.md lists the limits.
_MAX_LINE = 10_000
_MAX_BYTES = 1 << 30
_SPARE_BYTES = 16 << 20
_BYTES_PER_CLASS = 1 << 10

# They come with text that is copied from a web page, and mean nothing in a name.
INVISIBLE = "\xad\u200b\u200e\u200f\u202a\u202b\u202c\u2060"
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
# A spreadsheet pads rows with empty cells, and DOS ends a file with Ctrl-Z.
_PADDING = ",;\x1a" + _SPACES + INVISIBLE
_DECLARATION = re.compile(r'\s*"?sep=([^\w\n])"?[,;\t ]*(?:\n|\Z)', re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[mK]")
# A name in scientific notation, such as 1.23E+11.
ROUNDED = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d+")


def shown(text: str) -> str:
    return repr(text) if len(text) <= 80 else f"{text[:60]!r}..."


def is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] == '"' and '"' not in text[1:-1].replace('""', "")


def unquoted(text: str) -> str:
    if not text.endswith('"'):
        return text
    if is_quoted(text):
        text = text[1:-1].replace('""', '"').strip()
    # The formula ="007" is how exporters keep a spreadsheet from taking text for a number.
    return text[2:-1] if text.startswith("=") and is_quoted(text[1:]) else text


@dataclass(frozen=True, kw_only=True)
class Entries:
    """The lines that are not blank."""

    path: Location
    texts: list[str]
    lines: NDArray[np.int64]
    # From Excel's first line, `sep=;`.
    delimiter: str | None = None

    def __len__(self) -> int:
        return len(self.texts)

    def after(self, count: int) -> "Entries":
        if count == 0:
            return self
        return replace(self, texts=self.texts[count:], lines=self.lines[count:])

    def place(self, position: int) -> str:
        return f"{self.path}, line {self.lines[position]}"

    def require_count(self, num_classes: int) -> None:
        extra = len(self) - num_classes
        if extra == 0:
            return
        remedy = "It needs a line for each class, in their order."
        if extra > 0:
            remedy += f" If {shown(self.texts[0])} on line {self.lines[0]} is a title, remove it."
        raise ArgumentError(
            f"{self.path} has {len(self)} entries, but the checkpoint has {num_classes} classes. "
            f"{remedy}"
        )

    def positions(self, names: list[str]) -> dict[str, int]:
        """Where each name is, given one for each entry. None may be repeated."""
        positions = dict(zip(names, range(len(names)), strict=True))
        if len(positions) == len(names):
            return positions
        positions.clear()
        for position, name in enumerate(names):
            first = positions.setdefault(name, position)
            if first == position:
                continue
            remedy = "Each may be listed only once."
            if ROUNDED.fullmatch(name):
                remedy = "A spreadsheet has rounded these ids. Save the column as text."
            raise ArgumentError(
                f"{self.place(position)}, repeats {shown(name)} from line {self.lines[first]}. "
                f"{remedy}"
            )
        return positions


def _text(path: Location, num_classes: int | None) -> str:
    limit = _MAX_BYTES if num_classes is None else _SPARE_BYTES + num_classes * _BYTES_PER_CLASS
    if (size := path.status().size) > limit:
        raise ArgumentError(
            f"{path} has {size:,} bytes, but the limit for this list is {limit:,}. Is it the "
            "right file?"
        )
    try:
        text = decode(path.read_bytes())
    except Undecodable as error:
        raise ArgumentError(f"{path}, line {error.line}, is not UTF-8. Save it as UTF-8.") from None
    # macOS spells accents in file names with separate marks, and lists are often made from those.
    text = unicodedata.normalize("NFC", text)
    text = _COLOUR.sub("", text).replace("\0", "")  # From `ls --color`, and fixed-width exports.
    text = text.replace("\ufeff", "")  # Files that were joined have several.
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_entries(path: Location, num_classes: int | None) -> Entries:
    """`num_classes` is given for a list that has at most a line for each old class."""
    text = _text(path, num_classes)
    delimiter = None
    if declaration := _DECLARATION.match(text):
        delimiter = declaration[1]
        text = "\n" * declaration[0].count("\n") + text[declaration.end() :]
    padding = _PADDING + (delimiter or "")
    texts = [line.strip(padding) for line in text.split("\n")]
    if '""' in text:
        texts = [_without_empty_cells(line, padding) for line in texts]
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    if lengths.max() > _MAX_LINE:
        raise ArgumentError(
            f"{path}, line {lengths.argmax() + 1}, has {lengths.max():,} characters, but the limit "
            f"is {_MAX_LINE:,}. Put each entry on a line of its own."
        )
    lines = np.flatnonzero(lengths) + 1
    return Entries(path=path, texts=list(filter(None, texts)), lines=lines, delimiter=delimiter)


def _without_empty_cells(line: str, padding: str) -> str:
    """Where every cell is quoted, so is the padding."""
    if len(line) > _MAX_LINE:
        return line
    while line.endswith((',""', ';""', '\t""')) and not is_quoted(line):
        line = line[:-2].rstrip(padding)
    while line.startswith(('"",', '"";', '""\t')):
        line = line[2:].lstrip(padding)
    return "" if line == '""' else line

"""The rows and columns of a text list, as editors and spreadsheets save one."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import compress, repeat

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ArgumentError
from pyshard.storage.store import Location
from pyshard.storage.text import Undecodable, decode

# docs/remapping.md states these limits and the column words.
_MAX_BYTES = 1 << 30
MAX_HEADER_ROWS = 10
COLUMN_WORDS = re.compile(
    r"(?:class|index)(?:es)?|identit(?:y|ies)|people|indices|idx|full"
    r"|(?:name|id|identifier|label|person|subject|speaker|folder|number|classname|username)s?"
)
# A list of names may hold a "new person", so only the other lists' headers have these as well.
MAPPING_WORDS = re.compile(
    COLUMN_WORDS.pattern + r"|old|new|from|to|source|target|duplicates?|keep|drop|mapping"
)

SEPARATORS = "\t,;|"
# A spreadsheet pads rows with empty cells, and DOS ends a file with Ctrl-Z.
_PADDING = SEPARATORS + "\x1a" + "".join(filter(str.isspace, map(chr, range(0x3001))))
_QUOTED_EMPTY_CELL = re.compile(r'(?<![^\t,;|\n])""(?![^\t,;|\n])')
_DECLARATION = re.compile(r'\s*"?sep=([^\w\n"])"?[\t,; ]*$', re.IGNORECASE | re.MULTILINE)
_COMMENT = re.compile(r"#\s.*|[\W_]*")
# Not 1.000, which may be a thousand.
_WHOLE = re.compile(r"([-+]?\d{1,19})(?:\.(?!000$)0*)?")
_SCIENTIFIC = re.compile(r"-?\d(?:\.(\d{1,30}))?[eE]\+?(\d{1,2})")

# The cells of each column that has any, by the column's number, which counts from 1.
Columns = dict[int, list[str]]


def shown(text: str) -> str:
    """Quote a row or a cell for a message, cut short if it is long."""
    return repr(text) if len(text) <= 80 else f"{text[:60]!r}..."


def words(text: str) -> list[str]:
    """Split `classId`, `class_id` or `Class ID` into words in lower case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def _title(cell: str) -> str:
    return "_".join(words(cell))


def unquoted(text: str) -> str:
    """Remove the double quotes around a whole cell."""
    if text.startswith('"') and re.fullmatch(r'"(?:[^"]|"")*"', text):
        return text[1:-1].replace('""', '"').strip()
    return text


def whole_number(text: str) -> int | None:
    """Parse an integer as people and `numpy.savetxt` write one, unless digits may be lost."""
    if text.isdecimal() and len(text) < 20:
        return int(text)
    text = unquoted(text).replace("\N{MINUS SIGN}", "-")
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if (parts := _SCIENTIFIC.fullmatch(text)) and len(parts[1] or "") >= int(parts[2]):
        value = Decimal(text)
        return int(value) if value == int(value) else None
    return None


@dataclass(frozen=True, kw_only=True)
class Rows:
    """The lines of a list that are not empty, with their numbers in the file."""

    path: Location
    texts: list[str]
    lines: NDArray[np.int64]
    # From Excel's first line, `sep=;`.
    separator: str | None = None
    header: str | None = None

    def __len__(self) -> int:
        return len(self.texts)

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def error(self, row: int, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.place(row)}: {shown(self.texts[row].strip())} {problem}")

    def body(self, known: re.Pattern[str], skip_lines: int = 0) -> "Rows":
        """Leave out `skip_lines` lines, a row of `known` words with all above it, and comments."""
        start, header = int(np.searchsorted(self.lines, skip_lines, "right")), None
        for row, text in enumerate(self.texts[start : start + MAX_HEADER_ROWS], start):
            if words(text) and all(map(known.fullmatch, words(text))):
                start, header = row + 1, text
        while start < len(self) and _COMMENT.fullmatch(self.texts[start].strip(_PADDING + '"')):
            start += 1
        return replace(self, texts=self.texts[start:], lines=self.lines[start:], header=header)

    def below_header(self) -> "Rows":
        """Take the top row for a header."""
        return replace(self, texts=self.texts[1:], lines=self.lines[1:])

    def whole(self) -> list[str]:
        """Return each row without the empty cells around it. Its quotes stay."""
        padding = _PADDING + (self.separator or "")
        return list(map(str.strip, self.texts, repeat(padding)))

    def cells(self) -> Iterator[list[str]]:
        """Split each row on its own, at the top row's first separator, or else at spaces."""
        top = "".join(self.texts[:1])
        separator = self.separator or next((each for each in top if each in SEPARATORS), " ")
        for row, text in enumerate(self.texts):
            try:
                (cells,) = csv.reader([text.strip(" ")], delimiter=separator, skipinitialspace=True)
            except csv.Error as error:
                raise self.error(row, f"cannot be split into cells: {error}.") from None
            yield [cell.strip() for cell in cells]

    def has_titles(self, titles: Iterable[str]) -> bool:
        """Whether the top row is a header with all of these titles, in any order."""
        return set(titles) <= set(map(_title, next(self.cells(), [])))

    def by_title(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row below the header, and its cells by their titles, such as `class_name`."""
        rows = enumerate(self.cells())
        titles = list(map(_title, next(rows)[1]))
        for row, cells in rows:
            yield row, defaultdict(str, zip(titles, cells, strict=False))

    def split(self, separator: str) -> Columns:
        """Split every row, and raise at the first that has other columns than the top row."""
        above = [self.header] if self.header and separator != " " else []
        texts = map(str.strip, self.texts) if separator == " " else above + self.texts
        reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
        flat: list[str] = []
        width = filled = 0
        try:
            for count, row in enumerate(reader, 1):
                if reader.line_num != count:
                    raise self.error(max(count - 1 - len(above), 0), "has an unclosed quote.")
                if count == 1:
                    width = len(row)
                    filled = max((i for i, cell in enumerate(row, 1) if cell.strip()), default=0)
                elif len(row) != width:
                    if len(row) < filled or "".join(row[width:]).strip():
                        raise self.error(
                            count - 1 - len(above),
                            f"has {len(row)} cells when split at {separator!r}, but the top row "
                            f"has {filled}. Use one separator on every line, and put a name "
                            "that holds it in double quotes.",
                        )
                    row = (row + [""] * width)[:width]
                flat += row
        except csv.Error as error:
            raise ArgumentError(f"{self.path} cannot be split into cells: {error}.") from None
        del flat[: width * len(above)]
        columns = {i + 1: list(map(str.strip, flat[i::width])) for i in range(width)}
        return {number: column for number, column in columns.items() if any(column)}

    def columns(self) -> Columns:
        """Split at the declared separator, or at the only one that splits all rows alike.

        The result is empty if no separator makes two columns.
        """
        top = self.header or self.texts[0]
        found = {}
        for separator in self.separator or [each for each in SEPARATORS if each in top]:
            try:
                columns = self.split(separator)
            except ArgumentError:
                if self.separator or (self.header and separator in top.strip(_PADDING)):
                    raise
                continue
            if len(columns) > 1:
                found[separator] = columns
        if len(found) > 1:
            first, second, *_ = found
            raise ArgumentError(
                f"Both {first!r} and {second!r} split every row of {self.path} alike. Name the "
                f"separator in a first line such as {f'sep={first}'!r}."
            )
        return next(iter(found.values()), {})

    def positions(self, values: list[str]) -> dict[str, int]:
        """Map the value of each row to that row, and raise if a value is repeated."""
        positions = dict(zip(values, range(len(values)), strict=True))
        if len(positions) < len(values):
            row = next(row for row, value in enumerate(values) if positions[value] != row)
            raise ArgumentError(
                f"{self.place(positions[values[row]])}, repeats {shown(values[row])} from line "
                f"{self.lines[row]}. Each may be listed only once."
            )
        return positions


def read_rows(path: Location) -> Rows:
    """Read a list in UTF-8 or UTF-16, with any line ends."""
    if (size := path.status().size) > _MAX_BYTES:
        raise ArgumentError(
            f"{path} has {size:,} bytes, but the limit for a list is {_MAX_BYTES >> 30} GiB. "
            "Check that it is the right file."
        )
    try:
        text = decode(path.read_bytes())
    except Undecodable as error:
        raise ArgumentError(f"{path}, line {error.line}, is not UTF-8. Save it as UTF-8.") from None
    # macOS spells accents in file names with separate marks, and lists are often made from those.
    text = unicodedata.normalize("NFC", text)
    text = text.replace("\ufeff", "")  # Files that were joined have several.
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if '""' in text:
        text = _QUOTED_EMPTY_CELL.sub("", text)
    separator = None
    if declaration := _DECLARATION.match(text):
        separator = declaration[1]
        text = "\n" * declaration[0].count("\n") + text[declaration.end() :]
    lines = text.split("\n")
    padding = _PADDING + (separator or "")
    is_filled = np.fromiter(map(bool, map(str.strip, lines, repeat(padding))), bool)
    texts = list(compress(lines, is_filled.tolist()))
    return Rows(path=path, texts=texts, lines=np.flatnonzero(is_filled) + 1, separator=separator)

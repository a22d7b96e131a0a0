"""Decides which images are suspects, and puts an audit's findings in tables."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pyshard.audit.duplicates import Duplicates
from pyshard.audit.matching import Matches, Numbers
from pyshard.data import joins
from pyshard.data.mappings import SUSPECTS
from pyshard.errors import printable

_SUSPECTS = (*SUSPECTS, "label_cosine", "nearest_cosine", "reason", "label_name", "nearest_name")
# What a spreadsheet shows as it is: a word, or a short number with no zero in front.
_PLAIN_START = re.compile(r"[^\W\d_].*|0|[1-9][0-9]{0,10}")
# Where a formula would begin, if the spreadsheet splits the line at another separator.
_LATER_FORMULA = re.compile(r"(?<=[,;|])(?=[\s\"]*[=+\-@])")


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    duplicate: float
    # Of the cosine with the nearest other class, less the cosine with the label.
    suspect: float
    # In degrees from the dominant sub-centre. None if each class has one centre.
    angle: float | None


@dataclass(frozen=True, kw_only=True)
class Findings:
    names: list[str]
    labels: Numbers
    duplicates: Duplicates
    matches: Matches
    # The images that could not be decoded.
    broken: Numbers
    thresholds: Thresholds

    @cached_property
    def is_judged(self) -> NDArray[np.bool_]:
        """Whether an image has a label, and could be decoded."""
        is_judged = self.labels >= 0
        is_judged[self.broken] = False
        return is_judged

    @cached_property
    def _gaps(self) -> NDArray[np.float32]:
        return self.matches.nearest_cosines - self.matches.own

    @cached_property
    def _is_nearer(self) -> NDArray[np.bool_]:
        return self.is_judged & (self._gaps > self.thresholds.suspect)

    @cached_property
    def excused(self) -> Numbers:
        """The images that are near a listed duplicate of their class. Joining makes them right."""
        records, count = np.flatnonzero(self._is_nearer), len(self.names)
        low, high = np.sort([self.labels[records], self.matches.nearest[records]], axis=0)
        listed = self.duplicates.first * count + self.duplicates.second
        return records[np.isin(low * count + high, listed)]

    @cached_property
    def _is_near_another(self) -> NDArray[np.bool_]:
        is_near = self._is_nearer.copy()
        is_near[self.excused] = False
        return is_near

    @cached_property
    def _is_far(self) -> NDArray[np.bool_]:
        angle = self.thresholds.angle
        lowest = -math.inf if angle is None else math.cos(math.radians(angle))
        return self.is_judged & (self.matches.own < lowest)

    @cached_property
    def suspects(self) -> Numbers:
        """The suspect images that could be decoded, the worst first."""
        found = np.flatnonzero(self._is_near_another | self._is_far)
        return found[np.argsort(-self._gaps[found], kind="stable")]

    def reason(self, record: int) -> str:
        reasons = ["near another class"] if self._is_near_another[record] else []
        if self._is_far[record]:
            reasons.append("far from its dominant sub-centre")
        return " and ".join(reasons)


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a name for a formula, a date or another number."""
    name = _LATER_FORMULA.sub("'", printable(name))
    return name if _PLAIN_START.fullmatch(name) else f"'{name}"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows)
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel garbles other scripts.


def duplicates_table(findings: Findings) -> bytes:
    names = findings.names
    rows = (
        (a, b, f"{cosine:.6f}", _as_text(names[a]), _as_text(names[b]), len(names))
        for a, b, cosine in zip(*findings.duplicates, strict=True)
    )
    return _table(joins.HEADER, rows)


def _suspect_rows(findings: Findings) -> Iterator[Sequence[object]]:
    names, labels, matches = findings.names, findings.labels, findings.matches
    for record in findings.broken:
        name = _as_text(names[labels[record]]) if labels[record] >= 0 else ""
        yield record, labels[record], "", "", "", "cannot be decoded", name, ""
    for record in findings.suspects:
        classes = labels[record], matches.nearest[record]
        cosines = f"{matches.own[record]:.6f}", f"{matches.nearest_cosines[record]:.6f}"
        named = (_as_text(names[each]) for each in classes)
        yield record, *classes, *cosines, findings.reason(record), *named


def suspects_table(findings: Findings) -> bytes:
    return _table(_SUSPECTS, _suspect_rows(findings))

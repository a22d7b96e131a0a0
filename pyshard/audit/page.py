"""Shows an audit's worst cases as pictures, in one HTML file that loads nothing else."""

import base64
import html
import io
from collections.abc import Iterable

import numpy as np

from pyshard.audit.findings import Findings
from pyshard.data.pictures import Pictures
from pyshard.errors import DataError, printable

# docs/auditing.md states these.
_MAX_CASES = 200
_EXAMPLES = 3
_SIDE = 112

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>pyshard audit</title>
<style>
body { font-family: sans-serif; margin: 2em; }
td, th { padding: 0.5em 1em; border-bottom: 1px solid #ccc; text-align: left; vertical-align: top; }
td { overflow-wrap: anywhere; }
img { height: 112px; margin: 0 2px 0 0; }
</style>
<h1>Audit</h1>
<p>Before you clean the data, delete the rows that you disagree with from duplicates.csv and
suspects.csv. Each class is shown by the images that are nearest to its centre.</p>
"""


def _text(text: str) -> str:
    return f"<bdi>{html.escape(printable(text))}</bdi>"


def _typical_images(findings: Findings, classes: Iterable[int]) -> dict[int, list[int]]:
    examples: dict[int, list[int]] = {int(each): [] for each in classes}
    records = np.flatnonzero(np.isin(findings.labels, list(examples)) & findings.is_judged)
    for record in records[np.argsort(-findings.matches.own[records], kind="stable")].tolist():
        if len(own := examples[findings.labels.item(record)]) < _EXAMPLES:
            own.append(record)
    return examples


def _image_tags(pictures: Pictures, records: set[int]) -> dict[int, str]:
    """Encode each image anew, so that the page holds only pixels from the data."""
    tags = {}
    for entry in (each for each in pictures if each.number in records):
        try:
            image = pictures.decode(entry)
        except DataError:  # It has changed since it was embedded.
            tags[entry.number] = ""
            continue
        image.thumbnail((2 * _SIDE, _SIDE))
        image.info.clear()
        image.save(file := io.BytesIO(), "JPEG", quality=85)
        title = html.escape(printable(f"record {entry.number}: {entry.key}"))
        source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        tags[entry.number] = f'<img src="{source}" alt="{title}" title="{title}">'
    return tags


def _section(title: str, count: int, header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return f"<h2>{title}</h2>\n<p>None was found.</p>\n"
    lines = ["".join(f"<th>{cell}</th>" for cell in header)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    table = "".join(f"<tr>{line}</tr>\n" for line in lines)
    shown = f"The worst {len(rows):,} of {count:,} are shown."
    return f"<h2>{title}</h2>\n<p>{shown}</p>\n<table>\n{table}</table>\n"


def audit_page(findings: Findings, pictures: Pictures) -> bytes:
    first, second, cosines = (column[:_MAX_CASES].tolist() for column in findings.duplicates)
    suspects, matches = findings.suspects[:_MAX_CASES].tolist(), findings.matches
    labels, nearest = findings.labels[suspects].tolist(), matches.nearest[suspects].tolist()
    examples = _typical_images(findings, {*first, *second, *labels, *nearest})
    tags = _image_tags(pictures, set(suspects).union(*examples.values()))

    def person(number: int, note: str = "") -> str:
        images = "".join(tags[record] for record in examples[number])
        return f"{images}<br>Class {number}, {_text(findings.names[number])}{note}"

    pairs = [
        [f"{cosine:.3f}", person(one), person(other)]
        for one, other, cosine in zip(first, second, cosines, strict=True)
    ]
    images = [
        [
            f"{tags[record]}<br>Record {record}, {findings.reason(record)}",
            person(label, f": cosine {matches.own[record]:.3f}"),
            person(other, f": cosine {matches.nearest_cosines[record]:.3f}"),
        ]
        for record, label, other in zip(suspects, labels, nearest, strict=True)
    ]
    count = len(findings.duplicates.first)
    page = _HEAD + _section("Duplicate classes", count, ["Cosine", "Class", "Duplicate"], pairs)
    header = ["Image", "Its label", "The nearest other class"]
    page += _section("Suspect images", len(findings.suspects), header, images)
    return f"{page}</html>\n".encode()

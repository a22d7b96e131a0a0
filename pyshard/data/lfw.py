"""LFW's `pairs.txt`, which names the images of each pair."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyshard.data.lists import read_rows
from pyshard.errors import DataError, storage_errors
from pyshard.storage.paths import locate


def read_pair_list(path: Path, folder: Path) -> tuple[list[bytes], NDArray[np.bool_]]:
    """Read the listed images. A missing one raises, since leaving it out would shift the folds."""
    rows = read_rows(locate(path, "path"))
    lines = [text.split() for text in rows.whole()]
    if not lines or len(lines[0]) > 2 or not all(map(str.isdecimal, lines[0])):
        raise DataError(f"{path} must begin with its numbers of folds and pairs, as LFW's does.")
    expected = 2 * math.prod(map(int, lines[0]))
    if len(lines) - 1 != expected or not expected:
        raise DataError(
            f"{path} has {len(lines) - 1} pairs, but its first line promises {expected}."
        )
    images, same = [], []
    for row, cells in enumerate(lines[1:], 1):
        same.append(len(cells) == 3)
        if len(cells) == 3:
            cells = [*cells[:2], cells[0], cells[2]]
        if len(cells) != 4 or not (cells[1].isdecimal() and cells[3].isdecimal()):
            raise rows.error(
                row, "must be a name and two numbers, or two names with a number each."
            )
        for name, number in (cells[:2], cells[2:]):
            if name in (".", "..") or "/" in name:
                raise rows.error(row, "has a name that is no folder's.")
            file = folder / name / f"{name}_{int(number):04}.jpg"
            if not file.exists() and file.with_suffix(".png").exists():  # As aligners write them.
                file = file.with_suffix(".png")
            with storage_errors("read", file):
                images.append(file.read_bytes())
    return images, np.array(same)

"""Files whose names differ in a number, which may count ranks or may count a run's saves."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pyshard.checkpoint.formats.common import keys
from pyshard.checkpoint.formats.common.folder import Series
from pyshard.checkpoint.optimizer_state import step_count
from pyshard.checkpoint.streaming.lazy import LazyArray, Slice
from pyshard.checkpoint.streaming.reader import CHUNK_BYTES

NUMBER = re.compile(r"[0-9]+")
# The word just before a number.
_RANK = re.compile(
    # Not "8gpu", which is a count.
    r"(rank|(?<!\d)[gnxt]pu|cuda|device|shard|part|split|worker|proc)[-_=:.@]?$",
    re.I,
)
_TIME = re.compile(r"(epoch|step|iter|iteration|(?<![a-z])ep)s?[-_=:.]?$", re.I)
_COUNTER = re.compile(
    r"(^|[-._/ ]|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(epoch|step|iter|iteration|num_batches_tracked)s?_?(?:num|number|no|id|idx|index|count)?)$"
)
# How many files, weights and rows of each are compared.
_COMPARED_FILES = 4
_COMPARED_WEIGHTS = 8
_COMPARED_ROWS = 16


def numbers(name: str) -> list[int]:
    return [int(digits) for digits in NUMBER.findall(name)]


def varying_fields(names: Sequence[str]) -> list[int]:
    """Which of their numbers differ, in names that are alike in all else."""
    columns = zip(*map(numbers, names), strict=True)
    return [field for field, column in enumerate(columns) if len(set(column)) > 1]


def _rank_field(names: Sequence[str]) -> int | None:
    """Which number is the rank. The others name the checkpoint."""
    before = [names[0][: match.start()] for match in NUMBER.finditer(names[0])]
    possible = [field for field, text in enumerate(before) if not _TIME.search(text)]
    named = [field for field in possible if _RANK.search(before[field])]
    varying = [field for field in varying_fields(names) if field in possible]
    for fields in ([field for field in named if field in varying], varying, named, possible):
        if fields:
            return fields[-1]
    return None


def families(names: Iterable[str]) -> dict[str, list[str]]:
    """By pattern, such as "fc_*.npy". A file with no number that may be a rank is its own."""
    alike = defaultdict(list)
    for name in names:
        alike[tuple(NUMBER.split(name))].append(name)
    found = defaultdict(list)
    for group in alike.values():
        field = _rank_field(group)
        for name in sorted(group, key=numbers):
            if field is None:
                found[name].append(name)
            else:
                rank = list(NUMBER.finditer(name))[field]
                found[f"{name[: rank.start()]}*{name[rank.end() :]}"].append(name)
    return dict(found)


def names_ranks(pattern: str) -> bool:
    """Whether the pattern itself says that its number is a rank, as "fc_rank*.npy" does."""
    before, star, _ = pattern.rpartition("*")
    return bool(star and _RANK.search(before))


def series_of(pattern: str, names: Sequence[str]) -> Series:
    before, _, after = pattern.rpartition("*")
    return Series(before, after, digits=min(map(len, names)) - len(before) - len(after))


class Save(NamedTuple):
    """What a file shows of the moment at which it was saved. All ranks agree on it."""

    counters: dict[str, int]
    weights: dict[str, LazyArray]

    @staticmethod
    def of(tree: Any, weights: dict[str, LazyArray]) -> "Save":
        counters: dict[str, int] = {}
        loaded = set()
        for path, node in keys.nodes(tree):
            name = keys.dotted(path[-1:])
            if (match := _COUNTER.search(name)) is None:
                continue
            if isinstance(node, LazyArray):  # Each layer may have one, and each is a read.
                if match[2] in loaded:
                    continue
                loaded.add(match[2])
            if (count := step_count(node)) is not None:
                counters.setdefault(name, count)
        return Save(counters, weights)

    def differences(self, other: "Save") -> list[str]:
        """The counters that differ, or else some weights that differ by more than rounding."""
        counters = self.counters.items()
        if differing := [name for name, n in counters if other.counters.get(name, n) != n]:
            return differing
        shared = [name for name in self.weights if name in other.weights]
        # The last layers, since the first may be frozen.
        last = shared[-_COMPARED_WEIGHTS:]
        return [name for name in last if _differ(self.weights[name], other.weights[name])]


def _checksums(array: LazyArray) -> list[int]:
    return [crc for payload in array.payloads() for crc in payload.crcs]


def are_alike(first: LazyArray, second: LazyArray) -> bool:
    """By their checksums if they have any, since checking a few rows would read them all."""
    if _checksums(first) and _checksums(second) and _checksums(first) != _checksums(second):
        return False
    return not _differ(first, second)


def _differ(first: LazyArray, second: LazyArray) -> bool:
    if first.shape != second.shape:
        return True
    if max(first.row_bytes, second.row_bytes) > CHUNK_BYTES:
        return False
    rows = range(min(first.rows, first.block_rows, _COMPARED_ROWS))
    ours, theirs = (Slice(array, rows).load().astype(np.float64) for array in (first, second))
    with np.errstate(all="ignore"):
        return bool(np.linalg.norm(ours - theirs) > 1e-5 * np.linalg.norm(ours))


def sample(names: Sequence[str], first: str | None = None) -> list[str]:
    """Enough of a family to tell what its number counts."""
    return sorted(names, key=lambda name: name != first)[:_COMPARED_FILES]


def separate_saves(saves: Sequence[Save]) -> list[str]:
    """What shows that each is from another moment. Empty if any two may be ranks of one save."""
    differences = [first.differences(second) for first, second in pairwise(saves)]
    return differences[0] if differences and all(differences) else []

"""A checkpoint's folder, and the numbered files in it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pyshard.checkpoint.io import containers, json_tree, tree
from pyshard.checkpoint.io.arrays import LazyArray, bytes_of
from pyshard.checkpoint.io.source import MAX_SHARDS, Payload, SourceFile
from pyshard.checkpoint.io.tree import checked
from pyshard.errors import BadFileError, CheckpointError, listed
from pyshard.storage.store import Location

_TEXT = (".json", ".yaml")

NUMBER = re.compile(r"[0-9]+")


class RankPattern(NamedTuple):
    """A pattern for file names that differ only in the rank."""

    before: str
    after: str
    digits: int = 1

    @staticmethod
    def from_tree(parts: Any) -> "RankPattern":
        before, after, digits = parts
        series = RankPattern(checked(before, str), checked(after, str), checked(digits, int))
        if not 0 < digits < 256 or any(mark in before + after for mark in "/\0"):
            raise ValueError("its pattern is no file's name")
        return series

    def name(self, rank: int) -> str:
        return f"{self.before}{rank:0{self.digits}}{self.after}"

    def rank(self, name: str) -> int | None:
        number = name[len(self.before) : len(name) - len(self.after)]
        if number.isascii() and number.isdigit() and self.name(int(number)) == name:
            return int(number)
        return None


class Folder:
    """A checkpoint's folder. It records which files and sidecars a format reads through it."""

    def __init__(self, location: Location) -> None:
        self.location = location
        # macOS leaves "._name" beside each file that it copies to a foreign disk.
        self.names = [name for name in location.files() if not name.startswith("._")]
        self.sidecars: dict[str, LazyArray] = {}
        self.sidecar_payloads: list[Payload] = []
        self.sidecar_trees: dict[str, Any] = {}
        self._present = set(self.names)
        self._files: dict[str, SourceFile] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._present

    @property
    def files(self) -> list[SourceFile]:
        """The files that have been asked for so far."""
        return list(self._files.values())

    @property
    def is_mid_commit(self) -> bool:
        return self.location.store.is_mid_commit(self.location.path)

    def present(self, *names: str) -> list[str]:
        return [name for name in names if name in self]

    def matching(self, pattern: str) -> list[re.Match[str]]:
        expression = re.compile(pattern, re.ASCII)
        return [match for name in self.names if (match := expression.fullmatch(name))]

    def members(self, *series: RankPattern) -> list[str]:
        return [name for name in self.names if any(s.rank(name) is not None for s in series)]

    def world_size(self, *series: RankPattern, recorded: int | None = None) -> int:
        """Return the number of ranks, and raise unless every pattern has a file for each."""
        found = {each: self._ranks(each) for each in series}
        size = recorded or 1 + max(max(ranks, default=0) for ranks in found.values())
        for each, ranks in found.items():
            self._require_whole(each, ranks, size)
        if size > MAX_SHARDS:
            raise CheckpointError(f"{self.location} has {size} shards; the limit is {MAX_SHARDS}.")
        return size

    def _ranks(self, series: RankPattern) -> list[int]:
        return sorted(rank for name in self.names if (rank := series.rank(name)) is not None)

    def _require_whole(self, series: RankPattern, ranks: list[int], size: int) -> None:
        if ranks and ranks[-1] >= size:
            raise CheckpointError(
                f"{self.location / series.name(ranks[-1])} is left over from another run: this "
                f"checkpoint has {size} ranks. Move it away."
            )
        if len(ranks) < size:
            missing = min(set(range(len(ranks) + 1)) - set(ranks))
            raise CheckpointError(
                f"{self.location / series.name(missing)} is missing: found {_in_words(ranks)}. "
                f"Copy it from the node that ran rank {missing}."
            )

    def rank_files(self, series: RankPattern) -> list[SourceFile]:
        """Return the files in the order of their ranks, and raise if one is missing."""
        return [self.file(series.name(rank)) for rank in range(self.world_size(series))]

    def file(self, name: str) -> SourceFile:
        if name not in self._files:
            # Names can come from a manifest, and must not lead out of the folder.
            if name not in self:
                raise BadFileError(f"{self.location}/{name} is missing. Copy it again.")
            self._files[name] = SourceFile(self.location / name)
        return self._files[name]

    def load(self, name: str) -> Any:
        return containers.load(self.file(name))

    def json(self, name: str) -> Any:
        file = self.file(name)
        with file.parsing("JSON"):
            return json_tree.parse(file.read(0, file.size))

    def sidecar(self, name: str) -> Any:
        """Keep a file to be copied unchanged, if it exists. Return its tree, unless it is text."""
        if name not in self:
            return None
        self.sidecars[name] = bytes_of(self.file(name).whole())
        if name.endswith(_TEXT):
            return None
        loaded = self.sidecar_trees[name] = self.load(name)
        for payload in tree.payloads(loaded):
            if payload.crcs:
                self.sidecar_payloads.append(payload)
        return loaded


def _in_words(ranks: list[int]) -> str:
    """Describe a sorted list of ranks, as in "ranks 0-2 and 4-7"."""
    if not ranks:
        return "no rank's"
    if len(ranks) == 1:
        return f"rank {ranks[0]} only"
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"ranks {' and '.join(spans) if len(spans) == 2 else listed(spans)}"


def require_same(values: Iterable[tuple[SourceFile, Any]], what: str) -> None:
    """Raise unless all files have the same value, and name the one that differs from most."""
    described = [(file, str(value)) for file, value in values]
    ((usual, _),) = Counter(value for _, value in described).most_common(1)
    like = next(file for file, value in described if value == usual)
    for file, value in described:
        if value != usual:
            raise file.error(
                f"has {what} {value[:200]}, but {like.name} has {usual[:200]}. "
                "They are from different runs or steps."
            )


def numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in NUMBER.findall(name)]


def numbered_groups(names: Iterable[str]) -> dict[str, list[str]]:
    """Group files by patterns such as "fc_*.npy", in the order of their numbers.

    A name with several numbers may be in several groups. A name that is like no other has the
    pattern of its last number. The names cannot say whether the number counts ranks.

    A name with several numbers may be in several families. One that is like no other has the
    pattern of its last number.
    """
    found, last_patterns = defaultdict(list), {}
    for name in sorted(names, key=numbers_in):
        for number in NUMBER.finditer(name):
            last_patterns[name] = f"{name[: number.start()]}*{name[number.end() :]}"
            found[last_patterns[name]].append(name)
    several = {pattern: members for pattern, members in found.items() if len(members) > 1}
    taken = {name for members in several.values() for name in members}
    return several | {each: [name] for name, each in last_patterns.items() if name not in taken}


def rank_pattern(pattern: str, names: Sequence[str]) -> RankPattern:
    before, _, after = pattern.rpartition("*")
    return RankPattern(before, after, digits=min(map(len, names)) - len(before) - len(after))

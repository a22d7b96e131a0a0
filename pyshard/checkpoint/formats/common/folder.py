"""A checkpoint's folder, and the numbered files in it."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from pyshard.checkpoint import containers
from pyshard.checkpoint.contents import Contents, Head
from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import MAX_SHARDS, Payload, SourceFile
from pyshard.checkpoint.streaming.stored import bytes_of
from pyshard.errors import CheckpointError, listed, storage_errors

_TEXT = (".json", ".yaml")
# Where output waits to be committed, and the file there that says a commit is under way.
WORKSPACE, JOURNAL = ".pyshard-tmp", "journal.json"


class Series(NamedTuple):
    """File names that differ only in the rank."""

    before: str
    after: str
    digits: int = 1

    def name(self, rank: int) -> str:
        return f"{self.before}{rank:0{self.digits}}{self.after}"

    def rank(self, name: str) -> int | None:
        number = name[len(self.before) : len(name) - len(self.after)]
        if number.isascii() and number.isdigit() and self.name(int(number)) == name:
            return int(number)
        return None


class Folder:
    """It remembers the files that a format reads through it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with storage_errors("read", path), os.scandir(path) as entries:
            # macOS leaves "._name" beside each file that it copies to a foreign disk.
            self.names = sorted(e.name for e in entries if not e.is_dir() and e.name[:2] != "._")
        self._present = set(self.names)
        self._files: dict[str, SourceFile] = {}
        self._companions: dict[str, LazyArray] = {}
        self._payloads: list[Payload] = []

    def __contains__(self, name: str) -> bool:
        return name in self._present

    @property
    def is_mid_commit(self) -> bool:
        return (self.path / WORKSPACE / JOURNAL).exists()

    def present(self, *names: str) -> list[str]:
        return [name for name in names if name in self]

    def matching(self, pattern: str) -> list[re.Match[str]]:
        return list(filter(None, map(re.compile(pattern, re.ASCII).fullmatch, self.names)))

    def members(self, *series: Series) -> list[str]:
        return [name for name in self.names if any(s.rank(name) is not None for s in series)]

    def world_size(self, *series: Series, recorded: int | None = None) -> int:
        """How many ranks there are, once each series is seen to have them all."""
        found = [{s.rank(name) for name in self.names} - {None} for s in series]
        ranks = [sorted(rank for rank in each if rank is not None) for each in found]
        size = recorded or 1 + max(max(each, default=0) for each in ranks)
        for one, have in zip(series, ranks, strict=True):
            if have and have[-1] >= size:
                raise CheckpointError(
                    f"{self.path / one.name(have[-1])} is left over from another run: this "
                    f"checkpoint has {size} ranks. Move it away."
                )
            if len(have) < size:
                rank = next((r for r, other in enumerate(have) if r != other), len(have))
                raise CheckpointError(
                    f"{self.path / one.name(rank)} is missing: found {_spans(have)}. "
                    f"Copy it from the node that ran rank {rank}."
                )
        if size > MAX_SHARDS:
            raise CheckpointError(f"{self.path} has {size} shards; the limit is {MAX_SHARDS}.")
        return size

    def file(self, name: str) -> SourceFile:
        if name not in self._files:
            # Names can come from a manifest, and must not lead out of the folder.
            if name not in self:
                raise CheckpointError(f"{self.path}{os.sep}{name} is missing. Copy it again.")
            self._files[name] = SourceFile(self.path / name)
        return self._files[name]

    def load(self, name: str) -> Any:
        return containers.load(self.file(name))

    def json(self, name: str) -> Any:
        file = self.file(name)
        with file.parsing("JSON"):
            return json.loads(file.read(0, file.size))

    def companion(self, name: str) -> Any:
        """Keep a file as it is, if it is there. Returns its tree, unless it is text."""
        if name not in self:
            return None
        file = self.file(name)
        self._companions[name] = bytes_of(Payload(file, 0, file.size))
        if name.endswith(_TEXT):
            return None
        loaded = self.load(name)
        self._payloads.extend(payload for payload in tree.payloads(loaded) if payload.crcs)
        return loaded

    def contents(
        self, format: str, framework: str, heads: dict[str, Head], **fields: Any
    ) -> Contents:
        state = {key: value for key, value in fields.pop("state", {}).items() if value is not None}
        return Contents(
            format,
            heads,
            framework,
            state,
            companions=self._companions,
            path=self.path,
            files=list(self._files.values()),
            companion_payloads=self._payloads,
            **fields,
        )


def _spans(ranks: list[int]) -> str:
    runs = (
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda x: x[1] - x[0])
    )
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(ranks) < 2:
        return f"rank {ranks[0]} only" if ranks else "no rank's"
    return f"ranks {' and '.join(spans) if len(spans) == 2 else listed(spans)}"


def require_same(values: Iterable[tuple[SourceFile, Any]], what: str) -> None:
    """Name the file that differs from most of the others."""
    described = [(file, str(value)) for file, value in values]
    ((usual, _),) = Counter(value for _, value in described).most_common(1)
    like = next(file for file, value in described if value == usual)
    for file, value in described:
        if value != usual:
            raise file.error(
                f"has {what} {value[:200]}, but {like.name} has {usual[:200]}. "
                "They are from different runs or steps."
            )

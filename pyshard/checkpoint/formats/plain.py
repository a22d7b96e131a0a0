"""Numbered `.npy`, `.pt`, `.pdparams` or `.safetensors` files from no trainer that we know."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pyshard.checkpoint import containers
from pyshard.checkpoint.containers.paddle_file import unwrap
from pyshard.checkpoint.contents import DEFAULT_HEAD, STANDARD_TENSORS, Contents, Reading
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import MAX_NODES, MAX_SHARDS, SourceFile
from pyshard.errors import CheckpointError, ambiguous, listed

_EXTENSIONS = (".npy", ".npz", ".pt", ".pth", ".pdparams", ".safetensors")
_NUMBER = re.compile(r"[0-9]+")


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in _NUMBER.findall(name)]


def _varying_fields(names: Sequence[str]) -> list[int]:
    """Which of their numbers differ, in names that are alike in all else."""
    columns = zip(*map(_numbers, names), strict=True)
    return [field for field, column in enumerate(columns) if len(set(column)) > 1]


def _arrays(file: SourceFile) -> dict[str, LazyArray]:
    """By dotted path."""
    arrays = {}
    count = 0

    def visit(node: Any, path: str) -> None:
        nonlocal count
        count += 1
        if count > MAX_NODES:
            raise ValueError("it has too many entries")
        if (array := unwrap(node)) is not None:
            arrays[path] = array
        elif isinstance(node, dict | list):
            children = node.items() if isinstance(node, dict) else enumerate(node)
            for key, child in children:
                visit(child, f"{path}.{key}" if path else str(key))

    tree = containers.load(file)
    with file.parsing("a file of tensors"):
        visit(tree, "")
    return arrays


class _Rank(NamedTuple):
    tensors: dict[str, Shard]
    # The names of the file's other tensors.
    others: list[str]
    # Whether it holds just what `merge` writes.
    is_merged: bool


def _read_rank(file: SourceFile, key: str | None) -> _Rank:
    arrays = _arrays(file)
    is_bare = list(arrays) == [""]
    if key in (None, "weight") and "weight" in arrays:
        paths = {name: name for name in STANDARD_TENSORS if name in arrays}
    elif key is not None and key in arrays:
        paths = {"weight": key}
    elif is_bare or (key is None and len(arrays) == 1):
        paths = {"weight": next(iter(arrays))}
    else:
        lacking = f", but no {key}" if key else ""
        problem = f"{file.location} holds {listed(arrays) or 'no tensors'}{lacking}."
        raise ambiguous(problem, "key", "to name the centres")
    others = [path for path in arrays if path not in paths.values()]
    tensors = {name: Shard(file, arrays[path]) for name, path in paths.items()}
    return _Rank(tensors, others, is_merged="weight" in arrays and not others)


def _in_order(files: Sequence[SourceFile]) -> tuple[list[SourceFile], list[int]]:
    """Sorted and checked by number, if their paths differ in just one. Also returns those."""
    paths = [str(file.location) for file in files]
    ((commonest, count),) = Counter(paths).most_common(1)
    if count > 1:
        raise CheckpointError(f"{commonest} is listed twice.")
    if len({_NUMBER.sub("#", path) for path in paths}) > 1:
        return list(files), []
    files = sorted(files, key=lambda file: _numbers(str(file.location)))
    fields = _varying_fields(paths)
    if len(fields) != 1:
        return files, []
    numbers = [_numbers(str(file.location))[fields[0]] for file in files]
    for index in range(1, len(files)):
        before = numbers[index - 1]
        if numbers[index] != before + 1:
            raise files[index].error(
                f"follows number {before}: the shard numbered {before + 1} is missing."
            )
    return files, numbers


def _class_axis(ranks: list[_Rank]) -> int:
    weights = [rank.tensors["weight"] for rank in ranks]
    axis = shards.uneven_axis(weights)
    widths = [array.shape[1] for _, array in weights]
    if axis == 1 and widths != sorted(widths, reverse=True):
        axis = None  # No rule splits classes so. These may be rows of mixed widths.
    if axis is not None:
        return axis
    if len(ranks) == 1 and ranks[0].is_merged:
        return 0
    shapes = [array.shape for _, array in weights]
    problem = f"{weights[0].file.location} and the other shards have shapes {listed(shapes)}."
    raise ambiguous(problem, "class_axis", "as 0 if a row is a class, or 1 if a column is")


class Plain(Format):
    name = "plain"
    framework = ""
    automatic = False

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        if folder.is_mid_commit:
            return {}
        alike = defaultdict(list)
        for name in folder.names:
            if name.endswith(_EXTENSIONS) and _NUMBER.search(name):
                alike[_NUMBER.sub("#", name)].append(name)
        found: dict[str, list[str]] = {}
        for names in alike.values():
            # Where several numbers vary, the last is the rank, and the rest name the checkpoint.
            field = max(_varying_fields(names), default=-1)
            for name in names:
                rank = list(_NUMBER.finditer(name))[field]
                found.setdefault(f"{name[: rank.start()]}*{name[rank.end() :]}", []).append(name)
        return found

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        files, numbers = _in_order([folder.file(name) for name in self.detect(folder)[prefix]])
        if numbers and numbers[0] != 0 and options.num_classes is None:
            raise ambiguous(
                f"The shards start at {files[0].location}, so the one numbered 0 may be missing.",
                "num_classes",
                "to check, or pass a list of the files",
            )
        reading = self.read_files(files, options)
        return replace(reading, next_file=f"a file after {files[-1].name}")

    def read_files(self, files: Sequence[SourceFile], options: ReadOptions) -> Reading:
        if len(files) > MAX_SHARDS:
            raise CheckpointError(f"There are {len(files)} shards; the limit is {MAX_SHARDS}.")
        files, _ = _in_order(files)
        ranks = [_read_rank(file, options.key) for file in files]
        found = shards.collect([rank.tensors for rank in ranks])
        axis = _class_axis(ranks) if options.class_axis is None else options.class_axis
        lost = []
        if ranks[0].others:
            lost.append(f"The shards' other tensors are left out: {listed(ranks[0].others)}.")
        return Reading(
            contents=Contents(heads={DEFAULT_HEAD: shards.join(found, axis)}),
            format=self.name,
            location=files[0].location.parent,
            files=files,
            lost=lost,
        )


PLAIN = Plain()
FORMATS = [PLAIN]

"""Numbered `.npy`, `.pt`, `.pdparams` or `.safetensors` files from no trainer that we know."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pyshard.checkpoint import containers
from pyshard.checkpoint.containers.paddle_file import unwrap
from pyshard.checkpoint.contents import DEFAULT_HEAD, STANDARD_TENSORS, Contents
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.streaming.source import MAX_NODES, MAX_SHARDS, SourceFile
from pyshard.errors import CheckpointError, ambiguous, listed

_EXTENSIONS = (".npy", ".npz", ".pt", ".pth", ".pdparams", ".safetensors")
_NUMBER = re.compile(r"[0-9]+")


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in _NUMBER.findall(name)]


def _arrays(file: SourceFile) -> dict[str, Any]:
    """By dotted path."""
    budget = iter(range(MAX_NODES))

    def visit(node: Any, path: str) -> Iterator[tuple[str, Any]]:
        if next(budget, None) is None:
            raise ValueError("it has too many entries")
        if (array := unwrap(node)) is not None:
            yield path, array
        elif isinstance(node, dict | list):
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                yield from visit(value, f"{path}.{key}" if path else str(key))

    tree = containers.load(file)
    with file.parsing("a file of tensors"):
        return dict(visit(tree, ""))


def _tensors(file: SourceFile, key: str | None) -> tuple[dict[str, Shard], list[str]]:
    """The head's tensors, and the names of the others."""
    arrays = _arrays(file)
    if key in (None, "weight") and "weight" in arrays:
        keys = {name: name for name in STANDARD_TENSORS if name in arrays}
    elif key in arrays or list(arrays) == [""] or (key is None and len(arrays) == 1):
        keys = {"weight": key if key in arrays else next(iter(arrays))}
    else:
        problem = f"{file.path} holds {listed(arrays) or 'no tensors'}"
        raise ambiguous(
            f"{problem}{f', but no {key}' if key else ''}.", "key", "to name the centres"
        )
    others = [name for name in arrays if name not in keys.values()]
    return {name: Shard(file, arrays[path]) for name, path in keys.items()}, others


def _in_order(files: Sequence[SourceFile]) -> tuple[list[SourceFile], list[int]]:
    """Sorted and checked by number, if their paths differ in just one. Also returns those."""
    paths = [str(file.path) for file in files]
    for path, count in Counter(paths).most_common(1):
        if count > 1:
            raise CheckpointError(f"{path} is listed twice.")
    if len({_NUMBER.sub("#", path) for path in paths}) > 1:
        return list(files), []
    files = sorted(files, key=lambda file: _numbers(str(file.path)))
    columns = [
        c for c in zip(*(_numbers(str(f.path)) for f in files), strict=True) if len(set(c)) > 1
    ]
    if len(columns) != 1:
        return files, []
    for before, after, file in zip(columns[0], columns[0][1:], files[1:], strict=False):
        if after != before + 1:
            raise file.error(
                f"follows number {before}: the shard numbered {before + 1} is missing."
            )
    return files, list(columns[0])


class Plain(Format):
    name, framework = "plain", ""
    automatic = False

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name in () if folder.is_mid_commit else folder.names:
            if name.endswith(_EXTENSIONS) and _NUMBER.search(name):
                groups[_NUMBER.sub("#", name)].append(name)
        found: dict[str, list[str]] = {}
        for names in groups.values():
            # Where several numbers vary, the last is the rank, and the rest name the checkpoint.
            columns = zip(*map(_numbers, names), strict=True)
            field = max((i for i, c in enumerate(columns) if len(set(c)) > 1), default=-1)
            for name in names:
                rank = list(_NUMBER.finditer(name))[field]
                found.setdefault(f"{name[: rank.start()]}*{name[rank.end() :]}", []).append(name)
        return found

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        files, numbers = _in_order([folder.file(name) for name in self.detect(folder)[prefix]])
        if numbers and numbers[0] != 0 and options.num_classes is None:
            problem = f"The shards start at {files[0].path}, so the one numbered 0 may be missing."
            raise ambiguous(problem, "num_classes", "to check, or pass a list of the files")
        return self.read_files(files, options, next_file=f"a file after {files[-1].name}")

    def read_files(
        self, files: Sequence[SourceFile], options: ReadOptions, **fields: Any
    ) -> Contents:
        if len(files) > MAX_SHARDS:
            raise CheckpointError(f"There are {len(files)} shards; the limit is {MAX_SHARDS}.")
        files, _ = _in_order(files)
        ranks = [_tensors(file, options.key) for file in files]
        found = shards.collect([tensors for tensors, _ in ranks])
        axis = options.class_axis
        if axis is None:
            axis = shards.uneven_axis(found["weight"])
            widths = [shard.array.shape[1] for shard in found["weight"]]
            if axis == 1 and widths != sorted(widths, reverse=True):
                axis = None  # No rule splits classes so. These may be rows of mixed widths.
        if axis is None and len(files) == 1 and "weight" in _arrays(files[0]) and not ranks[0][1]:
            axis = 0  # As `merge` writes it.
        if axis is None:
            shapes = [shard.array.shape for shard in found["weight"]]
            problem = f"{files[0].path} and the other shards have shapes {listed(shapes)}."
            raise ambiguous(problem, "class_axis", "as 0 if a row is a class, or 1 if a column is")
        others = ranks[0][1]
        return Contents(
            self.name,
            {DEFAULT_HEAD: shards.join(found, axis)},
            path=files[0].path.parent,
            files=files,
            lost=[f"The shards' other tensors are left out: {listed(others)}."] if others else [],
            **fields,
        )


PLAIN = Plain()
FORMATS = [PLAIN]

"""`.npy`, `.pt`, `.pdparams` or `.safetensors` files from no trainer that pyshard knows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pyshard.checkpoint.backbones import families, image_input, select
from pyshard.checkpoint.contents import (
    BUFFER,
    DEFAULT_HEAD,
    STANDARD_TENSORS,
    STATISTICS,
    SUB_CENTRES,
    Contents,
    ReadResult,
    is_extra,
)
from pyshard.checkpoint.formats.common import shards, tensor_names
from pyshard.checkpoint.formats.common.folder import NUMBER, Folder, numbered_groups, numbers_in
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.source import MAX_SHARDS, SourceFile
from pyshard.checkpoint.io.tree import dotted
from pyshard.checkpoint.optimizer_state import our_name, step_count
from pyshard.errors import CheckpointError, ambiguous, listed

# What may lie beside the centres, by the end of its name.
_BESIDE = {name: name for name in (*STANDARD_TENSORS, "max_exp_avg_sq") if name != "weight"}
_BESIDE |= dict.fromkeys(("momentum_buffer", "mom", "weight_mom", "weight_momentum"), "momentum")
_BESIDE |= {"weight_exp_avg": "exp_avg", "weight_exp_avg_sq": "exp_avg_sq"}
_IN_OPTIMIZER = re.compile(r"((?:.*\.)?state\.\d+)\.(\w+)")

EXTENSIONS = (".npy", ".npz", ".pt", ".pth", ".ckpt", ".pdparams", ".safetensors")


def _varying_fields(names: Sequence[str]) -> list[int]:
    """Return the positions of the numbers that differ between otherwise equal names."""
    columns = zip(*map(numbers_in, names), strict=True)
    return [field for field, column in enumerate(columns) if len(set(column)) > 1]


class PlainFile:
    """One such file, in which the centres and what belongs to them are found by name."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.tree = containers.load(file)
        self.arrays = {
            dotted(path): array for path, array in tensor_names.arrays_by_path(self.tree).items()
        }

    def _obvious_key(self) -> str | None:
        """Return the key of the centres, if no option is needed to find them."""
        if "weight" in self.arrays:
            return "weight"
        if len(self.arrays) == 1:
            return next(iter(self.arrays))
        weights = [name for name in self.arrays if name.endswith("weight")]
        key = min(weights, key=len, default=None)
        if key is None:
            return None
        own = {key, *(tensor_names.stem_of(key) + ending for ending in _BESIDE)}
        return key if all(name in own or not a.shape for name, a in self.arrays.items()) else None

    def centres_key(self, key: str | None) -> str:
        if key in self.arrays and key is not None:
            return key
        if (key is None or list(self.arrays) == [""]) and (
            found := self._obvious_key()
        ) is not None:
            return found
        lacking = f", but no {key}" if key else ""
        names = listed(tensor_names.likeliest_first(self.arrays)) or "no tensors"
        raise ambiguous(
            f"{self.file.location} holds {names}{lacking}.", "key", "to name the centres"
        )

    def per_class(self, key: str, class_axis: int) -> dict[str, str]:
        """Return the paths of the per-class tensors, by their StoredHead names."""
        centres, stem = self.arrays[key], tensor_names.stem_of(key)
        paths = {"weight": key}
        for ending, name in _BESIDE.items():
            shape = (centres.shape[class_axis],) if name.startswith("bias") else centres.shape
            for path in (stem + ending, f"{key}_{ending}"):
                # Under our own names, a tensor that does not fit shows a damaged file.
                is_ours = key == "weight" and path in STANDARD_TENSORS
                if path not in self.arrays or path in paths.values():
                    continue
                if is_ours or self.arrays[path].shape == shape:
                    paths.setdefault(name, path)
        if key == "weight" and class_axis == 0:  # As `merge` writes them.
            paths |= {name: name for name in self.arrays if is_extra(name) and self._is_long(name)}
        for name, path in self._optimizer_state(paths).items():
            paths.setdefault(name, path)
        return paths

    def _is_long(self, name: str) -> bool:
        return self.arrays[name].shape[:1] == self.arrays["weight"].shape[:1]

    def _optimizer_state(self, taken: dict[str, str]) -> dict[str, str]:
        """Find the centres' state in a torch optimizer, if nothing else has their shape."""
        shape = self.arrays[taken["weight"]].shape
        alike = [path for path, array in self.arrays.items() if array.shape == shape]
        matches = [_IN_OPTIMIZER.fullmatch(path) for path in alike if path not in taken.values()]
        if len({match and match[1] for match in matches}) != 1:
            return {}
        return {our_name(match[2]): match[0] for match in matches if match}

    def step_beside(self, path: str) -> Any:
        """Return the step count that belongs to this tensor of Adam's, or None."""
        wanted = f"{path[: path.rfind('.') + 1]}step"
        return next(
            (n for path, n in tensor_names.walk_unwrapped(self.tree) if dotted(path) == wanted),
            None,
        )

    def statistics(self) -> dict[str, str]:
        """Return the path of each of the head's single numbers that the file has just once."""
        paths = {}
        for name in (*STATISTICS, SUB_CENTRES):
            found = [path for path in self.arrays if path.rpartition(".")[2] == name]
            if len(found) == 1 and self.arrays[found[0]].shape in ((), (1,)):
                paths[name] = found[0]
        return paths


def _in_order(files: Sequence[SourceFile]) -> tuple[list[SourceFile], list[int]]:
    """Sort and check files whose paths differ in one number, and return those numbers too."""
    paths = [str(file.location) for file in files]
    ((commonest, count),) = Counter(paths).most_common(1)
    if count > 1:
        raise CheckpointError(f"{commonest} is listed twice.")
    if len({NUMBER.sub("#", path) for path in paths}) > 1:
        return list(files), []
    files = sorted(files, key=lambda file: numbers_in(str(file.location)))
    fields = _varying_fields(paths)
    if len(fields) != 1:
        return files, []
    numbers = [numbers_in(str(file.location))[fields[0]] for file in files]
    for index in range(1, len(files)):
        before = numbers[index - 1]
        if numbers[index] != before + 1:
            raise files[index].error(
                f"follows number {before}: the shard numbered {before + 1} is missing."
            )
    return files, numbers


def _class_axis(weights: list[StoredShard], is_merged: bool) -> int:
    axis = shards.uneven_axis(weights)
    widths = [array.shape[1] for _, array in weights]
    if axis == 1 and widths != sorted(widths, reverse=True):
        axis = None  # No rule splits classes so. These may be rows of mixed widths.
    if axis is not None:
        return axis
    if is_merged:
        return 0
    shapes = [array.shape for _, array in weights]
    problem = f"{weights[0].file.location} and the other shards have shapes {listed(shapes)}."
    raise ambiguous(problem, "class_axis", "as 0 if a row is a class, or 1 if a column is")


def _is_merged(files: Sequence[PlainFile], key: str) -> bool:
    """Whether the source is one file that holds just what `merge` writes."""
    first = files[0]
    tensors = first.arrays.keys() - {SUB_CENTRES}
    return len(files) == 1 and key == "weight" and len(first.per_class(key, 0)) == len(tensors)


def _with_backbone(contents: Contents, file: PlainFile) -> tuple[Contents, set[int]]:
    """Add the file's network and counters, if it is recognised. Also return its tensors' ids."""
    located = select.try_find_network(file.tree)
    is_dict = isinstance(file.tree, dict)
    if located is None or not is_dict or located.found.family in families.PADDLE_FAMILIES:
        return contents, set()
    model = select.network_alone(located).state
    state = {role: file.tree[role] for role in ("epoch", "global_step") if role in file.tree}
    state |= {k: v for k, v in file.tree.items() if isinstance(v, dict) and image_input.RECORD in v}
    contents = replace(contents, framework="torch", state=state | {"model": model})
    return contents, set(map(id, model.values()))


class Plain(Format):
    name = "plain"
    framework = ""
    automatic = False
    options = ("key", "class_axis")

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        if folder.is_mid_commit:
            return {}
        return numbered_groups(name for name in folder.names if name.endswith(EXTENSIONS))

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        """Read numbered files, but join them only on request: they may be a run's epochs."""
        names = self.detect(folder)[prefix]
        if len(names) > 1 and options.prefix != prefix and options.num_classes is None:
            raise ambiguous(
                f"The {len(names)} files {folder.location / prefix} may be the shards of one head, "
                "or may each hold a whole one.",
                "num_classes",
                "to say which, or join them by naming that pattern, with its *. To read "
                f"{names[-1]} alone, name it, and pass its own class count",
            )
        files, numbers = _in_order([folder.file(name) for name in names])
        if numbers and numbers[0] != 0 and options.num_classes is None:
            raise ambiguous(
                f"The shards start at {files[0].location}, so the one numbered 0 may be missing.",
                "num_classes",
                "to check, or pass a list of the files",
            )
        result = self.read_files(files, options)
        return replace(result, next_file=f"a file after {files[-1].name}")

    def families_of(self, folder: Folder, name: str, options: ReadOptions) -> dict[str, list[str]]:
        """Return the groups that a named file may be a shard of, unless it holds all classes."""
        found = {
            k: names for k, names in self.detect(folder).items() if name in names and names[1:]
        }
        if found and options.num_classes is not None:
            file = PlainFile(SourceFile(folder.location / name))
            shape = file.arrays[file.centres_key(options.key)].shape
            axis = options.class_axis
            rows = options.num_classes * options.sub_centres
            if rows in (shape if axis is None else shape[axis : axis + 1]):
                return {}
        return found

    def read_files(self, files: Sequence[SourceFile], options: ReadOptions) -> ReadResult:
        if len(files) > MAX_SHARDS:
            raise CheckpointError(f"There are {len(files)} shards; the limit is {MAX_SHARDS}.")
        files, _ = _in_order(files)
        ranks = [PlainFile(file) for file in files]
        centres = [rank.centres_key(options.key) for rank in ranks]
        weights = [
            StoredShard(r.file, r.arrays[key]) for r, key in zip(ranks, centres, strict=True)
        ]
        shards.require_matrices(weights)
        axis = options.class_axis
        if axis is None:
            axis = _class_axis(weights, _is_merged(ranks, centres[0]))
        paths = [rank.per_class(key, axis) for rank, key in zip(ranks, centres, strict=True)]
        for own in paths:
            declared = filter(options.is_per_class, ranks[0].arrays.keys() - own.values())
            own |= {
                BUFFER + path.removeprefix(tensor_names.stem_of(centres[0])): path
                for path in declared
            }
        everywhere = set(paths[0]).intersection(*paths)
        tensors = []
        for rank, own in zip(ranks, paths, strict=True):
            # A neighbour that fits on only some ranks does so by chance.
            kept = [name for name in own if name in everywhere or own[name] == name]
            tensors.append(
                {name: StoredShard(rank.file, rank.arrays.get(own[name])) for name in kept}
            )
        head = shards.join(shards.collect(tensors), axis, options.sub_centres)
        if "exp_avg" in head.tensors:
            head = replace(head, step=step_count(ranks[0].step_beside(paths[0]["exp_avg"])))

        first, statistics = ranks[0], ranks[0].statistics()
        head = replace(head, buffers={k: first.arrays[path] for k, path in statistics.items()})
        contents, in_backbone = _with_backbone(Contents(heads={DEFAULT_HEAD: head}), first)
        taken = {*(paths[0][name] for name in head.tensors), *statistics.values()}
        others = {
            k: v for k, v in first.arrays.items() if k not in taken and id(v) not in in_backbone
        }
        names = listed(tensor_names.likeliest_first(others))
        return ReadResult(
            contents=contents,
            format=self.name,
            location=files[0].location.parent,
            files=files,
            left_out=[f"The files' other tensors are left out: {names}."] if others else [],
        )


PLAIN = Plain()
FORMATS = [PLAIN]

"""`.npy`, `.pt`, `.pdparams` or `.safetensors` files from no trainer that we know."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pyshard.checkpoint.backbones import families, image_input, select
from pyshard.checkpoint.contents import BUFFER, DEFAULT_HEAD, Contents, Reading
from pyshard.checkpoint.formats.common import keys, numbered, shards
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.loose_file import LooseFile
from pyshard.checkpoint.formats.common.numbered import NUMBER
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.optimizer_state import step_count
from pyshard.checkpoint.streaming.source import MAX_SHARDS, SourceFile
from pyshard.errors import CheckpointError, ambiguous, listed

EXTENSIONS = (".npy", ".npz", ".pt", ".pth", ".ckpt", ".pdparams", ".safetensors")


def _in_order(files: Sequence[SourceFile]) -> tuple[list[SourceFile], list[int]]:
    """Sorted and checked by number, if their paths differ in just one. Also returns those."""
    paths = [str(file.location) for file in files]
    ((commonest, count),) = Counter(paths).most_common(1)
    if count > 1:
        raise CheckpointError(f"{commonest} is listed twice.")
    if len({NUMBER.sub("#", path) for path in paths}) > 1:
        return list(files), []
    files = sorted(files, key=lambda file: numbered.numbers(str(file.location)))
    fields = numbered.varying_fields(paths)
    if len(fields) != 1:
        return files, []
    numbers = [numbered.numbers(str(file.location))[fields[0]] for file in files]
    for index in range(1, len(files)):
        before = numbers[index - 1]
        if numbers[index] != before + 1:
            raise files[index].error(
                f"follows number {before}: the shard numbered {before + 1} is missing."
            )
    return files, numbers


def _class_axis(weights: list[Shard], is_merged: bool) -> int:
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


def _is_merged(files: Sequence[LooseFile], key: str) -> bool:
    """Whether it is one file, with just what `merge` writes."""
    first = files[0]
    return len(files) == 1 and key == "weight" and len(first.per_class(key, 0)) == len(first.arrays)


def _with_backbone(contents: Contents, file: LooseFile) -> tuple[Contents, set[int]]:
    """With the file's network and counters, if that is recognised. Also its tensors' `id`s."""
    located = select.known_network(file.tree)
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

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        if folder.is_mid_commit:
            return {}
        return numbered.families(name for name in folder.names if name.endswith(EXTENSIONS))

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        """Numbered files may as well be a run's saves, so the user must ask to join them."""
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
        reading = self.read_files(files, options)
        return replace(reading, next_file=f"a file after {files[-1].name}")

    def families_of(self, folder: Folder, name: str, options: ReadOptions) -> dict[str, list[str]]:
        """The families that a named file may be a shard of, unless it holds all the classes."""
        found = {
            k: names for k, names in self.detect(folder).items() if name in names and names[1:]
        }
        if found and options.num_classes is not None:
            file = LooseFile(SourceFile(folder.location / name))
            shape = file.arrays[file.centres_key(options.key)].shape
            axis = options.class_axis
            if options.num_classes in (shape if axis is None else shape[axis : axis + 1]):
                return {}
        return found

    def read_files(self, files: Sequence[SourceFile], options: ReadOptions) -> Reading:
        if len(files) > MAX_SHARDS:
            raise CheckpointError(f"There are {len(files)} shards; the limit is {MAX_SHARDS}.")
        files, _ = _in_order(files)
        ranks = [LooseFile(file) for file in files]
        centres = [rank.centres_key(options.key) for rank in ranks]
        weights = [Shard(r.file, r.arrays[key]) for r, key in zip(ranks, centres, strict=True)]
        shards.require_matrices(weights)
        axis = options.class_axis
        if axis is None:
            axis = _class_axis(weights, _is_merged(ranks, centres[0]))
        paths = [rank.per_class(key, axis) for rank, key in zip(ranks, centres, strict=True)]
        for own in paths:
            declared = filter(options.is_per_class, ranks[0].arrays.keys() - own.values())
            own |= {BUFFER + path.removeprefix(keys.stem_of(centres[0])): path for path in declared}
        everywhere = set(paths[0]).intersection(*paths)
        tensors = []
        for rank, own in zip(ranks, paths, strict=True):
            # A neighbour that fits on only some ranks does so by chance.
            kept = [name for name in own if name in everywhere or own[name] == name]
            tensors.append({name: Shard(rank.file, rank.arrays.get(own[name])) for name in kept})
        head = shards.join(shards.collect(tensors), axis)
        if "exp_avg" in head.tensors:
            head = replace(head, step=step_count(ranks[0].step_beside(paths[0]["exp_avg"])))

        first, statistics = ranks[0], ranks[0].statistics()
        head = replace(head, buffers={k: first.arrays[path] for k, path in statistics.items()})
        contents, in_backbone = _with_backbone(Contents(heads={DEFAULT_HEAD: head}), first)
        taken = {*(paths[0][name] for name in head.tensors), *statistics.values()}
        others = {
            k: v for k, v in first.arrays.items() if k not in taken and id(v) not in in_backbone
        }
        names = listed(keys.likeliest_first(others))
        return Reading(
            contents=contents,
            format=self.name,
            location=files[0].location.parent,
            files=files,
            left_out=[f"The files' other tensors are left out: {names}."] if others else [],
        )


PLAIN = Plain()
FORMATS = [PLAIN]

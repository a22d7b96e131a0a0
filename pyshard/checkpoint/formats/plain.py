"""Numbered `.npy`, `.pt`, `.pdparams` or `.safetensors` files from no trainer that we know."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents, Reading
from pyshard.checkpoint.formats.common import keys, numbered, shards
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.loose_file import LooseFile, Numbering, Verdict, judge
from pyshard.checkpoint.formats.common.numbered import NUMBER
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.optimizer_state import is_matrix, step_count
from pyshard.checkpoint.streaming.source import MAX_SHARDS, SourceFile
from pyshard.errors import CheckpointError, PyshardError, ambiguous, listed, probing
from pyshard.partition import Partition
from pyshard.resharding.dtypes import CONVERTIBLE

_EXTENSIONS = (".npy", ".npz", ".pt", ".pth", ".pdparams", ".safetensors")
# What a file's name may say of it.
_OF_A_HEAD = re.compile(r"(?<![a-z])p?fc|head|cent(re|er)|classifier|softmax", re.I)
_OF_OUTPUTS = re.compile(r"feat|emb|logit|pred|score|loss|label|rng|random|sampl|optim", re.I)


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


def _left_out(file: LooseFile, taken: Sequence[str], lengths: set[int]) -> list[str]:
    """A sentence, unless there is nothing. However long, it names all that may be per class."""
    others = {path: array for path, array in file.arrays.items() if path not in taken}
    long = [path for path, array in others.items() if lengths.intersection(array.shape[:2])]
    names = dict.fromkeys([*keys.likeliest_first({path: others[path] for path in long}), *others])
    if not names:
        return []
    limit = min(max(len(long), 8), 64)
    return [f"The shards' other tensors are left out: {listed(names, limit)}."]


def _readable(folder: Folder, names: Sequence[str]) -> list[LooseFile]:
    """In the order of their numbers. The last save may be damaged, or still being written."""
    files = []
    for name in sorted(names, key=numbered.numbers):
        with probing():
            files.append(LooseFile(SourceFile(folder.location / name)))
    return files


def _verdict(folder: Folder, pattern: str, names: Sequence[str], options: ReadOptions) -> Verdict:
    """On a sample of the family. Where the files leave it open, the class count decides."""
    files = _readable(folder, names)
    if len(files) < 2:
        return Verdict(Numbering.RANKS)
    key = files[0].likeliest_key(options.key)
    verdict = judge(files, key, is_named_by_rank=numbered.names_ranks(pattern))
    if verdict.numbering is not Numbering.UNCLEAR:
        return verdict
    files[0].centres_key(options.key)  # With the right key, the doubt may go.
    if options.num_classes is None:
        raise ambiguous(
            f"The files {folder.location / pattern} may be the shards of one head, or may each "
            f"hold a whole model: they {verdict.evidence}.",
            "num_classes",
            "to say which, or pass a list of the files to join",
        )
    shape = files[0].arrays[key].shape
    lengths = shape if options.class_axis is None else shape[options.class_axis :][:1]
    is_whole = options.num_classes in lengths
    return verdict._replace(numbering=Numbering.SAVES if is_whole else Numbering.RANKS)


def _doubts(files: Sequence[LooseFile], key: str) -> list[str]:
    """For files that are joined because a list or their names say so, against the evidence."""
    saves = [numbered.Save.of(each.tree, {}) for each in files]
    differences = [first.differences(second) for first, second in pairwise(saves)]
    differing = next(filter(None, differences), [])
    if not differing and len(files) > 1:
        first, last = (numbered.Save({}, files[i].other_weights(key)[0]) for i in (0, -1))
        differing = first.differences(last)
    if not differing:
        return []
    return [
        f"The files are joined as the shards of one head, but they differ in "
        f"{listed(differing, 3)}, as different saves would. If each holds a whole model, pass a "
        "list of just one."
    ]


def _what_differs(first: LooseFile, second: LooseFile) -> str | None:
    """The likeliest of the matrices that differ, if others are the same, as a backbone is."""
    shared = {name: a for name, a in first.arrays.items() if is_matrix(a) and name in second.arrays}
    differing = {k: a for k, a in shared.items() if not numbered.are_alike(a, second.arrays[k])}
    return keys.likeliest_first(differing)[0] if 0 < len(differing) < len(shared) else None


def _is_split(rows: Sequence[int], ranks: int, classes: int) -> bool:
    """Whether these may be the first shards of so many classes, on about so many ranks."""
    for world_size in range(max(ranks, 2), ranks + 3):
        for rule in (Partition.balanced, Partition.ceil):
            if set(rows) <= set(rule(classes, world_size).sizes):
                return True
    return False


class Plain(Format):
    name = "plain"
    framework = ""
    automatic = False

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        if folder.is_mid_commit:
            return {}
        names = [name for name in folder.names if name.endswith(_EXTENSIONS)]
        return numbered.families(filter(NUMBER.search, names))

    def may_be_a_head(
        self,
        folder: Folder,
        pattern: str,
        names: Sequence[str],
        shape: tuple[int, int] | None = None,
    ) -> bool:
        """Whether a family is a head's shards, perhaps damaged, and not a run's other output.

        `shape` is that of all the centres, if it is known.
        """
        if len(names) < 2:
            return False
        is_named_a_head = _OF_A_HEAD.search(pattern) is not None
        is_named_by_rank = numbered.names_ranks(pattern) and not _OF_OUTPUTS.search(pattern)
        files = _readable(folder, numbered.sample(names))
        if not files:
            return is_named_a_head or is_named_by_rank
        try:
            beside_a_backbone = _what_differs(files[0], files[-1])
        except PyshardError:
            beside_a_backbone = None
        key = beside_a_backbone or files[0].likeliest_key(None)
        centres = [each.arrays.get(key) for each in files]
        matrices = [a for a in centres if a and is_matrix(a) and a.dtype.name in CONVERTIBLE]
        if not matrices:
            return False
        with probing():
            verdict = judge(files, key, is_named_by_rank=is_named_by_rank)
            if verdict.numbering is not Numbering.RANKS and not is_named_a_head:
                return False
        if is_named_a_head or beside_a_backbone or keys.sounds_like_a_head(key):
            return True
        if _OF_OUTPUTS.search(pattern) or _OF_OUTPUTS.search(key):
            return False
        if is_named_by_rank:
            return True
        if shape is None:
            # Without a class count, only uneven shards stand out from any other matrices.
            shapes = [array.shape for array in matrices]
            spread = [max(lengths) - min(lengths) for lengths in zip(*shapes, strict=True)]
            return sorted(spread) == [0, 1] and shapes == sorted(shapes, reverse=True)
        classes, width = shape
        for axis in (0, 1):
            rows = [array.shape[axis] for array in matrices if array.shape[1 - axis] == width]
            if rows and _is_split(rows, len(names), classes):
                return True
        return False

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        names = self.detect(folder)[prefix]
        verdict = _verdict(folder, prefix, numbered.sample(names), options)
        if verdict.numbering is Numbering.SAVES:
            raise CheckpointError(
                f"The files {folder.location / prefix} each hold a whole model, and are not the "
                f"shards of one: they {verdict.evidence}. Name one of them, such as {names[-1]}."
            )
        return self._read_family(folder, names, options)

    def read_member(self, folder: Folder, name: str, options: ReadOptions) -> Reading:
        """All the shards, if the file is one of them."""
        for pattern, names in self.detect(folder).items():
            if name in names and len(names) > 1:
                verdict = _verdict(folder, pattern, numbered.sample(names, name), options)
                if verdict.numbering is Numbering.RANKS:
                    return self._read_family(folder, names, options)
        return self.read_files([SourceFile(folder.location / name)], options)

    def _read_family(self, folder: Folder, names: Sequence[str], options: ReadOptions) -> Reading:
        files, numbers = _in_order([folder.file(name) for name in names])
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
        ranks = [LooseFile(file) for file in files]
        centres = [rank.centres_key(options.key) for rank in ranks]
        weights = [Shard(r.file, r.arrays[key]) for r, key in zip(ranks, centres, strict=True)]
        shards.require_matrices(weights)
        axis = options.class_axis
        if axis is None:
            axis = _class_axis(weights, _is_merged(ranks, centres[0]))
        paths = [rank.per_class(key, axis) for rank, key in zip(ranks, centres, strict=True)]
        everywhere = set(paths[0]).intersection(*paths)
        tensors = []
        for rank, own in zip(ranks, paths, strict=True):
            # A neighbour that fits on only some ranks does so by chance.
            names = [name for name in own if name in everywhere or own[name] == name]
            tensors.append({name: Shard(rank.file, rank.arrays[own[name]]) for name in names})
        head = shards.join(shards.collect(tensors), axis)
        if "exp_avg" in head.tensors:
            head = replace(head, step=step_count(ranks[0].step_beside(paths[0]["exp_avg"])))

        taken = [paths[0][name] for name in head.tensors]
        lost = _left_out(ranks[0], taken, {head.num_classes, head.partition.sizes[0]})
        lost += _doubts(ranks, centres[0])
        return Reading(
            contents=Contents(heads={DEFAULT_HEAD: head}),
            format=self.name,
            location=files[0].location.parent,
            files=files,
            lost=[" ".join(lost)] if lost else [],
        )


PLAIN = Plain()
FORMATS = [PLAIN]

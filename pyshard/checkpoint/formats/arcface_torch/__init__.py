"""insightface's arcface_torch since May 2022: all of a rank's state in `checkpoint_gpu_<r>.pt`.

Its forks rename the files, arrange the optimizer otherwise, and add tensors of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from typing_extensions import Self

from pyshard.checkpoint.backbones.families import ARCFACE_TORCH_FAMILIES
from pyshard.checkpoint.contents import (
    BUFFER,
    DEFAULT_HEAD,
    EXTRA,
    Contents,
    FormatRecord,
    PerRankState,
    RankState,
    ReadResult,
    StoredHead,
    is_extra,
)
from pyshard.checkpoint.formats.arcface_torch import rank_file
from pyshard.checkpoint.formats.arcface_torch.rank_file import (
    HEAD,
    MAIN_OPTIMIZER,
    FileLayout,
    OptimizerSlot,
    RankFile,
)
from pyshard.checkpoint.formats.common import folder as folder
from pyshard.checkpoint.formats.common import shards, torch_run
from pyshard.checkpoint.formats.common.folder import (
    NUMBER,
    Folder,
    RankPattern,
    numbered_groups,
    rank_pattern,
    require_same,
)
from pyshard.checkpoint.formats.common.folder import numbers_in as numbers_in
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.containers import torch_file
from pyshard.checkpoint.io.sink import OutputFile, Sink
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.tree import KeyPath, StateDict, value_at, with_value
from pyshard.checkpoint.optimizer_state import OptimizerState, torch_name
from pyshard.errors import CheckpointError, listed, probing, warn
from pyshard.partition import Partition

_FILES = RankPattern("checkpoint_gpu_", ".pt")
# Of files that are looked into, in case they are a fork's.
_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".pkl", *"0123456789")
_MODEL = "model.pt"
# How many of a family's files are looked into.
_PEEKED_FILES = 4
# A parsed rank takes a few MB, and a tenth of a second to parse again.
_KEPT_RANKS = 16
# How many differing weights are read, to tell rounding from another run.
_COMPARED_WEIGHTS = 4


@dataclass(frozen=True, kw_only=True)
class _ForkRecord(FormatRecord):
    """How the files differ from the stock trainer's."""

    files: RankPattern = _FILES
    # Of the centres, if their optimizer is not the backbone's.
    place: OptimizerSlot | None = None
    # Where in the state the head's extra tensors belong.
    extras: dict[str, KeyPath] = field(default_factory=dict)

    def to_tree(self) -> Any:
        place = None if self.place is None else list(self.place)
        return {"files": list(self.files), "place": place, "extras": self.extras}

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        files = RankPattern.from_tree(tree["files"])
        place = None if tree["place"] is None else OptimizerSlot(*tree["place"])
        return cls(files=files, place=place, extras=dict(tree["extras"]))


@dataclass
class _Comparison:
    """What one pass over all the ranks finds."""

    tensors: list[dict[str, StoredShard]] = field(default_factory=list)
    # The files whose backbone is not rank 0's.
    strangers: list[SourceFile] = field(default_factory=list)
    statistics_differ: bool = False


def _compare(
    files: list[SourceFile], first: RankFile, parse: Callable[..., RankFile]
) -> _Comparison:
    parameters = set(torch_run.parameter_names(first.model))
    comparison = _Comparison()
    counters = []
    for file in files:
        rank = parse(file)
        comparison.tensors.append(rank.tensors)
        counters.append((file, rank_file.counters(rank.state)))
        differing = {k for k, crcs in first.checksums.items() if rank.checksums.get(k) != crcs}
        if differing - parameters:
            comparison.statistics_differ = True
        if not _is_same_backbone(first, rank, sorted(differing & parameters)):
            comparison.strangers.append(file)
    require_same(counters, "the epoch and step")
    return comparison


def _is_same_backbone(first: RankFile, other: RankFile, suspects: list[str]) -> bool:
    """Whether two ranks' weights agree up to rounding, as those of one run do."""
    weights = [name for name in suspects if name.endswith("weight")]
    matrices = [name for name in weights if len(first.model[name].shape) > 1]
    for name in matrices[:_COMPARED_WEIGHTS]:
        ours, theirs = first.model[name], other.model.get(name)
        if not isinstance(theirs, LazyArray) or ours.shape != theirs.shape:
            return False
        ours, theirs = ours.load().astype(np.float64), theirs.load().astype(np.float64)
        if np.linalg.norm(ours - theirs) > 1e-3 * np.linalg.norm(ours):
            return False
    return True


def _require_one_run(files: list[SourceFile], strangers: list[SourceFile]) -> None:
    if not strangers:
        return
    if len(strangers) > len(files) / 2:
        odd, usual = files[0], files[1]
    else:
        odd, usual = strangers[0], files[0]
    raise odd.error(f"has other backbone weights than {usual.name}: it is from another run.")


def _has_sampled_state(tensors: dict[str, StoredShard]) -> bool:
    return any(shard.array.rows < tensors["weight"].array.rows for shard in tensors.values())


def _series(folder: Folder, prefix: str) -> RankPattern | None:
    """Return the pattern of the ranks' files, or None for a file that is a whole checkpoint."""
    if not prefix:
        return _FILES
    if prefix in folder:
        return None
    return rank_pattern(prefix, numbered_groups(folder.names)[prefix])


def _holds_the_backbone(folder: Folder, rank: RankFile) -> bool:
    with probing():
        tree = containers.load(SourceFile(folder.location / _MODEL))
        return isinstance(tree, dict) and tree.keys() == rank.model.keys()
    return False


def _optimizer_to_write(contents: Contents, fork: _ForkRecord) -> tuple[Any, OptimizerSlot | None]:
    """Return the optimizer that every rank gets, and the centres' slot in it."""
    head, stored = contents.head, contents.role("optimizer")
    if fork.place is not None:
        return stored, fork.place
    if contents.format_extras is not None and stored:
        if head.parameter is not None:
            return stored, OptimizerSlot(MAIN_OPTIMIZER, head.parameter)
        if not head.optimizer_state:
            return stored, None
    optimizer = torch_run.optimizer_with_heads_last(contents)
    backbone_groups = len(optimizer.groups) - 1
    if contents.format_extras is None and backbone_groups != 1:
        warn(
            f"The backbone's optimizer has {backbone_groups} parameter groups. arcface_torch "
            "builds one, so give it the same groups before it resumes."
        )
    return optimizer.tree, OptimizerSlot(MAIN_OPTIMIZER, optimizer.alone_in_last_group())


def _with_rows(
    state: Any, head: StoredHead, rank: int, place: OptimizerSlot | None, fork: _ForkRecord
) -> Any:
    """Return `state` with this rank's per-class tensors back in their places."""
    shard = head.shard(rank)
    try:
        if place is not None:
            optimizer = OptimizerState(value_at(state, place.optimizer))
            if head.optimizer_state:
                stored = optimizer.entries.get(place.parameter, {})
                entry = torch_run.entry_with_step(stored, head)
                entry |= {torch_name(name): shard[name] for name in head.optimizer_state}
                optimizer = optimizer.with_entry(place.parameter, entry)
            elif not any(name.startswith(EXTRA) for name in shard):
                # torch starts a parameter's state afresh only if it has no step count either.
                optimizer = optimizer.without_entries([place.parameter])
            state = with_value(state, place.optimizer, optimizer.tree)
        for name in shard:
            if name.startswith(EXTRA):
                state = with_value(state, fork.extras[name], shard[name])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The checkpoint's record of its arcface-torch files is damaged: {error!r:.200}."
        ) from error
    return state


class ArcfaceTorch(WritableFormat):
    name = "arcface-torch"
    framework = "torch"
    tensors = ("weight", "momentum", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    roles = ("model", "optimizer", "scheduler", "epoch", "global_step")
    repeats_state = True
    families = ARCFACE_TORCH_FAMILIES
    exported_backbone = _MODEL

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = folder.members(_FILES)
        return {"": names + folder.present(_MODEL)} if names else {}

    def recognise(self, folder: Folder, names: Sequence[str]) -> dict[str, list[str]]:
        found, lone = {}, set[str]()
        for pattern, members in numbered_groups(folder.names).items():
            if set(members).isdisjoint(names) or not members[0].endswith(_SUFFIXES):
                continue
            # More than one is tried, so that a damaged rank is reported as that.
            saves = [rank_file.peek(folder, name) for name in members[:_PEEKED_FILES]]
            moments = [rank_file.counters(saved.state) for saved in saves if saved]
            is_first_rank = rank_pattern(pattern, members).rank(members[0]) == 0
            if len(set(moments)) < len(moments) or (len(moments) == 1 and is_first_rank):
                found[pattern] = members
            elif moments:
                lone |= set(members)
        # A name with two numbers is in a family of ranks, and in one of saves.
        lone -= {name for members in found.values() for name in members}
        for name in names:
            is_unnumbered = name.endswith(_SUFFIXES) and not NUMBER.search(name)
            if name in lone or (is_unnumbered and rank_file.peek(folder, name)):
                found[name] = [name]
        return found

    def may_overwrite(self, folder: Folder, prefix: str, names: Sequence[str]) -> bool:
        if len(names) < 2:
            return False
        with probing():
            result = self.read(Folder(folder.location), prefix, ReadOptions())
            return {file.name for file in result.files} >= set(names)
        return False

    def backbone_files(self, prefix: str) -> list[str]:
        return [] if prefix else [_FILES.name(0), _MODEL]

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        series = _series(folder, prefix)
        files = folder.rank_files(series) if series else [folder.file(prefix)]
        load = lru_cache(_KEPT_RANKS)(rank_file.load)
        layout = FileLayout.of(load(files[0]), load(files[-1]), options)

        def parse(file: SourceFile) -> RankFile:
            return RankFile(load(file), layout)

        first = parse(files[0])
        comparison = _compare(files, first, parse)

        tensors = comparison.tensors
        left_out = []
        if first.is_first_generation and any(map(_has_sampled_state, tensors)):
            kept = [name for name in first.tensors if name == "weight" or is_extra(name)]
            names = listed(name for name in first.tensors if name not in kept)
            left_out.append(
                f"The head's optimizer state ({names}) covers only the last sampled rows, and the "
                "files do not say which. It is left out; the trainer discards it too."
            )
            tensors = [{name: each[name] for name in kept} for each in tensors]
        found = shards.collect(tensors)
        head = first.described(shards.join(found, sub_centres=options.sub_centres))
        shards.require_partition_rule(
            head, found["weight"], Partition.balanced, options.num_classes
        )
        _require_one_run(files, comparison.strangers)

        fork = _ForkRecord(files=series or _FILES, place=layout.place, extras=layout.extras)
        if layout.place is not None and layout.place.optimizer == MAIN_OPTIMIZER:
            head = replace(head, parameter=layout.place.parameter)
            fork = replace(fork, place=None)
        # Beside a fork's files, one of this name may be anything.
        if not prefix or _holds_the_backbone(folder, first):
            folder.sidecar(_MODEL)
        differences = "the backbone's BatchNorm statistics" if comparison.statistics_differ else ""
        per_rank = PerRankState(
            read=lambda rank: RankState(state=parse(files[rank % len(files)]).state),
            differences=differences,
        )
        return self.read_result(
            folder,
            {DEFAULT_HEAD: head},
            state=first.state,
            record=None if fork == _ForkRecord() else fork,
            per_rank=per_rank,
            next_file=series.name(len(files)) if series else None,
            left_out=left_out,
        )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        fork = contents.record(_ForkRecord) or _ForkRecord()
        optimizer, place = _optimizer_to_write(contents, fork)

        def save(rank: int, file: OutputFile) -> None:
            own = contents.for_rank(rank)
            state = own.state if optimizer is None else own.state | {"optimizer": optimizer}
            own = replace(own, state=_with_rows(state, own.head, rank, place, fork))
            # The trainer copies what it loads to its own device, so "cpu" is right on any machine.
            torch_file.save(self._tree(own, rank), file)

        sink.save_all({fork.files.name(rank): rank for rank in range(contents.world_size)}, save)
        torch_run.write_foreign_backbone(contents, sink, _MODEL)

    def _tree(self, contents: Contents, rank: int) -> dict[str, Any]:
        head = contents.head
        shard = head.shard(rank)
        layer = StateDict({"weight": shard["weight"], **head.buffers})
        for name in shard:
            if name.startswith(BUFFER):
                layer[name.removeprefix(BUFFER)] = shard[name]
        layer.attributes = {"_metadata": StateDict({"": {"version": 2}})}
        others = {}
        if contents.format_extras is not None:
            layer.attributes = getattr(head.buffers, "attributes", layer.attributes)
            others = {key: value for key, value in contents.state.items() if key not in self.roles}
        tree = {
            "epoch": contents.role("epoch", 0),
            "global_step": contents.role("global_step", 0),
            "state_dict_backbone": contents.role("model", StateDict()),
            HEAD: layer,
        }
        if contents.role("optimizer") is not None:
            tree["state_optimizer"] = contents.role("optimizer")
        return {**tree, "state_lr_scheduler": contents.role("scheduler", {}), **others}


FORMATS = [ArcfaceTorch()]

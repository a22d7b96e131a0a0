"""insightface's arcface_torch since May 2022: all of a rank's state in `checkpoint_gpu_<r>.pt`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from pyshard.checkpoint import containers
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents, Head, Reading
from pyshard.checkpoint.formats.common import shards, torch_state
from pyshard.checkpoint.formats.common.folder import Folder, Series, require_same
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import StateDict, checked, module_metadata, updated
from pyshard.checkpoint.leftovers import PerRank, RankState
from pyshard.checkpoint.optimizer_state import HeadState, OptimizerState, our_name, torch_name
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.sink import OutputFile, Sink
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import listed, warn
from pyshard.partition import Partition

_FILES = Series("checkpoint_gpu_", ".pt")
_MODEL = "model.pt"
_HEAD = "state_dict_softmax_fc"
_ROLES = {
    "state_dict_backbone": "model",
    "state_optimizer": "optimizer",
    "state_lr_scheduler": "scheduler",
}
# A parsed rank takes a few MB, and a tenth of a second to parse again.
_KEPT_RANKS = 16
# How many differing weights are read, to tell rounding from another run.
_COMPARED_WEIGHTS = 4


class _Rank:
    """One file, taken apart into the head's tensors and the rest."""

    def __init__(self, file: SourceFile) -> None:
        self.parameter: int | None = None
        self.head_state: HeadState | None = None
        tree = containers.load(file)
        with file.parsing("an arcface_torch checkpoint"):
            self.state: dict[str, Any] = {}
            for key, value in checked(tree, dict).items():
                self.state[_ROLES.get(key) or key] = value
            self.buffers = updated(self.state.pop(_HEAD), {})
            self.tensors = {"weight": Shard(file, self.buffers.pop("weight"))}
            shards.require_matrices([self.tensors["weight"]])
            if self.state.get("optimizer"):
                self._take_optimizer_state(file)
            self.model = checked(self.state.get("model", {}), dict)
        self.checksums = {}
        for name, array in self.model.items():
            if isinstance(array, torch_file.Tensor):
                self.checksums[name] = array.payload.crcs

    def _take_optimizer_state(self, file: SourceFile) -> None:
        optimizer = OptimizerState(self.state["optimizer"])
        self.parameter = optimizer.alone_in_last_group()
        if self.parameter is None:
            raise file.error("has no optimizer group for the head alone, which must be the last.")
        optimizer, self.head_state = optimizer.take_head(self.parameter)
        self.state["optimizer"] = optimizer.tree
        for name, array in self.head_state.per_class.items():
            self.tensors[our_name(name)] = Shard(file, array)

    @property
    def is_first_generation(self) -> bool:
        """Those heads override state_dict, which leaves out torch's entry for the module."""
        return "" not in module_metadata(self.buffers)

    @property
    def counters(self) -> tuple[Any, ...]:
        values = self.state.get("epoch"), self.state.get("global_step")
        return tuple(value if type(value) in (int, float) else None for value in values)

    def described(self, head: Head) -> Head:
        head = replace(head, buffers=self.buffers, parameter=self.parameter)
        if self.head_state is None:
            return head
        return replace(head, step=self.head_state.step, settings=self.head_state.settings)


@dataclass
class _Comparison:
    """What one pass over all the ranks finds."""

    tensors: list[dict[str, Shard]] = field(default_factory=list)
    # The files whose backbone is not rank 0's.
    strangers: list[SourceFile] = field(default_factory=list)
    statistics_differ: bool = False


def _compare(files: list[SourceFile], first: _Rank, parse: Callable[..., _Rank]) -> _Comparison:
    parameters = set(torch_state.parameter_names(first.model))
    comparison = _Comparison()
    counters = []
    for file in files:
        rank = parse(file)
        comparison.tensors.append(rank.tensors)
        counters.append((file, rank.counters))
        differing = {k for k, crcs in first.checksums.items() if rank.checksums.get(k) != crcs}
        if differing - parameters:
            comparison.statistics_differ = True
        if not _is_same_backbone(first, rank, sorted(differing & parameters)):
            comparison.strangers.append(file)
    require_same(counters, "the epoch and step")
    return comparison


def _is_same_backbone(first: _Rank, other: _Rank, suspects: list[str]) -> bool:
    """Ranks of one run can differ by rounding, and in buffers that we take for parameters."""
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


def _has_sampled_state(tensors: dict[str, Shard]) -> bool:
    return any(shard.array.rows < tensors["weight"].array.rows for shard in tensors.values())


class ArcfaceTorch(WritableFormat):
    name = "arcface-torch"
    framework = "torch"
    tensors = ("weight", "momentum", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    roles = ("model", "optimizer", "scheduler", "epoch", "global_step")
    repeats_state = True

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = folder.members(_FILES)
        return {"": names + folder.present(_MODEL)} if names else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        files = folder.rank_files(_FILES)
        parse = lru_cache(_KEPT_RANKS)(_Rank)
        first = parse(files[0])
        comparison = _compare(files, first, parse)

        tensors = comparison.tensors
        lost = []
        if first.is_first_generation and any(map(_has_sampled_state, tensors)):
            names = listed(name for name in first.tensors if name != "weight")
            lost.append(
                f"The head's optimizer state ({names}) covers only the last sampled rows, and the "
                "files do not say which. It is left out; the trainer discards it too."
            )
            tensors = [{"weight": each["weight"]} for each in tensors]
        found = shards.collect(tensors)
        head = first.described(shards.join(found))
        shards.require_rule(head, found["weight"], Partition.balanced, options.num_classes)
        _require_one_run(files, comparison.strangers)

        folder.companion(_MODEL)
        differences = "the backbone's BatchNorm statistics" if comparison.statistics_differ else ""
        per_rank = PerRank(
            read=lambda rank: RankState(state=parse(files[rank % len(files)]).state),
            differences=differences,
        )
        return self.reading(
            folder,
            {DEFAULT_HEAD: head},
            state=first.state,
            per_rank=per_rank,
            next_file=_FILES.name(len(files)),
            lost=lost,
        )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        optimizer = torch_state.optimizer_with_heads_last(contents)
        backbone_groups = len(optimizer.groups) - 1
        if contents.leftovers is None and backbone_groups != 1:
            warn(
                f"The backbone's optimizer has {backbone_groups} parameter groups. arcface_torch "
                "builds one, so give it the same groups before it resumes."
            )

        def save(rank: int, file: OutputFile) -> None:
            # The trainer copies what it loads to its own device, so "cpu" is right on any machine.
            torch_file.save(self._tree(contents.for_rank(rank), rank, optimizer), file)

        sink.save_all({_FILES.name(rank): rank for rank in range(contents.world_size)}, save)
        torch_state.write_foreign_backbone(contents, sink, _MODEL)

    def _tree(self, contents: Contents, rank: int, optimizer: OptimizerState) -> dict[str, Any]:
        head = contents.head
        shard = head.shard(rank)
        layer = StateDict(weight=shard["weight"], **head.buffers)
        layer.attributes = {"_metadata": StateDict({"": {"version": 2}})}
        extras = {}
        if contents.leftovers is not None:
            layer.attributes = getattr(head.buffers, "attributes", layer.attributes)
            extras = {key: value for key, value in contents.state.items() if key not in self.roles}
        per_class = {torch_name(name): shard[name] for name in head.optimizer_state}
        return {
            "epoch": contents.role("epoch", 0),
            "global_step": contents.role("global_step", 0),
            "state_dict_backbone": contents.role("model", StateDict()),
            _HEAD: layer,
            "state_optimizer": optimizer.put_head(optimizer.alone_in_last_group(), per_class).tree,
            "state_lr_scheduler": contents.role("scheduler", {}),
            **extras,
        }


FORMATS = [ArcfaceTorch()]

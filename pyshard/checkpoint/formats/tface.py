"""TFace: each rank's file maps a branch's name to its `[D, n]` head."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from typing_extensions import Self

from pyshard.checkpoint.backbones.families import IR
from pyshard.checkpoint.contents import (
    Contents,
    FormatRecord,
    PerRankState,
    RankState,
    ReadResult,
    StoredHead,
)
from pyshard.checkpoint.formats.common import device_tags, head_entries, shards, torch_run
from pyshard.checkpoint.formats.common.device_tags import DeviceTags, Tagged
from pyshard.checkpoint.formats.common.folder import Folder, RankPattern, require_same
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.formats.common.tensor_names import centres_key
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.arrays import Columns
from pyshard.checkpoint.io.containers import torch_file
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.tree import KeyPath, StateDict, checked, dotted, unflatten, updated
from pyshard.checkpoint.optimizer_state import OptimizerState, is_matrix, step_count
from pyshard.errors import ambiguous, listed
from pyshard.partition import Partition

_KEY = "kernel"
# The centres' entry among a branch's places. No buffer has this name.
_CENTRES = ""
# A fork may save a bare head's momentum beside it, where it looks like one more branch. Such a
# name is not taken for a head, and so has to be declared.
_STATE = re.compile(r"(^|[._])(mom|momentum|velocity|exp_avg|ema)([._]|$)")


@dataclass(frozen=True, kw_only=True)
class _TfaceRecord(FormatRecord):
    prefix: str
    # The branches that are a tensor, and not a state dict.
    bare: list[str] = field(default_factory=list)
    tags: DeviceTags = field(default_factory=DeviceTags)
    # For each branch, where its centres and all else stand in a rank's file.
    places: dict[str, head_entries.EntryLayouts] = field(default_factory=dict)
    # The META file's tree, if something was taken out of it.
    meta: Any = None

    def to_tree(self) -> Any:
        places = {name: head_entries.layouts_to_tree(each) for name, each in self.places.items()}
        own = {"prefix": self.prefix, "bare": self.bare, "places": places, "meta": self.meta}
        return own | self.tags.to_tree()

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        places = tree.get("places", {})
        return cls(
            prefix=checked(tree["prefix"], str),
            bare=checked(tree["bare"], list),
            tags=DeviceTags.from_tree(tree),
            places={name: head_entries.layouts_from_tree(each) for name, each in places.items()},
            meta=tree.get("meta"),
        )

    def centres(self, branch: str) -> head_entries.EntryLayout:
        path = (branch,) if branch in self.bare else (branch, _KEY)
        return self.places.get(branch, {}).get(
            _CENTRES, head_entries.EntryLayout(path, class_axis=1)
        )


def _series(prefix: str) -> RankPattern:
    return RankPattern(f"HEAD_{prefix}_Split_", "_checkpoint.pth")


def _backbone_file(prefix: str) -> str:
    return f"Backbone_{prefix}_checkpoint.pth"


def _meta_file(prefix: str) -> str:
    return f"META_{prefix}_checkpoint.pth"


class _TfaceFile(NamedTuple):
    file: SourceFile
    # Where each branch's centres are.
    branches: dict[str, KeyPath]
    entries: head_entries.Entries


def _has_kernel(value: Any) -> bool:
    return isinstance(value, dict) and any(type(k) is str and k.endswith(_KEY) for k in value)


def _has_matrix(value: Any) -> bool:
    return isinstance(value, dict) and any(map(is_matrix, value.values()))


def _read_rank(file: SourceFile, key: str | None) -> _TfaceFile:
    tree = containers.load(file)
    branches: dict[str, KeyPath] = {}
    with file.parsing("a TFace head"):
        has_kernels = any(map(_has_kernel, checked(tree, dict).values()))
        for name, value in tree.items():
            if is_matrix(value):
                branches[checked(name, str)] = (name,)
            elif _has_kernel(value) if has_kernels else _has_matrix(value):
                branches[checked(name, str)] = name, centres_key(file, value, _KEY, key)
        branches = {k: path for k, path in branches.items() if not _STATE.search(k)} or branches
        # Two branches may be one object, of which `flattened` would enter only the first.
        copies = {name: dict(v) if isinstance(v, dict) else v for name, v in tree.items()}
        return _TfaceFile(file, branches, head_entries.flatten_entries(copies))


def _class_axis(path: KeyPath, kernels: list[StoredShard], options: ReadOptions) -> int:
    """Find the class axis. A fork that has renamed the centres may have transposed them too."""
    if len(path) == 1 or dotted(path).endswith(_KEY):
        return 1
    for axis in (shards.uneven_axis(kernels), options.class_axis):
        if axis is not None:
            return axis
    file, array = kernels[0]
    problem = f"{file.location} has {dotted(path)} of shape {array.shape}."
    raise ambiguous(problem, "class_axis", "as 0 if its rows are the classes, or 1 if its columns")


class _Branch(NamedTuple):
    head: StoredHead
    place: head_entries.EntryLayout
    kernels: list[StoredShard]


def _take_branch(ranks: list[_TfaceFile], name: str, options: ReadOptions) -> _Branch:
    """Removes the centres from the ranks' entries."""
    path = ranks[0].branches[name]
    kernels = [StoredShard(rank.file, rank.entries.pop(path, None)) for rank in ranks]
    axis = _class_axis(path, kernels, options)
    head = shards.join({"weight": kernels}, axis, options.sub_centres)
    shards.require_partition_rule(head, kernels, Partition.balanced, options.num_classes)
    return _Branch(head, head_entries.EntryLayout(path, axis), kernels)


def _split_entries(
    ranks: list[_TfaceFile], branches: dict[str, _Branch], options: ReadOptions
) -> dict[str, head_entries.HeadEntries]:
    """Split each branch's entries. One outside all branches goes with the first of its length."""
    lengths = {name: {x.head.num_classes, *x.head.partition.sizes} for name, x in branches.items()}
    owners: dict[KeyPath, Any] = {}
    entries: dict[str, list[head_entries.Entries]] = {
        name: [{} for _ in ranks] for name in branches
    }
    for number, rank in enumerate(ranks):
        for path, value in rank.entries.items():
            if path[0] in branches:
                owners[path] = path[0]
            elif path not in owners:
                fitting = [
                    name for name in branches if head_entries.has_length(value, lengths[name])
                ]
                owners[path] = (fitting or list(branches))[0]
            entries[owners[path]][number][path] = value
    layers = {}
    for name, (head, place, _) in branches.items():
        prefix = dotted(place.path).rpartition(".")[0] + "."
        layers[name] = head_entries.split_entries(
            head, entries[name], options, prefix=prefix, class_axis=place.class_axis
        )
    return layers


def _without_heads(meta: dict[Any, Any], branches: list[_Branch]) -> dict[Any, Any]:
    """Return the META file's optimizers that hold a head's state, without that state."""
    shapes = [branch.kernels[0].array.shape for branch in branches]
    changed = {}
    for key, tree in meta.items():
        if key == "BACKBONE_OPT" or not isinstance(tree, dict):
            continue
        if "param_groups" not in tree or not isinstance(tree.get("state"), dict):
            continue
        optimizer = OptimizerState(tree)
        of_heads = []
        for parameter, entry in optimizer.entries.items():
            values = entry.values() if isinstance(entry, dict) else ()
            if any(is_matrix(value) and value.shape in shapes for value in values):
                of_heads.append(parameter)
        if of_heads:
            changed[key] = optimizer.without_entries(of_heads).tree
    return changed


class Tface(WritableFormat):
    name = "tface"
    framework = "torch"
    roles = ("model", "optimizer", "epoch")
    several_heads = True
    families = (IR,)
    options = ("key", "class_axis")

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        matches = folder.matching(r"HEAD_(Epoch_\d+)_Split_\d+_checkpoint\.pth")
        found = {}
        for prefix in sorted({match[1] for match in matches}):
            shared = folder.present(_backbone_file(prefix), _meta_file(prefix))
            found[prefix] = folder.members(_series(prefix)) + shared
        return found

    def backbone_files(self, prefix: str) -> list[str]:
        return [_backbone_file(prefix)]

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        files = folder.rank_files(_series(prefix))
        ranks = [_read_rank(file, options.key) for file in files]
        require_same(((rank.file, listed(rank.branches)) for rank in ranks), "the heads")
        if not ranks[0].branches:
            raise files[0].error("holds no head.")
        branches = {name: _take_branch(ranks, name, options) for name in ranks[0].branches}
        layers = _split_entries(ranks, branches, options)
        heads = {name: found.head for name, found in layers.items()}
        lost = [sentence for found in layers.values() for sentence in found.lost]

        model = folder.sidecar(_backbone_file(prefix))
        meta = folder.load(_meta_file(prefix)) if _meta_file(prefix) in folder else None
        if not isinstance(meta, dict):
            meta = {}
        state = {"model": model, "optimizer": meta.get("BACKBONE_OPT"), "epoch": meta.get("EPOCH")}
        left_out = []
        if changed := _without_heads(meta, list(branches.values())):
            left_out.append(
                f"{_meta_file(prefix)} has rank 0's optimizer state for the heads, in "
                f"{listed(changed)}. It is left out, and starts again from zero."
            )
        else:
            folder.sidecar(_meta_file(prefix))
        places = {name: {_CENTRES: branches[name].place} | layers[name].places for name in heads}
        record = _TfaceRecord(
            prefix=prefix,
            bare=[name for name, branch in branches.items() if len(branch.place.path) == 1],
            tags=DeviceTags.of(next(iter(branches.values())).kernels),
            places=places,
            meta=updated(meta, changed) if changed else None,
        )

        def rank_state(rank: int) -> RankState:
            old = rank % len(files)
            return RankState(buffers={name: layers[name].buffers_by_rank[old] for name in heads})

        has_buffers = any(head.buffers for head in heads.values())
        per_rank = PerRankState(
            read=rank_state, differences="the heads' buffers" if has_buffers else ""
        )
        return self.read_result(
            folder,
            heads,
            state=state,
            record=record,
            per_rank=per_rank,
            next_file=_series(prefix).name(len(files)),
            lost=lost,
            left_out=left_out,
        )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        epoch = step_count(contents.role("epoch")) or 0
        record = contents.record(_TfaceRecord) or _TfaceRecord(prefix=f"Epoch_{epoch}")
        devices = record.tags.devices(contents.world_size, options.gpus_per_node)
        files = {}
        for rank, device in enumerate(devices):
            entries: head_entries.Entries = {}
            for name, head in contents.for_rank(rank).heads.items():
                path, class_axis, _ = record.centres(name)
                kernel = head.shard(rank)["weight"]
                entries[path] = Columns(kernel) if class_axis == 1 else kernel
                entries |= head_entries.join_entries(
                    head, rank, record.places.get(name, {}), beside=path
                )
            files[_series(record.prefix).name(rank)] = Tagged(
                dict(unflatten(entries, StateDict)), device
            )
        sink.save_all(files, device_tags.save)

        if record.meta is not None:
            sink.save(_meta_file(record.prefix), record.meta, torch_file.save)
        if contents.format_extras is None and contents.role("model"):
            meta: dict[str, Any] = {"EPOCH": epoch}
            if contents.role("optimizer"):
                meta["BACKBONE_OPT"] = torch_run.backbone_optimizer(contents).tree
            sink.save(_backbone_file(record.prefix), contents.role("model"), torch_file.save)
            sink.save(_meta_file(record.prefix), meta, torch_file.save)


FORMATS = [Tface()]

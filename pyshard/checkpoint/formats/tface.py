"""TFace: each rank's file maps a branch's name to its `[D, n]` head."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from pyshard.checkpoint import containers
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.contents import Contents, Reading
from pyshard.checkpoint.formats.common import device_tags, shards, torch_state
from pyshard.checkpoint.formats.common.device_tags import DeviceTags, Tagged
from pyshard.checkpoint.formats.common.folder import Folder, Series, require_same
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import StateDict, checked
from pyshard.checkpoint.leftovers import PerRank, RankState, Record
from pyshard.checkpoint.optimizer_state import step_count
from pyshard.checkpoint.streaming.lazy import Columns
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import listed
from pyshard.partition import Partition


@dataclass(frozen=True, kw_only=True)
class _Record(Record):
    prefix: str
    # The branches that are a tensor, and not a state dict.
    bare: list[str] = field(default_factory=list)
    tags: DeviceTags = field(default_factory=DeviceTags)

    def to_tree(self) -> Any:
        return {"prefix": self.prefix, "bare": self.bare, **self.tags.to_tree()}

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        return cls(prefix=tree["prefix"], bare=tree["bare"], tags=DeviceTags.from_tree(tree))


def _series(prefix: str) -> Series:
    return Series(f"HEAD_{prefix}_Split_", "_checkpoint.pth")


def _backbone_file(prefix: str) -> str:
    return f"Backbone_{prefix}_checkpoint.pth"


def _meta_file(prefix: str) -> str:
    return f"META_{prefix}_checkpoint.pth"


class _Branch(NamedTuple):
    kernel: Shard
    buffers: dict[str, Any]
    is_bare: bool


def _read_branches(file: SourceFile) -> dict[str, _Branch]:
    tree = containers.load(file)
    branches = {}
    with file.parsing("a TFace head"):
        for name, layer in checked(tree, dict).items():
            if isinstance(layer, dict):
                branch = _Branch(Shard(file, layer.pop("kernel")), layer, is_bare=False)
            else:
                branch = _Branch(Shard(file, layer), {}, is_bare=True)
            branches[checked(name, str)] = branch
    return branches


def _rank_state(branches: dict[str, _Branch]) -> RankState:
    return RankState(buffers={name: branch.buffers for name, branch in branches.items()})


class Tface(WritableFormat):
    name = "tface"
    framework = "torch"
    roles = ("model", "optimizer", "epoch")
    several_heads = True

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        matches = folder.matching(r"HEAD_(Epoch_\d+)_Split_\d+_checkpoint\.pth")
        found = {}
        for prefix in sorted({match[1] for match in matches}):
            shared = folder.present(_backbone_file(prefix), _meta_file(prefix))
            found[prefix] = folder.members(_series(prefix)) + shared
        return found

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        files = folder.rank_files(_series(prefix))
        ranks = [_read_branches(file) for file in files]
        require_same(zip(files, map(listed, ranks), strict=True), "the heads")
        if not ranks[0]:
            raise files[0].error("holds no head.")
        heads = {}
        for name, first in ranks[0].items():
            kernels = [branches[name].kernel for branches in ranks]
            head = shards.join({"weight": kernels}, class_axis=1)
            shards.require_rule(head, kernels, Partition.balanced, options.num_classes)
            heads[name] = replace(head, buffers=first.buffers)

        model = folder.companion(_backbone_file(prefix))
        meta = folder.companion(_meta_file(prefix))
        if not isinstance(meta, dict):
            meta = {}
        state = {"model": model, "optimizer": meta.get("BACKBONE_OPT"), "epoch": meta.get("EPOCH")}
        bare = [name for name, branch in ranks[0].items() if branch.is_bare]
        has_buffers = any(head.buffers for head in heads.values())
        per_rank = PerRank(
            read=lambda rank: _rank_state(ranks[rank % len(ranks)]),
            differences="the heads' buffers" if has_buffers else "",
        )
        return self.reading(
            folder,
            heads,
            state=state,
            record=_Record(prefix=prefix, bare=bare, tags=DeviceTags.of(kernels)),
            per_rank=per_rank,
            next_file=_series(prefix).name(len(files)),
        )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        epoch = step_count(contents.role("epoch")) or 0
        record = contents.record(_Record) or _Record(prefix=f"Epoch_{epoch}")
        devices = record.tags.devices(contents.world_size, options.gpus_per_node)
        files = {}
        for rank, device in enumerate(devices):
            branches: dict[str, Any] = {}
            for name, head in contents.for_rank(rank).heads.items():
                kernel = Columns(head.shard(rank)["weight"])
                is_bare = name in record.bare
                branches[name] = kernel if is_bare else StateDict(kernel=kernel, **head.buffers)
            files[_series(record.prefix).name(rank)] = Tagged(branches, device)
        sink.save_all(files, device_tags.save)

        if contents.leftovers is None and contents.role("model"):
            meta: dict[str, Any] = {"EPOCH": epoch}
            if contents.role("optimizer"):
                meta["BACKBONE_OPT"] = torch_state.backbone_optimizer(contents).tree
            sink.save(_backbone_file(record.prefix), contents.role("model"), torch_file.save)
            sink.save(_meta_file(record.prefix), meta, torch_file.save)


FORMATS = [Tface()]

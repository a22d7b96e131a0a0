"""arcface_torch before May 2022, when the head's files held the head alone."""

from dataclasses import dataclass, field
from typing import Any

from typing_extensions import Self

from pyshard.checkpoint.backbones.families import ARCFACE_TORCH_FAMILIES
from pyshard.checkpoint.contents import BUFFER, DEFAULT_HEAD, Contents, FormatRecord, ReadResult
from pyshard.checkpoint.formats.common import device_tags, shards, torch_run
from pyshard.checkpoint.formats.common.device_tags import DeviceTags, Tagged
from pyshard.checkpoint.formats.common.folder import Folder, RankPattern
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.head_entries import read_head_files
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.io.arrays import zeros
from pyshard.checkpoint.io.containers import torch_file
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.io.tree import StateDict, checked
from pyshard.partition import Partition


@dataclass(frozen=True, kw_only=True)
class _Record2021(FormatRecord):
    prefix: str = "rank_"
    tags: DeviceTags = field(default_factory=DeviceTags)

    def to_tree(self) -> Any:
        return {"prefix": self.prefix, **self.tags.to_tree()}

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        return cls(prefix=checked(tree["prefix"], str), tags=DeviceTags.from_tree(tree))


def _series(prefix: str) -> dict[str, RankPattern]:
    return {
        "weight": RankPattern(prefix, "_softmax_weight.pt"),
        "momentum": RankPattern(prefix, "_softmax_weight_mom.pt"),
    }


class ArcfaceTorch2021(WritableFormat):
    name = "arcface-torch-2021"
    framework = "torch"
    tensors = ("weight", "momentum")
    roles = ("model",)
    families = ARCFACE_TORCH_FAMILIES
    _MODEL = "backbone.pth"

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        found = {}
        for prefix in ("rank_", "rank:"):
            if names := folder.members(*_series(prefix).values()):
                found[prefix] = names + folder.present(self._MODEL)
        return found

    def backbone_files(self, prefix: str) -> list[str]:
        return [self._MODEL]

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        series = _series(prefix)
        if not folder.members(series["momentum"]):
            del series["momentum"]
        world_size = folder.world_size(*series.values())
        found = {}
        for tensor, each in series.items():
            found[tensor] = [StoredShard(f, folder.load(f.name)) for f in folder.rank_files(each)]
        head = shards.join(found, sub_centres=options.sub_centres)
        shards.require_partition_rule(
            head, found["weight"], Partition.balanced, options.num_classes
        )
        return self.read_result(
            folder,
            {DEFAULT_HEAD: head},
            state={"model": folder.sidecar(self._MODEL)},
            record=_Record2021(prefix=prefix, tags=DeviceTags.of(found["weight"])),
            next_file=series["weight"].name(world_size),
        )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        record = contents.record(_Record2021) or _Record2021()
        series = _series(record.prefix)
        devices = record.tags.devices(contents.world_size, options.gpus_per_node)
        files = {}
        for rank, device in enumerate(devices):
            shard = contents.head.shard(rank)
            # Without both files the trainer starts the head again at random, and hardly says so.
            shard.setdefault("momentum", zeros(shard["weight"].shape, shard["weight"].dtype))
            for tensor, array in shard.items():
                files[series[tensor].name(rank)] = Tagged(array, device)
        sink.save_all(files, device_tags.save)
        torch_run.write_foreign_backbone(contents, sink, self._MODEL)


class ArcfaceTorch2022(WritableFormat):
    name = "arcface-torch-2022"
    framework = "torch"
    roles = ("model",)
    families = ARCFACE_TORCH_FAMILIES
    _FILES = RankPattern("softmax_fc_gpu_", ".pt")
    _MODEL = "model.pt"

    def _models(self, folder: Folder) -> list[str]:
        """Return the backbone's files: the last epoch's, and then the final one."""
        epochs = sorted(folder.matching(r"model_epoch_(\d+)\.pt"), key=lambda match: int(match[1]))
        return [match[0] for match in epochs[-1:]] + folder.present(self._MODEL)

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = folder.members(self._FILES)
        return {"": names + self._models(folder)} if names else {}

    def backbone_files(self, prefix: str) -> list[str]:
        return [self._MODEL]

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        files = folder.rank_files(self._FILES)
        head = read_head_files(files, "an arcface_torch head", options)
        models = [folder.sidecar(name) for name in self._models(folder)]
        return self.read_result(
            folder,
            {DEFAULT_HEAD: head},
            state={"model": models[-1] if models else None},
            next_file=self._FILES.name(len(files)),
        )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        # This head adopts the loaded tensor, and the trainer then moves the module to its GPU.
        files = {}
        for rank in range(contents.world_size):
            shard = contents.head.shard(rank)
            layer = {name.removeprefix(BUFFER): array for name, array in shard.items()}
            files[self._FILES.name(rank)] = StateDict(layer | contents.head.buffers)
        sink.save_all(files, torch_file.save)
        torch_run.write_foreign_backbone(contents, sink, self._MODEL)


FORMATS = [ArcfaceTorch2021(), ArcfaceTorch2022()]

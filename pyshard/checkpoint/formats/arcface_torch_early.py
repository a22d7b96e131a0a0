"""arcface_torch before May 2022, when the head's files held the head alone."""

from typing import Any

from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents
from pyshard.checkpoint.formats.common import device_tags, shards
from pyshard.checkpoint.formats.common.folder import Folder, Series
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import StateDict
from pyshard.checkpoint.streaming.lazy import zeros
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.partition import Partition


def _write_model(contents: Contents, sink: Sink, name: str) -> None:
    if name not in contents.companions and contents.role("model"):
        with sink.create(name) as file:
            torch_file.save(contents.role("model"), file)


def _series(prefix: str) -> dict[str, Series]:
    endings = {"weight": "_softmax_weight.pt", "momentum": "_softmax_weight_mom.pt"}
    return {name: Series(prefix, ending) for name, ending in endings.items()}


class ArcfaceTorch2021(WritableFormat):
    name, framework = "arcface-torch-2021", "torch"
    tensors, roles = ("weight", "momentum"), ("model",)
    _MODEL = "backbone.pth"

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        found = {prefix: folder.members(*_series(prefix).values()) for prefix in ("rank_", "rank:")}
        return {k: names + folder.present(self._MODEL) for k, names in found.items() if names}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        series = {k: s for k, s in _series(prefix).items() if k == "weight" or folder.members(s)}
        ranks = range(folder.world_size(*series.values()))
        found = {
            name: [Shard(folder.file(file), folder.load(file)) for file in map(each.name, ranks)]
            for name, each in series.items()
        }
        head = shards.join(found)
        shards.require_rule(head, found["weight"], Partition.balanced, options.num_classes)
        return self.contents(
            folder,
            {DEFAULT_HEAD: head},
            state={"model": folder.companion(self._MODEL)},
            native={"prefix": prefix, **device_tags.gpus_seen(found["weight"])},
            next_file=series["weight"].name(len(ranks)),
        )

    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        series = _series(contents.native["prefix"] if contents.native else "rank_")
        files: dict[str, Any] = {}
        for rank, device in enumerate(device_tags.rank_devices(contents, gpus_per_node)):
            shard = contents.head.shard(rank)
            # Without both files the trainer starts the head again at random, and hardly says so.
            shard.setdefault("momentum", zeros(shard["weight"].shape, shard["weight"].dtype))
            files |= {series[name].name(rank): (array, device) for name, array in shard.items()}
        sink.save_all(files, lambda pair, file: torch_file.save(pair[0], file, pair[1]))
        if not contents.native:
            _write_model(contents, sink, self._MODEL)


class ArcfaceTorch2022(WritableFormat):
    name, framework = "arcface-torch-2022", "torch"
    roles = ("model",)
    _FILES = Series("softmax_fc_gpu_", ".pt")

    def _models(self, folder: Folder) -> list[str]:
        epochs = sorted(folder.matching(r"model_epoch_(\d+)\.pt"), key=lambda match: int(match[1]))
        return [match[0] for match in epochs[-1:]] + folder.present("model.pt")

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = folder.members(self._FILES)
        return {"": names + self._models(folder)} if names else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        found = []
        for name in map(self._FILES.name, range(folder.world_size(self._FILES))):
            with folder.file(name).parsing("an arcface_torch head"):
                found.append(Shard(folder.file(name), folder.load(name)["weight"]))
        head = shards.join({"weight": found})
        shards.require_rule(head, found, Partition.balanced, options.num_classes)
        models = [None, *map(folder.companion, self._models(folder))]
        return self.contents(
            folder,
            {DEFAULT_HEAD: head},
            state={"model": models[-1]},
            next_file=self._FILES.name(len(found)),
        )

    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        # This head adopts the loaded tensor, and the trainer then moves the module to its GPU.
        ranks = range(contents.world_size)
        sink.save_all(
            {self._FILES.name(r): StateDict(contents.head.shard(r)) for r in ranks}, torch_file.save
        )
        if contents.origin != self.origin:
            _write_model(contents, sink, "model.pt")


FORMATS = [ArcfaceTorch2021(), ArcfaceTorch2022()]

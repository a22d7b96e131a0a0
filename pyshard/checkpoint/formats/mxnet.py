"""insightface's MXNet partial_fc. Nothing loads its centres back, so it is only read."""

from dataclasses import replace

from pyshard.checkpoint import containers
from pyshard.checkpoint.contents import DEFAULT_HEAD, Reading
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, Series
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.streaming.source import SourceFile

_WEIGHTS = Series("", "_centers.param")
_MOMENTUM = Series("", "_centers_mom.param")


def _backbone_files(folder: Folder) -> list[str]:
    """The graph, and the last epoch's parameters."""
    epochs = [match[0] for match in folder.matching(r"model-\d{4}\.params")]
    return folder.present("model-symbol.json") + epochs[-1:]


def _read_shard(file: SourceFile) -> Shard:
    with file.parsing("one MXNet array"):
        (array,) = containers.load(file)
    return Shard(file, array)


class Mxnet(Format):
    name = "mxnet"
    framework = "mxnet"

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = folder.members(_WEIGHTS, _MOMENTUM)
        return {"": names + _backbone_files(folder)} if names else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        series = {"weight": _WEIGHTS}
        if folder.members(_MOMENTUM):
            series["momentum"] = _MOMENTUM
        ranks = range(folder.world_size(*series.values()))
        found = {}
        for tensor, each in series.items():
            found[tensor] = [_read_shard(folder.file(each.name(rank))) for rank in ranks]
        head = replace(shards.join(found), convention=frozenset(["negative_lr"]))
        head = shards.without_padding(head, found["weight"], options.num_classes)
        models = [folder.companion(name) for name in _backbone_files(folder)]
        state = {"model": models[-1] if models else None}
        return self.reading(folder, {DEFAULT_HEAD: head}, state=state)


FORMATS = [Mxnet()]

"""insightface's MXNet partial_fc. Nothing loads its centres back, so it is only read."""

from dataclasses import replace

from pyshard.checkpoint.contents import DEFAULT_HEAD, ReadResult
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, RankPattern
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.source import SourceFile

_WEIGHTS = RankPattern("", "_centers.param")
_MOMENTUM = RankPattern("", "_centers_mom.param")


def _backbone_files(folder: Folder) -> list[str]:
    """Return the names of the graph and of the last epoch's parameters."""
    epochs = [match[0] for match in folder.matching(r"model-\d{4}\.params")]
    return folder.present("model-symbol.json") + epochs[-1:]


def _read_shard(file: SourceFile) -> StoredShard:
    with file.parsing("one MXNet array"):
        (array,) = containers.load(file)
    return StoredShard(file, array)


class Mxnet(Format):
    name = "mxnet"
    framework = "mxnet"

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = folder.members(_WEIGHTS, _MOMENTUM)
        return {"": names + _backbone_files(folder)} if names else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        series = {"weight": _WEIGHTS}
        if folder.members(_MOMENTUM):
            series["momentum"] = _MOMENTUM
        ranks = range(folder.world_size(*series.values()))
        found = {}
        for tensor, each in series.items():
            found[tensor] = [_read_shard(folder.file(each.name(rank))) for rank in ranks]
        head = shards.join(found, sub_centres=options.sub_centres)
        head = replace(head, convention=frozenset(["negative_lr"]))
        head = shards.without_padding(head, found["weight"], options.num_classes)
        models = [folder.sidecar(name) for name in _backbone_files(folder)]
        state = {"model": models[-1] if models else None}
        return self.read_result(folder, {DEFAULT_HEAD: head}, state=state)


FORMATS = [Mxnet()]

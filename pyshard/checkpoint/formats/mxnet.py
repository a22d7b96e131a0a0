"""insightface's MXNet partial_fc. Nothing loads its centres back, so it is only read."""

from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, Series
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.shards import Shard

_SERIES = {"weight": Series("", "_centers.param"), "momentum": Series("", "_centers_mom.param")}


def _backbone_files(folder: Folder) -> list[str]:
    """The graph, and the last epoch's parameters."""
    epochs = [match[0] for match in folder.matching(r"model-\d{4}\.params")]
    return folder.present("model-symbol.json") + epochs[-1:]


class Mxnet(Format):
    name = framework = "mxnet"

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = folder.members(*_SERIES.values())
        return {"": names + _backbone_files(folder)} if names else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        series = {k: s for k, s in _SERIES.items() if k == "weight" or folder.members(s)}
        ranks = range(folder.world_size(*series.values()))

        def shard(name: str) -> Shard:
            with folder.file(name).parsing("one MXNet array"):
                (array,) = folder.load(name)
            return Shard(folder.file(name), array)

        found = {name: [shard(each.name(r)) for r in ranks] for name, each in series.items()}
        head = shards.join(found, convention=frozenset(["negative_lr"]))
        head = shards.without_padding(head, found["weight"], options.num_classes)
        models = [None, *map(folder.companion, _backbone_files(folder))]
        return folder.contents(
            self.name,
            self.framework,
            {DEFAULT_HEAD: head},
            state={"model": models[-1]},
            origin=self.name,
        )


FORMATS = [Mxnet()]

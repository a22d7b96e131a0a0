"""unicom's fine-tuning script. Nothing loads its centres back, so it is only read."""

import re

from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, Series
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.partition import Partition


def _series(prefix: str) -> Series:
    return Series(f"{prefix}_", ".pt", 2)


def _backbone_files(folder: Folder, prefix: str) -> list[str]:
    model, _, epoch = prefix.rpartition("_pfc_")
    names = [match[0] for match in folder.matching(rf"{re.escape(model)}_{epoch}_test_.*\.pth")]
    return names if len(names) == 1 else []


class Unicom(Format):
    name, framework = "unicom", "torch"

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        prefixes = sorted({match[1] for match in folder.matching(r"(.+_pfc_\d+)_\d{2,}\.pt")})
        return {p: folder.members(_series(p)) + _backbone_files(folder, p) for p in prefixes}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        series, found = _series(prefix), []
        for name in map(series.name, range(folder.world_size(series))):
            with folder.file(name).parsing("a unicom head"):
                found.append(Shard(folder.file(name), folder.load(name)["weight"]))
        head = shards.join({"weight": found})
        shards.require_rule(head, found, Partition.balanced, options.num_classes)
        models = [None, *map(folder.load, _backbone_files(folder, prefix))]
        return folder.contents(
            self.name,
            self.framework,
            {DEFAULT_HEAD: head},
            state={"model": models[-1], "epoch": int(prefix.rpartition("_")[2])},
            next_file=series.name(len(found)),
        )


FORMATS = [Unicom()]

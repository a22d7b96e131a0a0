"""unicom's fine-tuning script. Nothing loads its centres back, so it is only read."""

import re

from pyshard.checkpoint.contents import DEFAULT_HEAD, ReadResult
from pyshard.checkpoint.formats.common.folder import Folder, RankPattern
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.common.head_entries import read_head_files


def _series(prefix: str) -> RankPattern:
    return RankPattern(f"{prefix}_", ".pt", digits=2)


def _backbone_files(folder: Folder, prefix: str) -> list[str]:
    """Return the backbone file of the same model and epoch, if there is just one."""
    model, _, epoch = prefix.rpartition("_pfc_")
    names = [match[0] for match in folder.matching(rf"{re.escape(model)}_{epoch}_test_.*\.pth")]
    return names if len(names) == 1 else []


class Unicom(Format):
    name = "unicom"
    framework = "torch"

    @property
    def origin(self) -> str:
        return ""  # It has no format extras.

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        matches = folder.matching(r"(.+_pfc_\d+)_\d{2,}\.pt")
        found = {}
        for prefix in sorted({match[1] for match in matches}):
            found[prefix] = folder.members(_series(prefix)) + _backbone_files(folder, prefix)
        return found

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        files = folder.rank_files(_series(prefix))
        head = read_head_files(files, "a unicom head", options)
        models = [folder.load(name) for name in _backbone_files(folder, prefix)]
        return self.read_result(
            folder,
            {DEFAULT_HEAD: head},
            state={"model": models[0] if models else None, "epoch": int(prefix.rpartition("_")[2])},
            next_file=_series(prefix).name(len(files)),
        )


FORMATS = [Unicom()]

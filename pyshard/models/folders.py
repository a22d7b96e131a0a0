"""What to search for a backbone in a checkpoint's folder, even if its head cannot be read."""

from typing import Any

from pyshard.checkpoint import containers, detection
from pyshard.checkpoint.containers import dcp_folder
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.dcp import DCP
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.opened import Opened, opened
from pyshard.errors import CheckpointError
from pyshard.storage.store import Location

# A tree or a run's Contents, and its framework.
Source = tuple[Any, str]


def is_dcp_member(location: Location) -> bool:
    """Such a file means nothing without the rest of its folder."""
    return location.name == dcp_folder.METADATA or location.suffix == ".distcp"


def in_run(run: Opened) -> Source:
    if run.reading.format == DCP.name:
        return _in_dcp(Folder(run.location))
    if run.reading.format == PLAIN.name:
        return containers.load(run.reading.files[0]), run.contents.framework
    return run.contents, run.contents.framework


def in_folder(location: Location) -> Source:
    try:
        return in_run(opened(location))
    except CheckpointError:
        folder = Folder(location)
        found = detection.survey(folder)
        if len(found) != 1:
            raise
        format, prefix, _ = found[0]
        if format is DCP:
            return _in_dcp(folder)
        if not (names := folder.present(*format.backbone_files(prefix))):
            raise
    return folder.load(names[0]), format.framework


def _in_dcp(folder: Folder) -> Source:
    """With the keys as the user saved them, and with all that might be taken for a head."""
    items = dcp_folder.load(folder.file)
    with folder.file(dcp_folder.METADATA).parsing("a DCP index"):
        return dcp_folder.nested({item.path: item.whole() for item in items.values()}), "torch"

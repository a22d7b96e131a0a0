"""What to search for a backbone in a checkpoint's folder, even if its head cannot be read."""

from typing import Any

from pyshard.checkpoint import detection
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.dcp import DCP
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.containers import dcp_folder
from pyshard.checkpoint.opening import CheckpointReader, open_reader
from pyshard.errors import CheckpointError
from pyshard.storage.store import Location

# A tree or a run's Contents, and its framework.
Source = tuple[Any, str]


def is_dcp_member(location: Location) -> bool:
    """Such a file means nothing without the rest of its folder."""
    return location.name == dcp_folder.METADATA or location.suffix == ".distcp"


def in_run(run: CheckpointReader) -> Source:
    if run.format == DCP.name:
        return _in_dcp(Folder(run.location))
    if run.format == PLAIN.name:
        return containers.load(run.files[0]), run.contents.framework
    return run.contents, run.contents.framework


def in_folder(location: Location) -> Source:
    try:
        return in_run(open_reader(location))
    except CheckpointError:
        folder = Folder(location)
        found = detection.list_checkpoints(folder)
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
        return dcp_folder.unflatten_state(
            {item.path: item.whole() for item in items.values()}
        ), "torch"

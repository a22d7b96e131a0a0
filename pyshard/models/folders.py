"""A backbone in a checkpoint's folder, even where the head beside it cannot be read."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pyshard.checkpoint import detection
from pyshard.checkpoint.backbones.choosing import Choice, SeveralFitError
from pyshard.checkpoint.containers import dcp_folder
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.opened import Opened, opened
from pyshard.errors import AmbiguousError, CheckpointError, WeightsError, warn
from pyshard.storage.store import Location

# Takes a tree, or a run's Contents.
Chooser = Callable[[Any], Choice | None]
_DCP = "dcp"


class InFolder(NamedTuple):
    choice: Choice
    framework: str


def is_dcp_member(location: Location) -> bool:
    """Such a file means nothing without the rest of its folder."""
    return location.name == dcp_folder.METADATA or location.suffix == ".distcp"


def in_run(run: Opened, name: str, choose: Chooser) -> InFolder:
    if run.reading.format == _DCP:
        # The contents lack what was taken for the head, which may have been the backbone's, and
        # their keys are not all as the user saved them.
        with suppress(WeightsError):
            choice = choose(run.contents)
            if choice is not None and choice.is_usual and choice.is_exact:
                return InFolder(choice, run.contents.framework)
        return _in_dcp(Folder(run.location), name, choose)
    if choice := choose(run.contents):
        return InFolder(choice, run.contents.framework)
    raise _no_backbone(name, run.reading.format)


def in_folder(location: Location, name: str, choose: Chooser) -> InFolder:
    try:
        run = opened(location)
    except CheckpointError as error:
        folder = Folder(location)
        found = detection.survey(folder)
        if len(found) != 1:
            raise
        if found[0].format.name == _DCP:
            return _in_dcp(folder, name, choose)
        if backbone := _in_trainers_files(folder, found[0], choose, error):
            return backbone
        if isinstance(error, AmbiguousError):  # Its remedy is an option for reading heads.
            raise _no_backbone(name, found[0].format.name) from error
        raise
    return in_run(run, name, choose)


def _no_backbone(name: str, format: str) -> WeightsError:
    return WeightsError(
        f"No state dict was found in {name}: this {format} checkpoint has no backbone that fits "
        "the model. Name the backbone's own file."
    )


def _in_dcp(folder: Folder, name: str, choose: Chooser) -> InFolder:
    items = dcp_folder.load(folder.file)
    with folder.file(dcp_folder.METADATA).parsing("a DCP index"):
        tree = dcp_folder.nested({item.path: item.whole() for item in items.values()})
    if choice := choose(tree):
        return InFolder(choice, "torch")
    raise _no_backbone(name, _DCP)


def _in_trainers_files(
    folder: Folder, found: detection.Found, choose: Chooser, problem: CheckpointError
) -> InFolder | None:
    """Each of the checkpoint's files is tried alone. One rank stands for all the others."""
    if not found.format.framework:  # Our own files are read only through their manifest.
        return None
    series: dict[str, list[str]] = {}
    for name in found.names:
        series.setdefault(re.sub(r"\d+", "#", name), []).append(name)
    fitting: dict[str, Choice] = {}
    for names in series.values():
        name = min(names, key=lambda name: (len(name), name))  # The lowest rank's.
        try:
            choice = choose({"model": folder.load(name)})
        except SeveralFitError:
            raise
        except CheckpointError:
            continue
        if choice is not None and choice.is_exact:
            fitting[name] = choice
    if not fitting:
        return None
    # As when the folder is whole: the copy in a rank's own file, or else the last, and newest.
    embedded = [name for name, choice in fitting.items() if len(choice.part.path) > 1]
    name = (embedded or list(fitting))[-1]
    if not isinstance(problem, AmbiguousError):
        warn(f"Only the backbone, in {name}, can be read from this checkpoint. {problem}")
    return InFolder(fitting[name], found.format.framework)

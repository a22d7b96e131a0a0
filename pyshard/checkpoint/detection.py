"""Finds the one checkpoint that a path means, and reads it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pyshard.checkpoint import formats
from pyshard.checkpoint.contents import Reading
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import ArgumentError, CheckpointError, PyshardError, ambiguous, listed
from pyshard.storage.paths import PathLike, locate_path
from pyshard.storage.store import Location

# How many subfolders are searched for a hint, when a folder holds no checkpoint.
_MAX_HINTS = 100


class Found(NamedTuple):
    format: Format
    prefix: str
    names: list[str]

    def __str__(self) -> str:
        return f"{self.prefix} ({self.format.name})" if self.prefix else self.format.name


def survey(folder: Folder, only: Format | None = None) -> list[Found]:
    """The checkpoints in a folder, whole or not."""
    automatic = [format for format in formats.everything().values() if format.automatic]
    found = []
    for format in [only] if only else automatic:
        for prefix, names in format.detect(folder).items():
            found.append(Found(format, prefix, names))
    return found


def is_absent(location: Location) -> bool:
    """A damaged checkpoint is not absent: starting afresh would soon overwrite it."""
    if not location.is_folder():
        return not location.exists()
    folder = Folder(location)
    has_plain_shards = any(len(found.names) > 1 for found in survey(folder, PLAIN))
    return not survey(folder) and not has_plain_shards


def read(source: Location | PathLike | Sequence[PathLike], options: ReadOptions) -> Reading:
    if isinstance(source, list | tuple):
        return _read_list(source, options)
    location = locate_path(source, "The source")
    only = formats.named(options.format) if options.format else None
    if location.status().kind == "folder":
        return _read_folder(location, only, options)
    return _read_from_member(location, only, options)


def _read_list(paths: Sequence[PathLike], options: ReadOptions) -> Reading:
    if not paths or options.format not in (None, PLAIN.name):
        raise ArgumentError("A list must name one or more files, and their format is plain.")
    return PLAIN.read_files([SourceFile(locate_path(path, "A shard")) for path in paths], options)


def _read_folder(location: Location, only: Format | None, options: ReadOptions) -> Reading:
    folder = Folder(location)
    found = survey(folder, only)
    if not found and only is None:
        found = survey(folder, PLAIN)
    chosen = _choose(found, location, options)
    return chosen.format.read(folder, chosen.prefix, options)


def _read_from_member(location: Location, only: Format | None, options: ReadOptions) -> Reading:
    """The checkpoint that one file is part of."""
    folder = Folder(location.parent)
    found = [each for each in survey(folder, only) if location.name in each.names]
    if not found and only in (None, PLAIN):
        for each in survey(folder, PLAIN):
            if location.name in each.names and len(each.names) > 1:
                found.append(each)
        if not found:
            return PLAIN.read_files([SourceFile(location)], options)
    chosen = _choose(found, location, options)
    return chosen.format.read(folder, chosen.prefix, options)


def _choose(found: list[Found], location: Location, options: ReadOptions) -> Found:
    if not found:
        kind = f"{options.format} checkpoint" if options.format else "checkpoint that pyshard knows"
        raise CheckpointError(f"{location} holds no {kind}.{_hint(location)}")
    if options.prefix is not None:
        found = _with_prefix(found, options.prefix, location)
    if len(found) > 1:
        option = "prefix" if len({each.format for each in found}) == 1 else "format"
        raise ambiguous(f"{location} holds several checkpoints: {listed(found)}.", option)
    return found[0]


def _with_prefix(found: list[Found], prefix: str, location: Location) -> list[Found]:
    if exact := [each for each in found if each.prefix == prefix]:
        return exact
    # The prefix of plain shards is a whole pattern, such as "fc_*.npy".
    if begun := [each for each in found if each.format is PLAIN and each.prefix.startswith(prefix)]:
        return begun
    raise ambiguous(f"{location} has no checkpoint {prefix!r}. It has: {listed(found)}.", "prefix")


def _hint(location: Location) -> str:
    below = []
    with suppress(PyshardError):
        children = [location / name for name in location.folders()[:_MAX_HINTS]]
        below = [child for child in children if survey(Folder(child))]
    return f" These folders in it do: {listed(below)}." if below else ""

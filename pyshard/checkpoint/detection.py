"""Finds the one checkpoint that a path means, and reads it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from pyshard.checkpoint import formats, sub_centres
from pyshard.checkpoint.contents import ReadResult
from pyshard.checkpoint.formats.common.folder import NUMBER, Folder
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.plain import EXTENSIONS, PLAIN
from pyshard.checkpoint.formats.pyshard_format import MANIFEST
from pyshard.checkpoint.io.containers.dcp_folder import METADATA
from pyshard.checkpoint.io.source import SourceFile
from pyshard.errors import ArgumentError, CheckpointError, PyshardError, ambiguous, listed, warn
from pyshard.storage.paths import PathLike, locate
from pyshard.storage.store import Location

# How many subfolders are searched for a hint, when a folder holds no checkpoint.
_MAX_HINTS = 100
# What a Checkpointer calls its folders.
STEP = re.compile(r"step-([0-9]{9}|[1-9][0-9]{9,})")


class Candidate(NamedTuple):
    """A checkpoint in a folder: its format, its prefix and its files' names."""

    format: Format
    prefix: str
    names: list[str]

    def __str__(self) -> str:
        return f"{self.prefix} ({self.format.name})" if self.prefix else self.format.name


def _formats(only: Format | None) -> list[Format]:
    return [only] if only else [each for each in formats.everything().values() if each.automatic]


def _by_name(folder: Folder, only: Format | None = None) -> list[Candidate]:
    found = []
    for format in _formats(only):
        for prefix, names in format.detect(folder).items():
            found.append(Candidate(format, prefix, names))
    return found


def _by_content(
    folder: Folder, only: Format | None = None, name: str | None = None
) -> list[Candidate]:
    """Find checkpoints by what their files hold, or only those that include the file `name`.

    A lone file with no number in its name is opened only if the user names it or a format.
    """
    if name is not None:
        names = [name]
    elif only is not None:
        names = folder.names
    else:
        names = [each for each in folder.names if NUMBER.search(each) or each == METADATA]
    found = []
    for format in _formats(only):
        for prefix, members in format.recognise(folder, names).items():
            if name is None or name in members:
                found.append(Candidate(format, prefix, members))
    return found


def list_checkpoints(folder: Folder, only: Format | None = None) -> list[Candidate]:
    """List a folder's checkpoints, whole or not, with the files that replacing one deletes."""
    found = _by_name(folder, only)
    if not found:
        recognised = _by_content(folder, only)
        found = [x for x in recognised if x.format.may_overwrite(folder, x.prefix, x.names)]
    return [each._replace(names=each.names + folder.present(sub_centres.FILE)) for each in found]


def is_absent(location: Location) -> bool:
    """Whether nothing at this location could be a checkpoint, even a damaged one."""
    if not location.is_folder():
        if location.exists():
            return False
        location.store.require_volume(location.path)
        return True
    folder = Folder(location)
    if _by_name(folder) or _by_content(folder):
        return False
    return folder.is_mid_commit or not any(name.endswith(EXTENSIONS) for name in folder.names)


def read(source: Location | PathLike | Sequence[PathLike], options: ReadOptions) -> ReadResult:
    """Read the headers of the checkpoint that a folder, a file, a pattern or a list means."""
    if isinstance(source, list | tuple):
        return _read_list(source, options)
    location = locate(source, "The source")
    only = formats.named(options.format) if options.format else None
    if "*" in location.name and not location.exists():
        return _read_folder(location.parent, only, replace(options, prefix=location.name))
    if location.status().kind == "folder":
        return _read_folder(location, only, options)
    return _read_from_member(location, only, options)


def _read_list(paths: Sequence[PathLike], options: ReadOptions) -> ReadResult:
    if not paths or options.format not in (None, PLAIN.name):
        raise ArgumentError("A list must name one or more files, and their format is plain.")
    _warn_of_prefix(options, "the files are listed")
    return PLAIN.read_files([SourceFile(locate(path, "A shard")) for path in paths], options)


def _may_be_a_fork(options: ReadOptions) -> bool:
    """Whether to look for a fork's files. A key without a format asks for plain shards."""
    return options.key is None or options.format is not None


def _read_folder(location: Location, only: Format | None, options: ReadOptions) -> ReadResult:
    folder = Folder(location)
    found = _by_name(folder, only)
    is_chosen = options.prefix is None or any(each.prefix == options.prefix for each in found)
    if not found or not is_chosen:
        if _may_be_a_fork(options):
            found += [each for each in _by_content(folder, only) if not _overlaps(each, found)]
        if only is None and (not found or options.prefix is not None):
            found += [each for each in _by_name(folder, PLAIN) if not _overlaps(each, found)]
    chosen = _choose(found, location, options)
    steps = [location / name for name in location.folders() if STEP.fullmatch(name)]
    if steps := [step for step in steps if (step / MANIFEST).exists()]:
        raise CheckpointError(
            f"{location} holds a checkpoint, and a Checkpointer's steps too. Name a step, such as "
            f"{steps[-1]}, or a file of that checkpoint, such as {location / chosen.names[0]}."
        )
    return sub_centres.read_with_count(chosen.format, folder, chosen.prefix, options)


def _overlaps(candidate: Candidate, found: Sequence[Candidate]) -> bool:
    return any(not set(candidate.names).isdisjoint(each.names) for each in found)


def _read_from_member(location: Location, only: Format | None, options: ReadOptions) -> ReadResult:
    """Read the checkpoint that a named file is part of."""
    folder = Folder(location.parent)
    name = location.name
    found = [each for each in _by_name(folder, only) if name in each.names]
    found = [each for each in found if name != each.format.exported_backbone]
    if not found and _may_be_a_fork(options):
        found = _by_content(folder, only, name)
    if only is PLAIN or (not found and only is None):
        found = [
            Candidate(PLAIN, *each) for each in PLAIN.families_of(folder, name, options).items()
        ]
        if not found:
            _warn_of_prefix(options, f"the file {name} is named")
            return PLAIN.read_files([SourceFile(location)], options)
    chosen = _choose(found, location, options)
    return sub_centres.read_with_count(chosen.format, folder, chosen.prefix, options)


def _warn_of_prefix(options: ReadOptions, reason: str) -> None:
    if options.prefix is not None:
        warn(f"prefix (--prefix) is ignored, since {reason}.")


def _choose(found: list[Candidate], location: Location, options: ReadOptions) -> Candidate:
    if not found:
        kind = f"{options.format} checkpoint" if options.format else "checkpoint that pyshard knows"
        raise CheckpointError(f"{location} holds no {kind}.{_hint(location)}")
    if len(found) == 1 and not found[0].prefix and options.prefix:
        _warn_of_prefix(options, f"a folder holds only one {found[0]} checkpoint")
    elif options.prefix is not None:
        found = _with_prefix(found, options.prefix, location)
    if len(found) > 1:
        option = "prefix" if len({each.format for each in found}) == 1 else "format"
        raise ambiguous(f"{location} holds several checkpoints: {listed(found)}.", option)
    return found[0]


def _with_prefix(found: list[Candidate], prefix: str, location: Location) -> list[Candidate]:
    if exact := [each for each in found if each.prefix == prefix]:
        return exact
    # The prefix of plain shards, or of a fork's, is a whole pattern, such as "fc_*.npy".
    patterns = [each for each in found if each.format is PLAIN or "*" in each.prefix]
    if begun := [each for each in patterns if each.prefix.startswith(prefix)]:
        return begun
    raise ambiguous(f"{location} has no checkpoint {prefix!r}. It has: {listed(found)}.", "prefix")


def _hint(location: Location) -> str:
    with suppress(PyshardError):
        children = [location / name for name in location.folders()[:_MAX_HINTS]]
        if below := [child for child in children if list_checkpoints(Folder(child))]:
            return f" These folders in it do: {listed(below)}."
        if files := [name for name in location.files() if name.endswith(EXTENSIONS)]:
            return f" Name a file in it to read that, or name an empty folder: {listed(files)}."
    return ""

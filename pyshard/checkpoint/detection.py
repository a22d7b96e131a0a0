"""Finds the one checkpoint that a path means, and reads it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pyshard.checkpoint import formats
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    PyshardError,
    ambiguous,
    listed,
    storage_errors,
)

PathLike = str | os.PathLike[str]


class Found(NamedTuple):
    format: Format
    prefix: str
    names: list[str]

    def __str__(self) -> str:
        return f"{self.prefix} ({self.format.name})" if self.prefix else self.format.name


def as_path(path: Any, name: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{name} must be a path, got {type(path).__name__}.")
    if not (text := os.fsdecode(path)) or "\0" in text:
        raise ArgumentError(f"{name} must be a path, got {text!r}.")
    return Path(text)


def survey(folder: Folder, candidates: Sequence[Format] | None = None) -> list[Found]:
    """The checkpoints in a folder, whole or not."""
    candidates = candidates or [f for f in formats.everything().values() if f.automatic]
    return [Found(f, *entry) for f in candidates for entry in f.detect(folder).items()]


def read(source: PathLike | Sequence[PathLike], options: ReadOptions) -> Contents:
    if isinstance(source, list | tuple):
        if not source or options.format not in (None, PLAIN.name):
            raise ArgumentError("A list must name one or more files, and their format is plain.")
        return PLAIN.read_files([SourceFile(as_path(path, "A shard")) for path in source], options)
    path = as_path(source, "The source")
    with storage_errors("read", path):
        path.stat()
    folder = Folder(path if path.is_dir() else path.parent)
    found = survey(folder, [formats.named(options.format)] if options.format else None)
    if not path.is_dir():
        found = [each for each in found if path.name in each.names]
    if not found and options.format in (None, PLAIN.name):
        found = survey(folder, [PLAIN])
        if not path.is_dir():
            found = [each for each in found if path.name in each.names and len(each.names) > 1]
            if not found:
                return PLAIN.read_files([SourceFile(path)], options)
    format, prefix, _ = _choose(found, path, options)
    return format.read(folder, prefix, options)


def _choose(found: list[Found], path: Path, options: ReadOptions) -> Found:
    if not found:
        kind = f"{options.format} checkpoint" if options.format else "checkpoint that pyshard knows"
        raise CheckpointError(f"{path} holds no {kind}.{_hint(path)}")
    if options.prefix is not None:
        exact = [each for each in found if each.prefix == options.prefix]
        loose = [f for f in found if f.format is PLAIN and f.prefix.startswith(options.prefix)]
        if not (exact or loose):
            problem = f"{path} has no checkpoint {options.prefix!r}. It has: {listed(found)}."
            raise ambiguous(problem, "prefix")
        found = exact or loose
    if len(found) > 1:
        option = "prefix" if len({each.format for each in found}) == 1 else "format"
        raise ambiguous(f"{path} holds several checkpoints: {listed(found)}.", option)
    return found[0]


def _hint(path: Path) -> str:
    below = []
    with suppress(OSError, PyshardError):
        folders = sorted(child for child in path.iterdir() if child.is_dir())[:100]
        below = [child for child in folders if survey(Folder(child))]
    return f" These folders in it do: {listed(below)}." if below else ""

"""From the paths and URLs that users pass to locations."""

import os
from pathlib import Path
from typing import Any

from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.storage import remote
from pyshard.storage.local.store import LOCAL
from pyshard.storage.store import Location

PathLike = str | os.PathLike[str]


def is_url(source: Any) -> bool:
    return isinstance(source, str) and "://" in source


def shown(source: PathLike) -> str:
    """For messages."""
    text = os.fsdecode(source)
    return remote.without_secrets(text) if is_url(source) else text


def as_path(path: Any, name: str) -> Path:
    """A path on this machine. Errors call it `name`."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{name} must be a path, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ArgumentError(f"{name} must be a path, got {text!r}.")
    if is_url(path):
        raise ArgumentError(f"{name} must be a local path, not the URL {shown(path)}.")
    return Path(text)


def locate_path(path: Any, name: str) -> Location:
    """A Location is returned as it is."""
    if isinstance(path, Location):
        return path
    return Location(LOCAL, as_path(path, name))


def locate(source: Any, name: str) -> Location:
    """A path or a URL."""
    if is_url(source):
        return remote.locate(source)
    return locate_path(source, name)

"""Turns the paths and URLs that users pass into Locations."""

import os
import pkgutil
import re
from pathlib import Path
from typing import Any

from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.storage.local.store import LOCAL
from pyshard.storage.remote import downloads, urls
from pyshard.storage.remote.objects import ObjectStore
from pyshard.storage.store import Location

PathLike = str | os.PathLike[str]

# For each scheme that has a store of its own, the function that makes a Location of a URL. It is
# imported on first use. Any other scheme is a file system of fsspec's.
SCHEMES = {
    "http": "pyshard.storage.remote.downloads:locate",
    "https": "pyshard.storage.remote.downloads:locate",
}

# What is left of a URL that has been through `pathlib.Path` or `os.path.normpath`.
_FLATTENED_URL = re.compile(r"[a-z][a-z0-9]+:/(?!/)")


def is_url(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and "://" in os.fsdecode(source)


def shown(source: PathLike) -> str:
    """Return a path or a URL as messages may show it, without its secrets."""
    text = os.fsdecode(source)
    return urls.without_secrets(text) if is_url(source) else text


def as_path(path: Any, name: str, *, is_read: bool = False) -> Path:
    """Return an argument as a path on this machine. Errors call it `name`."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{name} must be a path, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if is_url(path):
        remedy = "Download it." if is_read else "Write to a local path, and copy the result there."
        raise ArgumentError(f"{name} must be a local path, not the URL {shown(path)}. {remedy}")
    if not text or "\0" in text:
        raise ArgumentError(f"{name} must be a path, got {text!r}.")
    if flattened := _FLATTENED_URL.match(text):
        raise ArgumentError(
            f"{name} begins with {flattened[0]}, as a URL does once pathlib.Path has had it. Pass "
            "a URL as a string, or a folder of that name by its absolute path."
        )
    return Path(text)


def locate(source: Any, name: str) -> Location:
    """Return the Location of a path or a URL. Errors call the argument `name`."""
    if isinstance(source, Location):
        return source
    if is_url(source):
        return _locate_url(os.fsdecode(source))
    return Location(LOCAL, as_path(source, name))


def _locate_url(url: str) -> Location:
    scheme = url.partition("://")[0]
    if scheme in SCHEMES:
        location: Location = pkgutil.resolve_name(SCHEMES[scheme])(url)
        return location
    is_chain = "::" in scheme or url.count("://") > 1
    if scheme in ("file", "local") and not is_chain:
        return Location(LOCAL, Path(urls.file_system(url)[1]))
    # A query may be a secret, and so must not become part of a file's name.
    if is_chain or urls.query(url):
        return downloads.locate(url)
    system, name = urls.file_system(url)
    if not name:
        raise ArgumentError(f"{urls.without_secrets(url)} names no bucket or folder.")
    store = ObjectStore(url, system, name)
    return Location(store, store.root)

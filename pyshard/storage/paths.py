"""From the paths and URLs that users pass to locations."""

import os
import re
from pathlib import Path
from typing import Any

from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.extras import import_optional
from pyshard.storage.local.store import LOCAL
from pyshard.storage.remote import urls
from pyshard.storage.remote.downloads import DownloadStore
from pyshard.storage.remote.objects import ObjectStore
from pyshard.storage.store import Location

PathLike = str | os.PathLike[str]

# What is left of a URL that has been through `pathlib.Path` or `os.path.normpath`.
_FLATTENED_URL = re.compile(r"[a-z][a-z0-9]+:/(?!/)")


def is_url(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and "://" in os.fsdecode(source)


def shown(source: PathLike) -> str:
    """For messages."""
    text = os.fsdecode(source)
    return urls.without_secrets(text) if is_url(source) else text


def as_path(path: Any, name: str, *, is_read: bool = False) -> Path:
    """A path on this machine. Errors call it `name`."""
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
    """A path or a URL. A Location is returned as it is."""
    if isinstance(source, Location):
        return source
    if is_url(source):
        return _locate_url(os.fsdecode(source))
    return Location(LOCAL, as_path(source, name))


def _locate_url(url: str) -> Location:
    fsspec = import_optional("fsspec", "A URL")
    label = urls.without_secrets(url)
    protocol = label.partition("://")[0]
    is_chain = "::" in url.partition("://")[0] or url.count("://") > 1
    with urls.remote_errors("use", label, url):
        system, name = fsspec.core.url_to_fs(url)
    if protocol in ("file", "local") and not is_chain:
        return Location(LOCAL, Path(name))
    if protocol not in ("http", "https") and urls.password(url) and "@" in name:
        raise ArgumentError(
            f"Cannot use {label}: {protocol} takes no credentials in a URL. Give them as its own "
            "tools take them, in the environment or in their configuration files."
        )
    store: DownloadStore | ObjectStore
    # A query may be a secret, and so must not become part of a file's name.
    if protocol in ("http", "https") or is_chain or urls.query(url):
        store = DownloadStore(url, system, name)
    elif name:
        store = ObjectStore(url, system, name)
    else:
        raise ArgumentError(f"{label} names no bucket or folder.")
    return Location(store, store.root)

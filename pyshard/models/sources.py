"""Weights that may be at a URL."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from pyshard.checkpoint.detection import as_path
from pyshard.errors import NotFoundError, PyshardError, StorageError, UnavailableError
from pyshard.models.extras import require


def is_url(source: Any) -> bool:
    return isinstance(source, str) and "://" in source


def shown(source: Any) -> str:
    """For messages. A URL's password and query often grant access, so they are left out."""
    if not is_url(source):
        return os.fsdecode(source)
    scheme, _, rest = source.partition("?")[0].rpartition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme.rpartition('::')[2]}://{host.rpartition('@')[2]}{slash}{path}"


@contextmanager
def local(source: Any) -> Iterator[Path]:
    """A path, or a copy of the file or folder at a URL that lasts as long as the block."""
    if not is_url(source):
        yield as_path(source, "filename")
        return
    with tempfile.TemporaryDirectory(prefix="pyshard-") as folder:
        path = _download(source, Path(folder))
        try:
            yield path
        except PyshardError as error:
            error.args = (str(error).replace(str(path), shown(source)),)
            raise


def _download(url: str, folder: Path) -> Path:
    fsspec, name = require("fsspec", "Reading a URL"), shown(url)
    try:
        system, remote = fsspec.core.url_to_fs(url)
        if name.startswith("file://") and "::" not in url:
            return Path(remote)
        # The suffix tells NumPy's archives from torch's.
        copy = folder / f"download{PurePosixPath(urlsplit(name).path).suffix[:20]}"
        # A web server's folders look like files, and its pages like folders.
        is_web = name.startswith(("http://", "https://"))
        if name.endswith("/") if is_web else system.isdir(remote):
            copy.mkdir()
            for member in system.ls(remote, detail=True):
                if member["type"] == "file":
                    system.get_file(member["name"], str(copy / _file_name(member["name"], is_web)))
        else:
            system.get_file(remote, str(copy))
    except ImportError as error:
        raise UnavailableError(f"Cannot read {name}: {error}") from error
    except FileNotFoundError:
        raise NotFoundError(f"Cannot read {name}: there is no such file.") from None
    except Exception as error:  # Each file system has errors of its own.
        detail = str(error).replace(url.partition("?")[2] or url, "...").replace(url, name)
        raise StorageError(f"Cannot read {name}: {detail or type(error).__name__}") from None
    return copy


def _file_name(member: str, is_web: bool) -> str:
    return PurePosixPath(unquote(member) if is_web else member).name

"""A file or a folder at a URL, through fsspec. It is only read."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NoReturn
from urllib.parse import unquote, urlsplit

from pyshard.errors import NotFoundError, StorageError, UnavailableError
from pyshard.extras import import_optional
from pyshard.storage.local.store import LOCAL
from pyshard.storage.output import Replacement, Staging
from pyshard.storage.store import Location, OpenFile, Status, Store


def without_secrets(url: str) -> str:
    """A URL's password and query often grant access."""
    scheme, _, rest = url.partition("?")[0].rpartition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme.rpartition('::')[2]}://{host.rpartition('@')[2]}{slash}{path}"


@contextmanager
def _fsspec_errors(url: str, shown: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UnavailableError(f"Cannot read {shown}: {error}") from error
    except FileNotFoundError:
        raise NotFoundError(f"Cannot read {shown}: there is no such file.") from None
    except Exception as error:  # Each file system has errors of its own.
        query = url.partition("?")[2]
        detail = str(error).replace(query or url, "...").replace(url, shown)
        raise StorageError(f"Cannot read {shown}: {detail or type(error).__name__}") from None


def locate(url: str) -> Location:
    fsspec = import_optional("fsspec", "Reading a URL")
    shown = without_secrets(url)
    with _fsspec_errors(url, shown):
        system, remote_name = fsspec.core.url_to_fs(url)
        if shown.startswith("file://") and "::" not in url:
            return Location(LOCAL, Path(remote_name))
        store = RemoteStore(url, system, remote_name)
    return Location(store, store.root)


class RemoteStore(Store):
    """It shows nothing but what the URL names: one file, or a folder's files.

    Each file is fetched whole at its first use, since web servers may ignore a range.
    """

    def __init__(self, url: str, system: Any, remote_name: str) -> None:
        self._url = url
        self._shown = without_secrets(url)
        self._system = system
        self._is_web = self._shown.startswith(("http://", "https://"))
        # fsspec's name for each file, by our name for it.
        self._members: dict[str, str] = {}

        self._folder = PurePosixPath("/")
        # A web server's folders look like files, and its pages like folders.
        is_folder = self._shown.endswith("/") if self._is_web else system.isdir(remote_name)
        if is_folder:
            self.root = self._folder
            for member in system.ls(remote_name, detail=True):
                if member["type"] == "file":
                    self._members[self._file_name(member["name"])] = member["name"]
        else:
            self.root = self._folder / self._file_name(remote_name)
            self._members[self.root.name] = remote_name

        self._downloads = tempfile.TemporaryDirectory(prefix="pyshard-")
        self._copies: dict[str, Path] = {}

    def _file_name(self, remote_name: str) -> str:
        path = unquote(urlsplit(remote_name).path) if self._is_web else remote_name
        return PurePosixPath(path).name or "download"

    def _copy(self, path: PurePath) -> Path:
        if path.name not in self._copies:
            copy = Path(self._downloads.name, str(len(self._copies)))
            with _fsspec_errors(self._url, self.show(path)):
                if path.name not in self._members:
                    raise FileNotFoundError
                self._system.get_file(self._members[path.name], str(copy))
            self._copies[path.name] = copy
        return self._copies[path.name]

    def show(self, path: PurePath) -> str:
        if path in (self.root, self._folder):
            return self._shown
        return f"{self._shown.removesuffix('/')}/{path.name}"

    def status(self, path: PurePath) -> Status:
        if path == self._folder:
            return Status("folder", 0, None)
        return LOCAL.status(self._copy(path))

    def files(self, folder: PurePath) -> list[str]:
        return list(self._members)

    def folders(self, folder: PurePath) -> list[str]:
        return []

    def open(self, path: PurePath) -> AbstractContextManager[OpenFile]:
        return LOCAL.open(self._copy(path))

    def stage_file(self, destination: Location, overwrite: bool) -> Staging:
        self._refuse_writing()

    def stage_folder(self, destination: Location, replacement: Replacement) -> Staging:
        self._refuse_writing()

    def _refuse_writing(self) -> NoReturn:
        raise StorageError(f"Cannot write {self._shown}: URLs are only read.")

    def close(self) -> None:
        self._downloads.cleanup()

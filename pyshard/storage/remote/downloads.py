"""A file or a folder that is downloaded: from a web server, or by a URL with a chain or a query."""

import tempfile
from contextlib import AbstractContextManager, suppress
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import unquote, urlsplit

from pyshard.storage.local.store import LOCAL
from pyshard.storage.remote.objects import fresh_listing, fresh_status
from pyshard.storage.remote.urls import file_system, remote_errors, without_secrets
from pyshard.storage.store import Location, OpenFile, Status, Store


class DownloadStore(Store):
    """A read-only store of just what one URL names: a file, or a folder's files.

    Each file is fetched whole at its first use, since web servers may ignore a range.
    """

    def __init__(self, url: str) -> None:
        system, remote_name = file_system(url)
        self._url = url
        self._shown = without_secrets(url)
        self._system = system
        self._is_web = self._shown.startswith(("http://", "https://"))
        # fsspec's name for each file, by our name for it.
        self._members: dict[str, str] = {}

        self._folder = PurePosixPath("/")
        # A web server's folders look like files, and its pages like folders.
        is_folder = self._is_web and self._shown.endswith("/")
        with remote_errors("read", self._shown, url):
            if not self._is_web:
                with suppress(FileNotFoundError):
                    is_folder = fresh_status(system, remote_name).kind == "folder"
            listing = fresh_listing(system, remote_name) if is_folder else []
        for member in listing:
            if member["type"] == "file":
                self._members[self._file_name(member["name"])] = member["name"]
        self.root = self._folder
        if not is_folder:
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
            with remote_errors("read", self.show(path), self._url):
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

    def close(self) -> None:
        self._downloads.cleanup()


def locate(url: str) -> Location:
    store = DownloadStore(url)
    return Location(store, store.root)

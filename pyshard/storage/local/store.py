"""The store for plain paths."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from pyshard.errors import StorageError, storage_errors
from pyshard.storage.in_place import has_marker
from pyshard.storage.local.files import LocalOpenFile, as_status
from pyshard.storage.local.staging import FileStaging, FolderStaging, ManifestStaging
from pyshard.storage.local.workspace import JOURNAL, WORKSPACE, destination_of, workspaces_beside
from pyshard.storage.output import Replacement, Staging
from pyshard.storage.store import Location, OpenFile, Status, Store

# In a larger folder, such as one of images, only the names are compared.
_MAX_SURVEYED = 5000


class LocalStore(Store):
    def __reduce__(self) -> str:
        return "LOCAL"  # Locations compare their stores by identity, so a copy must be the same.

    def show(self, path: PurePath) -> str:
        return str(path)

    def status(self, path: PurePath) -> Status:
        with storage_errors("read", path):
            return as_status(os.stat(path))

    def files(self, folder: PurePath) -> list[str]:
        with storage_errors("read", folder), os.scandir(folder) as entries:
            return [entry.name for entry in entries if not entry.is_dir()]

    def folders(self, folder: PurePath) -> list[str]:
        with storage_errors("read", folder), os.scandir(folder) as entries:
            return [entry.name for entry in entries if entry.is_dir()]

    @contextmanager
    def open(self, path: PurePath) -> Iterator[OpenFile]:
        with storage_errors("read", path):
            fd = os.open(path, os.O_RDONLY)
            try:
                yield LocalOpenFile(fd)
            finally:
                os.close(fd)

    def stage_file(self, destination: Location, overwrite: bool) -> Staging:
        return FileStaging(destination, overwrite)

    def stage_folder(self, destination: Location, replacement: Replacement) -> Staging:
        if replacement.manifest is None:
            return FolderStaging(destination, replacement)
        return ManifestStaging(destination, replacement)

    def remove(self, path: PurePath) -> None:
        with storage_errors("remove", path):
            Path(path).unlink(missing_ok=True)

    def remove_if_empty(self, folder: PurePath) -> None:
        with suppress(OSError):
            os.rmdir(folder)

    def destinations(self, folder: PurePath) -> list[str]:
        return list({destination_of(name) for name in self.folders(folder)} - {""})

    def require_volume(self, path: PurePath) -> None:
        for place in workspaces_beside(Path(self.resolve(path))):
            if os.path.exists(place / JOURNAL):
                raise StorageError(
                    f"{path} is missing because its replacement was cut short, and the checkpoint "
                    f"is in {place}. Run the command that was writing {path} again."
                )

    def resolve(self, path: PurePath) -> PurePath:
        return Path(os.path.realpath(path))

    def versions(self, path: PurePath) -> dict[str, Status | None]:
        folder = path if os.path.isdir(path) else path.parent
        versions: dict[str, Status | None] = dict.fromkeys(self.files(folder))
        for name in versions if len(versions) <= _MAX_SURVEYED else ():
            with suppress(OSError):  # It has just gone, or is a link to nothing.
                versions[name] = as_status(os.stat(os.path.join(folder, name)))
        return versions

    def is_mid_commit(self, folder: PurePath) -> bool:
        return os.path.exists(folder / WORKSPACE / JOURNAL) or has_marker(self.files(folder))


LOCAL = LocalStore()

"""Buckets that are mounted as folders, as by gcsfuse or Mountpoint, and so rename little."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath

from pyshard.errors import storage_errors
from pyshard.storage.in_place import InPlaceStaging, Writer
from pyshard.storage.local.files import LocalDraft, sync_folder, writing_durably
from pyshard.storage.local.staging import FolderStaging, RenameRefused
from pyshard.storage.local.workspace import UNSUPPORTED
from pyshard.storage.output import Draft, Replacement, Staging
from pyshard.storage.sequential import Append
from pyshard.storage.store import Location, Status, Store


class _MountWriter(Writer):
    def __init__(self, store: Store) -> None:
        self._store = store

    def make_folder(self, folder: PurePath) -> None:
        with storage_errors("write", folder):
            Path(folder).mkdir(parents=True, exist_ok=True)

    @contextmanager
    def appending(self, path: PurePath) -> Iterator[Append]:
        with storage_errors("write", path), writing_durably(Path(path)) as file:
            yield file.write

    def replace(self, path: PurePath, data: bytes, spare: PurePath, seen: Status | None) -> bool:
        with storage_errors("write", path):
            with writing_durably(Path(spare)) as file:
                file.write(data)
            sync_folder(Path(path.parent))
            try:
                Path(spare).replace(path)
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                # Such a mount uploads a file when it is closed, whole or not at all.
                with writing_durably(Path(path)) as file:
                    file.write(data)
            sync_folder(Path(path.parent))
        return True

    def scratch(self, folder: Path) -> Draft:
        return LocalDraft(folder, Location(self._store, folder))


class ManifestStaging(Staging):
    """For a folder with a manifest: by renames where they work, and otherwise in place."""

    def __init__(self, destination: Location, replacement: Replacement) -> None:
        self._by_renames = FolderStaging(destination, replacement)
        self._in_place = InPlaceStaging(destination, replacement, _MountWriter(destination.store))
        self._chosen: Staging = self._by_renames
        self.destination = destination
        self.name = self._by_renames.name

    def check(self) -> None:
        self._chosen.check()

    def __enter__(self) -> Draft:
        try:
            return self._by_renames.__enter__()
        except RenameRefused:
            self._chosen = self._in_place
        return self._in_place.__enter__()

    def __exit__(self, kind: object, /, *_: object) -> None:
        self._chosen.__exit__(kind)

    def commit(self, others: Mapping[str, int] | None = None) -> None:
        self._chosen.commit(others)

    def invite(self, token: str) -> None:
        self._chosen.invite(token)

    def find_draft(self, token: str) -> Draft | None:
        return self._by_renames.find_draft(token) or self._in_place.find_draft(token)

    def size_of(self, name: str) -> int | None:
        return self._chosen.size_of(name)

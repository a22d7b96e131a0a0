"""Local output: written into a workspace beside or inside the destination, and then renamed."""

import ctypes
import os
import shutil
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from pyshard.errors import ExistsError, StorageError, storage_errors
from pyshard.storage.in_place import Append, InPlaceStaging, InPlaceWriter, without_leftovers
from pyshard.storage.local import folders
from pyshard.storage.local.files import LocalDraft, size_of, sync_folder, writing_durably
from pyshard.storage.local.workspace import UNSUPPORTED, WORKSPACE, Workspace, workspaces_beside
from pyshard.storage.output import Draft, Replacement, Staging
from pyshard.storage.store import Location, Status, Store

_AT_CWD = -100
_RENAME_EXCHANGE = 2


class RenameRefused(StorageError):
    """The destination's file system cannot rename a folder."""


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names atomically. Return False where that cannot be done, as on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    result: int = renameat2(_AT_CWD, bytes(first), _AT_CWD, bytes(second), _RENAME_EXCHANGE)
    return result == 0


def _shows(place: Path, name: str) -> bool:
    # Listing a folder makes NFS forget that a name was not in it. The listing itself may be stale.
    for folder in (place.parent, place):
        with suppress(OSError):
            os.listdir(folder)
    return os.path.exists(place / name)


class _LocalStaging(Staging):
    def __init__(self, destination: Location, overwrite: bool) -> None:
        self.destination = destination
        # What is replaced: if the destination is a link, what it points to.
        self.target = Path(destination.resolved().path)
        self.name = self.target.name
        self._overwrite = overwrite
        # Wherever a workspace for this destination can be.
        self._places = workspaces_beside(self.target)
        self._beside = self._places[0]

    @abstractmethod
    def _survey(self) -> list[str]:
        """Return the names that the output will replace, or refuse the destination."""

    @abstractmethod
    def _choose_place(self) -> Path: ...

    @abstractmethod
    def _move_into_place(self, names: list[str]) -> None: ...

    def _require_renames(self) -> None:
        """Raise, before anything is written, if the commit's renames would fail."""

    def check(self) -> None:
        with storage_errors("write", self.destination):
            for place in self._places:
                if os.path.isdir(place):
                    leftover = Workspace(place, self.target)
                    leftover.lock()
                    leftover.release()
            self._obsolete = self._survey()

    def __enter__(self) -> LocalDraft:
        self.check()
        with storage_errors("write", self.destination):
            self._workspace = Workspace(self._choose_place(), self.target)
            self._require_renames()
            self._workspace.lock()
            try:
                self._workspace.settle()
                self._workspace.new.mkdir()
            except BaseException:
                self._workspace.release()
                raise
        self._draft = LocalDraft(self._workspace.new, self.destination)
        return self._draft

    def __exit__(self, kind: object, /, *_: object) -> None:
        with storage_errors("write", self.destination):
            is_still_ours = self._workspace.is_still_ours()
            self._workspace.release()
        if kind is not None:  # The likely cause, since the other job has removed our draft.
            self._require_not_taken_over(is_still_ours)

    def commit(self, others: Mapping[str, int] | None = None) -> None:
        sizes = {**self._draft.synced, **(others or {})}
        with storage_errors("write", self.destination):
            self._require_not_taken_over(self._workspace.is_still_ours())
            self._require_whole(sizes)
            self._workspace.drop_strays(sizes)
            if self._survey() != self._obsolete:
                raise ExistsError(
                    f"{self.destination} changed while its replacement was being written."
                )
            self._move_into_place(list(sizes))
            sync_folder(self.target.parent)

    def size_of(self, name: str) -> int | None:
        return size_of(self._workspace.new / name)

    def invite(self, token: str) -> None:
        with storage_errors("write", self.destination):
            (self._workspace.root / token).touch()

    def find_draft(self, token: str) -> Draft | None:
        for place in self._places:
            if _shows(place, token):
                return LocalDraft(Workspace(place, self.target).new, self.destination)
        return None


class FileStaging(_LocalStaging):
    """Stages one file. Any other files in the draft are put beside it first."""

    def _survey(self) -> list[str]:
        if not self.target.exists():
            return []
        if not self.target.is_file():
            raise ExistsError(f"{self.destination} exists, and is not a file.")
        self._require_overwrite(self._overwrite)
        return [self.name]

    def _choose_place(self) -> Path:
        return self._beside

    def _move_into_place(self, names: list[str]) -> None:
        for name in sorted(names, key=lambda name: name == self.name):
            (self._workspace.new / name).replace(self.target.with_name(name))


class FolderStaging(_LocalStaging):
    """Stages a folder. The files already there are kept, unless they are obsolete."""

    def __init__(self, destination: Location, replacement: Replacement) -> None:
        super().__init__(destination, replacement.overwrite)
        self._replacement = replacement
        self._inside = self.target / WORKSPACE
        self._places.append(self._inside)

    def _survey(self) -> list[str]:
        if not self.target.exists():
            return []
        if not self.target.is_dir():
            self._refuse_as_no_folder()
        if not os.access(self.target, os.W_OK):
            raise StorageError(
                f"Cannot write {self.destination}: it is read-only. Make it writable, or choose "
                "another destination."
            )
        if without_leftovers(os.listdir(self.target), self._replacement) <= {WORKSPACE}:
            return []
        self._require_overwrite(self._overwrite)
        return self._replacement.find_obsolete(Location(self.destination.store, self.target))

    def _require_renames(self) -> None:
        if not self._workspace.can_rename_folders():
            raise RenameRefused(
                f"Cannot write {self.destination}: its file system cannot rename folders, and only "
                'the pyshard format needs none. Pass format="pyshard" (--to pyshard), or write to '
                "a local disk and copy the result there."
            )

    def _require_movable(self) -> None:
        for entry in self.target.iterdir():
            if closed := folders.find_immovable(entry):
                raise StorageError(
                    f"Cannot replace {self.destination}: {closed} is another user's and read-only, "
                    "so it could not be kept. Choose another destination."
                )

    def _choose_place(self) -> Path:
        manifest = self._replacement.manifest
        is_mount = os.path.ismount(self.target)
        if manifest is not None:
            if manifest in self._obsolete:
                return self._inside
            must_stay = self._replacement.is_shared or is_mount
            if must_stay and self.target.exists() and not self._obsolete:
                return self._inside
        if is_mount:
            raise StorageError(
                f"{self.destination} is a mount point, which cannot be renamed. Name a folder in "
                "it."
            )
        if self.target.exists():
            self._require_movable()
        return self._beside

    def _move_into_place(self, names: list[str]) -> None:
        if not self.target.exists():
            self._workspace.new.rename(self.target)
            return
        others = set(os.listdir(self.target)) - {*self._obsolete, WORKSPACE}
        self._require_no_clashes(others & set(names))
        manifest = self._replacement.manifest
        if manifest is not None and self._workspace.root == self._inside:
            self._commit_by_manifest(manifest, names)
        else:
            self._commit_by_swap(others)

    def _commit_by_manifest(self, manifest: str, names: list[str]) -> None:
        added = [name for name in names if name != manifest]
        obsolete = [name for name in self._obsolete if name != manifest]
        self._workspace.begin_manifest_commit(manifest, added, obsolete)
        for name in added:
            (self._workspace.new / name).replace(self.target / name)
        sync_folder(self.target)
        (self._workspace.new / manifest).replace(self.target / manifest)
        sync_folder(self.target)

    def _commit_by_swap(self, others: set[str]) -> None:
        new = self._workspace.new
        for name in others:
            folders.link(self.target / name, new / name)
        shutil.copymode(self.target, new)
        self._workspace.begin_swap(self._obsolete)
        if not _exchange(new, self.target):
            self.target.rename(self._workspace.old)
            new.rename(self.target)


class _MountWriter(InPlaceWriter):
    """Writes to a bucket that is mounted as a folder, as by gcsfuse or Mountpoint."""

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
    """Stages a folder with a manifest: by renames where they work, and otherwise in place."""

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

"""Output appears whole or not at all, and replaces only what it is allowed to.

It is written into a locked folder of a fixed name, beside or inside the destination. A journal
there lets the same code finish or undo a commit, whether after an error or after a kill.
"""

import ctypes
import errno
import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pyshard.checkpoint import detection
from pyshard.checkpoint.formats.common.folder import JOURNAL, WORKSPACE, Folder
from pyshard.checkpoint.streaming.sink import sync
from pyshard.errors import ExistsError, StorageError, listed, storage_errors

_AT_CWD, _RENAME_EXCHANGE = -100, 2


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names at once. False where that cannot be done, as on NFS."""
    call = getattr(ctypes.CDLL(None), "renameat2", None)
    return call is not None and not call(
        _AT_CWD, bytes(first), _AT_CWD, bytes(second), _RENAME_EXCHANGE
    )


class _Workspace:
    def __init__(self, root: Path, destination: Path) -> None:
        self.root, self._destination = root, destination
        self.new, self.old, self._journal = root / "new", root / "old", root / JOURNAL

    def lock(self) -> None:
        """The lock ends with its process, which tells leftovers from a running job's files."""
        while True:
            self.root.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # Its last owner has just removed it.
                self._lock = os.open(self.root / "lock", os.O_RDWR | os.O_CREAT, 0o666)
                try:
                    fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if os.path.samestat(os.fstat(self._lock), os.stat(self.root / "lock")):
                        return
                except BlockingIOError:
                    os.close(self._lock)
                    raise ExistsError(f"Another job is writing {self._destination}.") from None
                except FileNotFoundError:
                    pass
                except OSError as error:
                    os.close(self._lock)
                    if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                        error.strerror = (
                            "its file system has no locks (on Lustre, mount with flock)"
                        )
                    raise
                os.close(self._lock)

    def record(self, **journal: Any) -> None:
        draft = self._journal.with_suffix(".draft")
        draft.write_text(json.dumps(journal))
        sync(draft)
        draft.replace(self._journal)
        sync(self.root)

    def settle(self) -> None:
        """Bring the destination to one side of the commit, and empty the workspace."""
        if self._journal.exists():
            journal, destination = json.loads(self._journal.read_text()), self._destination
            if "manifest" in journal:
                is_committed = not (self.new / journal["manifest"]).exists()
                for name in journal["obsolete" if is_committed else "added"]:
                    (destination / Path(name).name).unlink(missing_ok=True)
            else:
                if self.old.exists() and self.new.exists() and not destination.exists():
                    self.new.rename(destination)
                for retired in (self.old, self.new):
                    if retired.exists() and (
                        retired == self.old or retired.stat().st_ino == journal["inode"]
                    ):
                        _salvage(retired, destination, journal["obsolete"])
            self._journal.unlink()
        for entry in self.root.iterdir():
            if entry.name != "lock":
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def release(self) -> None:
        try:
            self.settle()
            (self.root / "lock").unlink()
        finally:
            os.close(self._lock)
        with suppress(OSError):  # The next job may already be in it.
            self.root.rmdir()


def _salvage(retired: Path, destination: Path, obsolete: Collection[str] = ()) -> None:
    """Move across whatever is not part of the old checkpoint, unless a link to it is there."""
    destination.mkdir(exist_ok=True)
    for entry in retired.iterdir():
        twin = destination / entry.name
        if entry.name in obsolete:
            continue
        if not os.path.lexists(twin):
            entry.rename(twin)
        elif entry.is_dir() and not entry.is_symlink() and twin.is_dir():
            _salvage(entry, twin)
        elif not os.path.samestat(entry.lstat(), twin.lstat()):
            entry.rename(twin.with_name(f"{twin.name}.{entry.lstat().st_ino}"))


def _link(source: Path, target: Path) -> None:
    """So that it is in place at the moment of the commit. If not, it is salvaged just after."""
    with suppress(OSError):
        if source.is_dir() and not source.is_symlink():
            target.mkdir()
            for entry in source.iterdir():
                _link(entry, target / entry.name)
            shutil.copystat(source, target)
        else:
            os.link(source, target, follow_symlinks=False)


class Staging:
    """For one file, or several beside each other. Fill `folder`, then `commit`."""

    def __init__(self, destination: Path, overwrite: bool) -> None:
        self.shown, self._overwrite = destination, overwrite
        self.destination = Path(os.path.realpath(destination))
        name = self.destination.name
        name = name if len(os.fsencode(name)) < 200 else f"{zlib.crc32(os.fsencode(name)):x}"
        self.places = [self.destination.parent / f".{name}{WORKSPACE}"]

    def checked(self) -> Self:
        """Clear what a killed job left, and refuse a destination that is in the way."""
        with storage_errors("write", self.shown):
            for root in filter(os.path.isdir, self.places):
                (leftover := _Workspace(root, self.destination)).lock()
                leftover.release()
            self._obsolete = self._survey()
        return self

    def __enter__(self) -> Self:
        self.checked()
        with storage_errors("write", self.shown):
            self._workspace = _Workspace(self._place(), self.destination)
            self._workspace.lock()
            try:
                self._workspace.settle()
                self.folder = self._workspace.new
                self.folder.mkdir()
            except BaseException:
                self._workspace.release()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        with storage_errors("write", self.shown):
            self._workspace.release()

    def commit(self) -> None:
        """The files must be on the disk already."""
        with storage_errors("write", self.shown):
            if self._survey() != self._obsolete:
                raise ExistsError(f"{self.shown} changed while its replacement was being written.")
            self._commit(os.listdir(self.folder))
            sync(self.destination.parent)

    def _place(self) -> Path:
        return self.places[0]

    def _survey(self) -> list[str]:
        """The names that the output will replace. Refuses a destination that it may not."""
        if not self.destination.exists():
            return []
        if not self.destination.is_file():
            raise ExistsError(f"{self.shown} exists, and is not a file.")
        self._require_overwrite()
        return [self.destination.name]

    def _require_overwrite(self) -> None:
        if not self._overwrite:
            raise ExistsError(f"{self.shown} exists. Pass overwrite (--overwrite) to replace it.")

    def _commit(self, names: list[str]) -> None:
        for name in sorted(names, key=lambda name: name == self.destination.name):
            (self.folder / name).replace(self.destination.with_name(name))


class FolderStaging(Staging):
    """For a checkpoint. `manifest` is as in WritableFormat; `share` allows other files there."""

    def __init__(
        self, destination: Path, overwrite: bool, manifest: str | None, share: bool = False
    ) -> None:
        super().__init__(destination, overwrite)
        self._manifest, self._share = manifest, share
        self.places.append(self.destination / WORKSPACE)

    def _survey(self) -> list[str]:
        if not self.destination.exists():
            return []
        if not self.destination.is_dir():
            raise ExistsError(f"{self.shown} exists, and is not a folder.")
        if set(os.listdir(self.destination)) <= {WORKSPACE}:
            return []
        self._require_overwrite()
        found = detection.survey(Folder(self.destination))
        if len(found) > 1 or not (found or self._share):
            raise ExistsError(
                f"{self.shown} holds {listed(found) or 'no checkpoint that pyshard knows'}, and "
                "only a single checkpoint is ever replaced. Choose another destination."
            )
        return found[0].names if found else []

    def _place(self) -> Path:
        is_mount = os.path.ismount(self.destination)
        has_room = not self._obsolete and self.destination.exists() and (self._share or is_mount)
        if self._manifest and (has_room or self._manifest in self._obsolete):
            return self.places[1]
        if is_mount:
            raise StorageError(
                f"{self.shown} is a mount point, which cannot be renamed. Name a folder in it."
            )
        return self.places[0]

    def _commit(self, names: list[str]) -> None:
        destination, workspace = self.destination, self._workspace
        if not destination.exists():
            self.folder.rename(destination)
            return
        others = set(os.listdir(destination)) - {*self._obsolete, WORKSPACE}
        if clashes := sorted(others & set(names)):
            raise ExistsError(f"{self.shown} has files of its own in the way: {listed(clashes)}.")
        if workspace.root.parent == destination:
            added = [name for name in names if name != self._manifest]
            obsolete = [name for name in self._obsolete if name != self._manifest]
            workspace.record(manifest=self._manifest, added=added, obsolete=obsolete)
            for group in (added, [str(self._manifest)]):
                for name in group:
                    (self.folder / name).replace(destination / name)
                sync(destination)
            return
        for name in others:
            _link(destination / name, self.folder / name)
        shutil.copymode(destination, self.folder)
        workspace.record(obsolete=self._obsolete, inode=destination.stat().st_ino)
        if not _exchange(self.folder, destination):
            destination.rename(workspace.old)
            self.folder.rename(destination)

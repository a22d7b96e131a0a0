"""The locked folder, of a fixed name, in which output waits for its commit.

A journal there lets the same code finish or undo a commit, whether after an error or after a kill.
"""

import errno
import fcntl
import json
import os
import re
import secrets
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyshard.errors import ExistsError
from pyshard.storage.local import folders
from pyshard.storage.local.files import sync, sync_folder

WORKSPACE = ".pyshard-tmp"
# It exists only while a commit is under way.
JOURNAL = "journal.json"
# How a file system says that it has no such call at all.
UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)
_LOCK = "lock"


def workspaces_beside(target: Path) -> list[Path]:
    """Return the workspace for a destination, and the one that an older release may have left.

    The name is in hexadecimal, or tools that search for their checkpoints by name would find it.
    """
    name = os.fsencode(target.name)
    # It stands in for a name that would make the workspace's too long.
    checksum = f"{zlib.crc32(name):x}"
    current = name.hex() if len(name) < 100 else checksum
    legacy = target.name if len(name) < 200 else checksum
    return [target.parent / f"{WORKSPACE}-{current}", target.parent / f".{legacy}{WORKSPACE}"]


def destination_of(name: str) -> str:
    """Return the name that a workspace stands for. Any other folder stands for itself."""
    if found := re.fullmatch(rf"{re.escape(WORKSPACE)}-((?:[0-9a-f]{{2}})+)", name):
        return os.fsdecode(bytes.fromhex(found[1]))
    is_legacy = name.startswith(".") and name.endswith(WORKSPACE)
    return name.removesuffix(WORKSPACE)[1:] if is_legacy else name


class Workspace:
    def __init__(self, root: Path, destination: Path) -> None:
        self.root = root
        self.new = root / "new"
        self.old = root / "old"
        self._journal = root / JOURNAL
        self._destination = destination
        # Where there are no locks: what we wrote into the lock's file instead.
        self._claim: bytes | None = None

    def can_rename_folders(self) -> bool:
        """Try to rename a folder with a file in it: gcsfuse renames only empty ones."""
        before = self.root / f"probe-{secrets.token_hex(4)}"
        after = before.with_suffix(".renamed")
        before.mkdir(parents=True)
        (before / "file").write_bytes(b"")
        try:
            before.rename(after)
        except OSError:
            folders.remove(before)
            with suppress(OSError):
                self.root.rmdir()
            return False
        folders.remove(after)
        return True

    def lock(self) -> None:
        """Take a lock that ends with its process, which tells a killed job from a running one."""
        while True:
            self.root.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # Its last owner has just removed it.
                if self._try_lock():
                    return

    def _try_lock(self) -> bool:
        fd = os.open(self.root / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        is_ours = False
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(fd), os.stat(self.root / _LOCK))
        except BlockingIOError:
            raise ExistsError(f"Another job is writing {self._destination}.") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, *UNSUPPORTED):
                raise
            # Nothing tells a killed job from a running one, so the later job takes over.
            self._claim = secrets.token_hex(8).encode()
            os.write(fd, self._claim)
            os.fsync(fd)
            is_ours = True
        finally:
            if is_ours:
                self._lock = fd
            else:
                os.close(fd)
        return is_ours

    def is_still_ours(self) -> bool:
        if self._claim is None:
            return True
        try:
            return (self.root / _LOCK).read_bytes() == self._claim
        except FileNotFoundError:
            return False

    def drop_strays(self, names: Collection[str]) -> None:
        """Remove what a job that this one took over from has since written into the draft."""
        if self._claim is not None:
            for stray in set(os.listdir(self.new)) - set(names):
                (self.new / stray).unlink(missing_ok=True)

    def begin_manifest_commit(self, manifest: str, added: list[str], obsolete: list[str]) -> None:
        """Record that files will be moved into the destination, the manifest last."""
        self._record({"manifest": manifest, "added": added, "obsolete": obsolete})

    def begin_swap(self, obsolete: list[str]) -> None:
        """Record that the new folder will take the place of the destination."""
        self._record({"obsolete": obsolete, "inode": self._destination.stat().st_ino})

    def _record(self, journal: dict[str, Any]) -> None:
        draft = self._journal.with_suffix(".draft")
        draft.write_text(json.dumps(journal))
        sync(draft)
        draft.replace(self._journal)
        sync_folder(self.root)

    def settle(self) -> None:
        """Bring the destination to one side of the commit, and empty the workspace."""
        if self._journal.exists():
            journal = json.loads(self._journal.read_text())
            if "manifest" in journal:
                self._settle_manifest_commit(journal)
            else:
                self._settle_swap(journal)
            self._journal.unlink()
        for entry in self.root.iterdir():
            if entry.is_dir():
                folders.remove(entry)
            elif entry.name != _LOCK:
                entry.unlink()

    def _settle_manifest_commit(self, journal: dict[str, Any]) -> None:
        is_committed = not (self.new / journal["manifest"]).exists()
        unwanted = journal["obsolete"] if is_committed else journal["added"]
        for name in unwanted:
            (self._destination / Path(name).name).unlink(missing_ok=True)

    def _settle_swap(self, journal: dict[str, Any]) -> None:
        is_between_renames = self.old.exists() and not self._destination.exists()
        if is_between_renames and self.new.exists():
            self.new.rename(self._destination)
        if self.old.exists():
            folders.salvage(self.old, self._destination, journal["obsolete"])
        # After an exchange, the old folder has the new one's name.
        if self.new.exists() and self.new.stat().st_ino == journal["inode"]:
            folders.salvage(self.new, self._destination, journal["obsolete"])

    def release(self) -> None:
        try:
            if self.is_still_ours():
                self.settle()
                (self.root / _LOCK).unlink()
        finally:
            os.close(self._lock)
        with suppress(OSError):  # The next job may already be in it.
            self.root.rmdir()

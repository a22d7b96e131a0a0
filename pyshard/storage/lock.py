"""Keeps a second job from writing to a folder, where the file system can tell that one is alive."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

from pyshard.errors import ExistsError
from pyshard.storage.local.store import LOCAL
from pyshard.storage.store import Location

_FILE = ".pyshard-lock"
# A POSIX lock does not keep out its own process. These are the folders that each process holds.
_held: set[tuple[int, Location]] = set()


class FolderLock:
    """A lock that ends with its process, and that a DataLoader's workers do not inherit.

    In a bucket, or on a file system that has no locks, it does nothing.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._holder = os.getpid(), folder
        self._path = Path(folder.path, _FILE)
        self._fd: int | None = None

    def acquire(self) -> None:
        if self._fd is not None or self._folder.store is not LOCAL:
            return
        if self._holder in _held or not self._try():
            raise ExistsError(
                f"Another job is saving its steps in {self._folder}. End that job or close its "
                "Checkpointer, or give this one another folder."
            )

    def _try(self) -> bool:
        """Take the lock, and return False only if another process is seen to have it."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        except OSError:  # A save will say what is wrong with the folder.
            return True
        is_ours = True
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may just have removed the file.
            is_ours = os.path.samestat(os.fstat(fd), self._path.stat())
        except OSError as error:
            is_ours = error.errno not in (errno.EACCES, errno.EAGAIN, errno.ENOENT)
        if not is_ours:
            os.close(fd)
            return False
        self._fd = fd
        _held.add(self._holder)
        return True

    def release(self) -> None:
        if self._fd is None or self._holder[0] != os.getpid():  # Or it is a forked copy.
            return
        with suppress(OSError):
            self._path.unlink()
        os.close(self._fd)
        self._fd = None
        _held.discard(self._holder)

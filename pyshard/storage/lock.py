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
    """It ends with its process, and is not inherited by a DataLoader's workers.

    In a bucket, or on a file system that has no locks, it does nothing.
    """

    def __init__(self, folder: Location) -> None:
        self._holder = os.getpid(), folder
        self._fd: int | None = None

    def acquire(self) -> None:
        folder = self._holder[1]
        if self._fd is not None or folder.store is not LOCAL:
            return
        is_taken = self._holder in _held
        if not is_taken:
            with suppress(OSError):  # A save will say what is wrong with the folder.
                Path(folder.path).mkdir(parents=True, exist_ok=True)
                self._fd = os.open(folder.path / _FILE, os.O_WRONLY | os.O_CREAT, 0o666)
                _held.add(self._holder)
        try:
            if self._fd is not None:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_taken = error.errno in (errno.EACCES, errno.EAGAIN)
        if is_taken:
            self.release()
            raise ExistsError(
                f"Another job is saving its steps in {folder}. End that job or close its "
                "Checkpointer, or give this one another folder."
            )

    def release(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            _held.discard(self._holder)

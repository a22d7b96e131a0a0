"""Reading and writing ranges of local files."""

import errno
import io
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyshard import _C
from pyshard.errors import storage_errors
from pyshard.storage.output import Draft, NewFile
from pyshard.storage.store import Location, OpenFile, Status


def as_status(result: os.stat_result) -> Status:
    # The version is not the inode number: on some network file systems that is not stable.
    if stat.S_ISREG(result.st_mode):
        return Status("file", result.st_size, result.st_mtime_ns)
    if stat.S_ISDIR(result.st_mode):
        return Status("folder", 0, None)
    return Status("other", 0, None)


def sync(path: Path) -> int:
    """Wait until a file is on the disk, and return its size."""
    with storage_errors("write", path):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
            return os.fstat(fd).st_size
        finally:
            os.close(fd)


def sync_folder(folder: Path) -> None:
    """Wait until a folder's names are on the disk, if the file system has such a call."""
    try:
        sync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise


@contextmanager
def writing_durably(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def size_of(path: Path) -> int | None:
    """Return a file's size, or None. The file is opened, which makes NFS ask the server."""
    try:
        with path.open("rb", buffering=0) as file:
            return os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        return None


class LocalOpenFile(OpenFile):
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def status(self) -> Status:
        return as_status(os.fstat(self._fd))

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._fd, length, offset)

    def read_into(self, offsets: NDArray[np.int64], buffer: NDArray[np.uint8]) -> bool:
        return _C.read_spans(self._fd, offsets, buffer)

    def stream(self) -> BinaryIO:
        return io.BufferedReader(io.FileIO(self._fd, closefd=False))


class _LocalNewFile(NewFile):
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def write_spans(
        self, offsets: Sequence[int] | NDArray[np.int64], data: NDArray[np.uint8]
    ) -> None:
        _C.write_spans(self._fd, offsets, data)

    def start_writeback(self, offset: int, length: int) -> None:
        _C.start_writeback(self._fd, offset, length)


class LocalDraft(Draft):
    """A draft in a local folder. Errors name `destination`, which is what the user knows."""

    def __init__(self, folder: Path, destination: Location) -> None:
        self.folder = folder
        # The size of each file that is ready for the commit.
        self.synced: dict[str, int] = {}
        self._destination = destination

    @contextmanager
    def create(self, name: str) -> Iterator[NewFile]:
        with storage_errors("write", f"{name} for {self._destination}"):
            fd = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                yield _LocalNewFile(fd)
                _C.start_writeback(fd, 0, 0)  # A length of 0 is all of it.
            finally:
                os.close(fd)

    def sync_file(self, name: str) -> None:
        self.synced[name] = sync(self.folder / name)

    def sync_listing(self) -> None:
        sync_folder(self.folder)

    def scratch(self) -> "LocalDraft":
        return LocalDraft(self.folder.parent, self._destination)

    def location(self, name: str) -> Location:
        return Location(self._destination.store, self.folder / name)

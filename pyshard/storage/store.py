"""The interface of a storage back end, and `Location`, a path in one."""

import io
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, BinaryIO, Literal, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ArgumentError, NotFoundError
from pyshard.storage.output import Replacement, Staging


class Status(NamedTuple):
    kind: Literal["file", "folder", "other"]
    size: int
    # Changes whenever the file is written again.
    version: Hashable


class OpenFile(ABC):
    """A file that one thread reads for a short time: a checkpoint may have thousands."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes: ...

    @abstractmethod
    def read_into(self, offsets: NDArray[np.int64], buffer: NDArray[np.uint8]) -> bool:
        """Fill equal parts of the buffer from these offsets. False if the file ends too soon."""

    @abstractmethod
    def stream(self) -> BinaryIO:
        """Return a buffered stream, which is valid for as long as the file is open."""

    def prefetch(self, offsets: Iterable[int]) -> None:  # noqa: B027
        """Hint that a few bytes will soon be read at each of these offsets."""


class Cursor(io.RawIOBase):
    """A stream with a position of its own, over a file that threads share."""

    def __init__(self, file: OpenFile, size: int) -> None:
        self._file = file
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class Store(ABC):
    """A storage back end. Every failure is a StorageError that names the file as `show` does."""

    # Whether each read is a request over a network.
    is_remote = False

    @abstractmethod
    def show(self, path: PurePath) -> str:
        """Return a path as messages may show it, without any secret."""

    @abstractmethod
    def status(self, path: PurePath) -> Status:
        """Describe what is at a path, or raise NotFoundError."""

    @abstractmethod
    def files(self, folder: PurePath) -> list[str]:
        """Return the names of all in a folder but its subfolders, in any order."""

    @abstractmethod
    def folders(self, folder: PurePath) -> list[str]: ...

    @abstractmethod
    def open(self, path: PurePath) -> AbstractContextManager[OpenFile]: ...

    def stage_file(self, destination: "Location", overwrite: bool) -> Staging:
        """Prepare to write one file. A store that only reads leaves out this and the next three."""
        self._refuse_writing(destination.path)

    def stage_folder(self, destination: "Location", replacement: Replacement) -> Staging:
        """Prepare to write a folder of files, which appear together."""
        self._refuse_writing(destination.path)

    def remove(self, path: PurePath) -> None:
        """Remove a file, if it is there."""
        self._refuse_writing(path)

    def remove_if_empty(self, folder: PurePath) -> None:
        self._refuse_writing(folder)

    def _refuse_writing(self, path: PurePath) -> NoReturn:
        raise ArgumentError(
            f"Cannot write {self.show(path)}: such a URL is only read. Write to a local path, or "
            "to a plain URL such as s3://bucket/run, with no chain and no query."
        )

    def destinations(self, folder: PurePath) -> list[str]:
        """Return a folder's subfolders, and those that a killed job was about to make."""
        return self.folders(folder)

    def require_volume(self, path: PurePath) -> None:  # noqa: B027
        """Raise if a path that does not exist must not be taken for a place with no output yet."""

    def resolve(self, path: PurePath) -> PurePath:
        """Return a path with its links followed."""
        return path

    def versions(self, path: PurePath) -> dict[str, Status | None]:
        """Describe the files in a folder, or beside a file, to tell later whether any changed."""
        return {}

    def is_mid_commit(self, folder: PurePath) -> bool:
        """Whether the folder may hold files of a commit that has not been completed."""
        return False

    def close(self) -> None:  # noqa: B027
        """Give up what was kept for reading. Most stores keep nothing."""


@dataclass(frozen=True, slots=True)
class Location:
    """A path in a store. Its `str` is safe to show in a message."""

    store: Store
    path: PurePath

    def __str__(self) -> str:
        return self.store.show(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.store, self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def parent(self) -> "Location":
        return Location(self.store, self.path.parent)

    def resolved(self) -> "Location":
        return Location(self.store, self.store.resolve(self.path))

    def is_within(self, other: "Location") -> bool:
        """Whether it is `other`, or lies below it. Links are not followed."""
        return self.store == other.store and self.path.is_relative_to(other.path)

    def status(self) -> Status:
        return self.store.status(self.path)

    def find(self) -> Status | None:
        """Return the status, or None if nothing is there."""
        try:
            return self.status()
        except NotFoundError:
            return None

    def exists(self) -> bool:
        return self.find() is not None

    def is_folder(self) -> bool:
        status = self.find()
        return status is not None and status.kind == "folder"

    def files(self) -> list[str]:
        return sorted(self.store.files(self.path))

    def folders(self) -> list[str]:
        return sorted(self.store.folders(self.path))

    def open(self) -> AbstractContextManager[OpenFile]:
        return self.store.open(self.path)

    def read_bytes(self, limit: int = -1) -> bytes:
        with self.open() as file:
            return file.stream().read(limit)

    def remove(self) -> None:
        self.store.remove(self.path)

    def remove_if_empty(self) -> None:
        self.store.remove_if_empty(self.path)

    def stage_file(self, *, overwrite: bool) -> Staging:
        return self.store.stage_file(self, overwrite)

    def stage_folder(self, replacement: Replacement) -> Staging:
        return self.store.stage_folder(self, replacement)

"""Files that are read, and ranges of them."""

import io
import os
import stat
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pyshard.errors import CheckpointError, PyshardError, storage_errors

# The limits on what a file may ask of us. docs/converting.md lists them.
MAX_HEADER_BYTES = 128 << 20
MAX_NESTING = 100
MAX_NODES = 4_000_000
MAX_SHARDS = 65_536

_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    NotImplementedError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
)


class SourceFile:
    """A file as it was when first seen. No descriptor stays open: there may be thousands."""

    __slots__ = ("_identity", "path", "size")

    def __init__(self, path: Path) -> None:
        self.path = path
        with storage_errors("read", path):
            status = path.stat()
        self.size, self._identity = status.st_size, _identity(status)
        if not stat.S_ISREG(status.st_mode):
            raise self.error("is not a regular file.")
        if self.size == 0:
            raise self.error("is empty. Copy it again.")
        if self.size < 1024 and self.read(0, self.size).startswith(b"version https://git-lfs"):
            raise self.error("is a Git LFS pointer, not the data. Run `git lfs pull`.")

    @property
    def name(self) -> str:
        return self.path.name

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path} {problem}")

    def require_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise self.error(
                f"is truncated or damaged: it has {self.size} bytes, but refers to {length} "
                f"at offset {offset}. Copy it again."
            )

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        """Refuses a file that has changed, as when a running trainer saves over it."""
        with storage_errors("read", self.path):
            fd = os.open(self.path, os.O_RDONLY)
            try:
                yield fd
                if _identity(os.fstat(fd)) != self._identity:
                    raise self.error("changed after the checkpoint was opened.")
            finally:
                os.close(fd)

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        with self.descriptor() as fd:
            yield io.BufferedReader(io.FileIO(fd, closefd=False))

    def read(self, offset: int, length: int) -> bytes:
        """Bytes that describe data. The data itself goes through a Reader."""
        self.require_range(offset, length)
        self.require_header_size(length)
        with self.descriptor() as fd:
            return os.pread(fd, length, offset)

    def require_header_size(self, length: int) -> None:
        if length > MAX_HEADER_BYTES:
            raise self.error(f"has a header of {length} bytes; the limit is {MAX_HEADER_BYTES}.")

    def unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    @contextmanager
    def parsing(self, kind: str) -> Iterator[None]:
        """Blames the file for whatever goes wrong in taking it apart."""
        try:
            yield
        except PyshardError:
            raise
        except _MALFORMED as error:
            detail = f"no entry {error}" if isinstance(error, KeyError) else str(error)
            raise self.error(f"is truncated, damaged or not {kind}: {detail[:200]}.") from error


def _identity(status: os.stat_result) -> tuple[int, int]:
    # Not the inode number: on some network file systems it is not stable.
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False, slots=True)
class Payload:
    """A range of a file, with a CRC-32 for each `block` bytes of it if the file has them."""

    file: SourceFile
    offset: int
    size: int
    crcs: tuple[int, ...] = ()
    block: int = 0

    def __post_init__(self) -> None:
        self.file.require_range(self.offset, self.size)

    def block_range(self, index: int) -> tuple[int, int]:
        return index * self.block, min((index + 1) * self.block, self.size)

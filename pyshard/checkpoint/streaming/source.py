"""Files that are read, and ranges of them."""

import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from pyshard.errors import CheckpointError, PyshardError
from pyshard.storage.store import Location, OpenFile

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
    """A file as it was when first seen. It is not kept open: there may be thousands."""

    __slots__ = ("_status", "location", "size")

    def __init__(self, location: Location) -> None:
        self.location = location
        self._status = location.status()
        self.size = self._status.size
        if self._status.kind != "file":
            raise self.error("is not a regular file.")
        if self.size == 0:
            raise self.error("is empty. Copy it again.")
        if self.size < 1024 and self.start(self.size).startswith(b"version https://git-lfs"):
            raise self.error("is a Git LFS pointer, not the data. Run `git lfs pull`.")

    @property
    def name(self) -> str:
        return self.location.name

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.location} {problem}")

    def whole(self) -> "Payload":
        return Payload(self, 0, self.size)

    def require_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise self.error(
                f"is truncated or damaged: it has {self.size} bytes, but refers to {length} "
                f"at offset {offset}. Copy it again."
            )

    @contextmanager
    def open(self) -> Iterator[OpenFile]:
        """Refuses a file that has changed, as when a running trainer saves over it."""
        with self.location.open() as file:
            yield file
            if file.status() != self._status:
                raise self.error("changed after the checkpoint was opened.")

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        with self.open() as file:
            yield file.stream()

    def read(self, offset: int, length: int) -> bytes:
        """Bytes that describe data. The data itself goes through a Reader."""
        self.require_range(offset, length)
        self.require_header_size(length)
        with self.open() as file:
            return file.read(offset, length)

    def start(self, length: int) -> bytes:
        """The first bytes, or all if there are fewer."""
        return self.read(0, min(length, self.size))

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

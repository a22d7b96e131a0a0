"""The files that a checkpoint is read from, byte ranges of them, and the limits on both."""

import io
import struct
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from pyshard.errors import (
    BadFileError,
    ChangedError,
    CheckpointError,
    NotFoundError,
    PyshardError,
    ReplacedError,
    storage_errors,
)
from pyshard.storage.store import Cursor, Location, OpenFile

# The limits on what a file may ask of us. docs/converting.md lists them.
MAX_HEADER_BYTES = 128 << 20
MAX_NESTING = 100
MAX_NODES = 4_000_000
MAX_COLLECTIONS = 1_000_000
MAX_INTEGER_BYTES = 1024
MAX_SHARDS = 65_536

_SAVED_AGAIN = "The checkpoint has been saved again since it was opened. Open it again."
_TOO_DEEP = f"its nesting is beyond the limit of {MAX_NESTING} levels"
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    NotImplementedError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
)


class LimitError(ValueError):
    """A file exceeds one of the limits. `SourceFile.parsing` adds the file's name."""


class _Held:
    """An open file, which is closed once no thread is using it any more."""

    def __init__(self, file: OpenFile, stack: ExitStack) -> None:
        self.file = file
        weakref.finalize(self, stack.close)


class SourceFile:
    """A file, pinned to the version that was first seen. It is kept open only while `held`."""

    __slots__ = ("_held", "_status", "location", "size")

    def __init__(self, location: Location) -> None:
        self.location = location
        self._held: _Held | None = None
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
        return BadFileError(f"{self.location} {problem}")

    def whole(self) -> "Payload":
        return Payload(self, 0, self.size)

    def require_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise self.error(
                f"is truncated or damaged: it has {self.size} bytes, but refers to {length} "
                f"at offset {offset}. Copy it again."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the file open in the block, so that it stays readable if it is deleted."""
        with ExitStack() as stack:
            file = self._open_in(stack)
            self._require_unchanged(file)
            self._held = _Held(file, stack.pop_all())
        try:
            yield
        finally:
            self._held = None

    def _open_in(self, stack: ExitStack) -> OpenFile:
        try:
            return stack.enter_context(self.location.open())
        except NotFoundError as error:
            raise ReplacedError(f"{self.location} is gone. {_SAVED_AGAIN}") from error

    def _require_unchanged(self, file: OpenFile) -> None:
        status = file.status()
        if status.kind != "file":
            raise ReplacedError(f"{self.location} is gone. {_SAVED_AGAIN}")
        if status != self._status:
            raise ChangedError(f"{self.location} has changed. {_SAVED_AGAIN}")

    @contextmanager
    def open(self) -> Iterator[OpenFile]:
        """Open the file, and raise if it has changed, as when a trainer saves over it."""
        held = self._held
        with storage_errors("read", self.location), ExitStack() as stack:
            file = self._open_in(stack) if held is None else held.file
            try:
                yield file
            finally:
                self._require_unchanged(file)  # That would explain any other error too.

    @contextmanager
    def stream(self, stops: Iterable[int] = ()) -> Iterator[BinaryIO]:
        """Open the file as a stream. `stops` are offsets at which a few bytes will be read."""
        with self.open() as file:
            file.prefetch(stops)
            yield io.BufferedReader(Cursor(file, self.size))

    def read(self, offset: int, length: int) -> bytes:
        """Read a header's bytes. Tensor data goes through a Reader instead."""
        self.require_range(offset, length)
        self.require_header_size(length)
        with self.open() as file:
            return file.read(offset, length)

    def start(self, length: int) -> bytes:
        """Read the first `length` bytes, or all if there are fewer."""
        return self.read(0, min(length, self.size))

    def require_header_size(self, length: int) -> None:
        if length > MAX_HEADER_BYTES:
            raise self.error(f"has a header of {length} bytes; the limit is {MAX_HEADER_BYTES}.")

    def unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    @contextmanager
    def parsing(self, kind: str) -> Iterator[None]:
        """Turn any error in parsing the file into one that names it and its expected `kind`."""
        try:
            yield
        except PyshardError:
            raise
        except (LimitError, RecursionError) as error:
            detail = str(error) if isinstance(error, LimitError) else _TOO_DEEP
            raise self.error(
                f"is more than pyshard reads: {detail}. Save it again without what is too large."
            ) from error
        except _MALFORMED as error:
            detail = f"no entry {error}" if isinstance(error, KeyError) else str(error)
            raise self.error(f"is truncated, damaged or not {kind}: {detail[:200]}.") from error


@dataclass(frozen=True, eq=False, slots=True)
class Payload:
    """A byte range of a file, with a CRC-32 for each `block` bytes if the file stores them."""

    file: SourceFile
    offset: int
    size: int
    crcs: tuple[int, ...] = ()
    block: int = 0

    def __post_init__(self) -> None:
        self.file.require_range(self.offset, self.size)

    def block_range(self, index: int) -> tuple[int, int]:
        return index * self.block, min((index + 1) * self.block, self.size)

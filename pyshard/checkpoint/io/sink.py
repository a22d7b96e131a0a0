"""Writes output files through bounded buffers, and commits them together."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32_combine

from pyshard.checkpoint.io.arrays import Columns, LazyArray, StoredArray, Writable
from pyshard.checkpoint.io.reader import CHUNK_BYTES, Reader, as_bytes, checksum
from pyshard.checkpoint.io.source import SourceFile
from pyshard.errors import CheckpointError
from pyshard.storage.output import Draft, NewFile, Staging

# Receives the bytes done, and the bytes expected in all. Any thread may call it, one at a time.
Progress = Callable[[int, int], object]
# Writes a value into a file, as a container's `save` does.
Save = Callable[[Any, "OutputFile"], Any]
# From a chunk's bytes to their checksums.
_Digest = Callable[[NDArray[np.uint8]], list[int]]
# A backbone has a thousand such tensors, which are gathered into few writes.
_SMALL_BYTES = 64 << 10


class ProgressMeter:
    def __init__(self, progress: Progress | None = None, total: int = 0) -> None:
        self.done = 0
        self.total = total
        self._progress = progress
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count
            if self._progress:
                self._progress(self.done, max(self.done, self.total))


def _is_plain_name(name: Any) -> bool:
    if not isinstance(name, str) or "\0" in name or name == "..":
        return False
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return False
    return PurePosixPath(name).name == name


class Sink:
    """The staged output folder, which a format's writer fills with files."""

    def __init__(self, draft: Draft, reader: Reader, meter: ProgressMeter) -> None:
        self.reader = reader
        self.names: list[str] = []
        self._draft = draft
        self._meter = meter

    @contextmanager
    def create(self, name: str) -> Iterator["OutputFile"]:
        # Names can come from a source checkpoint, and must not lead out of the folder.
        if not _is_plain_name(name):
            raise CheckpointError(f"The source names a file {name!r}, which is not a plain name.")
        with self._draft.create(name) as new_file:
            self.names.append(name)
            file = OutputFile(new_file, self.reader, self._meter)
            yield file
            file.flush()

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    def save(self, name: str, value: Any, save: Save) -> Any:
        with self.create(name) as file:
            return save(value, file)

    def save_all(self, files: Mapping[str, Any], save: Save) -> dict[str, Any]:
        """Call `save` for each file's value, and write the files on several threads."""
        results = dict.fromkeys(files)

        def write(name: str) -> None:
            results[name] = self.save(name, files[name], save)

        self.reader.spread(write, list(files))
        return results

    def spool(self, array: LazyArray) -> LazyArray:
        """Copy an array into a scratch file, from which rows can be read in any order."""
        scratch = self._draft.scratch()
        name = f"spool-{id(array)}"
        self._meter.total += array.nbytes
        with Sink(scratch, self.reader, self._meter).create(name) as file:
            file.stream(array)
        return StoredArray(SourceFile(scratch.location(name)).whole(), array.dtype, array.shape)

    def finish(self) -> None:
        """Check what was read, and make what was written durable."""
        self.reader.finish()
        self.reader.each(self._draft.sync_file, self.names)
        self._draft.sync_listing()


@contextmanager
def staged_output(staging: Staging, meter: ProgressMeter) -> Iterator[Sink]:
    """Yield a Sink, and commit its files once every checksum of the source has held."""
    with staging as draft, Reader() as reader:
        sink = Sink(draft, reader, meter)
        yield sink
        sink.finish()
        staging.commit()


class _Chunk(NamedTuple):
    """A part of an array that has been written."""

    size: int
    crcs: list[int]


class OutputFile:
    """A file that is written front to back. Several threads write an array's chunks."""

    def __init__(self, file: NewFile, reader: Reader, meter: ProgressMeter) -> None:
        self.position = 0
        self._file = file
        self._reader = reader
        self._meter = meter
        # The last bytes before `position`, which are not in the file yet.
        self._pending = bytearray()

    def write(self, data: bytes) -> None:
        self._pending += data
        self.position += len(data)
        if len(self._pending) >= CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        self._file.write(self.position - len(self._pending), bytes(self._pending))
        self._pending.clear()

    def patch(self, offset: int, data: bytes) -> None:
        start = offset - (self.position - len(self._pending))
        if start >= 0:
            self._pending[start : start + len(data)] = data
        else:
            self.flush()
            self._file.write(offset, data)

    def stream(self, array: Writable) -> None:
        """Append an array in C order."""
        self._append(array, digest=lambda data: [], collect=lambda chunk: None)

    def stream_with_crc(self, array: Writable) -> int:
        """Append an array, and return its CRC-32."""
        # [D, n] is D lines that grow side by side. Anything else is one line.
        lines = array.shape[0] if isinstance(array, Columns) else 1
        line_crcs = [0] * lines

        def digest(data: NDArray[np.uint8]) -> list[int]:
            return [checksum(piece) for piece in data.reshape(lines, -1)]

        def collect(chunk: _Chunk) -> None:
            length = chunk.size // lines
            for line, crc in enumerate(chunk.crcs):
                line_crcs[line] = crc32_combine(line_crcs[line], crc, length)

        self._append(array, digest, collect)
        total = 0
        for crc in line_crcs:
            total = crc32_combine(total, crc, array.nbytes // lines)
        return total

    def stream_with_block_crcs(self, array: LazyArray) -> list[int]:
        """Append an array, and return a CRC-32 for each `array.block_rows` rows."""
        block = array.block_rows * array.row_bytes
        crcs: list[int] = []

        def digest(data: NDArray[np.uint8]) -> list[int]:
            return [checksum(data[start : start + block]) for start in range(0, len(data), block)]

        self._append(array, digest, collect=lambda chunk: crcs.extend(chunk.crcs))
        return crcs

    def _append(self, array: Writable, digest: _Digest, collect: Callable[[_Chunk], None]) -> None:
        """Append an array. `digest` runs on the worker threads, and `collect` here, in order."""

        def done(chunk: _Chunk) -> None:
            self._meter.advance(chunk.size)
            collect(chunk)

        if isinstance(array, LazyArray) and 0 < array.nbytes <= _SMALL_BYTES:
            data = as_bytes(array.chunk(range(array.rows), self._reader, "output"))
            self.write(data.tobytes())
            done(_Chunk(len(data), digest(data)))
            return

        self.flush()
        if isinstance(array, Columns):
            chunks = array.source.chunks(scattered=True)
            self._reader.each(lambda rows: self._write_columns(array, rows, digest), chunks, done)
        else:
            chunks = array.chunks()
            self._reader.each(lambda rows: self._write_rows(array, rows, digest), chunks, done)
        self.position += array.nbytes

    def _write_rows(self, array: LazyArray, rows: range, digest: _Digest) -> _Chunk:
        data = as_bytes(array.chunk(rows, self._reader, "output"))
        crcs = digest(data)
        offset = self.position + rows.start * array.row_bytes
        self._file.write_spans([offset], data)
        if len(data) >= CHUNK_BYTES // 2:
            self._file.start_writeback(offset, len(data))
        return _Chunk(len(data), crcs)

    def _write_columns(self, array: Columns, classes: range, digest: _Digest) -> _Chunk:
        """Write some columns. They share pages with later ones, so no writeback is started."""
        chunk = self._reader.scratch("output", (*array.shape[:-1], len(classes)), array.dtype)
        array.source.fill(classes.start, chunk.T, self._reader)
        data = as_bytes(chunk)
        crcs = digest(data)
        lines = np.arange(chunk.size // len(classes))
        offsets = self.position + (lines * array.source.rows + classes.start) * array.dtype.itemsize
        self._file.write_spans(offsets, data)
        return _Chunk(len(data), crcs)

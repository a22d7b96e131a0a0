"""Files that are written: streamed through bounded buffers, and never mapped."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32_combine

from pyshard import _C
from pyshard.checkpoint.streaming.lazy import Columns, LazyArray, Writable
from pyshard.checkpoint.streaming.reader import CHUNK_BYTES, Reader, as_bytes, checksum
from pyshard.checkpoint.streaming.source import Payload, SourceFile
from pyshard.checkpoint.streaming.stored import StoredArray
from pyshard.errors import CheckpointError, storage_errors

# Receives the bytes done, and the bytes expected in all. Any thread may call it, one at a time.
Progress = Callable[[int, int], object]
# A backbone has a thousand such tensors, which are gathered into few writes.
_SMALL_BYTES = 64 << 10


class Meter:
    def __init__(self, progress: Progress | None, total: int = 0) -> None:
        self._progress, self.done, self.total = progress, 0, total
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count
            if self._progress:
                self._progress(self.done, max(self.done, self.total))


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    with storage_errors("write", path):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


class Sink:
    """A private folder that a format fills. Errors speak of `destination`, which the user knows."""

    def __init__(self, folder: Path, destination: Path, reader: Reader, meter: Meter) -> None:
        self.folder, self.destination, self.reader, self.meter = folder, destination, reader, meter
        self.names: list[str] = []

    @contextmanager
    def create(self, name: str) -> Iterator["OutputFile"]:
        # Names can come from a source checkpoint, and must not lead out of the folder.
        if not isinstance(name, str) or Path(name).name != name or "\0" in name or name == "..":
            raise CheckpointError(f"The source names a file {name!r}, which is not a plain name.")
        with storage_errors("write", f"{name} for {self.destination}"):
            fd = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                self.names.append(name)
                yield (file := OutputFile(fd, self.reader, self.meter))
                file.flush()
                _C.start_writeback(fd, 0, 0)
            finally:
                os.close(fd)

    def save_all(
        self, files: Mapping[str, Any], save: Callable[[Any, "OutputFile"], Any]
    ) -> dict[str, Any]:
        """Calls `save` for each file's value, on a thread each: writes to one file take turns."""
        results = dict.fromkeys(files)

        def write(name: str) -> None:
            with self.create(name) as file:
                results[name] = save(files[name], file)

        self.reader.spread(write, list(files))
        return results

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    def spool(self, array: LazyArray) -> LazyArray:
        """A row-major copy beside the folder, for reading rows in any order."""
        aside = Sink(self.folder.parent, self.destination, self.reader, self.meter)
        self.meter.total += array.nbytes
        with aside.create(name := f"spool-{id(array)}") as file:
            file.stream(array)
        payload = Payload(SourceFile(aside.folder / name), 0, array.nbytes)
        return StoredArray(payload, array.dtype, array.shape)

    def finish(self) -> None:
        """Check what was read, and make what was written durable."""
        self.reader.finish()
        self.reader.each(lambda name: sync(self.folder / name), self.names)
        sync(self.folder)


class OutputFile:
    """Written front to back. The chunks of an array are produced and written by several threads."""

    def __init__(self, fd: int, reader: Reader, meter: Meter) -> None:
        self._fd, self._reader, self._meter = fd, reader, meter
        self._pending = bytearray()
        self.position = 0

    def write(self, data: bytes) -> None:
        self._pending += data
        self.position += len(data)
        if len(self._pending) >= CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = bytes(self._pending), bytearray()
        _C.write_spans(self._fd, [self.position - len(pending)], np.frombuffer(pending, np.uint8))

    def patch(self, offset: int, data: bytes) -> None:
        if (back := self.position - offset) <= len(self._pending):
            start = len(self._pending) - back
            self._pending[start : start + len(data)] = data
        else:
            self.flush()
            _C.write_spans(self._fd, [offset], np.frombuffer(data, np.uint8))

    def stream(self, array: Writable) -> None:
        """Append an array in C order."""
        self._append(array, None)

    def stream_with_crc(self, array: Writable) -> int:
        # [D, n] is D lines that grow side by side. Anything else is one line.
        lines = array.shape[0] if isinstance(array, Columns) else 1
        crcs = [0] * lines

        def digest(chunk: NDArray[np.uint8]) -> Callable[[], None]:
            pieces, length = [checksum(x) for x in chunk.reshape(lines, -1)], len(chunk) // lines

            def collect() -> None:
                crcs[:] = (crc32_combine(a, b, length) for a, b in zip(crcs, pieces, strict=True))

            return collect

        self._append(array, digest)
        total = 0
        for crc in crcs:
            total = crc32_combine(total, crc, array.nbytes // lines)
        return total

    def stream_with_block_crcs(self, array: LazyArray) -> list[int]:
        """Returns a CRC for each `array.block_rows` rows."""
        block = array.block_rows * array.row_bytes
        crcs: list[int] = []

        def digest(chunk: NDArray[np.uint8]) -> Callable[[], None]:
            pieces = [checksum(chunk[i : i + block]) for i in range(0, len(chunk), block)]
            return lambda: crcs.extend(pieces)

        self._append(array, digest)
        return crcs

    def _append(
        self, array: Writable, digest: Callable[[NDArray[np.uint8]], Callable[[], None]] | None
    ) -> None:
        """`digest` sees each chunk on a worker thread. What it returns is called here, in order."""
        if isinstance(array, LazyArray) and 0 < array.nbytes <= _SMALL_BYTES:
            data = as_bytes(array.chunk(range(array.rows), self._reader, "output"))
            if digest:
                digest(data)()
            self.write(data.tobytes())
            self._meter.advance(len(data))
            return
        self.flush()
        base, reader, by_column = self.position, self._reader, isinstance(array, Columns)
        source = array.source if isinstance(array, Columns) else array

        def write(rows: range) -> tuple[int, Any]:
            if by_column:
                chunk = reader.scratch("output", (*array.shape[:-1], len(rows)), array.dtype)
                source.fill(rows.start, chunk.T, reader)
                lines = np.arange(chunk.size // len(rows))
                offsets = base + (lines * source.rows + rows.start) * array.dtype.itemsize
            else:
                chunk = source.chunk(rows, reader, "output")
                offsets = np.array([base + rows.start * source.row_bytes])
            collect = digest(as_bytes(chunk)) if digest else None
            _C.write_spans(self._fd, offsets, as_bytes(chunk))
            # Columns share pages with their neighbours, which would then go to the disk twice.
            if not by_column and chunk.nbytes >= CHUNK_BYTES // 2:
                _C.start_writeback(self._fd, offsets[0], chunk.nbytes)
            return chunk.nbytes, collect

        def done(result: tuple[int, Any]) -> None:
            self._meter.advance(result[0])
            if result[1]:
                result[1]()

        reader.each(write, source.chunks(scattered=by_column), done)
        self.position += array.nbytes

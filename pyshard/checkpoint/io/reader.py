"""The threads, buffers and checksums with which source files are read."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self
from zlib_ng.zlib_ng import crc32, crc32_combine

from pyshard import _C
from pyshard.checkpoint.io.source import Payload

Item = TypeVar("Item")
Result = TypeVar("Result")
Block = tuple[Payload, int]

# Small enough to stay in the cache between the read, the checksum and the write.
CHUNK_BYTES = 4 << 20
# Each holds a few chunks, and beyond this many the disk is the limit.
_MAX_THREADS = 6


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """View a contiguous array as bytes. bfloat16 has no buffer protocol of its own."""
    return array.reshape(-1).view(np.uint8)


def checksum(data: NDArray[np.uint8] | bytes) -> int:
    return crc32(data if isinstance(data, bytes) else data.data)


class _Piece(NamedTuple):
    length: int
    crc: int


class _ThreadState(threading.local):
    is_worker = False

    def become_worker(self) -> None:
        self.is_worker = True


class Reader:
    """Reads byte ranges, and checks every block that it touched when its `with` block ends.

    A block may be read in any order and in pieces. Their CRCs are combined at the end, and only
    the parts that nobody asked for are read then.
    """

    def __init__(self, verified: set[Block] | None = None) -> None:
        self._verified = set() if verified is None else verified
        # For each block that was read in part: the pieces, by offset.
        self._pieces: dict[Block, dict[int, _Piece]] = {}
        self._local = _ThreadState()
        self._is_abandoned = False
        self._threads = min(_C.thread_limit(), _MAX_THREADS)
        self._pool = ThreadPoolExecutor(
            self._threads, thread_name_prefix="pyshard", initializer=self._local.become_worker
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._pool:
            if kind is None:
                self.finish()

    def scratch(self, slot: str, shape: Sequence[int], dtype: Any) -> NDArray[Any]:
        """Return this thread's buffer of that name. It is valid until the name is used again."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = getattr(self._local, slot, None)
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.uint8)
            setattr(self._local, slot, memory)
        return np.ndarray(shape, dtype, memory)

    def each(
        self,
        work: Callable[[Item], Result],
        items: Sequence[Item],
        collect: Callable[[Result], object] = lambda result: None,
    ) -> None:
        """Run `work` on the threads and `collect` here, in order. No work outlives the call.

        Called from such work, it runs on that thread alone.
        """
        if len(items) == 1 or self._local.is_worker:
            for item in items:
                if self._is_abandoned:
                    raise CancelledError
                collect(work(item))
            return
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(self._pool.submit(work, item))
                if len(pending) > 2 * self._threads:
                    collect(pending[0].result())
                    pending.popleft()
            for future in pending:
                collect(future.result())
        except BaseException:
            self._is_abandoned = True
            running = [future for future in pending if not future.cancel()]
            wait(running)
            raise

    def spread(self, work: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Run `work` like `each`, but let the last few items share the threads."""
        whole = len(items) - len(items) % self._threads
        self.each(work, items[:whole])
        for item in items[whole:]:
            work(item)

    def read(self, payload: Payload, offsets: Sequence[int], buffer: NDArray[Any]) -> None:
        """Fill equal parts of a contiguous buffer from these offsets into the payload."""
        data = as_bytes(buffer)
        self._read(payload, offsets, data)
        if payload.crcs:
            for offset, span in zip(offsets, data.reshape(len(offsets), -1), strict=True):
                self._record(payload, offset, span)

    def read_scattered(self, payload: Payload, offsets: NDArray[Any], buffer: NDArray[Any]) -> None:
        """Read like `read`, but leave the checksums to `finish`: the spans are too many."""
        self._read(payload, offsets, as_bytes(buffer))
        self.require(payload)

    def require(self, payload: Payload) -> None:
        """Have all of the payload's checksums checked, whether or not it is read."""
        for index in range(len(payload.crcs)):
            self._pieces.setdefault((payload, index), {})

    def finish(self) -> None:
        blocks = [block for block in self._pieces if block not in self._verified]
        self.each(self._complete, blocks)
        self._pieces.clear()

    def _read(self, payload: Payload, offsets: Any, data: NDArray[np.uint8]) -> None:
        with payload.file.open() as file:
            if not file.read_into(np.asarray(offsets, np.int64) + payload.offset, data):
                raise payload.file.error("was truncated while it was being read.")

    def _record(self, payload: Payload, offset: int, data: NDArray[np.uint8]) -> None:
        while len(data):
            index = offset // payload.block
            block = payload, index
            start, stop = payload.block_range(index)
            piece, data = data[: stop - offset], data[stop - offset :]
            if block not in self._verified:
                if len(piece) == stop - start:
                    self._compare(block, checksum(piece))
                else:
                    self._pieces.setdefault(block, {})[offset] = _Piece(len(piece), checksum(piece))
            offset += len(piece)

    def _complete(self, block: Block) -> None:
        """Read the gaps between a block's pieces, and check the whole."""
        payload, index = block
        position, stop = payload.block_range(index)
        crc = 0
        for offset, piece in sorted(self._pieces[block].items()):
            if offset >= position:  # Or it overlaps the last, and its rest is read as a gap.
                crc = self._extend_crc(crc, payload, position, offset)
                crc = crc32_combine(crc, piece.crc, piece.length)
                position = offset + piece.length
        self._compare(block, self._extend_crc(crc, payload, position, stop))

    def _extend_crc(self, crc: int, payload: Payload, start: int, stop: int) -> int:
        for offset in range(start, stop, CHUNK_BYTES):
            chunk = self.scratch("stored", [min(CHUNK_BYTES, stop - offset)], np.uint8)
            self._read(payload, [offset], chunk)
            crc = crc32(chunk.data, crc)
        return crc

    def _compare(self, block: Block, crc: int) -> None:
        payload, index = block
        if crc != payload.crcs[index]:
            start, stop = (payload.offset + edge for edge in payload.block_range(index))
            raise payload.file.error(
                f"is corrupt: bytes {start} to {stop} fail their CRC-32 checksum. Copy it again."
            )
        # Remembering every small tensor of every rank would cost more than checking one twice.
        if payload.size >= CHUNK_BYTES // 4:
            self._verified.add(block)

"""Reads an object by ranges, in few requests: each costs as much as megabytes of data."""

import io
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyshard.storage.store import Cursor, OpenFile, Status

# Fetches ranges of one object, all at once.
Fetch = Callable[[Sequence[range]], list[bytes]]

# Headers and small tensors are read through a cache of such blocks. A smaller gap is not skipped.
_BLOCK_BYTES = 64 << 10
_CACHED_BLOCKS = 1024
# Of one request, unless a single span is longer, and of those that are under way together.
_REQUEST_BYTES = 8 << 20
_BATCH_BYTES = 16 << 20


class BlockCache:
    """A cache of the most recently fetched blocks, which threads share."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[Hashable, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> bytes | None:
        return self._blocks.get(key)

    def put(self, key: Hashable, block: bytes) -> None:
        with self._lock:
            self._blocks[key] = block
            if len(self._blocks) > _CACHED_BLOCKS:
                self._blocks.popitem(last=False)


class ObjectFile(OpenFile):
    """An open object. Nothing pins its version, so `status` asks again after any fetch."""

    def __init__(
        self,
        name: Hashable,
        status: Status,
        cache: BlockCache,
        fetch: Fetch,
        ask_status: Callable[[], Status],
    ) -> None:
        self._name = name
        self._status = status
        self._cache = cache
        self._fetch_ranges = fetch
        self._ask_status = ask_status
        self._has_fetched = False

    def status(self) -> Status:
        if self._has_fetched:
            self._has_fetched = False
            self._status = self._ask_status()
        return self._status

    def _fetch(self, ranges: Sequence[range]) -> list[bytes]:
        try:
            return self._fetch_ranges(ranges)
        finally:
            self._has_fetched = True

    def _blocks(self, indices: Iterable[int]) -> list[bytes]:
        status = self._status
        blocks = {index: self._cache.get((self._name, status, index)) for index in indices}
        if missing := [index for index, block in blocks.items() if block is None]:
            starts = [index * _BLOCK_BYTES for index in missing]
            ranges = [range(start, min(start + _BLOCK_BYTES, status.size)) for start in starts]
            for index, block in zip(missing, self._fetch(ranges), strict=True):
                blocks[index] = block
                self._cache.put((self._name, status, index), block)
        return [block or b"" for block in blocks.values()]

    def prefetch(self, offsets: Iterable[int]) -> None:
        indices = {offset // _BLOCK_BYTES for offset in offsets if 0 <= offset < self._status.size}
        self._blocks(sorted(indices)[: _CACHED_BLOCKS // 2])

    def read(self, offset: int, length: int) -> bytes:
        stop = min(offset + length, self._status.size)
        if stop <= offset:
            return b""
        if length > _BLOCK_BYTES:
            return self._fetch([range(offset, stop)])[0]
        first, skipped = divmod(offset, _BLOCK_BYTES)
        blocks = self._blocks(range(first, (stop - 1) // _BLOCK_BYTES + 1))
        return b"".join(blocks)[skipped : skipped + length]

    def read_into(self, offsets: NDArray[np.int64], buffer: NDArray[np.uint8]) -> bool:
        if buffer.size == 0:
            return True
        spans = buffer.reshape(len(offsets), -1)
        length = spans.shape[1]
        if offsets.max() + length > self._status.size:
            return False
        starts: list[int] = offsets.tolist()
        for batch in _batches(_requests(starts, length)):
            ranges = [wanted for wanted, _ in batch]
            # A lone span may be a small tensor, which the cache is likely to have.
            answers = [self.read(starts[0], length)] if len(starts) == 1 else self._fetch(ranges)
            for (wanted, members), answer in zip(batch, answers, strict=True):
                if len(answer) != len(wanted):
                    return False
                for index in members:
                    skipped = starts[index] - wanted.start
                    spans[index] = np.frombuffer(answer, np.uint8, length, skipped)
        return True

    def stream(self) -> BinaryIO:
        return io.BufferedReader(Cursor(self, self._status.size))


# A range to fetch, and which of the spans lie in it.
_Request = tuple[range, list[int]]


def _requests(starts: list[int], length: int) -> Iterator[_Request]:
    members: list[int] = []
    first = stop = 0
    for index in sorted(range(len(starts)), key=starts.__getitem__):
        start = starts[index]
        if members and (start - stop > _BLOCK_BYTES or start + length - first > _REQUEST_BYTES):
            yield range(first, stop), members
            members = []
        if not members:
            first = start
        members.append(index)
        stop = start + length
    yield range(first, stop), members


def _batches(requests: Iterable[_Request]) -> Iterator[list[_Request]]:
    batch: list[_Request] = []
    size = 0
    for request in requests:
        batch.append(request)
        size += len(request[0])
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

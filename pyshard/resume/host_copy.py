"""Copies a snapshot to host memory, where training cannot change it while it is written."""

import mmap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.arrays import InMemory, Joined, LazyArray
from pyshard.resharding import mover
from pyshard.resume.snapshot import OwnShard, Snapshot

Bytes = NDArray[np.uint8]

# torch rounds pinned memory up to a power of two, which for a whole head could waste gigabytes.
SLAB_BYTES = 64 << 20
_ALIGNMENT = 64


class HostMemory:
    """Slabs of memory that each copy uses again. A subclass can add copying from a device."""

    def __init__(self) -> None:
        self._slabs: list[Bytes] = []
        # How many slabs the current copy has begun, and how many bytes it has taken of the last.
        self._begun = self._taken = 0

    def copy(self, snapshot: Snapshot, device: Any) -> Snapshot:
        """Return a copy that is valid until the next call. `device` is where the run trains."""
        self._begun = 0
        shards = {}
        for name, shard in snapshot.shards.items():
            shards[name] = OwnShard(shard.partition, self._tree(shard.tensors))
        return Snapshot(
            shards=shards,
            random_streams=snapshot.random_streams,  # Capturing them has copied them.
            shared=None if snapshot.shared is None else self._contents(snapshot.shared),
        )

    def prepare_after(self, wait: Callable[[], None]) -> None:
        """Make the next copy quicker, on a thread, once `wait` has returned."""

    def stop_preparing(self) -> None:
        """Tell that thread to stop, without waiting for it."""

    def _contents(self, contents: Contents) -> Contents:
        heads = {}
        for name, head in contents.heads.items():
            buffers, settings = self._tree(head.buffers), self._tree(head.settings)
            heads[name] = replace(head, buffers=buffers, settings=settings)
        return replace(contents, heads=heads, state=self._tree(contents.state))

    def _tree(self, value: Any) -> Any:
        return tree.rewrite(value, self._node)

    def _node(self, node: Any) -> Any:
        if not isinstance(node, LazyArray):
            return node
        if node.nbytes == 0:
            return InMemory(np.empty(node.shape, node.dtype))
        parts = []
        start = 0
        while start < node.rows:
            count, memory = self._take(node.rows - start, node.row_bytes)
            self._copy_rows(node, slice(start, start + count), memory)
            parts.append(InMemory(memory.view(node.dtype).reshape(-1, *node.shape[1:])))
            start += count
        if len(parts) == 1:
            return InMemory(parts[0].array.reshape(node.shape))
        return Joined(parts)

    def _copy_rows(self, source: LazyArray, rows: slice, memory: Bytes) -> None:
        assert isinstance(source, InMemory)
        values = np.atleast_1d(source.array)[rows]
        mover.copy_on_all_threads(values, memory.view(values.dtype).reshape(values.shape))

    def _take(self, rows: int, row_bytes: int) -> tuple[int, Bytes]:
        """Take room for as many of these rows as fit into one slab, and for at least one."""
        if not self._begun or len(self._slabs[self._begun - 1]) - self._taken < row_bytes:
            self._begin_slab(row_bytes)
        free = self._slabs[self._begun - 1][self._taken :]
        count = min(rows, len(free) // row_bytes)
        size = count * row_bytes
        self._taken += size + -size % _ALIGNMENT
        return count, free[:size]

    def _begin_slab(self, minimum: int) -> None:
        if self._begun < len(self._slabs) and len(self._slabs[self._begun]) < minimum:
            del self._slabs[self._begun :]  # The state has changed its shape.
        if self._begun == len(self._slabs):
            self._slabs.append(self._allocate(max(minimum, SLAB_BYTES)))
        self._begun, self._taken = self._begun + 1, 0

    def _allocate(self, size: int) -> Bytes:
        # A shared mapping. A private one would be duplicated, page by page, at the first save after
        # a DataLoader has forked its workers.
        return np.frombuffer(mmap.mmap(-1, size), np.uint8)

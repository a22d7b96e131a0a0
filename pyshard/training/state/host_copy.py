"""A copy of a snapshot that training cannot change, in host memory that the next one uses again.

A GPU copies fastest into pinned memory, but pinning gigabytes takes seconds. So the first copy goes
through one pinned slab into ordinary ones, and a thread pins the others while training goes on.
"""

import mmap
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.arrays import InMemory, Joined, LazyArray
from pyshard.checkpoint.io.torch_tensors import OnDevice
from pyshard.checkpoint.operations.snapshot import OwnShard, Snapshot
from pyshard.resharding import mover

# torch rounds pinned memory up to a power of two, which for a whole head could waste gigabytes.
_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64
# Pinning holds up the process's other calls to the driver, so those get most of the time.
_PAUSE_SECONDS = 0.2
# Touching new memory is the slow part of a first copy. torchrun's one thread would take seconds.
_STAGING_THREADS = 8


@dataclass
class _Slab:
    memory: Tensor
    is_pinned: bool = False


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class HostMemory:
    def __init__(self) -> None:
        self._slabs: list[_Slab] = []
        # How many slabs the current copy has begun, and what it has left of the last.
        self._begun = 0
        self._free = self._staging = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._device = torch.device("cpu")
        self._gpus: set[torch.device] = set()
        self._pinning: threading.Thread | None = None
        self._must_stop = threading.Event()

    def pin_after(self, wait: Callable[[], None]) -> None:
        """On a thread, once `wait` has returned. By then, nobody may need the last copy."""
        if self._device.type == "cuda" and not all(slab.is_pinned for slab in self._slabs):
            self._must_stop.clear()
            self._pinning = threading.Thread(target=self._pin, args=[wait], name="pyshard-pin")
            self._pinning.start()

    def _pin(self, wait: Callable[[], None]) -> None:
        wait()
        # A slab that cannot be pinned is only slower.
        with torch.cuda.device(self._device), suppress(RuntimeError):
            for slab in [slab for slab in self._slabs if not slab.is_pinned]:
                if self._must_stop.wait(_PAUSE_SECONDS) or not threading.main_thread().is_alive():
                    return
                slab.memory, slab.is_pinned = _pinned(len(slab.memory)), True

    def stop_pinning(self) -> None:
        """It does not wait."""
        self._must_stop.set()

    def copy(self, snapshot: Snapshot, device: torch.device) -> Snapshot:
        """It is valid until the next call. `device` is where the run trains."""
        if self._pinning is not None:
            self.stop_pinning()
            self._pinning.join()
        self._device, self._begun = device, 0
        try:
            shards = {}
            for name, shard in snapshot.shards.items():
                shards[name] = OwnShard(shard.partition, self._tree(shard.tensors))
            return Snapshot(
                shards=shards,
                random_streams=snapshot.random_streams,  # Capturing them has copied them.
                shared=None if snapshot.shared is None else self._contents(snapshot.shared),
            )
        finally:
            self._free = self._free.new_empty(0)
            while self._gpus:
                torch.cuda.current_stream(self._gpus.pop()).synchronize()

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
        assert isinstance(node, InMemory | OnDevice)
        if node.nbytes == 0:
            return InMemory(np.empty(node.shape, node.dtype))
        parts = []
        start = 0
        while start < node.rows:
            count, memory = self._take(node.rows - start, node.row_bytes)
            parts.append(self._copy_rows(node, slice(start, start + count), memory))
            start += count
        if len(parts) == 1:
            return InMemory(parts[0].array.reshape(node.shape))
        return Joined(parts)

    def _copy_rows(self, source: InMemory | OnDevice, rows: slice, memory: Tensor) -> InMemory:
        target = memory.numpy().view(source.dtype).reshape(-1, *source.shape[1:])
        if isinstance(source, InMemory):
            mover.copy_on_all_threads(np.atleast_1d(source.array)[rows], target)
            return InMemory(target)
        values = torch.atleast_1d(source.tensor)[rows]
        if not values.is_cuda or self._slabs[self._begun - 1].is_pinned:
            memory.view(values.dtype).view(values.shape).copy_(values, non_blocking=values.is_cuda)
            self._gpus |= {values.device} if values.is_cuda else set()
            return InMemory(target)
        if len(self._staging) < len(memory):
            self._staging = _pinned(max(len(memory), _SLAB_BYTES))
        staged = self._staging[: len(memory)]
        staged.view(values.dtype).view(values.shape).copy_(values)
        mover.copy_on_all_threads(staged.numpy(), memory.numpy(), _STAGING_THREADS)
        return InMemory(target)

    def _take(self, rows: int, row_bytes: int) -> tuple[int, Tensor]:
        """Room for as many of these rows as fit into one slab, and at least one."""
        if len(self._free) < row_bytes:
            self._free = self._next_slab(row_bytes)
        count = min(rows, len(self._free) // row_bytes)
        size = count * row_bytes
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return count, taken

    def _next_slab(self, minimum: int) -> Tensor:
        if self._begun < len(self._slabs) and len(self._slabs[self._begun].memory) < minimum:
            del self._slabs[self._begun :]  # The state has changed its shape.
        if self._begun == len(self._slabs):
            self._slabs.append(_Slab(self._allocate(max(minimum, _SLAB_BYTES))))
        self._begun += 1
        return self._slabs[self._begun - 1].memory

    def _allocate(self, size: int) -> Tensor:
        if self._device.type == "cuda":  # NumPy asks for huge pages, which are quicker to touch.
            return torch.from_numpy(np.empty(size, np.uint8))
        # A shared mapping. A private one would be duplicated, page by page, at the first save after
        # a DataLoader has forked its workers.
        return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)

"""Copies a snapshot from a GPU to the host.

A GPU copies fastest into pinned memory, but pinning gigabytes takes seconds. So the first copy goes
through one pinned slab into ordinary ones, and a thread pins the others while training goes on.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.torch_tensors import OnDevice
from pyshard.resharding import mover
from pyshard.resume.host_copy import SLAB_BYTES, Bytes, HostMemory
from pyshard.resume.snapshot import Snapshot

# Pinning holds up the process's other calls to the driver, so those get most of the time.
_PAUSE_SECONDS = 0.2
# Touching new memory is the slow part of a first copy. torchrun's one thread would take seconds.
_STAGING_THREADS = 8


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _is_pinned(slab: Bytes) -> bool:
    """Whether a slab is pinned. The pinned slabs are the only ones that torch allocated."""
    return isinstance(slab.base, Tensor)


class PinnedHostMemory(HostMemory):
    def __init__(self) -> None:
        super().__init__()
        self._staging = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._device = torch.device("cpu")
        # The GPUs that have copies under way.
        self._gpus: set[torch.device] = set()
        self._pinning: threading.Thread | None = None
        self._must_stop = threading.Event()

    def copy(self, snapshot: Snapshot, device: torch.device) -> Snapshot:
        if self._pinning is not None:
            self.stop_preparing()
            self._pinning.join()
        self._device = device
        try:
            return super().copy(snapshot, device)
        finally:
            while self._gpus:
                torch.cuda.current_stream(self._gpus.pop()).synchronize()

    def prepare_after(self, wait: Callable[[], None]) -> None:
        if self._device.type == "cuda" and not all(map(_is_pinned, self._slabs)):
            self._must_stop.clear()
            self._pinning = threading.Thread(target=self._pin, args=[wait], name="pyshard-pin")
            self._pinning.start()

    def _pin(self, wait: Callable[[], None]) -> None:
        wait()  # After that, nobody needs the last copy.
        # A slab that cannot be pinned is only slower.
        with torch.cuda.device(self._device), suppress(RuntimeError):
            for index in [i for i, slab in enumerate(self._slabs) if not _is_pinned(slab)]:
                if self._must_stop.wait(_PAUSE_SECONDS) or not threading.main_thread().is_alive():
                    return
                self._slabs[index] = _pinned(len(self._slabs[index])).numpy()

    def stop_preparing(self) -> None:
        self._must_stop.set()

    def _copy_rows(self, source: LazyArray, rows: slice, memory: Bytes) -> None:
        if not isinstance(source, OnDevice):
            super()._copy_rows(source, rows, memory)
            return
        values = torch.atleast_1d(source.tensor)[rows]
        if not values.is_cuda or _is_pinned(self._slabs[self._begun - 1]):
            target = torch.from_numpy(memory).view(values.dtype).view(values.shape)
            target.copy_(values, non_blocking=values.is_cuda)
            self._gpus |= {values.device} if values.is_cuda else set()
            return
        if len(self._staging) < len(memory):
            self._staging = _pinned(max(len(memory), SLAB_BYTES))
        staged = self._staging[: len(memory)]
        staged.view(values.dtype).view(values.shape).copy_(values)
        mover.copy_on_all_threads(staged.numpy(), memory, _STAGING_THREADS)

    def _allocate(self, size: int) -> Bytes:
        if self._device.type == "cuda":  # NumPy asks for huge pages, which are quicker to touch.
            return np.empty(size, np.uint8)
        return super()._allocate(size)

"""An array that a DataLoader's workers share, whether they are forked or spawned."""

import mmap
import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import storage_errors


class SharedNumbers:
    """Read-only int64 in a nameless file, since a container's /dev/shm is often too small."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        self.array: NDArray[np.int64] = np.frombuffer(memory, np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return share, (self.array,)


def share(numbers: NDArray[np.int64]) -> SharedNumbers:
    """Copy one or more numbers into shared memory."""
    with (
        storage_errors("write an index to", tempfile.gettempdir()),
        tempfile.TemporaryFile() as file,
    ):
        file.write(np.ascontiguousarray(numbers, np.int64).data)
        file.flush()
        return SharedNumbers(os.dup(file.fileno()))


def _received(handle: Any) -> SharedNumbers:
    return SharedNumbers(handle.detach())


# multiprocessing's own pickler can send an open file.
reduction.ForkingPickler.register(
    SharedNumbers, lambda numbers: (_received, (reduction.DupFd(numbers.descriptor),))
)

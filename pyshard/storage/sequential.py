"""For storage that takes a file only from front to back."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pyshard.storage.output import NewFile

Append = Callable[[memoryview], object]


class SequentialFile(NewFile):
    """A range that comes early waits here. Writers keep within a few chunks of each other."""

    def __init__(self, append: Append) -> None:
        self.size = 0
        self._append = append
        self._early: dict[int, bytes] = {}
        self._lock = threading.Lock()

    def write_spans(
        self, offsets: Sequence[int] | NDArray[np.int64], data: NDArray[np.uint8]
    ) -> None:
        if data.size == 0:
            return
        with self._lock:
            for offset, span in zip(offsets, data.reshape(len(offsets), -1), strict=True):
                assert offset >= self.size, "What has been appended cannot be changed."
                if offset == self.size:
                    self._write(span.data)
                else:
                    self._early[int(offset)] = span.tobytes()
            while self.size in self._early:
                self._write(memoryview(self._early.pop(self.size)))

    def _write(self, data: memoryview) -> None:
        self._append(data)
        self.size += len(data)

    def start_writeback(self, offset: int, length: int) -> None:
        """It has been passed on already."""

    def finish(self) -> None:
        assert not self._early, "The file has a hole."

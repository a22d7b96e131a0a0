"""Keeps a step's large host buffers for the next step. On a GPU, the framework does that."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Below this, malloc keeps memory itself. Above it, each step would fault every page in again.
MIN_BYTES = 4 << 20
_ALIGNMENT = 64


class BufferPool:
    """Holds one block, which comes back once the last tensor that uses it is gone."""

    def __init__(self) -> None:
        self._spare: NDArray[np.uint8] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def take(self, size: int) -> NDArray[np.uint8]:
        block, self._spare = self._spare, None
        if block is None or not size + _ALIGNMENT <= len(block) <= 2 * size:
            block = np.empty(size + size // 16, np.uint8)  # Samples vary a little in size.
        view = block[-block.ctypes.data % _ALIGNMENT :][:size]
        weakref.finalize(view, setattr, self, "_spare", block)
        return view

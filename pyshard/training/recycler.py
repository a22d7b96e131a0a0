"""Keeps a step's large host buffers for the next step. On a GPU, torch's allocator does that."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Below this, malloc keeps memory itself. Above it, each step would fault every page in again.
_MIN_BYTES = 4 << 20
_ALIGNMENT = 64


class Recycler:
    """Holds one block, which comes back once the last tensor that uses it is gone."""

    def __init__(self) -> None:
        self._spare: NDArray[np.uint8] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()

    def empty(self, shape: Sequence[int], dtype_name: str, device: torch.device) -> Tensor:
        dtype: torch.dtype = getattr(torch, dtype_name)
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or size < _MIN_BYTES:
            return torch.empty(tuple(shape), dtype=dtype, device=device)
        block, self._spare = self._spare, None
        if block is None or not size + _ALIGNMENT <= len(block) <= 2 * size:
            block = np.empty(size + size // 16, np.uint8)  # Samples vary a little in size.
        view = block[-block.ctypes.data % _ALIGNMENT :][:size]
        weakref.finalize(view, setattr, self, "_spare", block)
        return torch.from_numpy(view).view(dtype).view(*shape)

"""`pyshard.head.recycler` for torch's tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyshard.head import recycler


class BufferPool(recycler.BufferPool):
    def empty(self, shape: Sequence[int], dtype_name: str) -> Tensor:
        """On the host."""
        dtype: torch.dtype = getattr(torch, dtype_name)
        size = math.prod(shape) * dtype.itemsize
        if size < recycler.MIN_BYTES:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        return torch.from_numpy(self.take(size)).view(dtype).view(*shape)

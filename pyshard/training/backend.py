"""The head's `Backend` for torch: memory, matrix products, and our kernels or their references."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from pyshard import _C, devices
from pyshard.head.backend import MIN_POOLED_BYTES, BufferPool, Transposed
from pyshard.resharding.frameworks import HOST, TORCH
from pyshard.training import reference
from pyshard.training.faults import refuse_capture

_HUGE_PAGES_FROM = 4 << 20


def empty(shape: Sequence[int], dtype: Any, device: Any) -> Tensor:
    """Like `torch.empty`, with huge pages on the host: small pages are slow to fault in."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGES_FROM:
        TORCH.view(tensor, 0, "a new tensor").advise_huge_pages()
    return tensor


def empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, tensor.device)


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Like `tensor.to`, without waiting for a GPU. The caller may overwrite `tensor` at once."""
    if not (tensor.is_cpu and device.type == "cuda") or tensor.requires_grad:
        return tensor.to(device, dtype)
    refuse_capture("its labels or weights are on the host. Keep them on the GPU")
    pinned = torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


@contextmanager
def written_natively(tensor: Tensor) -> Iterator[Tensor]:
    """Yield `tensor` in a contiguous form for a kernel to write, and then tell autograd."""
    contiguous = tensor.detach().contiguous()
    yield contiguous
    if not tensor.is_contiguous():
        tensor.detach().copy_(contiguous)
    TORCH.mark_written(tensor)


def _host_queue() -> _C.Queue:
    return _C.Queue(HOST, threads=torch.get_num_threads(), openmp=True)


class TorchBackend:
    """A `pyshard.head.backend.Backend`. Autograd gives a backward pass its forward's stream."""

    tensor_type = Tensor

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_host = device.type == "cpu"
        self._queue: _C.Queue | None = None
        if devices.has_kernels(device.type, device.index):
            self._queue = _host_queue() if self.is_host else TORCH.queue(device.index)
        self.is_async = self._queue is not None and not self.is_host

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return self.empty(shape, dtype).zero_()

    def pooled(self, pool: BufferPool, shape: Sequence[int], dtype: str) -> Tensor:
        size = math.prod(shape) * getattr(torch, dtype).itemsize if self.is_host else 0
        if size < MIN_POOLED_BYTES:
            return self.empty(shape, dtype)
        return torch.from_numpy(pool.take(size)).view(getattr(torch, dtype)).view(*shape)

    def matmul(
        self, left: Tensor, right: Tensor, out: Tensor, transposed: Transposed = None
    ) -> None:
        left = left.T if transposed == "left" else left
        torch.mm(left, right.T if transposed == "right" else right, out=out)

    def device_of(self, tensor: Tensor) -> torch.device:
        return tensor.device

    def is_readable(self, tensor: Tensor) -> bool:
        return not self.is_async or tensor.is_cpu

    def requires_grad(self, tensor: Tensor) -> bool:
        return tensor.requires_grad

    def as_inputs(self, embeddings: Tensor, labels: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
        labels = self.cast(labels, "int64")
        embeddings = embeddings.detach().resolve_neg().to(getattr(torch, dtype))
        return embeddings.contiguous(), labels.flatten().contiguous()

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return to_device(array, self.device, getattr(torch, dtype))

    def from_host(self, array: NDArray[Any]) -> Tensor:
        return self.cast(torch.from_numpy(array), array.dtype.name)

    def to_host(self, array: Tensor) -> NDArray[Any]:
        return array.numpy(force=True)

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(list(parts), axis)

    def column_sums(self, matrix: Tensor, dtype: str) -> Tensor:
        return matrix.sum(0, dtype=getattr(torch, dtype))

    def take_along(self, array: Tensor, index: Tensor, axis: int) -> Tensor:
        return array.gather(axis, index)

    def topk(self, matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, columns = matrix.topk(count)
        return values, columns

    def run(self, op: Any) -> None:
        if self._queue is None:
            reference.run(op)
        else:
            _C.run_op(op, to_dlpack, True, self._queue)

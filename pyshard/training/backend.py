"""torch as the head's `Backend`, and the flag through which a GPU reports a bad batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]
from torch.utils.weak import WeakIdKeyDictionary

from pyshard import _C, devices
from pyshard.errors import UnavailableError
from pyshard.head import ops
from pyshard.head.backend import MIN_POOLED_BYTES, BufferPool, Transposed, wrong_label
from pyshard.head.shard import Shard
from pyshard.resharding.frameworks import HOST, TORCH
from pyshard.training import reference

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


def refuse_capture(problem: str) -> None:
    """Raise if a CUDA graph is being captured, since it could not replay the caller's work."""
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        raise UnavailableError(f"A CUDA graph cannot capture this step, since {problem}.")


def device_and_pinned_zeros(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Allocate zeros on a GPU, and pinned zeros to which the GPU can copy them asynchronously."""
    refuse_capture("it is the first. Run a few steps before the capture")
    with torch.inference_mode(False):
        return (
            torch.zeros(size, dtype=torch.float32, device=device),
            torch.zeros(size, dtype=torch.float32, device="cpu", pin_memory=True),
        )


class TorchFaultFlag:
    """A `FaultFlag` on one GPU, with a copy in pinned memory that the host polls."""

    def __init__(self, device: torch.device) -> None:
        self.flag, self._mirror = device_and_pinned_zeros(1, device)
        with torch.inference_mode(False):
            self.cause = torch.zeros(2, dtype=torch.int64, device=device)

    def publish(self) -> None:
        self._mirror.copy_(self.flag, non_blocking=True)

    def is_seen(self) -> bool:
        return self._mirror.item() != 0

    def report(self, num_classes: int) -> None:
        kind, label = self.cause.tolist()
        self.cause.zero_()
        self._mirror.copy_(self.flag.zero_())
        if kind == ops.LABEL_FAULT:
            raise wrong_label(label, num_classes, "an earlier batch on the GPU had")
        if kind == ops.CAPACITY_FAULT:
            raise UnavailableError(
                "An earlier step drew more classes than it had room for, which happens once in "
                "10 ** 15 steps. No step has changed anything since. Go on with another seed."
            )


# Keyed by shard, which a head and its weight both know, so that no copy or pickle takes a flag.
_faults: Any = WeakIdKeyDictionary()


def faults_of(shard: Shard[Any]) -> TorchFaultFlag | None:
    """Return the shard's flag, or None if the head has not run on a GPU."""
    found: TorchFaultFlag | None = _faults.get(shard)
    return found


def faults_on(device: torch.device, shard: Shard[Any]) -> TorchFaultFlag:
    """Return the shard's flag, after making it on `device` or moving it there."""
    found = faults_of(shard)
    if found is None or found.flag.device != device:
        earlier, found = found, TorchFaultFlag(device)
        if earlier is not None:
            found.flag.copy_(earlier.flag)
            found.cause.copy_(earlier.cause)
        _faults[shard] = found
    return found

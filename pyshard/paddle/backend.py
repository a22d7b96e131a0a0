"""Paddle as the head's `Backend`, and helpers that allocate, move and view its tensors."""

import math
from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from pyshard import _C, devices, private_api
from pyshard.errors import UnavailableError, warn
from pyshard.head import ops
from pyshard.head.backend import MIN_POOLED_BYTES, BufferPool, Transposed
from pyshard.resharding.dtypes import dtype_name, numpy_dtype
from pyshard.resharding.frameworks import HOST, PADDLE

# `matmul` takes `out` from this release on.
_HAS_OUT = (int(paddle.version.major), int(paddle.version.minor)) >= (3, 2)
_WRITE_THE_CENTRES = (ops.InitCentres, ops.Update)
_HUGE_PAGES_FROM = 4 << 20

_reported: set[devices.Obstacle] = set()


def _has_kernels(ordinal: int) -> bool:
    obstacle = devices.obstacle("cuda", ordinal)
    if obstacle is not None and obstacle not in _reported:
        _reported.add(obstacle)
        warn(
            "The head's arrays are copied to the host and back for each of its ops. The results "
            f"are the same, but far slower. The reason: {obstacle.reason}. {obstacle.remedy}"
        )
    return obstacle is None


def _require_usable(place: Any) -> None:
    if not (place.is_cpu_place() or place.is_gpu_place()):
        raise UnavailableError(
            f"In Paddle the head runs on the host or on an NVIDIA GPU, but it is on {place}."
        )
    if not paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"]:
        raise UnavailableError(
            "The head writes through slices, which are copies while FLAGS_use_stride_kernel is "
            "off. Leave that flag on, and give paddle.jit.to_static the backbone alone."
        )


class PaddleBackend:
    """A `pyshard.head.backend.Backend`, to be used inside `PADDLE.operating_on(like)`."""

    tensor_type = Tensor

    def __init__(self, like: Tensor) -> None:
        self._like, place = like, like.place
        _require_usable(place)
        self.is_host: bool = place.is_cpu_place()
        # Paddle's optimizers and its GradScaler wait for the device in every step anyway.
        self.is_async = False
        device: int = HOST if self.is_host else place.gpu_device_id()
        self._queue = PADDLE.queue(device) if self.is_host or _has_kernels(device) else None

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return paddle.empty(list(shape), dtype)

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return paddle.zeros(list(shape), dtype)

    def pooled(self, pool: BufferPool, shape: Sequence[int], dtype: str) -> Tensor:
        size = math.prod(shape) * np.dtype(dtype).itemsize if self.is_host else 0
        if size < MIN_POOLED_BYTES:
            return self.empty(shape, dtype)
        return paddle.from_dlpack(pool.take(size).view(dtype).reshape(shape))

    def matmul(
        self, left: Tensor, right: Tensor, out: Tensor, transposed: Transposed = None
    ) -> None:
        sides = {"transpose_x": transposed == "left", "transpose_y": transposed == "right"}
        if _HAS_OUT:
            paddle.matmul(left, right, **sides, out=out)
        else:
            out[...] = paddle.matmul(left, right, **sides)

    def device_of(self, tensor: Tensor) -> str:
        return str(tensor.place)

    def is_readable(self, tensor: Tensor) -> bool:
        return True

    def requires_grad(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient

    def as_inputs(self, embeddings: Tensor, labels: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
        labels = self.cast(labels.detach(), "int64")
        return embeddings.detach().astype(dtype).contiguous(), labels.flatten().contiguous()

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return to_device_of(array, self._like).astype(dtype)

    def from_host(self, array: NDArray[Any]) -> Tensor:
        return to_device_of(from_numpy(array), self._like)

    def to_host(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array.numpy())

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return paddle.concat(list(parts), axis)

    def column_sums(self, matrix: Tensor, dtype: str) -> Tensor:
        return matrix.sum(0, dtype=dtype)

    def take_along(self, array: Tensor, index: Tensor, axis: int) -> Tensor:
        return paddle.take_along_axis(array.contiguous(), index, axis, broadcast=False)

    def topk(self, matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, columns = paddle.topk(matrix, count)
        return values, columns

    def run(self, op: Any) -> None:
        if self._queue is None:
            run_through_host(op)
        else:
            _run_natively(op, self._queue)


def _to_dlpack(array: Tensor) -> Any:
    """Export a tensor. Unlike `__dlpack__`, this never involves a stream."""
    return paddle.utils.dlpack.to_dlpack(array if array.stop_gradient else array.detach())


def _run_natively(op: Any, queue: _C.Queue) -> None:
    _C.run_op(op, _to_dlpack, False, queue)


def _on_host(record: Any, copies: dict[int, tuple[Tensor, Tensor]]) -> Any:
    """Return an op with host copies of its arrays, and note each pair in `copies` by `id`."""
    fields = {}
    for name in record.__slots__:
        value = getattr(record, name)
        if is_dataclass(value):
            fields[name] = _on_host(value, copies)
        elif isinstance(value, Tensor):
            if id(value) not in copies:
                copies[id(value)] = value, value.cpu()
            fields[name] = copies[id(value)][1]
    return replace(record, **fields)


def run_through_host(op: Any) -> None:
    """Run an op on host copies of its arrays, for a GPU where our kernels cannot run."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}
    _run_natively(_on_host(op, copies), _C.Queue())
    if not isinstance(op, _WRITE_THE_CENTRES):
        copies.pop(id(getattr(op, "weight", None)), None)
    for array, copy in copies.values():
        if 0 not in array.shape:  # Paddle cannot assign to a tensor with no axes.
            array.reshape([-1])[...] = to_device_of(copy, array).reshape([-1])


def empty(shape: Sequence[int], dtype: Any) -> Tensor:
    """Like `paddle.empty`, with huge pages on the host: small pages are slow to fault in."""
    tensor = paddle.empty(list(shape), dtype)
    if tensor.place.is_cpu_place() and tensor.size * tensor.element_size() >= _HUGE_PAGES_FROM:
        PADDLE.view(tensor, 0, "a new tensor").advise_huge_pages()
    return tensor


def empty_on_host(shape: Sequence[int], dtype: Any) -> Tensor:
    with private_api.paddle_place_guard(paddle, paddle.CPUPlace()):
        return empty(shape, dtype)


def to_device_of(tensor: Tensor, other: Tensor) -> Tensor:
    if str(tensor.place) == str(other.place):
        return tensor
    return tensor.cuda(other.place.gpu_device_id()) if other.place.is_gpu_place() else tensor.cpu()


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first axis, even if all parts are empty, which Paddle 3.0 refuses."""
    return paddle.concat(list(parts)) if any(part.shape[0] for part in parts) else parts[0]


class _Memory:
    """Shows NumPy a tensor's memory. DLPack is read-only in Paddle 3.0, and lacks bfloat16."""

    def __init__(self, tensor: Tensor) -> None:
        # It keeps the memory, whatever happens to the original.
        self._tensor = tensor.detach()
        view = PADDLE.view(tensor, 0, "a tensor") if tensor.ndim else None
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address if view else tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(view.strides) if view else None,
            "typestr": f"|V{tensor.element_size()}",
        }


def as_numpy(tensor: Tensor) -> NDArray[Any]:
    """View a host tensor as a NumPy array."""
    shape, dtype = tuple(tensor.shape), numpy_dtype(dtype_name(tensor.dtype))
    return np.empty(shape, dtype) if 0 in shape else np.asarray(_Memory(tensor)).view(dtype)


def from_numpy(array: NDArray[Any]) -> Tensor:
    """Copy a NumPy array to a new host tensor."""
    tensor = empty_on_host(array.shape, array.dtype.name)
    as_numpy(tensor)[...] = array
    return tensor

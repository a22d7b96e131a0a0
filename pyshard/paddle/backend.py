"""Paddle as the head's backend: its memory, its BLAS, and our kernels on its stream."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from pyshard import _C, devices
from pyshard.errors import UnavailableError, warn
from pyshard.head import passes, recycler
from pyshard.head.backend import Side, run_natively
from pyshard.paddle.tensors import beside, from_numpy
from pyshard.resharding.frameworks import HOST, PADDLE

# `matmul` takes `out` from this release on.
_HAS_OUT = (int(paddle.version.major), int(paddle.version.minor)) >= (3, 2)
_WRITE_THE_CENTRES = (passes.DrawCentres, passes.Update)

_reported: set[devices.Obstacle] = set()


def _has_kernels(ordinal: int) -> bool:
    obstacle = devices.obstacle("cuda", ordinal)
    if obstacle is not None and obstacle not in _reported:
        _reported.add(obstacle)
        warn(
            "The head's arrays are copied to the host and back for each of its passes. The results "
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

    def __init__(self, like: Tensor) -> None:
        self._like, place = like, like.place
        _require_usable(place)
        self.is_host: bool = place.is_cpu_place()
        self._device: int = HOST if self.is_host else place.gpu_device_id()
        self._is_native = self.is_host or _has_kernels(self._device)

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return paddle.empty(list(shape), dtype)

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return paddle.zeros(list(shape), dtype)

    def recycled(self, memory: recycler.Recycler, shape: Sequence[int], dtype: str) -> Tensor:
        """Like `empty`, in what the last step has left."""
        size = math.prod(shape) * np.dtype(dtype).itemsize if self.is_host else 0
        if size < recycler.MIN_BYTES:
            return self.empty(shape, dtype)
        return paddle.from_dlpack(memory.take(size).view(dtype).reshape(shape))

    def multiply(self, left: Tensor, right: Tensor, out: Tensor, transposed: Side = None) -> None:
        sides = {"transpose_x": transposed == "left", "transpose_y": transposed == "right"}
        if _HAS_OUT:
            paddle.matmul(left, right, **sides, out=out)
        else:
            out[...] = paddle.matmul(left, right, **sides)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return beside(array, self._like).astype(dtype)

    def from_host(self, array: NDArray[Any]) -> Tensor:
        return beside(from_numpy(array), self._like)

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return paddle.concat(list(parts), axis)

    def column_sums(self, matrix: Tensor, dtype: str) -> Tensor:
        return matrix.sum(0, dtype=dtype)

    def take_along(self, array: Tensor, index: Tensor, axis: int) -> Tensor:
        return paddle.take_along_axis(array.contiguous(), index, axis, broadcast=False)

    def highest(self, matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, columns = paddle.topk(matrix, count)
        return values, columns

    def run(self, work: Any) -> None:
        if self._is_native:
            run_natively(work, PADDLE, Tensor, PADDLE.queue(self._device))
        else:
            run_through_host(work)


def run_through_host(work: Any) -> None:
    """For a GPU where our kernels cannot run."""
    fields = {name: getattr(work, name) for name in work.__slots__}
    arrays = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    copies = {name: value.cpu() for name, value in arrays.items()}
    run_natively(replace(work, **copies), PADDLE, Tensor, _C.Queue())
    for name, array in arrays.items():
        if 0 not in array.shape and (name != "weight" or isinstance(work, _WRITE_THE_CENTRES)):
            array[...] = beside(copies[name], array)

"""Allocates Paddle's tensors, moves them between devices, and views them as NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from pyshard import private_api
from pyshard.resharding.dtypes import dtype_name, numpy_dtype
from pyshard.resharding.frameworks import PADDLE

_HUGE_PAGES_FROM = 4 << 20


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

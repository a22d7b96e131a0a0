"""One small adapter for each array library. None is imported until the caller has done so."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyshard import _C
from pyshard.errors import ArgumentTypeError, PyshardError, UnavailableError
from pyshard.resharding.dtypes import dtype_name, is_numeric, numpy_dtype

HOST = -1


class Framework(ABC):
    name: str
    accepts_out = True

    def view(self, array: Any, axis: int, label: str) -> _C.View:
        """`array` for the engine, with `axis` first. Errors call it `label`."""
        try:
            return self._view(array, axis)
        except PyshardError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentTypeError(f"Cannot use {label}: {error}.") from error

    @abstractmethod
    def _view(self, array: Any, axis: int) -> _C.View: ...

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        """Uninitialised memory on the device of `like`, for `finish` to turn into a result."""

    def dtype(self, name: str) -> Any:
        """The framework's dtype for one of the convertible names."""
        return numpy_dtype(name)

    def readable(self, array: Any) -> Any:
        """`array`, or a copy of it if its memory does not hold its values as they are."""
        return array

    def finish(self, array: Any, like: Any) -> Any:
        return array

    def mark_written(self, array: Any) -> None:  # noqa: B027
        """Tell autograd that the engine wrote to an array of the caller's."""

    def stream(self, device: int) -> int:
        return 0

    def queue(self, device: int) -> _C.Queue:
        return _C.Queue(device, self.stream(device))


class NumPy(Framework):
    name = "NumPy"

    def _view(self, array: Any, axis: int) -> _C.View:
        if not is_numeric(array.dtype):
            raise TypeError(f"its dtype, {array.dtype}, is not numeric")
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            raise TypeError("its mask would be lost")
        return _C.View.of_numpy(array, axis)

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        return np.empty(shape, dtype)


class Torch(Framework):
    name = "torch"

    def _view(self, array: Any, axis: int) -> _C.View:
        import torch

        if array.layout != torch.strided or array.is_quantized or array.is_nested:
            raise TypeError("it is not a plain dense tensor")
        if array.device.type not in ("cpu", "cuda"):
            raise TypeError(f"it is on the {array.device.type} device, not on cpu or cuda")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"a {type(array).__name__} has no memory of its own")
        if array.is_conj() or array.is_neg():
            raise TypeError("it is a lazily conjugated or negated view")
        if array.is_cuda and not _C.cuda_version():
            raise UnavailableError(
                "This build of pyshard has no CUDA kernels. Put nvcc 12.1 or later on PATH and "
                "reinstall it with `pip install --force-reinstall --no-deps --no-cache-dir "
                "-C cmake.define.PYSHARD_CUDA=ON .`, or move the tensors to the CPU."
            )
        # Unlike __dlpack__, this neither waits for a stream nor minds which device is current.
        view = _C.View.of_dlpack(sys.modules["torch"].to_dlpack(array.detach()), axis)
        storage = array.untyped_storage()
        low, high = view.extent
        if high > low and high > storage.data_ptr() + storage.nbytes():
            raise ValueError("its storage has been freed or shrunk")
        return view

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        import torch

        return torch.empty(tuple(shape), dtype=dtype, device=like.device)

    def dtype(self, name: str) -> Any:
        return getattr(sys.modules["torch"], name)

    def readable(self, array: Any) -> Any:
        return array.resolve_conj().resolve_neg()

    def mark_written(self, array: Any) -> None:
        if not array.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(array)

    def stream(self, device: int) -> int:
        if device == HOST:
            return 0
        return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)


class Paddle(Framework):
    name = "Paddle"

    def _view(self, array: Any, axis: int) -> _C.View:
        if not array.place.is_cpu_place():
            raise TypeError("Paddle tensors must be on the host; call .cpu() first")
        return _C.View.of_dlpack(sys.modules["paddle"].utils.dlpack.to_dlpack(array.detach()), axis)

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        paddle = sys.modules["paddle"]
        with paddle.base.framework._dygraph_place_guard(paddle.CPUPlace()):
            return paddle.empty(list(shape), dtype)

    def dtype(self, name: str) -> Any:
        return getattr(sys.modules["paddle"], name)

    def mark_written(self, array: Any) -> None:
        array._bump_inplace_version()


class Jax(Framework):
    """Results are built in NumPy, and adopted by JAX without a copy."""

    name = "JAX"
    accepts_out = False
    _ALIGNMENT = 64  # JAX copies anything less aligned.

    def _view(self, array: Any, axis: int) -> _C.View:
        if not isinstance(array, np.ndarray):
            if [device.platform for device in array.devices()] != ["cpu"]:
                raise TypeError("JAX arrays must be on one host device")
            array = np.asarray(array)
        return NUMPY._view(array, axis)

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        kept = sys.modules["jax"].dtypes.canonicalize_dtype(dtype)
        if kept != dtype:
            raise ArgumentTypeError(
                f"JAX would narrow the {dtype_name(dtype)} result to {kept}. Enable jax_enable_x64."
            )
        size = math.prod(shape) * kept.itemsize
        memory = np.empty(size + self._ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % self._ALIGNMENT
        return memory[start : start + size].view(kept).reshape(shape)

    def finish(self, array: Any, like: Any) -> Any:
        return sys.modules["jax"].device_put(array, next(iter(like.devices())))


NUMPY, TORCH = NumPy(), Torch()
_OPTIONAL = (("torch", "Tensor", TORCH), ("paddle", "Tensor", Paddle()), ("jax", "Array", Jax()))


def framework_of(array: Any, label: str) -> Framework:
    if isinstance(array, np.ndarray):
        return NUMPY
    for module, class_name, framework in _OPTIONAL:
        if isinstance(array, getattr(sys.modules.get(module), class_name, ())):
            return framework
    raise ArgumentTypeError(
        f"Expected a NumPy, torch, Paddle or JAX array as {label}, got {type(array).__name__}."
    )

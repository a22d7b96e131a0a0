"""A strict mock of Paddle's GPU build, to put in `sys.modules`. It follows Paddle 3's source."""

from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from pyshard.resharding.dtypes import numpy_dtype
from tests.standin import device_arrays

# A place is a GPU's number, or one of these.
CPU, PINNED, XPU = "cpu", "gpu_pinned", "xpu:0"
context = device_arrays.Context(device=0)
precision = SimpleNamespace(is_mixed=False)


@dataclass(frozen=True)
class DataType:
    name: str

    def __str__(self):
        return f"paddle.{self.name}"


DataType.__module__ = "paddle.base.libpaddle"
float64, float32, float16, bfloat16 = map(DataType, ["float64", "float32", "float16", "bfloat16"])


@dataclass(frozen=True)
class Place:
    """What a tensor reports. It is not a CUDAPlace, even on a GPU."""

    _where: int | str

    def __str__(self):
        return f"Place({self._where})"

    def is_cpu_place(self):
        return self._where == CPU

    def is_cuda_pinned_place(self):
        return self._where == PINNED

    def is_gpu_place(self):
        return isinstance(self._where, int)

    def gpu_device_id(self):
        assert self.is_gpu_place()
        return self._where


@dataclass(frozen=True)
class CUDAPlace:
    _where: int


class CPUPlace:
    _where = CPU


class Tensor:
    def __init__(self, memory, where, stop_gradient=True):
        self._memory, self._where, self.stop_gradient = memory, where, stop_gradient
        self.shape, self.ndim = list(memory.shape), memory.ndim
        self.dtype, self.place = DataType(memory.dtype.name), Place(where)
        self.inplace_version = 0

    def is_dense(self):
        return True

    def detach(self):
        return Tensor(self._memory, self._where)

    def _bump_inplace_version(self):
        self.inplace_version += 1

    def __getitem__(self, index):
        self._require_plain_operator()
        return Tensor(self._memory[index], self._where)

    def __setitem__(self, index, values):
        self._require_plain_operator()
        values._require_plain_operator()
        assert (self._memory[index].shape, self.dtype) == (values._memory.shape, values.dtype)
        self._memory[index] = values._memory

    def astype(self, dtype):
        self._require_plain_operator()
        with np.errstate(all="ignore"):
            return from_numpy(self._memory.astype(numpy_dtype(dtype.name)), self._where)

    def _require_plain_operator(self):
        assert context.device == self._where, "not the current place"
        assert self.stop_gradient, "autograd would record it"
        assert not precision.is_mixed, "it might be rounded"


def empty(shape, dtype):
    return from_numpy(np.full(shape, 77, numpy_dtype(dtype.name)), context.device)


def moveaxis(tensor, source, destination):
    tensor._require_plain_operator()
    return Tensor(np.moveaxis(tensor._memory, source, destination), tensor._where)


def _to_dlpack(tensor):
    if tensor.place.is_gpu_place():
        return device_arrays.export(tensor._memory, device_arrays.CUDA, tensor._where)
    device_type = {CPU: device_arrays.CPU, PINNED: device_arrays.CUDA_HOST}[tensor._where]
    return device_arrays.export(tensor._memory, device_type, 0)


def _current_stream(place):
    if not isinstance(place, CUDAPlace):
        raise TypeError("device should be gpu, xpu")
    return SimpleNamespace(stream_base=SimpleNamespace(cuda_stream=context.streams[place._where]))


def _place_guard(place):
    return context.on_device(place._where)


@contextmanager
def _auto_cast(enable=True):
    previous, precision.is_mixed = precision.is_mixed, enable
    try:
        yield
    finally:
        precision.is_mixed = previous


amp = SimpleNamespace(auto_cast=_auto_cast)
base = SimpleNamespace(framework=SimpleNamespace(_dygraph_place_guard=_place_guard))
device = SimpleNamespace(current_stream=_current_stream)
utils = SimpleNamespace(dlpack=SimpleNamespace(to_dlpack=_to_dlpack))


# The rest is for tests, and is not Paddle's.
def from_numpy(values, where, stop_gradient=True):
    memory = device_arrays.upload(values, where) if isinstance(where, int) else values.copy()
    return Tensor(memory, where, stop_gradient)


def to_numpy(tensor):
    return tensor._memory


def device_of(tensor):
    return tensor._where

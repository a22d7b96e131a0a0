"""A strict mock of CuPy, to put in `sys.modules`. It follows the source of CuPy 13 and 14."""

from types import SimpleNamespace

import numpy as np

from tests.standin import device_arrays

context = device_arrays.Context(device=0)


class ndarray:
    def __init__(self, memory, device, device_type=device_arrays.CUDA):
        self._memory, self._device_type = memory, device_type
        self.device = SimpleNamespace(id=device)
        self.shape, self.strides, self.ndim = memory.shape, memory.strides, memory.ndim
        self.dtype, self.itemsize = memory.dtype, memory.itemsize

    def __dlpack__(self, *, stream=None):
        assert stream == -1, "another stream would be made to wait"
        # CuPy does not check this division.
        strides = [stride // self.itemsize * self.itemsize for stride in self.strides]
        bits = self._memory.view(f"V{self.itemsize}")
        memory = np.lib.stride_tricks.as_strided(bits, strides=strides).view(self.dtype)
        # Version 13 puts all managed memory on device 0.
        is_managed = self._device_type == device_arrays.CUDA_MANAGED
        return device_arrays.export(memory, self._device_type, 0 if is_managed else self.device.id)

    def __getitem__(self, index):
        return self._viewed_as(self._memory[index])

    def __setitem__(self, index, values):
        assert context.device == self.device.id == values.device.id, "not the current device"
        assert self._memory[index].shape == values.shape
        self._memory[index] = values._memory

    def astype(self, dtype):
        assert context.device == self.device.id, "not the current device"
        with np.errstate(all="ignore"):
            return from_numpy(self._memory.astype(dtype), context.device)

    def _viewed_as(self, memory):
        return ndarray(memory, self.device.id, self._device_type)


def empty(shape, dtype):
    return ndarray(device_arrays.allocate(shape, dtype, context.device), context.device)


def moveaxis(array, source, destination):
    return array._viewed_as(np.moveaxis(array._memory, source, destination))


cuda = SimpleNamespace(
    Device=context.on_device,
    get_current_stream=lambda: SimpleNamespace(ptr=context.streams[context.device]),
)


# The rest is for tests, and is not CuPy's.
def from_numpy(values, device, device_type=device_arrays.CUDA):
    return ndarray(device_arrays.upload(values, device), device, device_type)


def to_numpy(array):
    return array._memory


def device_of(array):
    return array.device.id

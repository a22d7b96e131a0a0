"""What the mocks of CuPy and of Paddle's GPU build share: arrays in the stand-in's memory.

A mock has only what pyshard may use, so anything else, such as a wait, is an AttributeError.
"""

import ctypes
import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import ml_dtypes
import numpy as np

CPU, CUDA, CUDA_HOST, ROCM, CUDA_MANAGED = 1, 2, 3, 10, 13  # DLPack's device types.
_BFLOAT = 4  # DLPack's type code.


def allocate(shape, dtype, device):
    """A NumPy array over new memory of a device's."""
    import torch  # Not at the top: the check of the wheel uses the rest, and has no torch.

    dtype = np.dtype(dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = torch.empty((*shape, dtype.itemsize), dtype=torch.uint8, device=f"cuda:{device}")
    interface = {
        "version": 3,
        "data": (memory.data_ptr(), False),
        "shape": (memory.numel(),),
        "typestr": "|u1",
    }
    owner = SimpleNamespace(__array_interface__=interface, memory=memory)
    return np.asarray(owner).view(dtype).reshape(shape)


def upload(values, device):
    array = allocate(values.shape, values.dtype, device)
    array[...] = values
    return array


class _TensorHeader(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array, device_type, device_id):
    """NumPy's capsule of the array, relabelled as a device's."""
    is_bfloat16 = array.dtype == ml_dtypes.bfloat16
    if is_bfloat16:
        array = array.view(np.uint16)
    # These libraries know no read-only arrays, and NumPy would not export one.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).__dlpack__()
    header = _TensorHeader.from_address(_capsule_pointer(capsule, b"dltensor"))
    header.device_type, header.device_id = device_type, device_id
    if is_bfloat16:
        header.type_code = _BFLOAT
    return capsule


class Context:
    """A library's current device, and its current stream on each one."""

    def __init__(self, device):
        self.device = device
        self.streams = {0: 0, 1: 0}
        self._handles = itertools.count(0x7000, 0x10)

    @contextmanager
    def on_device(self, device):
        previous, self.device = self.device, device
        try:
            yield
        finally:
            self.device = previous

    @contextmanager
    def on_new_stream(self, device):
        previous, self.streams[device] = self.streams[device], next(self._handles)
        try:
            yield self.streams[device]
        finally:
            self.streams[device] = previous

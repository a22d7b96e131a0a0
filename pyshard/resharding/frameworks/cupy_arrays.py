"""CuPy arrays, in device or managed memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from pyshard import _C
from pyshard.resharding.frameworks.base import Device, Framework

_NO_SYNCHRONISATION = -1  # Our kernel joins CuPy's own stream, so neither need wait for the other.


class CuPy(Framework):
    name = "CuPy"
    module_name = "cupy"

    def _view(self, array: Any, axis: int) -> _C.View:
        # DLPack counts strides in elements, and CuPy would round these down.
        for size, stride in zip(array.shape, array.strides, strict=True):
            if size > 1 and stride % array.itemsize:
                raise ValueError("its strides are not whole elements; call .copy() first")
        capsule = array.__dlpack__(stream=_NO_SYNCHRONISATION)
        return _C.View.of_dlpack(capsule, axis, managed_device=array.device.id)

    def device(self, array: Any) -> Device:
        return Device("cuda", array.device.id)

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        with self.operating_on(like):
            return self.module.empty(tuple(shape), dtype)

    def stream(self, device: int) -> int:
        cuda = self.module.cuda
        with cuda.Device(device):
            return int(cuda.get_current_stream().ptr)

    def operating_on(self, array: Any) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self.module.cuda.Device(array.device.id)
        return context


CUPY = CuPy()

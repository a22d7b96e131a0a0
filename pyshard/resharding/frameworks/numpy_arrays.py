"""NumPy arrays, by pointer: DLPack refuses bfloat16, big-endian and fractional strides."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from pyshard import _C
from pyshard.resharding.dtypes import is_numeric
from pyshard.resharding.frameworks.base import CPU, Device, Framework


def require_numeric(dtype: Any) -> None:
    if not (isinstance(dtype, np.dtype) and is_numeric(dtype)):
        raise TypeError(f"its dtype, {dtype}, is not numeric")


class NumPy(Framework):
    name = "NumPy"
    module_name = "numpy"

    def _view(self, array: Any, axis: int) -> _C.View:
        require_numeric(array.dtype)
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            raise TypeError("its mask would be lost")
        return _C.View.of_numpy(array, axis)

    def device(self, array: Any) -> Device:
        return CPU

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        return np.empty(shape, dtype)

    def operating_on(self, array: Any) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # The kernels overflow to infinity without a word.


NUMPY = NumPy()

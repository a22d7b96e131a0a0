"""Where the work runs, and the few array operations that differ between NumPy and torch."""

import importlib.util
import re
from abc import ABC, abstractmethod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ArgumentError, UnavailableError

_CACHE_LINE = 64


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class BenchDevice(ABC):
    """A device, with the library whose arrays hold the data on it."""

    name: str
    is_gpu: bool
    has_torch: bool

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Allocate a flat array of this many bytes."""

    @abstractmethod
    def dtype(self, name: str) -> Any: ...

    @abstractmethod
    def cast(self, array: Any, dtype: str) -> Any: ...

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Any: ...

    @abstractmethod
    def as_numpy(self, array: Any) -> NDArray[Any]:
        """View an array on the host as a NumPy array."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that is queued."""


class NumpyHost(BenchDevice):
    name = "cpu"
    is_gpu = False
    has_torch = False

    def allocate(self, size: int) -> Any:
        # Aligned as torch's are, so that times with and without torch can be compared.
        block = np.empty(size + _CACHE_LINE, np.uint8)
        start = -block.ctypes.data % _CACHE_LINE
        return block[start : start + size]

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(self.dtype(dtype), copy=False)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return array

    def as_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def synchronize(self) -> None:
        pass


class TorchDevice(BenchDevice):
    has_torch = True

    def __init__(self, name: str) -> None:
        import torch

        self._torch = torch
        self.name = name
        self.is_gpu = name != "cpu"

    def allocate(self, size: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device=self.name)

    def dtype(self, name: str) -> Any:
        return getattr(self._torch, name)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.to(self.dtype(dtype))

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return self._torch.from_numpy(array).to(self.name)

    def as_numpy(self, array: Any) -> NDArray[Any]:
        if array.dtype == self._torch.bfloat16:  # torch does not know NumPy's.
            return np.asarray(array.view(self._torch.int16)).view(numpy_dtype("bfloat16"))
        return np.asarray(array)

    def synchronize(self) -> None:
        if self.is_gpu:
            self._torch.cuda.synchronize(self.name)


def find_device(name: str) -> BenchDevice:
    """Return the device that a user named, with torch's arrays wherever torch is installed."""
    has_torch = importlib.util.find_spec("torch") is not None
    if name == "cpu":
        return TorchDevice(name) if has_torch else NumpyHost()

    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if not match:
        raise ArgumentError(f"There is no device {name!r}. Pass --device cpu, cuda or cuda:N.")
    if not has_torch:
        raise UnavailableError(
            f"--device {name} needs torch, which is not installed. Install it with "
            "`pip install torch`, or pass --device cpu."
        )
    import torch

    if not torch.cuda.is_available():
        raise UnavailableError(
            f"torch {torch.__version__} finds no GPU. Check that it is a CUDA build and that "
            "nvidia-smi lists a card, or pass --device cpu."
        )
    index = int(match[1] or 0)
    count = torch.cuda.device_count()
    if index >= count:
        raise ArgumentError(
            f"There is no {name}: the last GPU that torch finds is cuda:{count - 1}. Pass that or "
            "an earlier one, or check CUDA_VISIBLE_DEVICES."
        )
    return TorchDevice(f"cuda:{index}")

"""The interface that the mover and its reference need from an array library."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from pyshard import _C
from pyshard.errors import ArgumentTypeError
from pyshard.resharding.dtypes import numpy_dtype

# The values of `View.device` that are not CUDA ordinals.
HOST = -1
UNREACHABLE = -2


class Device(NamedTuple):
    """A device as torch names it, whatever the framework."""

    kind: str
    ordinal: int | None

    def __str__(self) -> str:
        return self.kind if self.ordinal is None else f"{self.kind}:{self.ordinal}"


CPU = Device("cpu", None)


class Framework(ABC):
    name: str
    module_name: str
    accepts_out = True

    @property
    def module(self) -> Any:
        return sys.modules[self.module_name]

    def view(self, array: Any, axis: int, label: str) -> _C.View:
        """Return the extension's view of `array`, with `axis` first. Errors call it `label`."""
        try:
            return self._view(array, axis)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentTypeError(f"Cannot use {label}: {error}.") from error

    @abstractmethod
    def _view(self, array: Any, axis: int) -> _C.View: ...

    @abstractmethod
    def device(self, array: Any) -> Device:
        """Return the device of an array that `view` has accepted."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        """Allocate memory on the device of `like`, for `finish` to turn into a result."""

    def allocate(
        self, shapes: Sequence[tuple[int, ...]], dtype: Any, like: Any, axis: int
    ) -> tuple[list[Any], list[_C.View]]:
        """Return arrays as from `empty`, and their views."""
        arrays = [self.empty(shape, dtype, like) for shape in shapes]
        return arrays, [self.view(array, axis, "the result") for array in arrays]

    def address_space(self, array: Any) -> Hashable:
        """Return a value that is equal for two arrays if their addresses can be compared."""
        return self.device(array)

    def dtype(self, name: str) -> Any:
        """Return the framework's dtype for one of the convertible names."""
        return numpy_dtype(name)

    def readable(self, array: Any) -> Any:
        """`array`, or a copy of it if its memory does not hold its values as they are."""
        return array

    def finish(self, arrays: list[Any], like: Any) -> list[Any]:
        return arrays

    def mark_written(self, array: Any) -> None:  # noqa: B027
        """Tell autograd that a kernel wrote to an array of the caller's."""

    def stream(self, device: int) -> int:
        """Return the handle of the caller's current stream on a view's device."""
        return 0

    def queue(self, device: int) -> _C.Queue:
        return _C.Queue(device, self.stream(device))

    def operating_on(self, array: Any) -> AbstractContextManager[Any]:
        """Return a context in which the framework's operators only write to `array`."""
        return nullcontext()

    def detach(self, array: Any) -> Any:
        """Return the same memory, unknown to autograd."""
        return array

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.astype(dtype)

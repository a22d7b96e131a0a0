"""Between lazy arrays and torch tensors on any device. torch is imported only by the caller."""

import sys
from typing import Any

from numpy.typing import NDArray

from pyshard.checkpoint.streaming.lazy import InMemory, LazyArray, Slice
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.resharding import mover
from pyshard.resharding.dtypes import dtype_name, numpy_dtype, require_convertible
from pyshard.resharding.frameworks import NUMPY, TORCH, framework_of

_STAGING_BLOCKS = 16


def as_numpy(tensor: Any) -> NDArray[Any]:
    """The same memory as a host tensor's, also for dtypes that `Tensor.numpy` refuses."""
    torch, name = sys.modules["torch"], dtype_name(tensor.dtype)
    if name.startswith(("bfloat", "float8_")):
        tensor = tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.uint8)
    array: NDArray[Any] = tensor.detach().numpy().view(numpy_dtype(name))
    return array


class OnDevice(LazyArray):
    """Only a chunk at a time comes to the host."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor.detach()
        self.shape, self.dtype = tuple(tensor.shape), numpy_dtype(dtype_name(tensor.dtype))
        sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        rows = self._tensor[start : start + len(out)] if self.shape else self._tensor[None]
        mover.copy(as_numpy(rows.cpu()), out)


def lazy(tensor: Any) -> LazyArray:
    tensor = TORCH.readable(tensor)
    return OnDevice(tensor) if tensor.is_cuda else InMemory(as_numpy(tensor.cpu()))


def read_into(array: LazyArray, out: Any, reader: Reader) -> Any:
    framework = framework_of(out, "out")
    if framework not in (NUMPY, TORCH):
        raise ArgumentTypeError(
            f"out must be a NumPy array or a torch tensor, not {framework.name}."
        )
    if tuple(out.shape) != array.shape:
        raise ArgumentError(f"out has shape {tuple(out.shape)}, but {array.shape} is to be read.")
    require_convertible(array.dtype.name, dtype_name(out.dtype))
    if framework is TORCH and out.is_cuda:
        _read_to_device(array, out, reader)
    else:
        host = out if framework is NUMPY else as_numpy(out)
        repeats = any(n > 1 and step == 0 for n, step in zip(host.shape, host.strides, strict=True))
        if not host.flags.writeable or (repeats and host.size):
            raise ArgumentError("out is read-only, or a broadcast view.")
        array.read(reader, host)
    framework.mark_written(out)
    return out


def _read_to_device(array: LazyArray, out: Any, reader: Reader) -> None:
    rows, step = range(array.rows), _STAGING_BLOCKS * array.block_rows
    target = out.detach() if array.shape else out.detach()[None]
    staging = target.new_empty((min(step, len(rows)), *array.shape[1:]), device="cpu")
    for part in (rows[start : start + step] for start in rows[::step]):
        Slice(array, part).read(reader, as_numpy(staging[: len(part)]))
        target[part.start : part.stop].copy_(staging[: len(part)])

"""Copies between lazy arrays and torch tensors on any device, without importing torch."""

import sys
import threading
from typing import Any

from numpy.typing import NDArray

from pyshard.checkpoint.io.arrays import InMemory, LazyArray, Slice
from pyshard.checkpoint.io.reader import Reader
from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.resharding import mover
from pyshard.resharding.dtypes import dtype_name, numpy_dtype, require_convertible
from pyshard.resharding.frameworks import NUMPY, TORCH, framework_of

_STAGING_BLOCKS = 16
# Chunks are fetched on several threads, and only CUDA is known to be safe for that.
_OTHER_DEVICES_LOCK = threading.Lock()


def as_numpy(tensor: Any) -> NDArray[Any]:
    """View a host tensor as a NumPy array, even for dtypes that `Tensor.numpy` refuses."""
    torch, name = sys.modules["torch"], dtype_name(tensor.dtype)
    if name.startswith(("bfloat", "float8_")):
        tensor = tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.uint8)
    array: NDArray[Any] = tensor.detach().numpy().view(numpy_dtype(name))
    return array


class OnDevice(LazyArray):
    """A tensor on an accelerator, which comes to the host a chunk at a time."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor.detach()
        self.shape, self.dtype = tuple(tensor.shape), numpy_dtype(dtype_name(tensor.dtype))
        _wait_for(self.tensor)  # The threads that fetch it are not on the caller's stream.

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        rows = self.tensor[start : start + len(out)] if self.shape else self.tensor[None]
        mover.copy(as_numpy(_to_host(rows)), out)


def _to_host(tensor: Any) -> Any:
    if tensor.is_cuda:
        return tensor.cpu()
    with _OTHER_DEVICES_LOCK:
        return tensor.cpu()


def _wait_for(tensor: Any) -> None:
    if tensor.is_cuda:
        sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()
    else:
        # Other devices share no call for this, but on each a copy to the host waits.
        first_element = (slice(1),) * tensor.ndim
        _to_host(tensor[first_element])


def _require_values(tensor: Any, label: str) -> None:
    if tensor.is_meta:
        raise ArgumentTypeError(
            f"{label} is on the meta device, which holds no values. Put it on a real device first."
        )


def lazy_array(tensor: Any) -> LazyArray:
    _require_values(tensor, "A tensor")
    tensor = TORCH.readable(tensor)
    return InMemory(as_numpy(tensor)) if tensor.is_cpu else OnDevice(tensor)


def read_into(array: LazyArray, out: Any, reader: Reader) -> Any:
    framework = framework_of(out, "out")
    if framework not in (NUMPY, TORCH):
        raise ArgumentTypeError(
            f"out must be a NumPy array or a torch tensor, not {framework.name}."
        )
    if tuple(out.shape) != array.shape:
        raise ArgumentError(f"out has shape {tuple(out.shape)}, but {array.shape} is to be read.")
    require_convertible(array.dtype.name, dtype_name(out.dtype))
    if framework is TORCH and not out.is_cpu:
        _read_to_device(array, out, reader)
    else:
        host = out if framework is NUMPY else as_numpy(out)
        if not host.flags.writeable or _is_broadcast(host.shape, host.strides):
            raise ArgumentError("out is read-only, or a broadcast view.")
        array.read(reader, host)
    framework.mark_written(out)
    return out


def _is_broadcast(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    if 0 in shape:
        return False
    return any(size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True))


def _read_to_device(array: LazyArray, out: Any, reader: Reader) -> None:
    _require_values(out, "out")  # torch would accept the copy, and drop it.
    if _is_broadcast(out.shape, out.stride()):
        raise ArgumentError("out is a broadcast view.")
    step = _STAGING_BLOCKS * array.block_rows
    target = out.detach() if array.shape else out.detach()[None]
    staging = target.new_empty((min(step, array.rows), *array.shape[1:]), device="cpu")
    for start in range(0, array.rows, step):
        stop = min(start + step, array.rows)
        part = staging[: stop - start]
        Slice(array, range(start, stop)).read(reader, as_numpy(part))
        target[start:stop].copy_(part)

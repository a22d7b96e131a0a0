"""Converts Paddle's tensors to and from inert trees. One on a GPU passes through the host whole."""

from typing import Any

import paddle
from paddle import Tensor

from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.arrays import InMemory, LazyArray
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.torch_tensors import read_into
from pyshard.errors import CheckpointError
from pyshard.paddle.backend import as_numpy, empty_on_host, to_device_of
from pyshard.resharding.frameworks import PADDLE
from pyshard.resume.codec import ARRAY, TreeCodec

# Paddle has no wider unsigned integers, and takes "uint16" to mean bfloat16.
_DTYPES = {"bool", "uint8", "bfloat16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"}
_DTYPES |= {"int8", "int16", "int32", "int64", "float16", "float32", "float64"}


def _read_array(node: Any) -> Any:
    """Load a saved NumPy array directly, since it may have a dtype that no tensor has."""
    match node:
        case tree.Instance(callable=function, args=(LazyArray() as array,)) if function == ARRAY:
            return array.load()
    return node


class _PaddleCodec(TreeCodec):
    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def lazy(self, tensor: Tensor) -> LazyArray:
        return InMemory(as_numpy(tensor if tensor.place.is_cpu_place() else tensor.detach().cpu()))

    def read_tensor(self, array: LazyArray, reader: Reader) -> Tensor:
        if array.dtype.name not in _DTYPES:
            raise CheckpointError(
                f"A stored tensor is {array.dtype.name}, which Paddle does not have."
            )
        tensor = empty_on_host(array.shape, array.dtype.name)
        self.read_into(array, tensor, reader)
        return tensor

    def read_into(self, array: LazyArray, out: Tensor, reader: Reader) -> None:
        if out.place.is_cpu_place():
            read_into(array, as_numpy(out), reader)
        else:
            on_host = empty_on_host(out.shape, out.dtype)
            read_into(array, as_numpy(on_host), reader)
            assign(on_host, out)
        PADDLE.mark_written(out)

    def _own_to_inert(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor) and value.is_dense() and not value.is_dist():
            return self.lazy(value)
        if isinstance(value, list | tuple) and isinstance(value, getattr(paddle, "Size", ())):
            return list(value)
        return None

    def materialise(self, stored: Any, name: str = "The checkpoint") -> Any:
        return super().materialise(tree.rewrite(stored, _read_array), name)


def like(value: Tensor, target: Tensor) -> Tensor:
    """Return a value with the device, dtype and shape of `target`."""
    with PADDLE.operating_on(target):
        value = to_device_of(value, target).astype(target.dtype)
        return value if value.shape == target.shape else value.reshape(target.shape)


def assign(value: Tensor, target: Tensor) -> None:
    if 0 not in target.shape:
        target.set_value(like(value, target))


CODEC = _PaddleCodec()

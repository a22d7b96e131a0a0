"""`head.state.trees` for torch's values."""

from typing import Any

import torch
from torch import Tensor

from pyshard.checkpoint.io import torch_tensors
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.tree import Global, Instance
from pyshard.errors import ArgumentTypeError, CheckpointError
from pyshard.head.state.trees import DEVICE, SIZE, Trees
from pyshard.training.dtensors import is_dtensor


def _torch_dtype(name: str) -> torch.dtype | None:
    # Not getattr, which would import whichever of torch's lazy modules a file names.
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


class _TorchTrees(Trees):
    calls = Trees.calls | {SIZE: torch.Size, DEVICE: torch.device}

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def lazy(self, tensor: Tensor) -> LazyArray:
        return torch_tensors.lazy_array(tensor)

    def read_tensor(self, array: LazyArray, reader: Reader) -> Tensor:
        dtype = _torch_dtype(array.dtype.name)
        if dtype is None:
            raise CheckpointError(
                f"A stored tensor is {array.dtype.name}, which torch does not have."
            )
        tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
        self.read_into(array, tensor, reader)
        return tensor

    def read_into(self, array: LazyArray, out: Tensor, reader: Reader) -> None:
        torch_tensors.read_into(array, out, reader)

    def _inert_own(self, value: Any, name: str) -> Any:
        if is_dtensor(value):
            raise ArgumentTypeError(
                f"{name} is a DTensor, and only a module's or an optimizer's are gathered. Put "
                "that module into state, or call full_tensor() on every rank."
            )
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            return self.lazy(value)
        if type(value) is torch.Size:
            return Instance(SIZE, (tuple(value),))
        if type(value) is torch.dtype:
            return Global("torch", str(value).removeprefix("torch."))
        if type(value) is torch.device:
            return Instance(DEVICE, (str(value),))
        return None

    def _live_global(self, node: Global) -> Any:
        return (_torch_dtype(node.name) or node) if node.module == "torch" else node


TREES = _TorchTrees()
materialise = TREES.materialise
read_tensor = TREES.read_tensor

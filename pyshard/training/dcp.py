"""Presents a head to torch.distributed.checkpoint, which takes plain tensors for replicated."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.optim import Optimizer

from pyshard.checkpoint.optimizer_state import our_name
from pyshard.errors import ArgumentError, UnavailableError
from pyshard.head.base import class_buffers
from pyshard.resume.matching import require_declared
from pyshard.training import private_api
from pyshard.training.guards.ownership import as_plain
from pyshard.training.head import PartialFC, resumable_state
from pyshard.training.optimizers import (
    complete_state,
    group_of,
    guard_state_dict,
    require_own_state,
)
from pyshard.training.private_api import without_wrappers

# Enough for `async_save`, which copies the state to the host first.
_OPERATORS = (
    torch.ops.aten.detach,
    torch.ops.aten.clone,
    torch.ops.aten.copy_,
    torch.ops.aten.new_empty,
    torch.ops.aten.zeros_like,
    torch.ops.aten.empty_like,
    torch.ops.aten.is_pinned,
    private_api.operators().to_copy,
)


class _Rows(Tensor):
    """A tensor with the global shape and one rank's rows. DTensor cannot hold a balanced split."""

    local: Tensor
    first: int
    __torch_function__ = private_api.no_torch_function()

    def __new__(cls, local: Tensor, first: int, classes: int) -> "_Rows":
        shape = classes, *local.shape[1:]
        self: _Rows = private_api.tensor_without_storage(cls, shape, local)
        self.local, self.first = local, first
        return self

    def __init__(self, local: Tensor, first: int, classes: int) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<rows {self.first} to {self.first + len(self.local)} of {tuple(self.shape)}>"

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        offsets = torch.Size([self.first, *[0] * (self.local.ndim - 1)])
        return [ChunkStorageMetadata(offsets, self.local.shape)]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        (chunk,) = self.__create_chunk_list__()
        data = TensorWriteData(chunk, TensorProperties.create_from_tensor(self.local), self.shape)
        return [
            WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self.local

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        rows = args[0]
        if op.overloadpacket not in _OPERATORS:
            raise ArgumentError(
                f"{op} is not for the entries of dcp_state_dict, which only DCP can use."
            )
        plain = private_api.map_instances(cls, lambda each: each.local, args)
        if op.overloadpacket is torch.ops.aten.new_empty:
            plain = plain[0], plain[0].shape
        result = op(*plain, **kwargs or {})
        return cls(result, rows.first, len(rows)) if isinstance(result, Tensor) else result


def dcp_state_dict(head: PartialFC, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Return the head's state for `dcp.save`, and for `dcp.load` on any world size.

    The entries share memory with the live tensors, so `dcp.load` restores them in place.

    Args:
        head: The head whose centres, buffers and count of draws to include.
        optimizer: The optimizer that trains the head. Its state for the centres is included, but
            not its settings or its state for other parameters.
    """
    if torch.__version__ < "2.5":  # It would save one rank's shard, and say nothing.
        raise UnavailableError("dcp_state_dict needs torch 2.5 or later. Use save_training_state.")
    state, per_class = resumable_state(head), {"weight", *class_buffers(head)}
    if head.partition.world_size > 1:
        require_declared(head, state)
    if optimizer is not None:
        optimizer = without_wrappers(optimizer)
        group = group_of(optimizer, head.weight)
        if group is None:
            raise ArgumentError("The optimizer does not hold this head's centres.")
        entry = optimizer.state[head.weight]
        complete_state(entry, head.weight, group)
        guard_state_dict(optimizer)
        require_own_state(optimizer)
        state |= {our_name(name): as_plain(value) for name, value in entry.items()}
        per_class |= {our_name(k) for k, value in entry.items() if value.shape == head.weight.shape}
    first = head.partition.range(head.rank).start
    for name in per_class & state.keys():
        state[name] = _Rows(state[name], first, head.num_classes)
    return state

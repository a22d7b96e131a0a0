"""Keeps one rank's shard from being taken for another's, or for the whole head.

A state dict says which classes it holds in up to three places, since each gets lost somewhere:

- The type of its weight lasts until that is saved.
- An entry lasts through copies of the dict, new prefixes and safetensors. A whole head has none, so
  that its keys stay those of older files, and `compat` has no room for one.
- Its metadata lasts through `torch.save`.

Where all are lost, the next forward pass compares a hash of what each rank has loaded.
"""

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from pyshard.checkpoint.optimizer_state import OWN_CLASSES
from pyshard.errors import ArgumentError
from pyshard.head.keys import key
from pyshard.head.shard import ClassRange, Shard
from pyshard.training import private_api
from pyshard.training.guards.placement import refuse_other_saver
from pyshard.training.row_gradient import RowGradient

# torch's `get_state_dict` wants every key to be the name of an attribute.
CLASS_RANGE_KEY = OWN_CLASSES


def refuse_dcp(*_: Any) -> NoReturn:
    raise ArgumentError(
        "torch.distributed.checkpoint would take one rank's shard of a PartialFC head for the "
        "whole head, and lose the other ranks'. Leave the head and its optimizer state out of what "
        "you give it, and add pyshard.dcp_state_dict(head, optimizer) in their place. Or use "
        "pyshard.save_training_state and load_training_state."
    )


# The tensor methods whose result holds the same rows.
_COPIES = {"to", "cpu", "cuda", "clone", "detach", "contiguous", "float", "half", "bfloat16"}


class ShardTensor(Tensor):
    """A rank's rows in a state dict. It refuses DCP, and is pickled as a plain tensor."""

    class_range: ClassRange

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # DCP's own protocol for subclasses comes too late: `async_save` may first copy the rows
        # into a plain tensor.
        if private_api.is_called_by_dcp():
            refuse_dcp()
        with private_api.subclasses_as_plain():
            result = func(*args, **kwargs or {})
        is_copy = getattr(func, "__name__", "") in _COPIES and type(result) is Tensor
        if is_copy and args and isinstance(args[0], ShardTensor):
            return as_shard(result, args[0].class_range)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        refuse_other_saver()
        return as_plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return as_shard(copy.deepcopy(as_plain(self), memo), self.class_range)


def as_shard(rows: Tensor, class_range: ClassRange) -> Tensor:
    """Return a `ShardTensor` that shares the memory of `rows`."""
    tensor: ShardTensor = as_plain(rows).as_subclass(ShardTensor)
    tensor.class_range = class_range
    return tensor


def as_plain(value: Any) -> Any:
    """Return a `ShardTensor` or `RowGradient` as a plain tensor in the same memory."""
    if isinstance(value, RowGradient):  # torch's SGD starts its momentum as a clone of one.
        return value.expanded()
    if not isinstance(value, ShardTensor):
        return value
    with private_api.subclasses_as_plain():
        return value.detach()


def record(state: dict[str, Any], prefix: str, shard: Shard[Any]) -> None:
    """Record the shard's classes in a state dict, to which the head has just added its weight."""
    class_range, weight = ClassRange.of(shard), state.get(f"{prefix}weight")
    if (metadata := private_api.state_metadata(state).get(prefix[:-1])) is not None:
        metadata[CLASS_RANGE_KEY] = list(class_range)
    if shard.comm.world_size > 1:
        state[prefix + CLASS_RANGE_KEY] = torch.tensor(class_range, device="cpu")
        if type(weight) is Tensor:  # With `keep_vars`, it is the parameter itself.
            state[f"{prefix}weight"] = as_shard(weight, class_range)


def recorded(weight: Tensor, entry: Any, metadata: Mapping[str, Any]) -> ClassRange | None:
    """Return the classes that a state dict records. Older ones and other trainers' record none."""
    if isinstance(weight, ShardTensor):
        return weight.class_range
    # A state dict that was averaged, or cast as a whole, has floats there, which may be rounded.
    is_exact = isinstance(entry, Tensor) and entry.dtype == torch.int64 and not entry.is_meta
    match entry.tolist() if is_exact else metadata.get(CLASS_RANGE_KEY):
        # With another count of rows, someone has resharded the weight and left the record behind.
        case [int(start), int(stop), int(total)] if weight.shape[:1] == (stop - start,):
            return ClassRange(start, stop, total)
    return None


def digest(weight: Tensor) -> int:
    """Hash the centres, to find ranks that loaded the same shard. 0 if they are too uniform."""
    # Every row counts: ranks that began alike still share the rows that neither has sampled.
    integers = getattr(torch, f"int{8 * weight.itemsize}")
    sums = weight.detach().view(integers).sum(0, dtype=integers)
    values = [] if weight.is_meta else sums.tolist()
    return key(values) >> 1 if len(set(values)) > 1 else 0

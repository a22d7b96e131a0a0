"""How an optimizer, given only a parameter, knows that it is one rank's part of a head."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyshard import private_api
from pyshard.head.shard import Shard, shard_of
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.guards.ownership import refuse_dcp
from pyshard.training.row_gradient import RowGradient
from pyshard.training.rows import GradientRows

# Heads that were pickled whole name `Shard` as this module's.
__all__ = ["Shard", "keep_gradient_sharded", "mark", "shard_of"]

_watched: Any = WeakIdKeyDictionary()


def mark(parameter: Tensor, shard: Shard[TorchCommunicator]) -> None:
    shard.mark(parameter)
    if shard.comm.world_size > 1:
        vars(parameter)[private_api.DCP_SAVE_HOOK] = refuse_dcp
    # `torch.load` would refuse them. A head marks its parameter again when it is unpickled.
    private_api.keep_out_of_pickles(parameter, ["pyshard", private_api.DCP_SAVE_HOOK])


def keep_gradient_sharded(weight: Tensor) -> None:
    """Another term of the loss would make it a plain tensor, which knows of no other ranks."""
    if weight.requires_grad and weight.is_leaf and weight not in _watched:
        _watched[weight] = weight.register_post_accumulate_grad_hook(_as_row_gradient)


def _as_row_gradient(weight: Tensor) -> None:
    gradient, shard = weight.grad, shard_of(weight)
    if shard and type(gradient) is Tensor and not (gradient.is_sparse or gradient.requires_grad):
        weight.grad = RowGradient(GradientRows(gradient, None, shard.comm), weight)

"""How an optimizer, given only a parameter, knows that it is one rank's part of a head."""

from torch import Tensor

from pyshard import private_api
from pyshard.head.shard import Shard
from pyshard.training.collectives import Ranks
from pyshard.training.ownership import refuse_dcp

# Heads that were pickled whole name `Shard` as this module's.
__all__ = ["Shard", "mark", "shard_of"]


def mark(parameter: Tensor, shard: Shard[Ranks]) -> None:
    shard.mark(parameter)
    if shard.ranks.size > 1:
        vars(parameter)[private_api.DCP_SAVE_HOOK] = refuse_dcp
    # `torch.load` would refuse them. A head marks its parameter again when it is unpickled.
    private_api.keep_out_of_pickles(parameter, ["pyshard", private_api.DCP_SAVE_HOOK])


def shard_of(parameter: Tensor) -> Shard[Ranks] | None:
    return getattr(parameter, "pyshard", None)

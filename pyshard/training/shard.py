"""How an optimizer, given only a parameter, knows that it is one rank's part of a head."""

from torch import Tensor

from pyshard.head.shard import Shard
from pyshard.training.collectives import Ranks

# Heads that were pickled whole name `Shard` as this module's.
__all__ = ["Shard", "shard_of"]


def shard_of(parameter: Tensor) -> Shard[Ranks] | None:
    return getattr(parameter, "pyshard", None)

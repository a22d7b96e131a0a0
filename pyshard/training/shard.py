"""How an optimizer, given only a parameter, knows that it is one rank's part of a head."""

from dataclasses import dataclass

from torch import Tensor

from pyshard.partition import Partition
from pyshard.training.collectives import Ranks


@dataclass(frozen=True)
class Shard:
    partition: Partition
    ranks: Ranks
    seed: int

    @property
    def classes(self) -> range:
        return self.partition.range(self.ranks.rank)

    def mark(self, parameter: Tensor) -> None:
        vars(parameter)["pyshard"] = self


def shard_of(parameter: Tensor) -> Shard | None:
    return getattr(parameter, "pyshard", None)

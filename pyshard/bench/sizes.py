"""How large the measured work is."""

from dataclasses import dataclass

from pyshard.errors import number
from pyshard.partition import Partition


@dataclass(frozen=True, kw_only=True)
class ReshardSizes:
    classes: int
    width: int
    old_ranks: int
    new_ranks: int

    @property
    def old(self) -> Partition:
        return Partition.balanced(self.classes, self.old_ranks)

    @property
    def new(self) -> Partition:
        return Partition.balanced(self.classes, self.new_ranks)


@dataclass(frozen=True, kw_only=True)
class HeadSizes:
    classes: int
    width: int
    batch: int
    sample_rate: float

    def __post_init__(self) -> None:
        number(self.sample_rate, "The sample rate", 0, 1)

    def __str__(self) -> str:
        return f"{self.classes:,} classes, rate {self.sample_rate}, batch {self.batch:,}"

    @property
    def sampled(self) -> int:
        """The classes in an average step: those in the batch, and a share of the others."""
        absent = self.classes * (1 - 1 / self.classes) ** self.batch
        return round(self.classes - (1 - self.sample_rate) * absent)

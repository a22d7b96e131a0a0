"""One rank's part of a head."""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from pyshard.partition import Partition


class Group(Protocol):
    """The ranks that share a head, in any framework."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, array: Any, /) -> Any:
        """Every rank's array, along a new first axis."""


AnyGroup = TypeVar("AnyGroup", bound=Group)


@dataclass(frozen=True)
class Shard(Generic[AnyGroup]):
    partition: Partition
    ranks: AnyGroup
    seed: int

    @property
    def classes(self) -> range:
        return self.partition.range(self.ranks.rank)

    def mark(self, parameter: Any) -> None:
        """Tell an optimizer, which is given only the parameter, that it is this shard."""
        vars(parameter)["pyshard"] = self

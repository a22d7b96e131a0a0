"""One rank's part of a head."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from pyshard.communicator import Communicator
from pyshard.errors import WeightsError
from pyshard.partition import Partition

AnyCommunicator = TypeVar("AnyCommunicator", bound=Communicator)


@dataclass(frozen=True)
class Shard(Generic[AnyCommunicator]):
    partition: Partition
    comm: AnyCommunicator
    seed: int

    @cached_property
    def classes(self) -> range:
        return self.partition.range(self.comm.rank)

    def mark(self, parameter: Any) -> None:
        """Tell an optimizer, which is given only the parameter, that it is this shard."""
        vars(parameter)["pyshard"] = self


def shard_of(parameter: Any) -> Shard[Any] | None:
    return getattr(parameter, "pyshard", None)


class ClassRange(NamedTuple):
    """The classes that a state dict has the centres of."""

    start: int
    stop: int
    num_classes: int

    @staticmethod
    def of(shard: Shard[Any]) -> "ClassRange":
        return ClassRange(shard.classes.start, shard.classes.stop, shard.partition.num_classes)

    def __str__(self) -> str:
        if self.start == self.stop:
            return f"none of {self.num_classes} classes"
        return f"classes {self.start} to {self.stop - 1} of {self.num_classes}"


def require_same_classes(found: ClassRange, shard: Shard[Any], name: str, package: str) -> None:
    """`package` has the framework's public names."""
    own = ClassRange.of(shard)
    if found == own:
        return
    if found.num_classes != own.num_classes and found.stop - found.start == found.num_classes:
        remedy = "If num_classes is right, pyshard.remap makes a checkpoint for other classes."
    else:
        remedy = (
            "A head's state_dict() has only one rank's centres, so each rank must save and load "
            f"its own. {package}.save_training_state and load_training_state do that, on any world "
            "size."
        )
    raise WeightsError(
        f"The state dict's {name!r} holds {found}, but the head on rank {shard.comm.rank} holds "
        f"{own}. {remedy} If you know that these rows are right, copy them into head.weight."
    )

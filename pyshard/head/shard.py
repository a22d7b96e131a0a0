"""Says which of a head's classes a rank holds."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from pyshard.communicator import Communicator
from pyshard.errors import ArgumentError, WeightsError
from pyshard.partition import Partition

AnyCommunicator = TypeVar("AnyCommunicator", bound=Communicator)


@dataclass(slots=True)
class Usage:
    """Notices an optimizer that goes on with an old head, while its successor is never stepped."""

    # Of the head that `with_dominant_sub_centres` made from this one.
    successor: "Usage | None" = None
    # Whether a training step has used the centres since an optimizer last looked.
    is_used: bool = False
    has_optimizer: bool = False
    missed_steps: int = 0

    def record_step(self) -> None:
        """Record that an optimizer which holds these centres takes a step."""
        successor, was_used = self.successor, self.is_used
        self.has_optimizer, self.is_used = True, False
        if successor is None or successor.has_optimizer or not successor.is_used or was_used:
            return
        successor.is_used = False
        successor.missed_steps += 1
        if successor.missed_steps > 1:  # After one, the successor's own optimizer may be next.
            raise ArgumentError(
                "This optimizer holds the old head, and none trains the one that "
                "with_dominant_sub_centres returned. Build a new optimizer with the new head."
            )


@dataclass(frozen=True)
class Shard(Generic[AnyCommunicator]):
    """One rank's part of a head: the partition, the rank's communicator, and the head's seed."""

    partition: Partition
    comm: AnyCommunicator
    seed: int
    usage: Usage = field(default_factory=Usage, compare=False, repr=False)

    @cached_property
    def classes(self) -> range:
        return self.partition.range(self.comm.rank)

    def mark(self, parameter: Any) -> None:
        """Attach this shard to a parameter, since an optimizer is given only the parameter."""
        vars(parameter)["pyshard"] = self


def shard_of(parameter: Any) -> Shard[Any] | None:
    """Return the shard of a head's centres, or None for any other parameter."""
    return getattr(parameter, "pyshard", None)


class ClassRange(NamedTuple):
    """The classes whose centres a state dict holds."""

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
    """Refuse a state dict of other classes. The error names `package`'s functions as a remedy."""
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

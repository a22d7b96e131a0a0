"""What only one trainer's files have, and only its own format can write back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import Self

from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import Payload


class Record(ABC):
    """What a format's writer needs to give the files their old form.

    Our own format stores the tree, so its keys are part of that format and may never change.
    """

    @abstractmethod
    def to_tree(self) -> Any: ...

    @classmethod
    @abstractmethod
    def from_tree(cls, tree: Any) -> Self: ...


@dataclass(frozen=True)
class UndecodedRecord(Record):
    """Any format's record during a stay in our own format, which does not look inside it."""

    tree: Any

    def to_tree(self) -> Any:
        return self.tree

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        return cls(tree)


@dataclass(frozen=True, kw_only=True)
class RankState:
    """One rank's own copy of what every rank stores."""

    # In place of `Contents.state`.
    state: dict[str, Any] | None = None
    # In place of each head's buffers, by the head's name.
    buffers: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PerRank:
    # Given a new rank, reads an old one's. Keeping them all would take too much memory.
    read: Callable[[int], RankState]
    # What differs between the ranks, in words. Empty if nothing is known to.
    differences: str


@dataclass(frozen=True, kw_only=True)
class Leftovers:
    # The trainer that they belong to. Empty if none can take them back.
    origin: str
    record: Record | None = None
    # Files that do not depend on the ranks or the classes, as bytes.
    companions: dict[str, LazyArray] = field(default_factory=dict)
    # Checksummed ranges inside the companions.
    companion_payloads: Sequence[Payload] = ()
    # Unlike the rest, these two do not outlast a stay in our own format.
    companion_trees: dict[str, Any] = field(default_factory=dict)
    per_rank: PerRank | None = None

"""Which rank holds which classes, and the plan that leads from one such split to another."""

from __future__ import annotations

import builtins
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from pyshard.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, integer

MAX_WORLD_SIZE = 1 << 20


class Partition:
    """Consecutive ranges of classes, one for each rank. A partition is immutable and hashable.

    Build one with `balanced`, `ceil` or `from_sizes`.
    """

    __slots__ = ("_sizes", "_starts")

    def __init__(self, sizes: Iterable[int]) -> None:
        if not isinstance(sizes, (list, Iterable)):  # A list is the quicker to recognise.
            raise ArgumentTypeError(f"sizes must be a sequence of integers, got {sizes!r}.")
        self._sizes = tuple(sizes)
        for size in self._sizes:
            # Wording an error for every rank would cost more than planning does.
            if type(size) is not int or size < 0:
                self._sizes = _checked_sizes(self._sizes)
                break
        if not self._sizes:
            raise ArgumentError("A partition needs at least one rank.")
        self._starts = (0, *accumulate(self._sizes))

    @classmethod
    def from_sizes(cls, sizes: Iterable[int]) -> Partition:
        """Give rank r `sizes[r]` classes, which may be none."""
        return cls(sizes)

    @classmethod
    def balanced(cls, num_classes: int, world_size: int) -> Partition:
        """Split evenly, with the larger shards first: 101 over 4 is 26, 25, 25, 25."""
        num_classes, world_size = _counts(num_classes, world_size)
        size, larger = divmod(num_classes, world_size)
        return cls([size + 1] * larger + [size] * (world_size - larger))

    @classmethod
    def ceil(cls, num_classes: int, world_size: int) -> Partition:
        """Give each rank ceil(C / W) classes while they last: 101 over 4 is 26, 26, 26, 23.

        The last ranks can end up empty: 9 over 4 is 3, 3, 3, 0.
        """
        num_classes, world_size = _counts(num_classes, world_size)
        size = -(-num_classes // world_size)
        return cls(max(0, min(size, num_classes - r * size)) for r in range(world_size))

    @property
    def num_classes(self) -> int:
        """The number of classes on all ranks together."""
        return self._starts[-1]

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return len(self._sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of classes on each rank."""
        return self._sizes

    def range(self, rank: int) -> builtins.range:
        """Return the classes that `rank` holds."""
        rank = integer(rank, "rank")
        if not 0 <= rank < self.world_size:
            raise OutOfRangeError(f"There is no rank {rank} in a world of {self.world_size}.")
        return range(self._starts[rank], self._starts[rank + 1])

    def owner(self, class_id: int) -> int:
        """Return the rank that holds `class_id`."""
        class_id = integer(class_id, "class_id")
        if not 0 <= class_id < self.num_classes:
            raise OutOfRangeError(f"There is no class {class_id} among {self.num_classes}.")
        return bisect_right(self._starts, class_id) - 1

    def __eq__(self, other: object) -> bool:
        return self._sizes == other.sizes if isinstance(other, Partition) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._sizes)

    def __repr__(self) -> str:
        for rule in (Partition.balanced, Partition.ceil):
            if self == rule(self.num_classes, self.world_size):
                return f"Partition.{rule.__name__}({self.num_classes}, {self.world_size})"
        return f"Partition.from_sizes({list(self._sizes)})"


def _checked_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(integer(size, f"The size of rank {rank}", 0) for rank, size in enumerate(sizes))


def _counts(num_classes: int, world_size: int) -> tuple[int, int]:
    world_size = integer(world_size, "world_size", 1)
    if world_size > MAX_WORLD_SIZE:
        raise ArgumentError(f"world_size must be at most {MAX_WORLD_SIZE}, got {world_size}.")
    return integer(num_classes, "num_classes", 0), world_size


def require_no_empty_rank(partition: Partition, user: str) -> Partition:
    """Refuse a split that `user`, a trainer, could not run with."""
    if 0 in partition.sizes:
        raise ArgumentError(
            f"{user} cannot split {partition.num_classes} classes over {partition.world_size} "
            f"ranks: its rule leaves rank {partition.sizes.index(0)} with none. "
            "Choose another world size."
        )
    return partition


class Segment(NamedTuple):
    """Classes [start, stop) of shard `source` go to shard `target`, from position `offset` on."""

    source: int
    start: int
    stop: int
    target: int
    offset: int


def locate(source: Partition, start: int, stop: int, target: int = 0) -> Iterator[Segment]:
    """Yield the segments that bring global classes [start, stop) together in one shard."""
    position = start
    while position < stop:
        rank = source.owner(position)
        classes = source.range(rank)
        end = min(classes.stop, stop)
        yield Segment(rank, position - classes.start, end - classes.start, target, position - start)
        position = end


def plan(source: Partition, target: Partition) -> list[Segment]:
    """Return the segments, in class order, that turn one partition into the other."""
    if source.num_classes != target.num_classes:
        raise ArgumentError(
            f"The source holds {source.num_classes} classes, "
            f"but the target partition is for {target.num_classes}."
        )
    # One walk over both, which for a few ranks is much faster than a `locate` for each.
    segments = []
    sizes = source.sizes
    rank, start, size = 0, 0, sizes[0]
    for target_rank, wanted in enumerate(target.sizes):
        offset = 0
        while offset < wanted:
            while start == size:
                rank += 1
                start, size = 0, sizes[rank]
            count = size - start
            if count > wanted - offset:
                count = wanted - offset
            segments.append(Segment(rank, start, start + count, target_rank, offset))
            start += count
            offset += count
    return segments

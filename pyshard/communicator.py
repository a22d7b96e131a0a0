"""Collective calls over any framework's process group, and work that fails on all ranks or none."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pyshard.errors import PyshardError
from pyshard.partition import Partition

# An array of the subclass's framework.
Array = Any
Result = TypeVar("Result")


@dataclass(frozen=True)
class Communicator(ABC):
    """This process's rank in a group. Every method that communicates is a collective call."""

    rank: int
    world_size: int
    # The framework's process group. None is the default group.
    group: Any = None

    def __deepcopy__(self, memo: Any) -> "Communicator":
        return self

    def to_pickle(self) -> Any:
        """Return plain values for a pickle. A process group can only be shared, as by a copy."""
        return (self.rank, self.world_size) if self.group is None else self

    @classmethod
    def from_pickle(cls, value: Any) -> Any:
        return value if isinstance(value, cls) else cls(*value)

    @property
    def is_alone(self) -> bool:
        return self.world_size == 1

    def destroy(self) -> None:  # noqa: B027
        """Give up a group that pyshard made for itself, if the framework can."""

    @abstractmethod
    def all_gather(self, array: Array, /) -> Array:
        """Stack every rank's array along a new first axis."""

    def all_gather_coalesced(self, arrays: Sequence[Array], /) -> list[Array]:
        """`all_gather` several contiguous, non-empty arrays of 32-bit or 64-bit elements."""
        return [self.all_gather(array) for array in arrays]

    @abstractmethod
    def all_gather_integers(self, values: Sequence[int], /) -> list[list[int]]:
        """Return every rank's equally long list, without using a GPU if the framework can."""

    @abstractmethod
    def all_gather_objects(self, value: Result, /) -> list[Result]: ...

    @abstractmethod
    def reduce_scatter(self, array: Array, rows: Partition, /) -> Array:
        """Sum the ranks' arrays, and return this rank's rows. `array` may be overwritten."""

    def run_on_all_ranks(self, work: Callable[[], Result]) -> list[Result]:
        """Return every rank's result of `work`. If it fails anywhere, all ranks raise the error."""
        if self.is_alone:
            return [work()]
        cause: Exception | None = None
        result = failure = None
        try:
            result = work()
        except PyshardError as error:
            cause, failure = error, (type(error), str(error))
        except Exception as error:
            cause, failure = error, (PyshardError, f"{type(error).__name__}: {error}")
        outcomes: list[Any] = self.all_gather_objects((result, failure))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                kind, message = failure
                raise kind(f"On rank {rank}: {message}") from cause
        return [result for result, _ in outcomes]

    def run_locally(self, work: Callable[[], Result]) -> Result:
        """Like `run_on_all_ranks`, but return only this rank's result, which is not sent."""
        results: list[Result] = []
        self.run_on_all_ranks(lambda: results.append(work()))
        return results[0]

    def run_on_rank0(self, work: Callable[[], Result]) -> Result:
        """Like `run_on_all_ranks`, but only rank 0 does the work, and all get its result."""
        results: list[Any] = self.run_on_all_ranks(lambda: work() if self.rank == 0 else None)
        first: Result = results[0]
        return first


@dataclass(frozen=True)
class LoneCommunicator(Communicator):
    """A process that works alone, and so needs no framework."""

    rank: int = 0
    world_size: int = 1

    def all_gather(self, array: Array, /) -> Array:
        return array[None]

    def all_gather_integers(self, values: Sequence[int], /) -> list[list[int]]:
        return [list(values)]

    def all_gather_objects(self, value: Result, /) -> list[Result]:
        return [value]

    def reduce_scatter(self, array: Array, rows: Partition, /) -> Array:
        return array

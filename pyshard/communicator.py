"""Work that fails on all ranks or on none, in any framework's process group."""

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
    """The ranks that share a head. Every method that communicates is a collective call."""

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

    @abstractmethod
    def all_gather(self, array: Array, /) -> Array:
        """Every rank's array, along a new first axis."""

    def all_gather_coalesced(self, arrays: Sequence[Array], /) -> list[Array]:
        """`all_gather` for several contiguous arrays of 32 or 64 bits, none of them empty."""
        return [self.all_gather(array) for array in arrays]

    @abstractmethod
    def all_gather_integers(self, values: Sequence[int], /) -> list[list[int]]:
        """Every rank's, which are equally many. If the framework can, no device takes part."""

    @abstractmethod
    def all_gather_objects(self, value: Result, /) -> list[Result]: ...

    @abstractmethod
    def reduce_scatter(self, array: Array, rows: Partition, /) -> Array:
        """This rank's rows of the sum of all ranks' arrays. It may overwrite `array`."""

    def run_on_all_ranks(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If the work fails anywhere, the same error is raised everywhere."""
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
        """Like `run_on_all_ranks`, but the result is this rank's alone, and is not sent."""
        results: list[Result] = []
        self.run_on_all_ranks(lambda: results.append(work()))
        return results[0]

    def run_on_rank0(self, work: Callable[[], Result]) -> Result:
        """Like `run_on_all_ranks`, but rank 0 alone does the work, and all get its result."""
        results: list[Any] = self.run_on_all_ranks(lambda: work() if self.rank == 0 else None)
        first: Result = results[0]
        return first

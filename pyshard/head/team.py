"""Work that fails on all ranks or on none, in any framework's process group."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pyshard.errors import PyshardError
from pyshard.head.passes import Array
from pyshard.partition import Partition

Result = TypeVar("Result")


class Team(ABC):
    """The ranks that share a head. Every method is a collective call."""

    rank: int
    size: int

    @property
    def is_alone(self) -> bool:
        return self.size == 1

    @abstractmethod
    def gather(self, array: Array, /) -> Array:
        """Every rank's array, along a new first axis."""

    def gather_each(self, arrays: Sequence[Array], /) -> list[Array]:
        """`gather` for several contiguous arrays of 32 or 64 bits, none of them empty."""
        return [self.gather(array) for array in arrays]

    @abstractmethod
    def gather_integers(self, values: Sequence[int], /) -> list[list[int]]:
        """Every rank's, which are equally many. If the framework can, no device takes part."""

    @abstractmethod
    def gather_objects(self, value: Result, /) -> list[Result]: ...

    @abstractmethod
    def sum_own_rows(self, array: Array, rows: Partition, /) -> Array:
        """This rank's rows of the sum of all ranks' arrays. It may overwrite `array`."""

    def together(self, work: Callable[[], Result]) -> list[Result]:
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
        outcomes: list[Any] = self.gather_objects((result, failure))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                kind, message = failure
                raise kind(f"On rank {rank}: {message}") from cause
        return [result for result, _ in outcomes]

    def each(self, work: Callable[[], Result]) -> Result:
        """Like `together`, but the result is this rank's alone, and is not sent."""
        results: list[Result] = []
        self.together(lambda: results.append(work()))
        return results[0]

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Like `together`, but rank 0 alone does the work, and all get its result."""
        results: list[Any] = self.together(lambda: work() if self.rank == 0 else None)
        first: Result = results[0]
        return first

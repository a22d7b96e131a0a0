"""A process group, or the lack of one, with calls that fail on all ranks or on none."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from pyshard.errors import ArgumentError, PyshardError, UnavailableError

Result = TypeVar("Result")


def _newest(*names: str) -> Any:
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    group: Any = None

    @staticmethod
    def of(group: Any = None) -> "Ranks":
        if dist.is_available() and dist.is_initialized():
            if (rank := dist.get_rank(group)) < 0:
                raise ArgumentError("This process is not a member of the group that it passed.")
            return Ranks(rank, dist.get_world_size(group), group)
        if os.environ.get("WORLD_SIZE", "1").strip() not in ("", "0", "1"):
            raise UnavailableError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group, so each "
                "process would train alone. Call torch.distributed.init_process_group first."
            )
        return Ranks(0, 1)

    def __deepcopy__(self, memo: Any) -> "Ranks":
        return self

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        if self.size == 1:
            return tensor[None]
        out = tensor.new_empty(self.size, *tensor.shape)
        gather = _newest("all_gather_single", "all_gather_into_tensor")
        gather(out.view(-1), tensor.reshape(-1), group=self.group)
        return out

    def scatter_sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks of their `tensor[rank]`."""
        out = tensor.new_empty(tensor.shape[1:])
        scatter = _newest("reduce_scatter_single", "reduce_scatter_tensor")
        scatter(out.view(-1), tensor.view(-1), group=self.group)
        return out

    def share_flag(self, flag: Tensor) -> None:
        """Set a float that is 0 or 1 to 1 on every rank if it is on any."""
        if self.size > 1:
            dist.all_reduce(flag, dist.ReduceOp.MAX, self.group)

    def gather_objects(self, value: Result) -> list[Result]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If the work fails anywhere, the same error is raised everywhere."""
        if self.size == 1:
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
                raise failure[0](f"On rank {rank}: {failure[1]}") from cause
        return [result for result, _ in outcomes]

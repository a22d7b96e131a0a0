"""Collective calls over one of Paddle's process groups, or in a single process."""

from collections.abc import Sequence
from typing import Any, TypeVar

import paddle
import paddle.distributed as dist
from paddle import Tensor

from pyshard.communicator import Communicator
from pyshard.errors import ArgumentError, UnavailableError
from pyshard.partition import Partition

Result = TypeVar("Result")


class PaddleCommunicator(Communicator):
    @staticmethod
    def from_group(group: Any = None) -> "PaddleCommunicator":
        if group is not None:
            # In a group of one, Paddle denies that even its member is one, and gives it rank -1.
            if dist.get_rank() not in getattr(group, "ranks", ()):
                raise ArgumentError(
                    "group must be from paddle.distributed.new_group, with this process in it."
                )
            return PaddleCommunicator(max(group.rank, 0), len(group.ranks), group)
        size = dist.get_world_size()
        if size > 1 and not dist.is_initialized():
            raise UnavailableError(
                f"This is one of {size} processes, but there is no process group, so each would "
                "train alone. Call paddle.distributed.init_parallel_env first."
            )
        return PaddleCommunicator(dist.get_rank() if size > 1 else 0, size)

    def require_current(self, name: str = "head") -> None:
        """Raise if this was made for another default process group than the present one."""
        if self.group is None and (now := PaddleCommunicator.from_group()) != self:
            raise ArgumentError(
                f"The {name} was built for rank {self.rank} of {self.world_size}, but this is "
                f"rank {now.rank} of {now.world_size}. Build it after "
                "paddle.distributed.init_parallel_env."
            )

    def all_gather(self, tensor: Tensor) -> Tensor:
        if self.is_alone:
            return tensor[None]
        out = paddle.empty([self.world_size * tensor.size], tensor.dtype)
        dist.stream.all_gather(out, tensor.flatten().contiguous(), group=self.group)
        return out.reshape([self.world_size, *tensor.shape])

    def all_gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        if self.is_alone:
            return [list(values)]
        rows: list[list[int]] = self.all_gather(paddle.to_tensor(list(values), "int64")).tolist()
        return rows

    def all_gather_objects(self, value: Result) -> list[Result]:
        if self.is_alone:
            return [value]
        values: list[Result] = []
        dist.all_gather_object(values, value, group=self.group)
        return values

    def reduce_scatter(self, tensor: Tensor, rows: Partition) -> Tensor:
        # Over gloo, Paddle has no reduce_scatter.
        dist.all_reduce(tensor, group=self.group)
        own = rows.range(self.rank)
        return tensor[own.start : own.stop]

"""What a head is in every framework: its arguments, its step, and the loss at the end of it."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from pyshard.errors import ArgumentTypeError, integer, number
from pyshard.head.backend import Backend
from pyshard.head.margins import Operators
from pyshard.head.passes import Array
from pyshard.head.shard import Shard
from pyshard.head.softmax import Allocator, Step
from pyshard.head.team import Team
from pyshard.partition import Partition
from pyshard.resharding.dtypes import dtype_name

CENTRE_DTYPES = ("float32", "bfloat16", "float64")


def real_dtype(weight: Array) -> str:
    """Of the arithmetic on these centres, outside the products."""
    return "float64" if dtype_name(weight.dtype) == "float64" else "float32"


class HeadLayer(ABC):
    """Each framework mixes this into its own kind of module."""

    # Where the framework's public names are.
    _package: ClassVar[str]
    _margin_type: ClassVar[type]
    _operators: ClassVar[Operators]

    weight: Array
    margin: Any

    def _set_up(
        self,
        embedding_size: int,
        num_classes: int,
        *,
        margin: Any,
        sample_rate: float,
        seed: int,
        logit_budget: int,
        ranks: Team,
    ) -> None:
        self.embedding_size = integer(embedding_size, "embedding_size", 1)
        self.num_classes = integer(num_classes, "num_classes", 1)
        self.sample_rate = number(sample_rate, "sample_rate", 0, 1)
        self.logit_budget = integer(logit_budget, "logit_budget", 0)
        if margin is not None and not isinstance(margin, self._margin_type):
            raise ArgumentTypeError(
                f"margin must be a {self._package}.Margin, got {type(margin).__name__}."
            )
        partition = Partition.balanced(num_classes, ranks.size)
        self._shard: Shard[Any] = Shard(partition, ranks, integer(seed, "seed"))

    @property
    def partition(self) -> Partition:
        return self._shard.partition

    @property
    def rank(self) -> int:
        """`weight` holds the classes `partition.range(rank)`."""
        return int(self._shard.ranks.rank)

    @abstractmethod
    def _mark(self) -> None:
        """Tell `weight` which shard it is."""

    @abstractmethod
    def _allocators(self, backend: Any) -> tuple[Allocator, Allocator]:
        """For the logits, and for the sampled rows."""

    def _step(self, backend: Backend, narrow: str, *, has_backward: bool) -> Step:
        allocate_logits, allocate_rows = self._allocators(backend)
        return Step(
            backend=backend,
            shard=self._shard,
            scale=self.margin.scale,
            filter_threshold=self.margin.filter_threshold,
            real=real_dtype(self.weight),
            narrow=narrow,
            logit_budget=self.logit_budget if has_backward else 0,
            allocate_logits=allocate_logits,
            allocate_rows=allocate_rows,
        )

    def _mean_loss(self, others: Array, cosines: Array, targets: Array) -> Array:
        """From the results of `softmax.forward`, and the cosines with the margin applied."""
        if self.margin.straight_through:
            targets = cosines + (targets - cosines).detach()
        excess = self._operators.subtract(others, targets, self.margin.scale)
        losses = self._operators.softplus(excess)
        return losses.mean() if len(losses) else losses.sum()

    def extra_repr(self) -> str:
        shard = f"rank {self.rank} of {self.partition.world_size}"
        return f"{self.embedding_size}, {self.num_classes}, sample_rate={self.sample_rate}, {shard}"


# What saving and loading need of a head. As its methods, these would be public.


def own_shard(head: HeadLayer) -> Shard[Any]:
    return head._shard  # noqa: SLF001


def reseed(head: HeadLayer, seed: int) -> None:
    """Take samples as a head with that seed does."""
    head._shard = replace(own_shard(head), seed=seed)  # noqa: SLF001
    head._mark()  # noqa: SLF001

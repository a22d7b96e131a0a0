"""What a head is in every framework: its arguments, its step, and the loss at the end of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from pyshard.errors import ArgumentError, ArgumentTypeError, integer, number
from pyshard.head import search
from pyshard.head.backend import Backend
from pyshard.head.batch import Gatherer, Request
from pyshard.head.loss import Loss
from pyshard.head.margins import Operators
from pyshard.head.passes import Array
from pyshard.head.search import Nearest
from pyshard.head.shard import Shard
from pyshard.head.softmax import Allocator, Step
from pyshard.head.team import Team
from pyshard.partition import Partition
from pyshard.resharding.dtypes import dtype_name

CENTRE_DTYPES = ("float32", "bfloat16", "float64")


def real_dtype(weight: Array) -> str:
    """Of the arithmetic on these centres, outside the products."""
    return "float64" if dtype_name(weight.dtype) == "float64" else "float32"


def _require_no_filter(label_smoothing: float, margin: Any) -> None:
    if label_smoothing and margin.filter_threshold:
        raise ArgumentError(
            "label_smoothing and the margin's filter_threshold cannot be used together. Set one of "
            "them to 0."
        )


class HeadLayer(ABC):
    """Each framework mixes this into its own kind of module."""

    # Where the framework's public names are.
    _package: ClassVar[str]
    _margin_type: ClassVar[type]
    _operators: ClassVar[Operators]

    _gather: Gatherer
    weight: Array
    margin: Any
    # Heads that were pickled by older releases lack these.
    label_smoothing: float = 0.0
    ignore_index: int | None = None

    def _set_up(
        self,
        embedding_size: int,
        num_classes: int,
        *,
        margin: Any,
        sample_rate: float,
        seed: int,
        logit_budget: int,
        label_smoothing: float,
        ignore_index: int | None,
        ranks: Team,
    ) -> None:
        self.embedding_size = integer(embedding_size, "embedding_size", 1)
        self.num_classes = integer(num_classes, "num_classes", 1)
        self.sample_rate = number(sample_rate, "sample_rate", 0, 1)
        self.logit_budget = integer(logit_budget, "logit_budget", 0)
        self.label_smoothing = number(label_smoothing, "label_smoothing", 0, 1)
        if ignore_index is not None:
            self.ignore_index = integer(ignore_index, "ignore_index")
        if margin is not None and not isinstance(margin, self._margin_type):
            raise ArgumentTypeError(
                f"margin must be a {self._package}.Margin, got {type(margin).__name__}."
            )
        if margin is not None:
            _require_no_filter(self.label_smoothing, margin)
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

    def _request(self, embeddings: Any, labels: Any, weights: Any, details: bool) -> Request:
        return Request(
            embeddings=embeddings,
            labels=labels,
            weights=weights,
            details=details,
            ignore_index=self.ignore_index,
            purpose=f" with label_smoothing {self.label_smoothing}" if self.label_smoothing else "",
            check=lambda: _require_no_filter(self.label_smoothing, self.margin),
        )

    def _step(
        self, backend: Backend, narrow: str, *, has_backward: bool, predicts: bool = False
    ) -> Step:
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
            predicts=predicts,
            smooths=bool(self.label_smoothing),
        )

    def _loss_function(self, backend: Backend, apply_margin: Callable[..., Array]) -> Loss:
        return Loss(
            backend=backend,
            operators=self._operators,
            margin=self.margin,
            apply_margin=apply_margin,
            label_smoothing=self.label_smoothing,
        )

    def _topk(
        self, embeddings: Any, k: Any, shard: Shard[Any], backend: Backend, narrow: str
    ) -> Nearest:
        def check() -> None:
            if integer(k, "k", 1) > self.num_classes:
                raise ArgumentError(f"k must be at most the {self.num_classes} classes, got {k}.")

        # The gatherer refuses what has no rows, on all ranks.
        size = embeddings.shape[0] if getattr(embeddings, "shape", None) else 0
        request = Request(
            embeddings=embeddings,
            labels=backend.zeros([size], "int64"),
            ignore_index=0,
            purpose=f" for topk with k {k}",
            check=check,
        )
        weight = self.weight.detach().contiguous()
        batch = self._gather(request, weight, shard, None, backend)
        return search.topk(self._step(backend, narrow, has_backward=False), batch, weight, int(k))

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

"""The part of `PartialFC` that torch and Paddle share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from typing_extensions import Self

from pyshard import old_pickles
from pyshard.communicator import Communicator
from pyshard.errors import ArgumentError, ArgumentTypeError, WeightsError, integer, number
from pyshard.head import keys, sampling, topk
from pyshard.head.backend import Backend, BufferPools
from pyshard.head.batch import GlobalBatch, LocalBatch, gather_batch
from pyshard.head.forward import StepConfig, Tiling
from pyshard.head.hard_negatives import HardNegativeMargin, require_none_inside
from pyshard.head.ops import Array, accumulate_dtype_of
from pyshard.head.shard import Shard
from pyshard.head.sub_centres import dominant_centres
from pyshard.head.tiles import MAX_SUB_CENTRES
from pyshard.head.topk import TopK
from pyshard.partition import Partition

CENTRE_DTYPES = ("float32", "bfloat16", "float64")


def _require_compatible(margin: Any, label_smoothing: float, sub_centres: int) -> None:
    """Refuse settings that cannot work together. None stands for the default margin."""
    filters = margin is not None and margin.filter_threshold
    weighs_negatives = isinstance(margin, HardNegativeMargin)
    if filters and weighs_negatives:
        raise ArgumentError(
            f"{type(margin).__name__} raises the high negative cosines, and filter_threshold would "
            "remove them. Set filter_threshold to 0."
        )
    if not label_smoothing:
        return
    # Smoothing takes the mean of all logits from the sum of the centres, so they must be linear.
    if filters:
        other = "the margin's filter_threshold"
    elif weighs_negatives:
        other = type(margin).__name__
    elif sub_centres > 1:
        other = "sub_centres"
    else:
        return
    raise ArgumentError(
        f"label_smoothing and {other} cannot be used together. Set label_smoothing to 0."
    )


class BaseHead(ABC):
    """A head's settings and the plan of its step. Each framework mixes this into its module."""

    # The package of the framework's public names, for error messages.
    _package: ClassVar[str]
    _margin_type: ClassVar[type]
    _tensor_type: ClassVar[type[Any]]
    _communicator_type: ClassVar[type[Communicator]]

    weight: Array
    margin: Any
    training: bool
    train: Any
    register_buffer: Any
    # Heads that were pickled by older releases lack these.
    label_smoothing: float = 0.0
    ignore_index: int | None = None
    sub_centres: int = 1
    # The state dict's entries that are declared to be per class, and to be shared.
    _class_buffers: tuple[str, ...] = ()
    _shared: tuple[str, ...] = ()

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
        sub_centres: int,
        comm: Communicator,
    ) -> None:
        """Check and store the constructor's arguments, and split the classes over the ranks."""
        self.embedding_size = integer(embedding_size, "embedding_size", 1)
        self.num_classes = integer(num_classes, "num_classes", 1)
        self.sample_rate = number(sample_rate, "sample_rate", 0, 1)
        self.logit_budget = integer(logit_budget, "logit_budget", 0)
        self.label_smoothing = number(label_smoothing, "label_smoothing", 0, 1)
        if ignore_index is not None:
            self.ignore_index = integer(ignore_index, "ignore_index")
        self.sub_centres = integer(sub_centres, "sub_centres", 1)
        if self.sub_centres > MAX_SUB_CENTRES:
            raise ArgumentError(
                f"sub_centres must be at most {MAX_SUB_CENTRES}, got {sub_centres}."
            )
        if margin is not None and not isinstance(margin, self._margin_type):
            raise ArgumentTypeError(
                f"margin must be a {self._package}.Margin, got {type(margin).__name__}."
            )
        if margin is not None:
            require_none_inside(margin)
        _require_compatible(margin, self.label_smoothing, self.sub_centres)
        partition = Partition.balanced(num_classes, comm.world_size)
        if (bits := integer(seed, "seed").bit_length()) > keys.MAX_SEED_BITS:
            raise ArgumentError(f"seed must have at most {keys.MAX_SEED_BITS} bits, got {bits}.")
        self._shard: Shard[Any] = Shard(partition, comm, integer(seed, "seed"))
        self._pools = BufferPools.new()

    def __getstate__(self) -> dict[str, Any]:
        """Leave our private classes out, so that a pickle outlives their names."""
        module: Any = super()
        state: dict[str, Any] = dict(module.__getstate__())
        shard = self._shard
        del state["_pools"]
        return state | {"_shard": (shard.partition.sizes, shard.comm.to_pickle(), shard.seed)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_pickles.upgrade_head(state)
        sizes, comm, seed = state["_shard"]
        shard = Shard(Partition(sizes), self._communicator_type.from_pickle(comm), seed)
        super().__setstate__(state | {"_shard": shard, "_pools": BufferPools.new()})  # type: ignore[misc]

    @property
    def partition(self) -> Partition:
        """How the classes are split over the ranks."""
        return self._shard.partition

    @property
    def rank(self) -> int:
        """This process's rank in the head's group. It holds `partition.range(rank)`."""
        return int(self._shard.comm.rank)

    @property
    def _weight_shape(self) -> tuple[int, int]:
        return len(self._shard.classes), self.sub_centres * self.embedding_size

    def register_class_buffer(self, name: str, tensor: Array) -> None:
        """Add a buffer with a row for each of this rank's classes.

        The buffer is saved, resharded and remapped with the centres, and DDP leaves it alone.

        Args:
            name: The buffer's attribute name, and its key in the state dict.
            tensor: The first values, with as many rows as `weight` and no gradient.
        """
        rows = len(self._shard.classes)
        if not isinstance(tensor, self._tensor_type):
            raise ArgumentTypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
        if tuple(tensor.shape[:1]) != (rows,) or 0 in tensor.shape[1:]:
            raise ArgumentError(
                f"{name} must have a row for each of this rank's {rows} classes, but has shape "
                f"{tuple(tensor.shape)}."
            )
        if getattr(tensor, "requires_grad", False):
            raise ArgumentError(
                f"{name} has a gradient, and of a head's per-class tensors only the centres can be "
                "trained. Keep it in another module, with a row for each of all the classes."
            )
        self.register_buffer(name, tensor)
        self._class_buffers = (*self._class_buffers, name)

    def mark_shared(self, *names: str) -> None:
        """Declare that some entries are the same on all ranks, and not per class.

        Args:
            names: Keys of the state dict whose tensors are as long as `weight` only by chance.
        """
        self._shared = (*self._shared, *names)

    @abstractmethod
    def _mark(self) -> None:
        """Attach the shard to `weight`, where optimizers look for it."""

    @property
    def _is_sampled(self) -> bool:
        return self.training and self.sample_rate < 1

    def _check_settings(self) -> None:
        """Check the settings again, since a user may have assigned to them."""
        _require_compatible(self.margin, self.label_smoothing, self.sub_centres)
        if self.weight.shape[1] != self._weight_shape[1]:
            raise ArgumentError(
                f"A row of weight has {self.weight.shape[1]} numbers, but sub_centres * "
                f"embedding_size is {self._weight_shape[1]}. To drop sub-centres, call "
                "with_dominant_sub_centres."
            )

    def _local_batch(self, embeddings: Any, labels: Any, weights: Any, details: bool) -> LocalBatch:
        purpose = "that are sampled" if self._is_sampled else "that are not sampled"
        if self.label_smoothing:
            purpose += f", with label_smoothing {self.label_smoothing}"
        if self.ignore_index is not None:
            purpose += f", ignoring {self.ignore_index}"
        if isinstance(self.margin, HardNegativeMargin):  # It adds a collective call.
            purpose += f", with {type(self.margin).__name__}"
        return LocalBatch(
            embeddings=embeddings,
            labels=labels,
            embedding_size=self.embedding_size,
            weights=weights,
            details=details,
            ignore_index=self.ignore_index,
            purpose=purpose,
            check=self._check_settings,
        )

    def _tiling(
        self,
        batch: GlobalBatch,
        backend: Backend,
        compute_dtype: str,
        draws: Array,
        *,
        is_grad_enabled: bool,
    ) -> Tiling:
        """Sample this step's classes, and cut them into tiles."""
        step = self._step(
            backend,
            compute_dtype,
            needs_embedding_grad=is_grad_enabled and batch.needs_gradient,
            needs_centre_grad=is_grad_enabled and backend.requires_grad(self.weight),
            predicts=batch.wants_details,
        )
        self._shard.usage.is_used |= step.trains_centres
        sampled = sampling.SampledClasses()
        if self._is_sampled:
            sampled = sampling.sample_classes(
                self._shard,
                backend,
                rate=self.sample_rate,
                draws=draws,
                labels=batch.labels,
                ignore_index=self.ignore_index,
            )
        return Tiling(step, self.weight, sampled, batch.labels.shape[0])

    def _step(
        self,
        backend: Backend,
        compute_dtype: str,
        *,
        needs_embedding_grad: bool = False,
        needs_centre_grad: bool = False,
        predicts: bool = False,
    ) -> StepConfig:
        margin = self.margin
        return StepConfig(
            backend=backend,
            shard=self._shard,
            sub_centres=self.sub_centres,
            scale=margin.scale,
            filter_threshold=margin.filter_threshold,
            straight_through=bool(margin.straight_through),
            label_smoothing=self.label_smoothing,
            ignore_index=self.ignore_index,
            accumulate_dtype=accumulate_dtype_of(self.weight),
            compute_dtype=compute_dtype,
            has_backward=needs_embedding_grad or needs_centre_grad,
            trains_centres=needs_centre_grad,
            logit_budget=self.logit_budget,
            pools=self._pools,
            predicts=predicts,
        )

    def _topk(
        self, embeddings: Any, k: Any, shard: Shard[Any], backend: Backend, compute_dtype: str
    ) -> TopK:
        def check() -> None:
            self._check_settings()
            if integer(k, "k", 1) > self.num_classes:
                raise ArgumentError(f"k must be at most the {self.num_classes} classes, got {k}.")

        # `gather_batch` refuses a value with no rows, on all ranks.
        size = embeddings.shape[0] if getattr(embeddings, "shape", None) else 0
        local = LocalBatch(
            embeddings=embeddings,
            labels=backend.zeros([size], "int64"),
            embedding_size=self.embedding_size,
            ignore_index=0,
            purpose=f"for topk with k {k}",
            check=check,
        )
        weight = self.weight.detach().contiguous()
        batch = gather_batch(local, weight, shard, backend)
        return topk.topk(self._step(backend, compute_dtype), batch, weight, int(k))

    def _dominant_centres(
        self, batches: Iterable[Any], shard: Shard[Any], backend: Backend
    ) -> Array:
        weight = self.weight.detach().contiguous()

        def gather(embeddings: Any, labels: Any) -> GlobalBatch:
            local = self._local_batch(embeddings, labels, weights=None, details=False)
            return gather_batch(local, weight, shard, backend)

        step = self._step(backend, accumulate_dtype_of(weight))
        return dominant_centres(step, weight, batches, gather)

    def _copy_with_centres(self, weight: Array) -> Self:
        """Copy all of the head but its weight, for which the copy has one centre a class."""
        head = copy.deepcopy(self, {id(self.weight): weight})
        head.sub_centres = 1
        head.train()
        self._shard.usage.successor = own_shard(head).usage
        return head

    def _require_same_sub_centres(self, stored: int) -> None:
        if stored != self.sub_centres:
            raise WeightsError(
                f"The state dict has sub_centres={stored}, but the head has "
                f"sub_centres={self.sub_centres}. Build the head as it was saved. Its "
                "with_dominant_sub_centres method gives a head with one centre for each class."
            )

    def extra_repr(self) -> str:
        parts = [f"{self.embedding_size}, {self.num_classes}, sample_rate={self.sample_rate}"]
        if self.sub_centres > 1:
            parts.append(f"sub_centres={self.sub_centres}")
        return ", ".join([*parts, f"rank {self.rank} of {self.partition.world_size}"])


# Accessors for saving and loading. As methods of the head, they would be public.


def own_shard(head: BaseHead) -> Shard[Any]:
    return head._shard  # noqa: SLF001


def class_buffers(head: BaseHead) -> tuple[str, ...]:
    return head._class_buffers  # noqa: SLF001


def shared_entries(head: BaseHead) -> tuple[str, ...]:
    return head._shared  # noqa: SLF001


def reseed(head: BaseHead, seed: int) -> None:
    """Make the head sample its classes as a head built with `seed` does."""
    if seed != own_shard(head).seed:
        head._shard = replace(own_shard(head), seed=seed)  # noqa: SLF001
    head._mark()  # noqa: SLF001

"""From each rank's batch to the global one and its sample: one collective, and one wait."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ArgumentError, ArgumentTypeError, PyshardError
from pyshard.head import packets, sampling
from pyshard.head.backend import Backend
from pyshard.head.keys import key
from pyshard.head.packets import HEADER_LENGTH, Header
from pyshard.head.passes import Array
from pyshard.head.shard import Shard
from pyshard.head.team import Team
from pyshard.partition import Partition
from pyshard.resharding.dtypes import dtype_name

# Up to here, a float has every whole number.
_EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}


@dataclass(frozen=True, kw_only=True)
class Request:
    """One rank's call. The arguments are as the user gave them, and not yet checked."""

    embeddings: Any
    labels: Any
    weights: Any = None
    details: bool = False
    ignore_index: int | None = None
    # What else all ranks must agree on, in words.
    purpose: str = ""
    # Raises if another argument is wrong.
    check: Callable[[], object] = bool


@dataclass(frozen=True, kw_only=True)
class GlobalBatch:
    ranks: Team
    samples: Partition
    embeddings: Array
    labels: Array
    needs_gradient: bool
    # This rank's sampled classes, counted from its first. None is all.
    index: Array | None
    # None if no rank has any.
    weights: Array | None
    # On the host. None unless a sample is ignored.
    is_counted: NDArray[np.bool_] | None
    wants_details: bool

    @property
    def own(self) -> slice:
        rows = self.samples.range(self.ranks.rank)
        return slice(rows.start, rows.stop)

    def return_gradient(self, gradient: Array) -> Array:
        """From this rank's share of every sample's gradient to the whole of its own samples'."""
        if self.ranks.size == 1 or not any(self.samples.sizes):
            return gradient
        return self.ranks.sum_own_rows(gradient, self.samples)


@dataclass(frozen=True)
class Exchanged:
    """Every rank's batch, along a first axis, cut or padded to one length."""

    headers: Array | None  # None where there is only our own.
    labels: Array
    embeddings: Array


@dataclass(frozen=True)
class _Report:
    """What the host must know before it can go on."""

    headers: list[Header]
    labels: NDArray[np.int64]
    sampled: int


def holds_every_label(dtype: Any, num_classes: int) -> bool:
    """For a dtype of floats, which skips whole numbers beyond some size."""
    return num_classes - 1 <= _EXACT_UP_TO.get(dtype_name(dtype), 0)


def _is_float(tensor: Array) -> bool:
    return dtype_name(tensor.dtype).startswith(("float", "bfloat"))


class Gatherer(ABC):
    """A framework's subclass moves the arrays."""

    tensor_type: ClassVar[type[Any]]

    def __init__(self) -> None:
        self._capacity = 0

    @abstractmethod
    def _device(self, tensor: Array) -> Any: ...

    @abstractmethod
    def _needs_gradient(self, embeddings: Array) -> bool: ...

    @abstractmethod
    def _converted(self, embeddings: Array, labels: Array, weight: Array) -> tuple[Array, Array]:
        """Real embeddings with no gradient, and a vector of int64, both on the weight's device."""

    @abstractmethod
    def _replaced(self, labels: Array, old: int, new: int) -> Array: ...

    @abstractmethod
    def _exchange(self, header: Header, labels: Array, embeddings: Array, ranks: Any) -> Exchanged:
        """Packets of `_capacity` rows, between several ranks."""

    @abstractmethod
    def _joined(self, parts: list[Array]) -> Array:
        """Along the first axis."""

    @abstractmethod
    def _on_host(self, numbers: Array) -> NDArray[np.int64]: ...

    def __call__(
        self,
        request: Request,
        weight: Array,
        shard: Shard[Any],
        draw: sampling.Draw | None,
        backend: Backend,
        *,
        unverified: int = 0,
    ) -> GlobalBatch:
        """A collective call. One rank's wrong batch raises the same error on all."""
        ranks, num_classes = shard.ranks, shard.partition.num_classes
        use = "unsampled" if draw is None else "sampled"
        settings = (
            f"{num_classes} x {weight.shape[1]} {use} {weight.dtype} centres{request.purpose}"
        )
        fingerprint = key(settings) >> 1
        try:
            self._check(request, weight, num_classes)
            header = Header(
                size=request.embeddings.shape[0],
                needs_gradient=int(self._needs_gradient(request.embeddings)),
                fingerprint=fingerprint,
                unverified=unverified,
                has_weights=int(request.weights is not None),
                wants_details=int(bool(request.details)),
            )
            own = request.embeddings, request.labels
        except PyshardError:
            if ranks.size == 1:
                raise
            header = Header(packets.REFUSED, 0, fingerprint, unverified)
            own = backend.empty([0, weight.shape[1]], "float32"), backend.empty([0], "int64")
        own_embeddings, own_labels = self._converted(*own, weight)
        if request.ignore_index is not None:
            own_labels = self._replaced(own_labels, request.ignore_index, packets.IGNORED)

        while True:
            if ranks.size == 1:
                exchanged = Exchanged(None, own_labels[None], own_embeddings[None])
            else:
                exchanged = self._exchange(header, own_labels, own_embeddings, ranks)
            marks = None
            if draw is not None:
                marks = sampling.mark_sample(draw, exchanged.labels.flatten(), shard, backend)
            report = self._report(header, exchanged, marks)
            sizes = [each.size for each in report.headers]
            if any(each.fingerprint != fingerprint for each in report.headers):
                kinds = " and ".join(dict.fromkeys(ranks.gather_objects(settings)))
                raise ArgumentError(f"Every rank's head must be the same, but they have {kinds}.")
            if packets.REFUSED in sizes:
                ranks.together(lambda: self._check(request, weight, num_classes))
            self._capacity = packets.next_capacity(self._capacity, sizes)
            if max(sizes) <= exchanged.labels.shape[1]:
                break

        packets.require_valid_labels(report.labels, sizes, num_classes)
        packets.warn_of_equal_shards(report.headers)
        is_counted = packets.without_padding(report.labels, sizes) != packets.IGNORED
        weights = None
        if any(each.has_weights for each in report.headers) and any(sizes):
            real = dtype_name(own_embeddings.dtype)
            weights = self._all_weights(request.weights, sizes, real, ranks, backend)
        return GlobalBatch(
            ranks=ranks,
            samples=Partition(sizes),
            embeddings=self._without_padding(exchanged.embeddings, sizes),
            labels=self._without_padding(exchanged.labels, sizes),
            needs_gradient=any(each.needs_gradient for each in report.headers),
            index=sampling.list_sample(marks, report.sampled, backend) if marks else None,
            weights=weights,
            is_counted=None if is_counted.all() else is_counted,
            wants_details=any(each.wants_details for each in report.headers),
        )

    def _all_weights(
        self, own: Array | None, sizes: list[int], real: str, ranks: Team, backend: Backend
    ) -> Array:
        """A collective call. Those of a rank that has none are 1."""
        padded = backend.zeros([max(sizes)], real)
        if size := sizes[ranks.rank]:
            padded[:size] = 1.0 if own is None else backend.cast(own.detach(), real).flatten()
        return self._without_padding(ranks.gather(padded), sizes)

    def _check(self, request: Request, weight: Array, num_classes: int) -> None:
        request.check()
        self._check_samples(request.embeddings, request.labels, weight, num_classes)
        if request.weights is not None:
            self._check_weights(request.weights, request.embeddings.shape[0])

    def _check_weights(self, weights: Any, size: int) -> None:
        if not isinstance(weights, self.tensor_type):
            raise ArgumentTypeError(f"weights must be a tensor, got {type(weights).__name__}.")
        if (shape := tuple(weights.shape)) not in ((size,), (size, 1)):
            raise ArgumentError(
                f"weights must have shape ({size},), one for each embedding, got {shape}. To weigh "
                "classes, pass class_weights[labels]."
            )
        if self._needs_gradient(weights):
            raise ArgumentError("weights get no gradient from the head. Pass weights.detach().")

    def _check_samples(self, embeddings: Any, labels: Any, weight: Array, num_classes: int) -> None:
        for name, tensor in (("embeddings", embeddings), ("labels", labels)):
            if not isinstance(tensor, self.tensor_type):
                raise ArgumentTypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
        if embeddings.ndim != 2 or embeddings.shape[1] != weight.shape[1]:
            raise ArgumentError(
                f"embeddings must have shape (batch, {weight.shape[1]}), the head's embedding "
                f"size, got {tuple(embeddings.shape)}."
            )
        if not _is_float(embeddings):
            raise ArgumentTypeError(f"embeddings must be floats, got {embeddings.dtype}.")
        if (device := self._device(embeddings)) != (own_device := self._device(weight)):
            raise ArgumentError(f"embeddings are on {device}, but the head is on {own_device}.")
        size, shape = embeddings.shape[0], tuple(labels.shape)
        if 0 not in shape and not dtype_name(labels.dtype).startswith(("int", "uint")):
            problem = f"labels must be integers, got {labels.dtype}"
            if _is_float(labels) and not holds_every_label(labels.dtype, num_classes):
                raise ArgumentTypeError(
                    f"{problem}, which cannot tell {num_classes} classes apart. They may have been "
                    "rounded already, so keep them as int64 from the dataset on."
                )
            raise ArgumentTypeError(f"{problem}.")
        if shape not in ((size,), (size, 1)):
            raise ArgumentError(
                f"labels must have shape ({size},), one for each embedding, got {shape}."
            )

    def _report(self, own: Header, exchanged: Exchanged, marks: sampling.Marks | None) -> _Report:
        """The step's one wait for the device."""
        parts = [exchanged.labels.flatten()]
        if exchanged.headers is not None:
            parts.append(exchanged.headers.flatten())
        if marks is not None:
            parts.append(marks.counts)
        numbers = self._on_host(self._joined(parts))

        labels, rest = numbers[: len(parts[0])], numbers[len(parts[0]) :]
        headers = [own]
        if exchanged.headers is not None:
            rows, rest = rest[: len(parts[1])], rest[len(parts[1]) :]
            headers = [Header(*row) for row in rows.reshape(-1, HEADER_LENGTH).tolist()]
        return _Report(headers, labels.reshape(exchanged.labels.shape), sampled=int(rest.sum()))

    def _without_padding(self, padded: Array, sizes: list[int]) -> Array:
        if min(sizes) == padded.shape[1]:
            return padded.flatten(0, 1).contiguous()
        return self._joined([padded[rank, :size] for rank, size in enumerate(sizes)]).contiguous()

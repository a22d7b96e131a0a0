"""Checks each rank's batch and gathers the global batch, without waiting for the device.

The hosts first exchange what they know already: the sizes, and whether any rank's input is wrong.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pyshard.communicator import Communicator
from pyshard.errors import ArgumentError, ArgumentTypeError, PyshardError, WeightsError
from pyshard.head.backend import Backend, FaultFlag, wrong_label
from pyshard.head.keys import key
from pyshard.head.ops import Array, accumulate_dtype_of
from pyshard.head.shard import Shard
from pyshard.partition import Partition
from pyshard.resharding.dtypes import dtype_name

# The largest whole number up to which each float dtype is exact.
_EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}


@dataclass(slots=True, kw_only=True)
class LocalBatch:
    """The arguments of one rank's call, as the user gave them and not yet checked."""

    embeddings: Any
    labels: Any
    embedding_size: int
    weights: Any = None
    details: bool = False
    ignore_index: int | None = None
    # A description of the other settings on which all ranks must agree.
    purpose: str
    # Raises if another argument is wrong.
    check: Callable[[], object]


@dataclass(slots=True, kw_only=True)
class GlobalBatch:
    """All ranks' samples, in rank order."""

    comm: Communicator
    # The number of samples from each rank.
    sizes: list[int]
    embeddings: Array
    labels: Array
    # None if no rank has any.
    weights: Array | None
    needs_gradient: bool
    wants_details: bool

    @property
    def local_rows(self) -> slice:
        start = sum(self.sizes[: self.comm.rank])
        return slice(start, start + self.sizes[self.comm.rank])

    def return_gradient(self, gradient: Array) -> Array:
        """Sum the ranks' shares of the embeddings' gradient, and return this rank's rows."""
        if self.comm.world_size == 1 or not any(self.sizes):
            return gradient
        return self.comm.reduce_scatter(gradient, Partition(self.sizes))


class BatchHeader(NamedTuple):
    """What each host tells the others before the batch is gathered."""

    fingerprint: int  # A hash of the settings that all ranks must share.
    # A hash of the centres if they were just loaded from a state dict, or else 0.
    unverified: int
    has_seen_fault: int
    is_refused: int = 0
    size: int = 0
    needs_gradient: int = 0
    # If any rank has weights or wants details, all take part.
    has_weights: int = 0
    wants_details: int = 0


def holds_every_label(dtype: Any, num_classes: int) -> bool:
    """Whether a float dtype represents every label exactly."""
    return num_classes - 1 <= _EXACT_UP_TO.get(dtype_name(dtype), 0)


@lru_cache
def _is_of_kind(dtype: Any, *prefixes: str) -> bool:
    return dtype_name(dtype).startswith(prefixes)


@lru_cache
def _fingerprint(settings: str) -> int:
    return key(settings) >> 1


def _require_in_range(labels: NDArray[Any], ignore_index: int | None, num_classes: int) -> None:
    if labels.size and (labels.min() < 0 or labels.max() >= num_classes):
        for label in labels[(labels < 0) | (labels >= num_classes)].tolist():
            if label != ignore_index:
                raise wrong_label(label, num_classes, "the batch has")


def _require_distinct_shards(headers: Sequence[BatchHeader]) -> None:
    first_with: dict[int, int] = {}
    for rank, header in enumerate(headers):
        if header.unverified and first_with.setdefault(header.unverified, rank) != rank:
            raise WeightsError(
                f"Ranks {first_with[header.unverified]} and {rank} have loaded the same centres, "
                "though they hold different classes. If one rank's state dict was loaded on all, "
                "the other ranks' centres are lost. Save and load a state dict for each rank, or "
                "use pyshard.save_training_state and load_training_state. To start from new "
                "centres, call the head's reset_parameters."
            )


def _all_gather_rows(
    own: list[Array], sizes: list[int], comm: Communicator, backend: Backend
) -> list[Array]:
    """Concatenate each array over the ranks, whose sizes may differ. A collective call."""
    size, longest = sizes[comm.rank], max(sizes)
    if longest == 0:
        return own
    if size < longest:
        padded = [backend.zeros([longest, *x.shape[1:]], dtype_name(x.dtype)) for x in own]
        for array, rows in zip(padded, own, strict=True):
            if size:
                array[:size] = rows
        own = padded
    gathered = comm.all_gather_coalesced(own)
    if min(sizes) == longest:
        return [array.flatten(0, 1) for array in gathered]
    parts = [(rank, count) for rank, count in enumerate(sizes) if count]
    return [backend.concatenate([x[rank, :count] for rank, count in parts]) for x in gathered]


def gather_batch(
    local: LocalBatch,
    weight: Array,
    shard: Shard[Any],
    backend: Backend,
    *,
    faults: FaultFlag | None = None,
    unverified: int = 0,
) -> GlobalBatch:
    """Gather all ranks' samples. A collective call: one rank's wrong batch raises on all ranks."""
    comm, num_classes = shard.comm, shard.partition.num_classes
    headers = _exchange_headers(local, weight, shard, backend, faults, unverified)
    if faults is not None and any(each.has_seen_fault for each in headers):
        comm.run_on_all_ranks(lambda: faults.report(num_classes))

    sizes = [each.size for each in headers]
    accumulate_dtype = accumulate_dtype_of(weight)
    arrays = list(backend.as_inputs(local.embeddings, local.labels, accumulate_dtype))
    has_weights = any(each.has_weights for each in headers) and any(sizes)
    if has_weights:
        size = sizes[comm.rank]
        if local.weights is None or size == 0:
            arrays.append(backend.zeros([size], accumulate_dtype) + 1)
        else:
            weights = backend.cast(local.weights.detach(), accumulate_dtype).flatten().contiguous()
            if not backend.is_readable(local.weights):
                # The host cannot see a negative weight. It becomes NaN, which skips the step.
                weights = weights + 0 * weights.sqrt()
            arrays.append(weights)
    if comm.world_size > 1:
        arrays = _all_gather_rows(arrays, sizes, comm, backend)
    return GlobalBatch(
        comm=comm,
        sizes=sizes,
        embeddings=arrays[0],
        labels=arrays[1],
        weights=arrays[2] if has_weights else None,
        needs_gradient=any(each.needs_gradient for each in headers),
        wants_details=any(each.wants_details for each in headers),
    )


def _exchange_headers(
    local: LocalBatch,
    weight: Array,
    shard: Shard[Any],
    backend: Backend,
    faults: FaultFlag | None,
    unverified: int,
) -> list[BatchHeader]:
    """Check this rank's input, and return every rank's header. A collective call, hosts only."""
    comm, num_classes = shard.comm, shard.partition.num_classes
    row = f"{local.embedding_size}"
    if (sub_centres := weight.shape[1] // local.embedding_size) > 1:
        row = f"{sub_centres} x {row}"
    settings = f"{num_classes} x {row} {weight.dtype} centres {local.purpose}"
    known = _fingerprint(settings), unverified, int(faults is not None and faults.is_seen())
    try:
        _check(local, weight, num_classes, backend)
        own = BatchHeader(
            *known,
            size=local.embeddings.shape[0],
            needs_gradient=int(backend.requires_grad(local.embeddings)),
            has_weights=int(local.weights is not None),
            wants_details=int(bool(local.details)),
        )
    except PyshardError:
        if comm.world_size == 1:
            raise
        own = BatchHeader(*known, is_refused=1)
    if comm.world_size == 1:
        return [own]

    headers = [BatchHeader(*row) for row in comm.all_gather_integers(own)]
    if any(each.fingerprint != own.fingerprint for each in headers):
        kinds = " and ".join(dict.fromkeys(comm.all_gather_objects(settings)))
        raise ArgumentError(f"Every rank's head must be the same, but they have {kinds}.")
    if any(each.is_refused for each in headers):
        comm.run_on_all_ranks(lambda: _check(local, weight, num_classes, backend))
    _require_distinct_shards(headers)
    return headers


def _check(local: LocalBatch, weight: Array, num_classes: int, backend: Backend) -> None:
    local.check()
    _check_samples(local, weight, num_classes, backend)
    if local.weights is not None:
        _check_weights(local.weights, local.embeddings.shape[0], backend)
    # Labels that the host cannot read are checked on the device.
    if local.labels.shape[0] and backend.is_readable(local.labels):
        _require_in_range(backend.to_host(local.labels), local.ignore_index, num_classes)


def _check_weights(weights: Any, size: int, backend: Backend) -> None:
    if not isinstance(weights, backend.tensor_type):
        raise ArgumentTypeError(f"weights must be a tensor, got {type(weights).__name__}.")
    if (shape := tuple(weights.shape)) not in ((size,), (size, 1)):
        raise ArgumentError(
            f"weights must have shape ({size},), one for each embedding, got {shape}. To weigh "
            "classes, pass class_weights[labels]."
        )
    if backend.requires_grad(weights):
        raise ArgumentError("weights get no gradient from the head. Pass weights.detach().")
    if size and backend.is_readable(weights):
        values = backend.to_host(backend.cast(weights, "float32"))
        if (values < 0).any():
            raise ArgumentError(
                f"weights cannot be negative, but one is {values[values < 0][0]:g}."
            )


def _check_samples(local: LocalBatch, weight: Array, num_classes: int, backend: Backend) -> None:
    embeddings, labels = local.embeddings, local.labels
    for name, tensor in (("embeddings", embeddings), ("labels", labels)):
        if not isinstance(tensor, backend.tensor_type):
            raise ArgumentTypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    if embeddings.ndim != 2 or embeddings.shape[1] != local.embedding_size:
        raise ArgumentError(
            f"embeddings must have shape (batch, {local.embedding_size}), the head's embedding "
            f"size, got {tuple(embeddings.shape)}."
        )
    if not _is_of_kind(embeddings.dtype, "float", "bfloat"):
        raise ArgumentTypeError(f"embeddings must be floats, got {embeddings.dtype}.")
    if (device := backend.device_of(embeddings)) != (own_device := backend.device_of(weight)):
        raise ArgumentError(f"embeddings are on {device}, but the head is on {own_device}.")
    size, shape = embeddings.shape[0], tuple(labels.shape)
    if 0 not in shape and not _is_of_kind(labels.dtype, "int", "uint"):
        problem = f"labels must be integers, got {labels.dtype}"
        is_float = _is_of_kind(labels.dtype, "float", "bfloat")
        if is_float and not holds_every_label(labels.dtype, num_classes):
            raise ArgumentTypeError(
                f"{problem}, which cannot tell {num_classes} classes apart. They may have been "
                "rounded already, so keep them as int64 from the dataset on."
            )
        raise ArgumentTypeError(f"{problem}.")
    if shape not in ((size,), (size, 1)):
        raise ArgumentError(
            f"labels must have shape ({size},), one for each embedding, got {shape}."
        )

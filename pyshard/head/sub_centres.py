"""Finds each class's dominant sub-centre, by the votes of a pass over the data."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.communicator import Communicator
from pyshard.errors import ArgumentError, ArgumentTypeError, warn
from pyshard.head import forward, ops
from pyshard.head.backend import wrong_label
from pyshard.head.batch import GlobalBatch
from pyshard.head.forward import StepConfig
from pyshard.head.ops import Array
from pyshard.head.sampling import SampledClasses
from pyshard.resharding.dtypes import dtype_name

Pair = tuple[Any, Any]
# From this rank's embeddings and labels to all ranks'.
Gather = Callable[[Any, Any], GlobalBatch]

_END = object()


def _next_pair(batches: Iterator[Any]) -> Pair | None:
    item = next(batches, _END)
    if item is _END:
        return None
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ArgumentTypeError(
            f"batches must yield pairs of embeddings and labels, got {type(item).__name__}. For "
            "one batch, pass [(embeddings, labels)]."
        )
    return item[0], item[1]


def _in_step(batches: Iterable[Any], comm: Communicator, empty: Pair) -> Iterator[Pair]:
    """Yield this rank's batches, and then `empty` until every rank has run out."""
    iterator = comm.run_locally(lambda: iter(batches))
    while True:
        pair = comm.run_locally(lambda: _next_pair(iterator))
        if all(comm.all_gather_objects(pair is None)):
            return
        yield pair or empty


def _nearest_centres(step: StepConfig, weight: Array, batch: GlobalBatch) -> NDArray[Any]:
    """Return the nearest sub-centre of each sample whose class is this rank's."""
    backend, tiling = step.backend, forward.Tiling(step, weight, SampledClasses(), sum(batch.sizes))
    _, stats = forward.start(tiling, weight, batch.embeddings, batch.labels)
    slots, norms = backend.to_host(stats.slots), backend.to_host(stats.results[ops.NORM])
    if (slots == ops.WRONG_LABEL).any():
        label = backend.to_host(batch.labels)[slots == ops.WRONG_LABEL][0]
        raise wrong_label(label, step.shard.partition.num_classes, "a batch has")
    if not np.isfinite(norms[slots != ops.IGNORED]).all():
        raise ArgumentError("An embedding is not finite, and so cannot vote for a sub-centre.")
    nearest: NDArray[Any] = slots[slots >= 0]
    return nearest


def _report_silent_classes(step: StepConfig, votes: NDArray[Any]) -> None:
    shard = step.shard
    silent = np.flatnonzero(votes.sum(1) == 0) + shard.classes.start
    found = shard.comm.all_gather_objects((len(silent), silent[:1].tolist()))
    count, total = sum(count for count, _ in found), shard.partition.num_classes
    if count == total:
        raise ArgumentError("batches held no sample. A generator can be gone through only once.")
    if count:
        first = next(classes[0] for _, classes in found if classes)
        warn(
            f"batches held no sample of {count:,} of the {total:,} classes, such as class {first}. "
            "Each of those keeps its first sub-centre."
        )


def dominant_centres(
    step: StepConfig, weight: Array, batches: Iterable[Any], gather: Gather
) -> Array:
    """Return the sub-centre with the most votes of each of this rank's classes. Collective."""
    backend, classes, count = step.backend, weight.shape[0], step.sub_centres
    width = weight.shape[1] // count
    empty = backend.zeros([0, width], step.accumulate_dtype), backend.zeros([0], "int64")
    votes = np.zeros(classes * count, np.int64)
    for embeddings, labels in _in_step(batches, step.shard.comm, empty):
        batch = gather(embeddings, labels)
        if any(batch.sizes):
            np.add.at(votes, _nearest_centres(step, weight, batch), 1)
    by_class = votes.reshape(classes, count)
    _report_silent_classes(step, by_class)
    if classes == 0:
        return backend.cast(empty[0], dtype_name(weight.dtype))
    winners = np.arange(classes, dtype=np.int64) * count + by_class.argmax(1)
    return weight.reshape([-1, width])[backend.from_host(winners)]

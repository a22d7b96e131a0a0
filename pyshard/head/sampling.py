"""Draws the first centres and each step's sampled classes, alike on any device and world size."""

import math
from dataclasses import dataclass
from typing import Any

from pyshard.head import keys, ops, tiles
from pyshard.head.backend import Backend
from pyshard.head.ops import Array
from pyshard.head.shard import Shard

_INITIAL_DEVIATION = 0.01


def init_centres(weight: Array, shard: Shard[Any], backend: Backend) -> None:
    backend.run(
        ops.InitCentres(
            out=weight,
            first_class=shard.classes.start,
            key=keys.key("centres", shard.seed),
            deviation=_INITIAL_DEVIATION,
        )
    )


@dataclass(slots=True)
class SampledClasses:
    """The classes that a step uses, counted from this rank's first. No `index` means all."""

    index: Array | None = None
    # One int64: the number of classes, if `index` may end in padding.
    count: Array | None = None


def capacity(num_classes: int, rate: float, batch_size: int) -> int:
    """Return how many slots hold the labels and the drawn classes in all but 1 of 10**15 steps."""
    mean = num_classes * rate
    # The constant is for a small mean, whose tail is longer than a bell's.
    most = mean + 8 * math.sqrt(mean * (1 - rate)) + 16 + batch_size
    return min(tiles.padded(math.ceil(most)), num_classes)


def sample_classes(
    shard: Shard[Any],
    backend: Backend,
    *,
    rate: float,
    draws: Array,
    labels: Array,
    ignore_index: int | None,
) -> SampledClasses:
    """Choose the global batch's `labels`, and each other class with probability `rate`."""
    classes = shard.classes
    if not classes:
        return SampledClasses(backend.empty([0], "int64"))
    marks = backend.empty([len(classes)], "uint8")
    counts = backend.empty([-(-len(classes) // ops.CHUNK)], "int64")
    backend.run(
        ops.MarkClasses(
            labels=labels,
            ignore_index=ignore_index,
            first_class=classes.start,
            key_prefix=keys.prefix("sample", shard.seed),
            draws=draws,
            threshold=int(rate * 2**53),
            marks=marks,
            counts=counts,
        )
    )
    if backend.is_async:
        size, sampled = capacity(len(classes), rate, labels.shape[0]), backend.empty([1], "int64")
    else:
        size, sampled = int(backend.to_host(counts).sum()), None
    index = backend.empty([size], "int64")
    backend.run(ops.ListClasses(marks=marks, counts=counts, index=index, sampled=sampled))
    return SampledClasses(index, sampled)

"""The first centres, and each step's sample: hashes of the seed and the class, on any device."""

from dataclasses import dataclass
from typing import Any

from pyshard.head import passes
from pyshard.head.backend import Backend
from pyshard.head.keys import key
from pyshard.head.passes import Array
from pyshard.head.shard import Shard

_INITIAL_DEVIATION = 0.01


def draw_centres(weight: Array, shard: Shard[Any], backend: Backend) -> None:
    backend.run(
        passes.DrawCentres(
            out=weight,
            first_class=shard.classes.start,
            key=key("centres", shard.seed),
            deviation=_INITIAL_DEVIATION,
        )
    )


@dataclass(frozen=True)
class Draw:
    """One training step's sample, before the labels are known."""

    number: int
    rate: float


@dataclass(frozen=True)
class Marks:
    """A sample whose size, the sum of `counts`, only the device knows so far."""

    marks: Array
    counts: Array


def mark_sample(draw: Draw, labels: Array, shard: Shard[Any], backend: Backend) -> Marks:
    num_classes = len(shard.classes)
    marks = backend.empty([num_classes], "uint8")
    counts = backend.empty([-(-num_classes // passes.CHUNK)], "int64")
    backend.run(
        passes.MarkSample(
            labels=labels,
            first_class=shard.classes.start,
            key=key("sample", shard.seed, draw.number),
            threshold=int(draw.rate * 2**53),
            marks=marks,
            counts=counts,
        )
    )
    return Marks(marks, counts)


def list_sample(marks: Marks, size: int, backend: Backend) -> Array:
    """The sampled classes, ascending, counted from this rank's first."""
    index = backend.empty([size], "int64")
    backend.run(passes.ListSample(marks=marks.marks, counts=marks.counts, index=index))
    return index

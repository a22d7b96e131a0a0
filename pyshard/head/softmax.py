"""Cosines between the global batch and a rank's centres, a tile of classes at a time.

The loss needs only two numbers for each sample: its cosine with its own centre, and the log of the
sum of the exponentials of its other logits. `passes` explains the arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyshard.head import passes, tiles
from pyshard.head.backend import Backend
from pyshard.head.batch import GlobalBatch
from pyshard.head.passes import Array
from pyshard.head.sampling import Sample
from pyshard.head.shard import Shard
from pyshard.head.tiles import Tile

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

Allocator = Callable[[Sequence[int], str], Array]


def real_dtype(weight: Array) -> str:
    """Of the arithmetic on these centres, outside the products."""
    return "float64" if weight.element_size() == 8 else "float32"


class Allocators(NamedTuple):
    """For the arrays that grow with the sample."""

    logits: Allocator
    centres: Allocator
    products: Allocator


@dataclass(slots=True, kw_only=True)
class Step:
    """All that is fixed about one forward pass and its backward pass."""

    backend: Backend
    shard: Shard[Any]
    scale: float
    filter_threshold: float
    straight_through: bool
    label_smoothing: float
    ignore_index: int | None
    real: str
    narrow: str
    has_backward: bool
    trains_centres: bool
    # Bytes of logits to keep for the backward pass, which computes the others again.
    logit_budget: int
    allocate: Allocators
    # Whether to find each sample's nearest class.
    predicts: bool


class Saved(NamedTuple):
    """What the backward pass needs, and autograd may drop and make again."""

    weight: Array
    units: Array
    narrow_units: Array
    # The exponentials of the first tiles, one after another.
    kept_logits: Array
    # The unit centres of every tile, or else memory for one tile's.
    centres: Array
    # None unless the backward pass has a use for them.
    peaks: Array | None
    inverse_norms: Array | None
    checksums: Array | None


@dataclass(slots=True, kw_only=True)
class Totals:
    """What a forward pass finds out about each sample."""

    slots: Array
    results: Array
    # This rank's, and in the end all ranks'.
    statistics: Array
    largest: Array
    predictions: Array | None = None
    # With label smoothing, the sum of this rank's sampled unit centres.
    centre_sum: Array | None = None


class Tiles:
    """A step's tiles, and where each has its centres and its logits."""

    def __init__(self, step: Step, weight: Array, sample: Sample, batch_size: int) -> None:
        self.step, self.sample, self.batch_size = step, sample, batch_size
        self.width: int = weight.shape[1]
        self.slots: int = (weight if sample.index is None else sample.index).shape[0]
        self.all = tiles.cut(self.slots, batch_size, self.width, step.backend.is_host)
        self.widest = self.all[0].padded if self.all else 0
        self.is_factored = step.trains_centres and step.narrow != step.real
        # That takes no more memory than the gradient, which is made of them or in their place.
        self.keeps_centres = step.trains_centres or len(self.all) == 1
        self.are_centres_overwritten = False

        room = step.logit_budget // ITEMSIZE[step.narrow] if step.has_backward else 0
        kept = [tile for tile in self.all if (tile.start + tile.padded) * batch_size <= room]
        self.kept_tiles, self.kept_slots = len(kept), sum(tile.padded for tile in kept)

    def part(self, rows: Array, tile: Tile, *, of_all: bool) -> Array:
        """The tile's rows of an array that is either for all tiles, or for each in turn."""
        start = tile.start if of_all else 0
        return rows if tile.padded == rows.shape[0] else rows[start : start + tile.padded]

    def centres(self, tile: Tile, saved: Saved) -> Array:
        return self.part(saved.centres, tile, of_all=self.keeps_centres)

    def gather(self, tile: Tile, saved: Saved) -> Array:
        """The tile's unit centres."""
        centres = self.centres(tile, saved)
        self.step.backend.run(
            passes.GatherCentres(
                weight=saved.weight,
                index=self.sample.index,
                first_slot=tile.start,
                count=tile.size,
                out=centres,
                inverse_norms=saved.inverse_norms,
                checksums=saved.checksums,
            )
        )
        return centres

    def spare_logits(self) -> Array | None:
        """Memory for the tiles whose logits are not kept to take turns in."""
        if self.kept_tiles == len(self.all):
            return None
        return self.step.backend.empty([self.widest * self.batch_size], self.step.narrow)

    def logits(self, tile: Tile, saved: Saved, spare: Array | None) -> Array:
        memory, start = saved.kept_logits, tile.start * self.batch_size
        if tile.number >= self.kept_tiles:
            memory, start = spare, 0
        size = tile.padded * self.batch_size
        if size < memory.shape[0]:
            memory = memory[start : start + size]
        return memory.reshape([self.batch_size, tile.padded])

    def exponentiate(
        self, tile: Tile, saved: Saved, slots: Array, centres: Array, logits: Array, statistics: Any
    ) -> None:
        step = self.step
        step.backend.multiply(saved.narrow_units, centres, logits, transposed="right")
        step.backend.run(
            passes.Exponentiate(
                logits=logits,
                tile=tile.number,
                first_slot=tile.start,
                count=tile.size,
                index=self.sample.index if step.predicts else None,
                sampled=self.sample.sampled,
                first_class=step.shard.classes.start,
                slots=slots,
                scale=step.scale,
                filter_threshold=step.filter_threshold,
                peaks=saved.peaks,
                statistics=statistics,
            )
        )


def start(work: Tiles, weight: Array, embeddings: Array, labels: Array) -> tuple[Saved, Totals]:
    """Allocate a forward pass's arrays, and do all that comes before its first tile."""
    step, size, width = work.step, work.batch_size, work.width
    backend, real, narrow = step.backend, step.real, step.narrow
    centres = tiles.padded(work.slots) if work.keeps_centres else work.widest
    has_checksums = work.is_factored and not backend.is_host
    saved = Saved(
        weight=weight,
        units=backend.empty([size, width], real),
        narrow_units=backend.empty([size, width], narrow),
        kept_logits=step.allocate.logits([work.kept_slots * size], narrow),
        centres=step.allocate.centres([centres, width], narrow),
        peaks=backend.empty([len(work.all), size], real) if step.has_backward else None,
        inverse_norms=backend.empty([work.slots], real) if step.trains_centres else None,
        checksums=backend.empty([work.slots], "int64") if has_checksums else None,
    )
    rows = passes.BEST if step.label_smoothing else passes.COSINE_SUM
    totals = Totals(
        slots=backend.empty([size], "int64"),
        results=backend.empty([passes.RESULTS, size], real),
        largest=backend.empty([1], real),
        statistics=backend.empty(
            [1, 1 + (passes.STATISTICS if step.predicts else rows) * size], real
        ),
    )
    backend.run(
        passes.PrepareSamples(
            embeddings=embeddings,
            labels=labels,
            ignore_index=step.ignore_index,
            weight=weight,
            index=work.sample.index,
            sampled=work.sample.sampled,
            first_class=step.shard.classes.start,
            all_classes=step.shard.partition.num_classes,
            scale=step.scale,
            slots=totals.slots,
            units=saved.units,
            narrow_units=saved.narrow_units,
            results=totals.results,
            statistics=totals.statistics,
        )
    )
    return saved, totals


def forward(work: Tiles, weight: Array, batch: GlobalBatch) -> tuple[Saved, Totals]:
    """A collective call."""
    step, size = work.step, work.batch_size
    backend = step.backend
    saved, totals = start(work, weight, batch.embeddings, batch.labels)
    if step.predicts:
        totals.predictions = backend.empty([size], "int64")
    if size == 0:
        totals.statistics = backend.zeros([batch.ranks.size, 1], step.real)
        return saved, totals

    if step.label_smoothing:
        totals.centre_sum = backend.zeros([work.width], step.real)
    spare = work.spare_logits()
    for tile in work.all:
        centres, logits = work.gather(tile, saved), work.logits(tile, saved, spare)
        work.exponentiate(tile, saved, totals.slots, centres, logits, totals.statistics)
        if totals.centre_sum is not None:
            totals.centre_sum = totals.centre_sum + backend.column_sums(centres, step.real)
    if totals.centre_sum is not None:
        # A sample's cosines add up to its product with the sum of the centres.
        first = 1 + passes.COSINE_SUM * size
        totals.statistics[0, first : first + size] = (saved.units * totals.centre_sum).sum(1)

    if not batch.ranks.is_alone:
        totals.statistics = batch.ranks.gather(totals.statistics[0])
    backend.run(
        passes.CombineRanks(
            statistics=totals.statistics, results=totals.results, predictions=totals.predictions
        )
    )
    return saved, totals

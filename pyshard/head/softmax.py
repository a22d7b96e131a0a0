"""Cosines between the global batch and a rank's centres, a tile of classes at a time.

The loss needs only two numbers for each sample: its cosine with its own centre, and the log of the
sum of the exponentials of its other logits. The margin is then ordinary autograd on two vectors.
`passes` explains the arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyshard.head import passes, tiles
from pyshard.head.backend import Backend
from pyshard.head.passes import Array
from pyshard.head.shard import Shard
from pyshard.head.tally import Tally
from pyshard.head.tiles import Tile

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

Allocator = Callable[[Sequence[int], str], Array]


@dataclass(frozen=True, kw_only=True)
class Step:
    """All that is fixed about one forward pass and its backward pass."""

    backend: Backend
    shard: Shard[Any]
    scale: float
    filter_threshold: float
    real: str
    narrow: str
    # Bytes of logits to keep for the backward pass, which computes the others again.
    logit_budget: int
    # For the two arrays that grow with the sample.
    allocate_logits: Allocator
    allocate_rows: Allocator
    # Whether to find each sample's nearest class, and its mean cosine.
    predicts: bool = False
    smooths: bool = False


class Saved(NamedTuple):
    """The results of a forward pass, and what its backward pass needs."""

    others: Array
    cosines: Array
    norms: Array
    weight: Array
    sample_index: Array | None
    classes: Array
    slots: Array
    units: Array
    narrow_units: Array
    inverse_norms: Array
    # The exponentials of the first tiles, one after another, and a row of peaks for each.
    kept_logits: Array
    kept_peaks: Array
    predictions: Array | None = None
    # Those of `tally.Smoothing`.
    means: Array | None = None
    share: Array | None = None
    centre_sum: Array | None = None


class Tiles:
    """A step's tiles, with memory for one."""

    def __init__(self, step: Step, weight: Array, index: Array | None, batch_size: int) -> None:
        self._step, self._weight, self._index = step, weight, index
        self.batch_size, self.width = batch_size, weight.shape[1]
        self.sampled = weight.shape[0] if index is None else index.shape[0]
        self.all = tiles.cut(self.sampled, batch_size, self.width, step.backend.is_host)
        self._widest = self.all[0].padded if self.all else 0
        self._centres = step.backend.empty([self._widest, self.width], step.narrow)
        self._spare_logits: Array | None = None

    def stored(self, tile: Tile) -> tuple[Array, Array | None]:
        """A weight and an index that select the tile's centres."""
        if self._index is None:
            return self._weight[tile.start : tile.stop], None
        return self._weight, self._index[tile.start : tile.stop]

    def gather(self, tile: Tile) -> Array:
        """The tile's unit centres. Gathering them again costs less than keeping them would."""
        weight, index = self.stored(tile)
        centres = self._centres[: tile.padded]
        self._step.backend.run(passes.GatherCentres(weight=weight, index=index, out=centres))
        return centres

    def logits(self, tile: Tile, kept_logits: Array) -> Array:
        """The tile's place in `kept_logits`, or if it has none, memory that such tiles share."""
        start, size = tile.start * self.batch_size, tile.padded * self.batch_size
        if start + size <= kept_logits.shape[0]:
            memory = kept_logits[start : start + size]
        else:
            if self._spare_logits is None:
                shape = [self._widest * self.batch_size]
                self._spare_logits = self._step.backend.empty(shape, self._step.narrow)
            memory = self._spare_logits[:size]
        return memory.reshape([self.batch_size, tile.padded])


def _start(step: Step, embeddings: Array, weight: Array, index: Array, cut: Tiles) -> Saved:
    """Not yet filled."""
    backend = step.backend
    size, width = embeddings.shape
    room = step.logit_budget // ITEMSIZE[step.narrow]
    kept = [tile for tile in cut.all if (tile.start + tile.padded) * size <= room]
    return Saved(
        others=backend.empty([size], step.real),
        cosines=backend.empty([size], step.real),
        norms=backend.empty([size], step.real),
        weight=weight,
        sample_index=index,
        classes=backend.empty([size], "int64"),
        slots=backend.empty([size], "int64"),
        units=backend.empty([size, width], step.real),
        narrow_units=backend.empty([size, width], step.narrow),
        inverse_norms=backend.empty([size], step.real),
        kept_logits=step.allocate_logits([sum(tile.padded for tile in kept) * size], step.narrow),
        kept_peaks=backend.empty([len(kept), size], step.real),
    )


def _prepare(step: Step, saved: Saved, embeddings: Array, labels: Array, statistics: Array) -> None:
    step.backend.run(
        passes.PrepareSamples(
            embeddings=embeddings,
            labels=labels,
            weight=saved.weight,
            index=saved.sample_index,
            first_class=step.shard.classes.start,
            scale=step.scale,
            classes=saved.classes,
            slots=saved.slots,
            units=saved.units,
            narrow_units=saved.narrow_units,
            norms=saved.norms,
            inverse_norms=saved.inverse_norms,
            statistics=statistics,
        )
    )


def forward(step: Step, embeddings: Array, labels: Array, weight: Array, index: Array) -> Saved:
    """A collective call. `embeddings` and `labels` are those of the global batch."""
    backend = step.backend
    size, width = embeddings.shape
    cut = Tiles(step, weight, index, size)
    saved = _start(step, embeddings, weight, index, cut)
    if size == 0:
        return saved._replace(predictions=backend.empty([0], "int64"))

    tally = Tally(backend, (size, width), step.real, predicts=step.predicts, smooths=step.smooths)
    _prepare(step, saved, embeddings, labels, tally.statistics)
    kept = saved.kept_peaks.shape[0]
    for number, tile in enumerate(cut.all):
        peaks = saved.kept_peaks[number] if number < kept else backend.empty([size], step.real)
        centres = cut.gather(tile)
        exponentiate(step, saved, tile, centres, cut.logits(tile, saved.kept_logits), peaks, tally)
        tally.add_centres(centres)
    tally.exchange(step.shard.ranks, saved.units, cut.sampled)
    backend.run(
        passes.CombineRanks(
            statistics=tally.statistics_of_ranks(), others=saved.others, cosines=saved.cosines
        )
    )
    smoothing = tally.smoothing()
    return saved._replace(
        predictions=tally.predictions(), **smoothing._asdict() if smoothing else {}
    )


def cosines_by_tile(
    step: Step, embeddings: Array, labels: Array, weight: Array
) -> Iterator[tuple[Tile, Array]]:
    """With all of this rank's centres. Each tile's take the memory of the last."""
    size = embeddings.shape[0]
    cut = Tiles(step, weight, None, size)
    saved = _start(step, embeddings, weight, None, cut)
    statistics = step.backend.empty([passes.STATISTICS, size], step.real)
    _prepare(step, saved, embeddings, labels, statistics)
    for tile in cut.all:
        cosines = cut.logits(tile, saved.kept_logits)
        step.backend.multiply(saved.narrow_units, cut.gather(tile), cosines, transposed="right")
        yield tile, cosines[:, : tile.count]


def exponentiate(
    step: Step,
    saved: Saved,
    tile: Tile,
    centres: Array,
    logits: Array,
    peaks: Array,
    tally: Tally | None,
) -> None:
    index, nearest = saved.sample_index, tally.nearest if tally else None
    step.backend.multiply(saved.narrow_units, centres, logits, transposed="right")
    step.backend.run(
        passes.Exponentiate(
            logits=logits,
            slots=saved.slots,
            first_slot=tile.start,
            count=tile.count,
            scale=step.scale,
            filter_threshold=step.filter_threshold,
            peaks=peaks,
            statistics=tally.statistics if tally else None,
            nearest=nearest,
            index=None if index is None or nearest is None else index[tile.start : tile.stop],
            first_class=step.shard.classes.start,
        )
    )

"""Cosines between the global batch and a rank's centres, a tile of classes at a time.

The loss needs only two numbers for each sample: its cosine with its own centre, and the log of the
sum of the exponentials of its other logits. The margin is then ordinary autograd on two vectors.
`passes` explains the arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyshard.head import passes, tiles
from pyshard.head.backend import Backend
from pyshard.head.batch import GlobalBatch
from pyshard.head.passes import Array
from pyshard.head.shard import Shard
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


class CentreGradient(NamedTuple):
    rows: Array
    row_norms: Array


class _Tiles:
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


def forward(step: Step, embeddings: Array, labels: Array, weight: Array, index: Array) -> Saved:
    """A collective call. `embeddings` and `labels` are those of the global batch."""
    backend = step.backend
    size, width = embeddings.shape
    cut = _Tiles(step, weight, index, size)
    room = step.logit_budget // ITEMSIZE[step.narrow]
    kept = [tile for tile in cut.all if (tile.start + tile.padded) * size <= room]
    saved = Saved(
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
    if size == 0:
        return saved

    statistics = backend.empty([passes.STATISTICS, size], step.real)
    backend.run(
        passes.PrepareSamples(
            embeddings=embeddings,
            labels=labels,
            weight=weight,
            index=index,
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
    for number, tile in enumerate(cut.all):
        peaks = saved.kept_peaks[number] if number < len(kept) else backend.empty([size], step.real)
        logits = cut.logits(tile, saved.kept_logits)
        _exponentiate(step, saved, tile, cut.gather(tile), logits, peaks, statistics)
    backend.run(
        passes.CombineRanks(
            statistics=step.shard.ranks.gather(statistics),
            others=saved.others,
            cosines=saved.cosines,
        )
    )
    return saved


def _exponentiate(
    step: Step,
    saved: Saved,
    tile: Tile,
    centres: Array,
    logits: Array,
    peaks: Array,
    statistics: Array | None,
) -> None:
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
            statistics=statistics,
        )
    )


class _Backward:
    """One backward pass. After `run`, it holds the gradients that were asked for."""

    def __init__(self, step: Step, saved: Saved, *, of_units: bool, of_centres: bool) -> None:
        self._step, self._saved = step, saved
        self._tiles = _Tiles(step, saved.weight, saved.sample_index, saved.units.shape[0])
        backend, size, width = step.backend, self._tiles.batch_size, self._tiles.width
        self._factors = backend.empty([size], step.real)
        self._largest = backend.empty([1], step.real)
        self._narrow_samples = backend.empty([size, width], step.narrow)

        # This rank's share of the gradient of every sample's unit vector.
        self.d_units: Array | None = backend.empty([size, width], step.real) if of_units else None
        self.d_centres: CentreGradient | None = None
        sampled = self._tiles.sampled
        if of_centres and size == 0:
            self.d_centres = CentreGradient(
                backend.zeros([sampled, width], step.real), backend.zeros([sampled], step.real)
            )
        elif of_centres:
            self.d_centres = CentreGradient(
                step.allocate_rows([sampled, width], step.real), backend.empty([sampled], step.real)
            )

    def run(self, d_others: Array, d_cosines: Array) -> None:
        saved, backend = self._saved, self._step.backend
        if self.d_units is not None:
            backend.run(
                passes.StartUnitGradient(
                    weight=saved.weight,
                    classes=saved.classes,
                    d_cosines=d_cosines,
                    d_units=self.d_units,
                )
            )
        for number, tile in enumerate(self._tiles.all):
            self._add_tile(number, tile, d_others)
        if self.d_centres is not None:
            backend.run(
                passes.AddOwnGradient(
                    weight=saved.weight,
                    units=saved.units,
                    classes=saved.classes,
                    slots=saved.slots,
                    d_cosines=d_cosines,
                    rows=self.d_centres.rows,
                    row_norms=self.d_centres.row_norms,
                )
            )

    def _add_tile(self, number: int, tile: Tile, d_others: Array) -> None:
        step, saved = self._step, self._saved
        centres = self._tiles.gather(tile)
        exponentials = self._tiles.logits(tile, saved.kept_logits)
        if number < saved.kept_peaks.shape[0]:
            peaks = saved.kept_peaks[number]
        else:
            peaks = step.backend.empty([self._tiles.batch_size], step.real)
            _exponentiate(step, saved, tile, centres, exponentials, peaks, statistics=None)
        step.backend.run(
            passes.TileFactors(
                d_others=d_others,
                others=saved.others,
                peaks=peaks,
                scale=step.scale,
                factors=self._factors,
                largest=self._largest,
            )
        )
        if self.d_units is not None:
            self._add_to_units(exponentials, centres)
        if self.d_centres is not None:
            # The unit centres have served, so the product takes their memory.
            self._set_rows(tile, exponentials, product=centres, gradient=self.d_centres)

    def _add_to_units(self, exponentials: Array, centres: Array) -> None:
        backend, product = self._step.backend, self._narrow_samples
        backend.multiply(exponentials, centres, product)
        backend.run(
            passes.AddUnitGradient(product=product, factors=self._factors, d_units=self.d_units)
        )

    def _set_rows(
        self, tile: Tile, exponentials: Array, product: Array, gradient: CentreGradient
    ) -> None:
        backend, weighed = self._step.backend, self._narrow_samples
        backend.run(
            passes.WeighUnits(
                units=self._saved.units, factors=self._factors, largest=self._largest, out=weighed
            )
        )
        backend.multiply(exponentials, weighed, product, transposed="left")
        weight, index = self._tiles.stored(tile)
        backend.run(
            passes.ProjectCentres(
                weight=weight,
                index=index,
                product=product,
                largest=self._largest,
                rows=gradient.rows[tile.start : tile.stop],
                row_norms=gradient.row_norms[tile.start : tile.stop],
            )
        )


class Gradients(NamedTuple):
    """None for what was not asked for."""

    # Of this rank's samples.
    embeddings: Array | None
    centres: CentreGradient | None


def backward(
    step: Step, saved: Saved, batch: GlobalBatch, d_results: Sequence[Array], *, of_centres: bool
) -> Gradients:
    """A collective call. `d_results` are the gradients of `others`, `cosines` and `norms`."""
    d_others, d_cosines, d_norms = (each.contiguous() for each in d_results)
    work = _Backward(step, saved, of_units=batch.needs_gradient, of_centres=of_centres)
    work.run(d_others, d_cosines)
    if work.d_units is None:
        return Gradients(None, work.d_centres)
    own, d_own_units = batch.own, batch.return_gradient(work.d_units)
    d_embeddings = step.backend.empty(d_own_units.shape, step.real)
    step.backend.run(
        passes.ProjectEmbeddings(
            d_units=d_own_units,
            d_norms=d_norms[own],
            units=saved.units[own],
            inverse_norms=saved.inverse_norms[own],
            # Data parallelism will average the backbone's gradients, where they should add up.
            factor=step.shard.ranks.size,
            out=d_embeddings,
        )
    )
    return Gradients(d_embeddings, work.d_centres)

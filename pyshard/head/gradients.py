"""The backward pass of `softmax`, over the same tiles."""

from collections.abc import Sequence
from typing import NamedTuple

from pyshard.head import passes
from pyshard.head.batch import GlobalBatch
from pyshard.head.passes import Array
from pyshard.head.softmax import Saved, Step, Tiles, exponentiate
from pyshard.head.tiles import Tile


class CentreGradient(NamedTuple):
    rows: Array
    row_norms: Array


class _Backward:
    """One backward pass. After `run`, it holds the gradients that were asked for."""

    def __init__(self, step: Step, saved: Saved, *, of_units: bool, of_centres: bool) -> None:
        self._step, self._saved = step, saved
        self._tiles = Tiles(step, saved.weight, saved.sample_index, saved.units.shape[0])
        backend, size, width = step.backend, self._tiles.batch_size, self._tiles.width
        self._factors = backend.empty([size], step.real)
        self._largest = backend.empty([1], step.real)
        self._narrow_samples = backend.empty([size, width], step.narrow)
        # From label smoothing, the same for every unit centre.
        self._d_every_unit_centre: Array | None = None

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

    def run(self, d_others: Array, d_cosines: Array, d_means: Array | None) -> None:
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
        if d_means is not None:
            d_sums = (d_means * saved.share)[:, None]
            self._d_every_unit_centre = (d_sums * saved.units).sum(0)
            if self.d_units is not None:
                self.d_units = self.d_units + d_sums * saved.centre_sum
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
            exponentiate(step, saved, tile, centres, exponentials, peaks, tally=None)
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
        rows, norms = (each[tile.start : tile.stop] for each in gradient)
        backend.run(
            passes.ProjectCentres(
                weight=weight,
                index=index,
                product=product,
                largest=self._largest,
                rows=rows,
                row_norms=norms,
            )
        )
        if (d_unit := self._d_every_unit_centre) is not None:
            backend.run(
                passes.AddCommonGradient(
                    weight=weight, index=index, d_unit=d_unit, rows=rows, row_norms=norms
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
    """A collective call. `d_results` are of `others`, `cosines`, `norms`, and any `means`."""
    d_others, d_cosines, d_norms = (each.contiguous() for each in d_results[:3])
    work = _Backward(step, saved, of_units=batch.needs_gradient, of_centres=of_centres)
    work.run(d_others, d_cosines, None if saved.means is None else d_results[3])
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

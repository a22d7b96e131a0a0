"""The backward pass of `softmax`, over the same tiles."""

from typing import NamedTuple

from pyshard.head import passes, tiles
from pyshard.head.backend import Backend
from pyshard.head.passes import Array, FactoredGradient
from pyshard.head.softmax import Saved, Tiles, Totals
from pyshard.head.tiles import Tile


class Upstream(NamedTuple):
    """What autograd brings. The last two come only through a user's margin."""

    d_loss: Array
    d_cosines: Array | None = None
    d_norms: Array | None = None


class CentreGradient(NamedTuple):
    # With a row for each slot. It is factored after 16-bit products.
    rows: Array | FactoredGradient
    row_norms: Array


def expand(rows: Array | FactoredGradient, backend: Backend) -> Array:
    """The gradient's rows as one real array."""
    if not isinstance(rows, FactoredGradient):
        return rows
    out = backend.empty([rows.factors.shape[0], rows.products.shape[1]], "float32")
    backend.run(passes.ExpandGradient(factored=rows, rows=out))
    return out


class _CentresPart:
    """Puts the centres' gradient together, a tile at a time."""

    def __init__(self, work: Tiles, saved: Saved, totals: Totals, upstream: Upstream) -> None:
        self._work, self._saved, self._totals, self._upstream = work, saved, totals, upstream
        step, backend = work.step, work.step.backend
        self.weighed = backend.empty([work.batch_size, work.width], step.narrow)
        rows = tiles.padded(work.slots) if work.is_factored else work.widest
        self._products = step.allocate.products([rows, work.width], step.narrow)
        self._row_norms = backend.empty([work.slots], step.real)
        # From label smoothing, the same for every unit centre.
        self._common = None
        if step.label_smoothing:
            d_sums = upstream.d_loss * totals.results[passes.SUM_SLOPE]
            self._common = (d_sums[:, None] * saved.units).sum(0)
        self._factored = None
        if work.is_factored:
            self._factored = FactoredGradient(
                products=self._products,
                centres=saved.centres,
                inverse_norms=saved.inverse_norms,
                checksums=saved.checksums,
                common=self._common,
                factors=backend.empty([work.slots, 2], step.real),
                label_rows=backend.empty([work.batch_size, work.width], step.real),
                label_places=backend.empty([work.slots], "int64"),
            )

    def add_tile(self, tile: Tile, centres: Array, exponentials: Array) -> None:
        """`weighed` must be this tile's."""
        work, backend = self._work, self._work.step.backend
        product = work.part(self._products, tile, of_all=work.is_factored)
        backend.multiply(exponentials, self.weighed, product, transposed="left")
        backend.run(
            passes.ProjectCentres(
                first_slot=tile.start,
                count=tile.size,
                centres=centres,
                product=product,
                inverse_norms=self._saved.inverse_norms,
                d_loss=self._upstream.d_loss,
                largest=self._totals.largest,
                common=self._common,
                row_norms=self._row_norms,
                factored=self._factored,
            )
        )

    def finish(self) -> CentreGradient:
        work, rows = self._work, None
        if self._factored is None:
            # Through `data`, so that autograd does not take a change of them for one of `saved`.
            centres = self._saved.centres.data
            rows = centres[: work.slots] if work.slots else centres
        work.step.backend.run(
            passes.AddOwnGradient(
                weight=self._saved.weight,
                index=work.sample.index,
                slots=self._totals.slots,
                units=self._saved.units,
                results=self._totals.results,
                d_loss=self._upstream.d_loss,
                d_cosines=self._upstream.d_cosines,
                rows=rows,
                factored=self._factored,
                row_norms=self._row_norms,
            )
        )
        return CentreGradient(self._factored or rows, self._row_norms)


def _zeros(work: Tiles) -> CentreGradient:
    backend, real = work.step.backend, work.step.real
    return CentreGradient(
        backend.zeros([work.slots, work.width], real), backend.zeros([work.slots], real)
    )


def backward(
    work: Tiles,
    saved: Saved,
    totals: Totals,
    upstream: Upstream,
    *,
    of_embeddings: bool,
    of_centres: bool,
) -> tuple[Array | None, CentreGradient | None]:
    """This rank's share of every embedding's gradient, and the gradient of its centres."""
    step, shape = work.step, [work.batch_size, work.width]
    backend = step.backend
    d_units = backend.empty(shape, step.real) if of_embeddings else None
    if work.batch_size == 0 or not (of_embeddings or of_centres):
        return d_units, _zeros(work) if of_centres else None

    has_centres = work.keeps_centres and not work.are_centres_overwritten
    if work.are_centres_overwritten:  # By an earlier call's gradient.
        saved = saved._replace(centres=step.allocate.centres(saved.centres.shape, step.narrow))
    work.are_centres_overwritten |= of_centres and not work.is_factored
    product = backend.empty(shape, step.narrow) if of_embeddings and work.all else None
    centres_part = _CentresPart(work, saved, totals, upstream) if of_centres else None
    spare = work.spare_logits()
    for tile in work.all:
        centres = work.centres(tile, saved) if has_centres else work.gather(tile, saved)
        exponentials = work.logits(tile, saved, spare)
        if tile.number >= work.kept_tiles:
            work.exponentiate(tile, saved, totals.slots, centres, exponentials, None)
        if of_centres or tile.number > 0:
            backend.run(
                passes.NextTile(
                    tile=tile.number,
                    results=totals.results,
                    peaks=saved.peaks,
                    product=product if tile.number > 0 else None,
                    d_units=d_units,
                    units=saved.units,
                    largest=totals.largest,
                    weighed=None if centres_part is None else centres_part.weighed,
                )
            )
        if of_embeddings:
            backend.multiply(exponentials, centres, product)
        if centres_part is not None:
            centres_part.add_tile(tile, centres, exponentials)

    if of_embeddings:
        backend.run(
            passes.ProjectEmbeddings(
                weight=saved.weight,
                index=work.sample.index,
                slots=totals.slots,
                units=saved.units,
                results=totals.results,
                peaks=saved.peaks,
                product=product,
                centre_sum=totals.centre_sum,
                d_loss=upstream.d_loss,
                d_cosines=upstream.d_cosines,
                d_norms=upstream.d_norms,
                # Data parallelism will average the backbone's gradients, where they should add
                # up. Every rank has all of `d_norms`, so their sum brings that factor itself.
                factor=step.shard.ranks.size,
                d_units=d_units,
            )
        )
    return d_units, None if centres_part is None else centres_part.finish()

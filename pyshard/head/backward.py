"""The backward pass of the softmax, over the same tiles as `forward`."""

from typing import NamedTuple

from pyshard.head import ops, tiles
from pyshard.head.backend import Backend
from pyshard.head.forward import SavedTensors, SoftmaxStatistics, Tiling
from pyshard.head.ops import Array, FactoredGradient
from pyshard.head.tiles import Tile


class OutputGradients(NamedTuple):
    """The gradients that autograd passes in. The last two come only from a user's margin."""

    d_loss: Array
    d_cosines: Array | None = None
    d_norms: Array | None = None


class CentreGradient(NamedTuple):
    """The gradient of the sampled centres, and the norm of each centre's part."""

    # A row for each sampled class. The rows are factored after 16-bit products.
    rows: Array | FactoredGradient
    row_norms: Array


def _by_class(rows: Array, sub_centres: int) -> Array:
    """View a row for each slot as a row for each class."""
    return rows if sub_centres == 1 else rows.reshape([-1, sub_centres * rows.shape[1]])


def expand(rows: Array | FactoredGradient, backend: Backend) -> Array:
    """Return a gradient's rows as one array, multiplying them out if they are factored."""
    if not isinstance(rows, FactoredGradient):
        return rows
    out = backend.empty([rows.factors.shape[0], rows.products.shape[1]], "float32")
    backend.run(ops.ExpandGradient(factored=rows, rows=out))
    return _by_class(out, rows.sub_centres)


class _CentreGradientBuilder:
    """Builds the centres' gradient, a tile at a time."""

    def __init__(
        self,
        tiling: Tiling,
        saved: SavedTensors,
        stats: SoftmaxStatistics,
        d_outputs: OutputGradients,
    ) -> None:
        self._tiling, self._saved, self._stats, self._d_outputs = tiling, saved, stats, d_outputs
        step, backend = tiling.step, tiling.step.backend
        self.scaled_embeddings = backend.empty(
            [tiling.batch_size, tiling.width], step.compute_dtype
        )
        rows = tiles.padded(tiling.slots) if tiling.is_factored else tiling.widest
        self._products = backend.pooled(
            step.pools.products, [rows, tiling.width], step.compute_dtype
        )
        self._row_norms = backend.empty([tiling.slots], step.accumulate_dtype)
        # Label smoothing adds the same gradient to every normalized centre.
        self._smoothing_grad = None
        if step.label_smoothing:
            d_sums = d_outputs.d_loss * stats.results[ops.SUM_GRAD]
            self._smoothing_grad = (d_sums[:, None] * saved.normalized).sum(0)
        self._factored = None
        if tiling.is_factored:
            self._factored = FactoredGradient(
                products=self._products,
                centres=saved.centres,
                inverse_norms=saved.inverse_norms,
                checksums=saved.checksums,
                smoothing_grad=self._smoothing_grad,
                factors=backend.empty([tiling.slots, 2], step.accumulate_dtype),
                label_rows=backend.empty([tiling.batch_size, tiling.width], step.accumulate_dtype),
                label_positions=backend.empty([tiling.slots], "int64"),
                sub_centres=step.sub_centres,
            )

    def add_tile(self, tile: Tile, centres: Array, exponentials: Array) -> None:
        """Add a tile's part. `ops.TileBackward` must have filled `scaled_embeddings` for it."""
        tiling, backend = self._tiling, self._tiling.step.backend
        product = tiling.part(self._products, tile, of_all=tiling.is_factored)
        backend.matmul(exponentials, self.scaled_embeddings, product, transposed="left")
        backend.run(
            ops.CentresBackward(
                first_slot=tile.start,
                count=tile.size,
                centres=centres,
                product=product,
                inverse_norms=self._saved.inverse_norms,
                d_loss=self._d_outputs.d_loss,
                max_factor=self._stats.max_factor,
                smoothing_grad=self._smoothing_grad,
                row_norms=self._row_norms,
                factored=self._factored,
            )
        )

    def finish(self) -> CentreGradient:
        """Add the positive classes' part, and return the gradient."""
        tiling, rows = self._tiling, None
        if tiling.slots == 0:
            return _zeros(tiling)
        if self._factored is None:
            # Through `data`, so that autograd does not count later writes as changes to `saved`.
            rows = self._saved.centres.data[: tiling.slots]
        tiling.step.backend.run(
            ops.AddPositiveGradient(
                weight=self._saved.weight,
                index=tiling.sampled.index,
                slots=self._stats.slots,
                normalized=self._saved.normalized,
                results=self._stats.results,
                d_loss=self._d_outputs.d_loss,
                d_cosines=self._d_outputs.d_cosines,
                rows=rows,
                factored=self._factored,
                row_norms=self._row_norms,
            )
        )
        gradient = self._factored or _by_class(rows, tiling.step.sub_centres)
        return CentreGradient(gradient, self._row_norms)


def _zeros(tiling: Tiling) -> CentreGradient:
    backend, accumulate_dtype = tiling.step.backend, tiling.step.accumulate_dtype
    return CentreGradient(
        backend.zeros([tiling.classes, tiling.step.sub_centres * tiling.width], accumulate_dtype),
        backend.zeros([tiling.slots], accumulate_dtype),
    )


def backward(
    tiling: Tiling,
    saved: SavedTensors,
    stats: SoftmaxStatistics,
    d_outputs: OutputGradients,
    *,
    needs_embedding_grad: bool,
    needs_centre_grad: bool,
) -> tuple[Array | None, CentreGradient | None]:
    """Return this rank's share of every embedding's gradient, and the gradient of its centres."""
    step, shape = tiling.step, [tiling.batch_size, tiling.width]
    backend = step.backend
    d_normalized = backend.empty(shape, step.accumulate_dtype) if needs_embedding_grad else None
    if tiling.batch_size == 0 or not (needs_embedding_grad or needs_centre_grad):
        return d_normalized, _zeros(tiling) if needs_centre_grad else None

    has_centres = tiling.keeps_centres and not tiling.are_centres_overwritten
    if tiling.are_centres_overwritten:  # An earlier call wrote its gradient there.
        saved = saved._replace(
            centres=backend.pooled(step.pools.centres, saved.centres.shape, step.compute_dtype)
        )
    tiling.are_centres_overwritten |= needs_centre_grad and not tiling.is_factored
    product = (
        backend.empty(shape, step.compute_dtype) if needs_embedding_grad and tiling.tiles else None
    )
    builder = _CentreGradientBuilder(tiling, saved, stats, d_outputs) if needs_centre_grad else None
    spare = tiling.spare_logits()
    for tile in tiling.tiles:
        centres = tiling.centres(tile, saved) if has_centres else tiling.gather(tile, saved)
        exponentials = tiling.logits(tile, saved, spare)
        if tile.number >= tiling.kept_tiles:
            tiling.exponentiate(tile, saved, stats, centres, exponentials, is_repeat=True)
        if needs_centre_grad or tile.number > 0:
            backend.run(
                ops.TileBackward(
                    tile=tile.number,
                    results=stats.results,
                    row_max=saved.row_max,
                    product=product if tile.number > 0 else None,
                    d_normalized=d_normalized,
                    normalized=saved.normalized,
                    max_factor=stats.max_factor,
                    scaled_embeddings=None if builder is None else builder.scaled_embeddings,
                )
            )
        if needs_embedding_grad:
            backend.matmul(exponentials, centres, product)
        if builder is not None:
            builder.add_tile(tile, centres, exponentials)

    if needs_embedding_grad:
        backend.run(
            ops.EmbeddingsBackward(
                weight=saved.weight,
                index=tiling.sampled.index,
                slots=stats.slots,
                normalized=saved.normalized,
                results=stats.results,
                row_max=saved.row_max,
                product=product,
                centre_sum=stats.centre_sum,
                d_loss=d_outputs.d_loss,
                d_cosines=d_outputs.d_cosines,
                d_norms=d_outputs.d_norms,
                # Data parallelism will average the backbone's gradients, where they should add
                # up. Every rank has all of `d_norms`, so their sum brings that factor itself.
                factor=step.shard.comm.world_size,
                d_normalized=d_normalized,
            )
        )
    return d_normalized, None if builder is None else builder.finish()

"""The forward pass of the softmax over a rank's centres, a tile of classes at a time.

The loss needs only two numbers for each sample: its cosine with the centre of its class, and the
log-sum-exp of its negative logits. `ops` explains the arrays.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pyshard.head import ops, tiles
from pyshard.head.backend import Backend, BufferPools, FaultFlag
from pyshard.head.batch import GlobalBatch
from pyshard.head.ops import Array
from pyshard.head.sampling import SampledClasses
from pyshard.head.shard import Shard
from pyshard.head.tiles import Tile

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@dataclass(slots=True, kw_only=True)
class StepConfig:
    """The settings of one forward pass and its backward pass."""

    backend: Backend
    shard: Shard[Any]
    sub_centres: int
    scale: float
    filter_threshold: float
    straight_through: bool
    label_smoothing: float
    ignore_index: int | None
    accumulate_dtype: str
    compute_dtype: str
    has_backward: bool
    trains_centres: bool
    # Bytes of logits to keep for the backward pass, which computes the others again.
    logit_budget: int
    pools: BufferPools
    # Whether to find each sample's nearest class.
    predicts: bool


class SavedTensors(NamedTuple):
    """The tensors saved for the backward pass, which checkpointing may drop and recompute."""

    weight: Array
    normalized: Array
    normalized_compute: Array
    # The exponentials of the first tiles, one after another.
    kept_logits: Array
    # The normalized centres of every tile, or else memory for one tile's.
    centres: Array
    # None unless the backward pass has a use for them.
    row_max: Array | None
    inverse_norms: Array | None
    checksums: Array | None


@dataclass(slots=True, kw_only=True)
class SoftmaxStatistics:
    """The numbers that a forward pass computes for each sample."""

    slots: Array
    results: Array
    # `ops`' statistics: this rank's at first, and all ranks' after the all-gather.
    per_rank: Array
    max_factor: Array
    predictions: Array | None = None
    # With label smoothing, the sum of this rank's sampled centres, normalized.
    centre_sum: Array | None = None
    # With a margin on hard negatives, as `ops.PrepareReweighting` wrote it.
    reweighting: Array | None = None


class Tiling:
    """A step's tiles, and the memory in which each tile has its centres and its logits."""

    def __init__(
        self, step: StepConfig, weight: Array, sampled: SampledClasses, batch_size: int
    ) -> None:
        self.step, self.sampled, self.batch_size = step, sampled, batch_size
        self.width: int = weight.shape[1] // step.sub_centres
        self.classes: int = (weight if sampled.index is None else sampled.index).shape[0]
        self.slots = self.classes * step.sub_centres
        self.tiles = tiles.cut(
            self.slots, batch_size, self.width, step.backend.is_host, step.sub_centres
        )
        self.widest = self.tiles[0].padded if self.tiles else 0
        self.is_factored = step.trains_centres and step.compute_dtype != step.accumulate_dtype
        # Keeping the centres costs no memory: the gradient refers to them, or overwrites them.
        self.keeps_centres = step.trains_centres or len(self.tiles) == 1
        self.are_centres_overwritten = False

        room = step.logit_budget // ITEMSIZE[step.compute_dtype] if step.has_backward else 0
        kept = [tile for tile in self.tiles if (tile.start + tile.padded) * batch_size <= room]
        self.kept_tiles, self.kept_slots = len(kept), sum(tile.padded for tile in kept)

    def part(self, rows: Array, tile: Tile, *, of_all: bool) -> Array:
        """Return a tile's rows of an array that holds all tiles, or else each tile in turn."""
        start = tile.start if of_all else 0
        return rows if tile.padded == rows.shape[0] else rows[start : start + tile.padded]

    def centres(self, tile: Tile, saved: SavedTensors) -> Array:
        return self.part(saved.centres, tile, of_all=self.keeps_centres)

    def gather(self, tile: Tile, saved: SavedTensors) -> Array:
        """Gather and normalize a tile's centres, and return them."""
        centres = self.centres(tile, saved)
        self.step.backend.run(
            ops.GatherCentres(
                weight=saved.weight,
                index=self.sampled.index,
                first_slot=tile.start,
                count=tile.size,
                out=centres,
                inverse_norms=saved.inverse_norms,
                checksums=saved.checksums,
            )
        )
        return centres

    def spare_logits(self) -> Array | None:
        """Allocate the memory that the tiles whose logits are not kept use in turn."""
        if self.kept_tiles == len(self.tiles):
            return None
        return self.step.backend.empty([self.widest * self.batch_size], self.step.compute_dtype)

    def logits(self, tile: Tile, saved: SavedTensors, spare: Array | None) -> Array:
        memory, start = saved.kept_logits, tile.start * self.batch_size
        if tile.number >= self.kept_tiles:
            memory, start = spare, 0
        size = tile.padded * self.batch_size
        if size < memory.shape[0]:
            memory = memory[start : start + size]
        return memory.reshape([self.batch_size, tile.padded])

    def exponentiate(
        self,
        tile: Tile,
        saved: SavedTensors,
        stats: SoftmaxStatistics,
        centres: Array,
        logits: Array,
        *,
        is_repeat: bool = False,
    ) -> None:
        """Compute a tile's exponentiated logits, and the first time add them to the statistics."""
        step = self.step
        step.backend.matmul(saved.normalized_compute, centres, logits, transposed="right")
        step.backend.run(
            ops.Exponentiate(
                logits=logits,
                tile=tile.number,
                first_slot=tile.start,
                count=tile.size,
                index=self.sampled.index if step.predicts else None,
                sampled=self.sampled.count,
                first_class=step.shard.classes.start,
                slots=stats.slots,
                sub_centres=step.sub_centres,
                reweighting=stats.reweighting,
                scale=step.scale,
                filter_threshold=step.filter_threshold,
                row_max=saved.row_max,
                statistics=None if is_repeat else stats.per_rank,
            )
        )


def start(
    tiling: Tiling, weight: Array, embeddings: Array, labels: Array
) -> tuple[SavedTensors, SoftmaxStatistics]:
    """Allocate the forward pass's arrays, and normalize the embeddings."""
    step, size, width = tiling.step, tiling.batch_size, tiling.width
    backend, accumulate_dtype, compute_dtype = (
        step.backend,
        step.accumulate_dtype,
        step.compute_dtype,
    )
    centres = tiles.padded(tiling.slots) if tiling.keeps_centres else tiling.widest
    has_checksums = tiling.is_factored and not backend.is_host
    saved = SavedTensors(
        weight=weight,
        normalized=backend.empty([size, width], accumulate_dtype),
        normalized_compute=backend.empty([size, width], compute_dtype),
        kept_logits=backend.pooled(step.pools.logits, [tiling.kept_slots * size], compute_dtype),
        centres=backend.pooled(step.pools.centres, [centres, width], compute_dtype),
        row_max=backend.empty([len(tiling.tiles), size], accumulate_dtype)
        if step.has_backward
        else None,
        inverse_norms=backend.empty([tiling.slots], accumulate_dtype)
        if step.trains_centres
        else None,
        checksums=backend.empty([tiling.slots], "int64") if has_checksums else None,
    )
    rows = ops.BEST if step.label_smoothing else ops.COSINE_SUM
    stats = SoftmaxStatistics(
        slots=backend.empty([size], "int64"),
        results=backend.empty([ops.RESULTS, size], accumulate_dtype),
        max_factor=backend.empty([1], accumulate_dtype),
        per_rank=backend.empty(
            [1, 1 + (ops.STATISTICS if step.predicts else rows) * size], accumulate_dtype
        ),
    )
    backend.run(
        ops.PrepareBatch(
            embeddings=embeddings,
            labels=labels,
            ignore_index=step.ignore_index,
            weight=weight,
            index=tiling.sampled.index,
            sampled=tiling.sampled.count,
            first_class=step.shard.classes.start,
            all_classes=step.shard.partition.num_classes,
            scale=step.scale,
            slots=stats.slots,
            normalized=saved.normalized,
            normalized_compute=saved.normalized_compute,
            results=stats.results,
            statistics=stats.per_rank,
        )
    )
    return saved, stats


def _reweighting(
    tiling: Tiling,
    stats: SoftmaxStatistics,
    batch: GlobalBatch,
    margin: ops.HardNegatives,
    faults: FaultFlag | None,
) -> Array:
    """Find each sample's threshold, from a cosine that only one rank has. A collective call."""
    step, comm = tiling.step, batch.comm
    reweighting = step.backend.empty([ops.THRESHOLDS + tiling.batch_size], step.accumulate_dtype)
    step.backend.run(
        ops.PrepareReweighting(
            margin=margin,
            statistics=stats.per_rank if comm.is_alone else comm.all_gather(stats.per_rank[0]),
            slots=stats.slots,
            fault=None if faults is None else faults.flag,
            reweighting=reweighting,
        )
    )
    return reweighting


def forward(
    tiling: Tiling,
    weight: Array,
    batch: GlobalBatch,
    hard_negatives: ops.HardNegatives | None,
    faults: FaultFlag | None,
) -> tuple[SavedTensors, SoftmaxStatistics]:
    """Compute the softmax statistics over all ranks' sampled classes. A collective call."""
    step, size = tiling.step, tiling.batch_size
    backend = step.backend
    saved, stats = start(tiling, weight, batch.embeddings, batch.labels)
    if step.predicts:
        stats.predictions = backend.empty([size], "int64")
    if size == 0:
        stats.per_rank = backend.zeros([batch.comm.world_size, 1], step.accumulate_dtype)
        return saved, stats

    if hard_negatives is not None:
        stats.reweighting = _reweighting(tiling, stats, batch, hard_negatives, faults)
    if step.label_smoothing:
        stats.centre_sum = backend.zeros([tiling.width], step.accumulate_dtype)
    spare = tiling.spare_logits()
    for tile in tiling.tiles:
        centres, logits = tiling.gather(tile, saved), tiling.logits(tile, saved, spare)
        tiling.exponentiate(tile, saved, stats, centres, logits)
        if stats.centre_sum is not None:
            stats.centre_sum = stats.centre_sum + backend.column_sums(
                centres, step.accumulate_dtype
            )
    if stats.centre_sum is not None:
        # A sample's cosines add up to its product with the sum of the centres.
        first = 1 + ops.COSINE_SUM * size
        stats.per_rank[0, first : first + size] = (saved.normalized * stats.centre_sum).sum(1)

    if not batch.comm.is_alone:
        stats.per_rank = batch.comm.all_gather(stats.per_rank[0])
    backend.run(
        ops.CombineRanks(
            statistics=stats.per_rank, results=stats.results, predictions=stats.predictions
        )
    )
    return saved, stats

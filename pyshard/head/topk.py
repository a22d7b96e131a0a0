"""Finds each embedding's nearest centres, over all ranks' classes."""

import math
from typing import Any, NamedTuple

from pyshard.head import forward, ops
from pyshard.head.batch import GlobalBatch
from pyshard.head.forward import StepConfig
from pyshard.head.ops import Array
from pyshard.head.sampling import SampledClasses

# Embeddings are taken in blocks, so that a tile's cosines and the ranks' candidates stay small.
_MAX_ROWS = 4096
_MAX_CANDIDATES = 1 << 22


class TopK(NamedTuple):
    """The result of `PartialFC.topk`. Both are [this rank's embeddings, k], nearest first."""

    cosines: Any
    classes: Any


def _merge(step: StepConfig, parts: list[TopK], k: int) -> TopK:
    cosines, classes = (step.backend.concatenate(each, 1) for each in zip(*parts, strict=True))
    cosines, columns = step.backend.topk(cosines, k)
    return TopK(cosines, step.backend.take_along(classes, columns, 1))


def _local_topk(step: StepConfig, embeddings: Array, labels: Array, weight: Array, k: int) -> TopK:
    """Search this rank's classes. The result is unsorted, and padded with cosines of -inf."""
    backend, shape = step.backend, [embeddings.shape[0], k]
    tiling = forward.Tiling(step, weight, SampledClasses(), embeddings.shape[0])
    saved, stats = forward.start(tiling, weight, embeddings, labels)
    # An embedding that is not finite has NaN there from the start, and keeps that.
    zero_if_finite = stats.results[ops.NORM][:, None] * 0
    best = TopK(
        backend.zeros(shape, step.accumulate_dtype) + (zero_if_finite - math.inf),
        backend.zeros(shape, "int64"),
    )
    spare = tiling.spare_logits()
    for tile in tiling.tiles:
        cosines = tiling.logits(tile, saved, spare)
        backend.matmul(
            saved.normalized_compute, tiling.gather(tile, saved), cosines, transposed="right"
        )
        backend.run(
            ops.UpdateTopK(
                logits=cosines,
                count=tile.size,
                first_class=step.shard.classes.start + tile.start // step.sub_centres,
                sub_centres=step.sub_centres,
                cosines=best.cosines,
                classes=best.classes,
            )
        )
    return best


def topk(step: StepConfig, batch: GlobalBatch, weight: Array, k: int) -> TopK:
    """Return the k nearest classes of this rank's embeddings. A collective call."""
    backend, comm, own = step.backend, batch.comm, batch.local_rows
    size = batch.embeddings.shape[0]
    rows = max(1, min(_MAX_ROWS, _MAX_CANDIDATES // (k * comm.world_size)))
    blocks = []
    for start in range(0, size, rows):
        block = slice(start, min(start + rows, size))
        found = _local_topk(step, batch.embeddings[block], batch.labels[block], weight, k)
        cosines, classes = comm.all_gather(found.cosines), comm.all_gather(found.classes)
        ours = slice(max(own.start, start) - start, min(own.stop, block.stop) - start)
        if ours.start < ours.stop:
            parts = [TopK(cosines[r, ours], classes[r, ours]) for r in range(comm.world_size)]
            blocks.append(_merge(step, parts, k))
    if not blocks:
        return TopK(backend.empty([0, k], step.accumulate_dtype), backend.empty([0, k], "int64"))
    return TopK(*(backend.concatenate(each) for each in zip(*blocks, strict=True)))

"""Each embedding's nearest centres, over all ranks' classes."""

import math
from typing import Any, NamedTuple

from pyshard.head import passes, softmax
from pyshard.head.batch import GlobalBatch
from pyshard.head.passes import Array
from pyshard.head.sampling import Sample
from pyshard.head.softmax import Step

# Embeddings are taken in blocks, so that a tile's cosines and the ranks' candidates stay small.
_MAX_ROWS = 4096
_MAX_CANDIDATES = 1 << 22


class Nearest(NamedTuple):
    """Both are [this rank's embeddings, k], from the nearest."""

    cosines: Any
    classes: Any


def _best(step: Step, parts: list[Nearest], k: int) -> Nearest:
    cosines, classes = (step.backend.concatenate(each, 1) for each in zip(*parts, strict=True))
    cosines, columns = step.backend.highest(cosines, k)
    return Nearest(cosines, step.backend.take_along(classes, columns, 1))


def _among_own_classes(
    step: Step, embeddings: Array, labels: Array, weight: Array, k: int
) -> Nearest:
    """In no order. Where the rank has fewer than k, the other cosines are -inf."""
    backend, shape = step.backend, [embeddings.shape[0], k]
    work = softmax.Tiles(step, weight, Sample(), embeddings.shape[0])
    saved, totals = softmax.start(work, weight, embeddings, labels)
    # An embedding that is not finite has NaN there from the start, and keeps that.
    zero_if_finite = totals.results[passes.NORM][:, None] * 0
    best = Nearest(
        backend.zeros(shape, step.real) + (zero_if_finite - math.inf), backend.zeros(shape, "int64")
    )
    spare = work.spare_logits()
    for tile in work.all:
        cosines = work.logits(tile, saved, spare)
        backend.multiply(saved.narrow_units, work.gather(tile, saved), cosines, transposed="right")
        backend.run(
            passes.KeepNearest(
                logits=cosines,
                count=tile.size,
                first_class=step.shard.classes.start + tile.start,
                cosines=best.cosines,
                classes=best.classes,
            )
        )
    return best


def topk(step: Step, batch: GlobalBatch, weight: Array, k: int) -> Nearest:
    """A collective call. The batch has no labels but ignored ones."""
    backend, ranks, own = step.backend, batch.ranks, batch.own
    size = batch.embeddings.shape[0]
    rows = max(1, min(_MAX_ROWS, _MAX_CANDIDATES // (k * ranks.size)))
    blocks = []
    for start in range(0, size, rows):
        block = slice(start, min(start + rows, size))
        found = _among_own_classes(step, batch.embeddings[block], batch.labels[block], weight, k)
        cosines, classes = ranks.gather(found.cosines), ranks.gather(found.classes)
        ours = slice(max(own.start, start) - start, min(own.stop, block.stop) - start)
        if ours.start < ours.stop:
            parts = [Nearest(cosines[r, ours], classes[r, ours]) for r in range(ranks.size)]
            blocks.append(_best(step, parts, k))
    if not blocks:
        return Nearest(backend.empty([0, k], step.real), backend.empty([0, k], "int64"))
    return Nearest(*(backend.concatenate(each) for each in zip(*blocks, strict=True)))

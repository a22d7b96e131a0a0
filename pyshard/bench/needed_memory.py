"""The most memory that a run will take, worked out before it allocates any."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

from pyshard.bench.free_memory import Free
from pyshard.bench.sizes import HeadSizes, ReshardSizes
from pyshard.errors import UnavailableError

_FLOAT = 4
# The check's chunks, and what the allocator keeps of them.
_RESHARD_OVERHEAD = 160 << 20
# A rank's views in each library, and its part of the plan.
_RANK_OVERHEAD = 4 << 10
# What torch loads on first use, BLAS's workspaces, and what the allocator keeps.
_HEAD_OVERHEAD = 400 << 20


def for_resharding(sizes: ReshardSizes) -> int:
    shards = 2 * sizes.classes * sizes.width * _FLOAT
    # To cast, torch.cat makes temporary copies of a new shard's pieces.
    pieces = math.ceil(sizes.classes / sizes.new_ranks) * sizes.width * _FLOAT
    formula = 2 * (sizes.classes + sizes.width) * _FLOAT
    ranks = (sizes.old_ranks + sizes.new_ranks) * _RANK_OVERHEAD
    return shards + pieces + formula + ranks + _RESHARD_OVERHEAD


def for_head(sizes: HeadSizes) -> int:
    """Rounds are interleaved, so all the contenders are in memory at once."""
    # The textbook's sample is never smaller than the batch.
    sampled = max(sizes.sampled, min(sizes.batch, sizes.classes))
    centres = sizes.classes * sizes.width * _FLOAT
    sample = sampled * sizes.width * _FLOAT
    logits = sampled * sizes.batch * _FLOAT
    embeddings = sizes.batch * sizes.width * _FLOAT

    # The centres, and the momentum of each of two optimizers.
    ours = 3 * centres + 2 * sample + logits
    # The centres, their momentum, their gradient, and that again with weight decay.
    textbook = 4 * centres + 4 * sample + 5 * logits
    products = 2 * sample + logits
    # Sampling sorts a score for each class, with its index.
    scores = 32 * sizes.classes
    return ours + textbook + products + scores + 20 * embeddings + _HEAD_OVERHEAD


def require_room(free: Free, resharding: ReshardSizes, head: HeadSizes | None) -> None:
    """The resharding's memory is freed before the head takes any."""

    def needed(classes: int) -> int:
        size = for_resharding(replace(resharding, classes=classes))
        if head is not None:
            size = max(size, for_head(replace(head, classes=classes)))
        return size

    size = needed(resharding.classes)
    if size <= free.size:
        return

    most = _most_classes(needed, free)
    remedies = [f"lower --classes to {most}" if most else "free some memory"]
    remedies.append("lower --width" if head is None else "lower --width, --batch or --sample-rate")
    if head is not None and for_resharding(resharding) <= free.size:
        remedies.append("pass --no-head")
    raise UnavailableError(
        f"These sizes need about {size / 1e9:,.2f} GB, but {free.size / 1e9:,.2f} GB is free "
        f"{free.where}. To fit, {'; or '.join(remedies)}."
    )


def _most_classes(needed: Callable[[int], int], free: Free) -> int:
    """With a tenth to spare, since what is free will have changed by the next attempt."""
    candidates = range(1, free.size // _FLOAT)
    most = bisect_right(candidates, 0.9 * free.size, key=needed)
    unit: int = 10 ** max(0, len(str(most)) - 2)
    return most // unit * unit

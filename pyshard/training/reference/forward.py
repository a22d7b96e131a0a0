"""The twins of the passes around the forward pass's products."""

import torch
from torch import Tensor

from pyshard.head import ops
from pyshard.head.ops import BEST, CLASS_BASE, CLASS_HIGH, CLASS_LOW, COSINE, ROW_MAX, SUM_EXP
from pyshard.training.reference import vectors
from pyshard.training.reference.hashes import LOW_32


def _slots(op: ops.PrepareBatch) -> Tensor:
    labels: Tensor = op.labels
    slots = labels - op.first_class
    is_ours = (slots >= 0) & (slots < len(op.weight))
    if op.index is not None:
        is_ours &= torch.isin(slots, op.index)
        slots = torch.searchsorted(op.index, slots)
    slots = slots.masked_fill(~is_ours, ops.OTHER_RANK)
    slots.masked_fill_((labels < 0) | (labels >= op.all_classes), ops.WRONG_LABEL)
    if op.ignore_index is not None:
        slots.masked_fill_(labels == op.ignore_index, ops.IGNORED)
    return slots


def prepare_batch(op: ops.PrepareBatch) -> None:
    if len(op.labels) == 0:
        return
    norms = op.results[ops.NORM] = vectors.norms(op.embeddings)
    torch.mul(op.embeddings, vectors.inverse(norms)[:, None], out=op.normalized)
    op.normalized_compute.copy_(op.normalized)
    op.slots.copy_(_slots(op))

    capacity = len(op.weight if op.index is None else op.index)
    sampled = capacity if op.sampled is None else int(op.sampled)
    op.statistics.zero_()[0, 0] = sampled if sampled <= capacity else -1
    centres, _ = vectors.normalized_centres(op.weight, op.index, op.slots)
    rows = vectors.statistic_rows(op.statistics, len(norms))[0]
    rows[ROW_MAX].fill_(-op.scale)
    rows[COSINE] = torch.where(op.slots >= 0, vectors.dot(op.normalized, centres), 0)
    rows[BEST : BEST + 1].fill_(-torch.inf)


def gather_centres(op: ops.GatherCentres) -> None:
    tile = slice(op.first_slot, op.first_slot + op.count)
    slots = torch.arange(tile.start, tile.stop, device=op.out.device)
    op.out[: op.count], inverses = vectors.normalized_centres(op.weight, op.index, slots)
    op.out[op.count :].zero_()
    if op.inverse_norms is not None:
        op.inverse_norms[tile] = inverses
    if op.checksums is not None:
        centres, exists = vectors.centres_at(op.weight, op.index, slots)
        columns = torch.arange(centres.shape[1], device=centres.device)
        bits = (centres.view(torch.int32).long() ^ (columns * 0x9E37_79B1)) & LOW_32
        op.checksums[tile] = (bits * bits).sum(1) * exists


def _find_nearest(op: ops.Exponentiate, nearest: Tensor, cosines: Tensor) -> None:
    best, columns = cosines.max(1)
    slots = columns + op.first_slot
    classes = (slots if op.index is None else op.index[slots]) + op.first_class
    parts = (classes // CLASS_BASE).to(best.dtype), (classes % CLASS_BASE).to(best.dtype)
    nearest.copy_(torch.where(best > nearest[0], torch.stack([best, *parts]), nearest))


def exponentiate(op: ops.Exponentiate) -> None:
    accumulate_dtype = torch.promote_types(op.logits.dtype, torch.float32)
    cosines = op.logits[:, : op.count].to(accumulate_dtype, copy=True)
    slots = torch.arange(op.count, device=cosines.device) + op.first_slot
    if op.sampled is not None:
        cosines.masked_fill_(slots >= op.sampled, -torch.inf)
    rows = None
    if op.statistics is not None:
        rows = vectors.statistic_rows(op.statistics, len(cosines))[0]
        if len(rows) > BEST:
            _find_nearest(op, rows[BEST:], cosines)
    cosines.masked_fill_(slots == op.slots[:, None], -torch.inf)
    is_filtered = cosines > op.filter_threshold if op.filter_threshold else None
    if is_filtered is not None:
        cosines.masked_fill_(is_filtered, 0)

    row_max = cosines.amax(1).clamp_min(-1) * op.scale
    if op.row_max is not None:
        op.row_max[op.tile] = row_max
    values = cosines.mul_(op.scale).sub_(row_max[:, None]).exp_()
    if rows is not None:
        new_max = torch.maximum(rows[ROW_MAX], row_max)
        rows[SUM_EXP].mul_((rows[ROW_MAX] - new_max).exp()).add_(
            values.sum(1) * (row_max - new_max).exp()
        )
        rows[ROW_MAX] = new_max

    if is_filtered is not None:
        values.masked_fill_(is_filtered, 0)
    op.logits[:, : op.count] = values
    op.logits[:, op.count :].zero_()


def update_topk(op: ops.UpdateTopK) -> None:
    """Its heaps are sorted."""
    size, k = op.cosines.shape
    columns = torch.arange(op.count, device=op.classes.device).expand(size, -1)
    cosines = torch.cat([op.cosines.flip(1), op.logits[:, : op.count].to(op.cosines)], 1)
    classes = torch.cat([op.classes.flip(1), columns + op.first_class], 1)
    order = cosines.argsort(dim=1, descending=True, stable=True)[:, :k].flip(1)
    op.cosines.copy_(cosines.gather(1, order))
    op.classes.copy_(classes.gather(1, order))


def combine_ranks(op: ops.CombineRanks) -> None:
    rows = vectors.statistic_rows(op.statistics, op.results.shape[1])
    row_max, new_max = rows[:, ROW_MAX], rows[:, ROW_MAX].amax(0)
    sums = (rows[:, SUM_EXP] * (row_max - new_max).exp()).sum(0)
    op.results[ops.NEGATIVE_LSE] = new_max + sums.log()
    op.results[ops.POSITIVE_COSINE] = rows[:, COSINE].sum(0)
    if op.predictions is not None:
        winners = rows[:, BEST].argmax(0)[None]
        high, low = (rows[:, row].gather(0, winners)[0].long() for row in (CLASS_HIGH, CLASS_LOW))
        op.predictions.copy_(high * CLASS_BASE + low)

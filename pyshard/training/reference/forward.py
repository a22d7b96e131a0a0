"""References for the ops of the forward pass, up to the softmax statistics."""

import torch
from torch import Tensor

from pyshard.head import ops
from pyshard.head.ops import BEST, CLASS_BASE, CLASS_HIGH, CLASS_LOW, COSINE, ROW_MAX, SUM_EXP
from pyshard.training.reference.sampling import LOW_32


def row_norms_of(rows: Tensor) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return found


def dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1)


def inverse_of_norm(lengths: Tensor) -> Tensor:
    return lengths.clamp_min(ops.MIN_NORM).reciprocal()


def slots_of(groups: Tensor, sub_centres: int) -> Tensor:
    """Return the positions in these groups, each of which has `sub_centres` adjacent ones."""
    within = torch.arange(sub_centres, device=groups.device)
    return (groups[:, None] * sub_centres + within).flatten()


def by_centre(weight: Tensor, index: Tensor | None, width: int) -> tuple[Tensor, Tensor | None]:
    """Return the weight with a row for each sub-centre, and an index of those rows."""
    sub_centres = weight.shape[1] // width
    rows = weight.view(len(weight) * sub_centres, width)
    return rows, None if index is None else slots_of(index, sub_centres)


def _keep_nearest_sub_centres(cosines: Tensor, sub_centres: int) -> None:
    if sub_centres > 1:
        by_class = torch.unflatten(cosines, 1, (-1, sub_centres))
        nearest = by_class.argmax(2, keepdim=True)
        is_other = torch.arange(sub_centres, device=cosines.device) != nearest
        by_class.masked_fill_(is_other, -torch.inf)


def _centres_at(weight: Tensor, index: Tensor | None, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slots' centres in the accumulate dtype, zero for padding, and which exist."""
    accumulate_dtype = torch.promote_types(weight.dtype, torch.float32)
    if len(weight) == 0 or (index is not None and len(index) == 0):
        zeros = weight.new_zeros(len(slots), weight.shape[1], dtype=accumulate_dtype)
        return zeros, torch.zeros_like(slots, dtype=torch.bool)
    rows = slots.clamp_min(0) if index is None else index[slots.clamp_min(0)]
    exists = (slots >= 0) & (rows < len(weight))
    centres = weight.index_select(0, rows.clamp_max(len(weight) - 1)).to(accumulate_dtype)
    return centres.masked_fill_(~exists[:, None], 0), exists


def normalized_centres(
    weight: Tensor, index: Tensor | None, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the slots' normalized centres and inverse norms, both zero for padding."""
    centres, exists = _centres_at(weight, index, slots)
    inverses = torch.where(exists, inverse_of_norm(row_norms_of(centres)), 0)
    return centres * inverses[:, None], inverses


def statistic_rows(statistics: Tensor, size: int) -> Tensor:
    """View the statistics as [ranks, rows, B], without the counts."""
    return torch.unflatten(statistics[:, 1:], 1, (-1, size))


def tile_factors(results: Tensor, row_max: Tensor) -> Tensor:
    lse = results[ops.NEGATIVE_LSE]
    return results[ops.LSE_GRAD] * torch.where(lse == -torch.inf, 0, (row_max - lse).exp())


def _places(op: ops.PrepareBatch) -> Tensor:
    """Return each label's place among the sampled classes, or why it has none."""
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
    norms = op.results[ops.NORM] = row_norms_of(op.embeddings)
    torch.mul(op.embeddings, inverse_of_norm(norms)[:, None], out=op.normalized)
    op.normalized_compute.copy_(op.normalized)

    places, width = _places(op), op.normalized.shape[1]
    count, (weight, index) = op.weight.shape[1] // width, by_centre(op.weight, op.index, width)
    centres, _ = normalized_centres(weight, index, slots_of(places, count))
    cosines = dot(op.normalized.repeat_interleave(count, 0), centres).view(-1, count)
    op.slots.copy_(torch.where(places >= 0, places * count + cosines.argmax(1), places))

    capacity = len(op.weight if op.index is None else op.index)
    sampled = capacity if op.sampled is None else int(op.sampled)
    op.statistics.zero_()[0, 0] = sampled if sampled <= capacity else -1
    rows = statistic_rows(op.statistics, len(norms))[0]
    rows[ROW_MAX].fill_(-op.scale)
    rows[COSINE] = torch.where(op.slots >= 0, cosines.amax(1), 0)
    rows[BEST : BEST + 1].fill_(-torch.inf)


def gather_centres(op: ops.GatherCentres) -> None:
    tile = slice(op.first_slot, op.first_slot + op.count)
    slots = torch.arange(tile.start, tile.stop, device=op.out.device)
    weight, index = by_centre(op.weight, op.index, op.out.shape[1])
    op.out[: op.count], inverses = normalized_centres(weight, index, slots)
    op.out[op.count :].zero_()
    if op.inverse_norms is not None:
        op.inverse_norms[tile] = inverses
    if op.checksums is not None:
        centres, exists = _centres_at(weight, index, slots)
        columns = torch.arange(centres.shape[1], device=centres.device)
        bits = (centres.view(torch.int32).long() ^ (columns * 0x9E37_79B1)) & LOW_32
        op.checksums[tile] = (bits * bits).sum(1) * exists


def _find_nearest(op: ops.Exponentiate, nearest: Tensor, cosines: Tensor) -> None:
    best, columns = cosines.max(1)
    places = (columns + op.first_slot) // op.sub_centres
    classes = (places if op.index is None else op.index[places]) + op.first_class
    parts = (classes // CLASS_BASE).to(best.dtype), (classes % CLASS_BASE).to(best.dtype)
    nearest.copy_(torch.where(best > nearest[0], torch.stack([best, *parts]), nearest))


def _reweight(op: ops.Exponentiate, cosines: Tensor) -> tuple[Tensor, Tensor | int, Tensor | int]:
    """Return the negative cosines as they count, their derivatives, and the headroom."""
    if op.reweighting is not None:
        constant, linear, quadratic, headroom = op.reweighting[: ops.THRESHOLDS]
        is_hard = cosines > op.reweighting[ops.THRESHOLDS :, None]
        values = torch.where(is_hard, constant + (linear + quadratic * cosines) * cosines, cosines)
        return values, torch.where(is_hard, linear + 2 * quadratic * cosines, 1), headroom
    if op.filter_threshold:
        is_filtered = cosines > op.filter_threshold
        return cosines.masked_fill_(is_filtered, 0), ~is_filtered, 0
    return cosines, 1, 0


def exponentiate(op: ops.Exponentiate) -> None:
    accumulate_dtype = torch.promote_types(op.logits.dtype, torch.float32)
    cosines = op.logits[:, : op.count].to(accumulate_dtype, copy=True)
    _keep_nearest_sub_centres(cosines, op.sub_centres)
    places = (torch.arange(op.count, device=cosines.device) + op.first_slot) // op.sub_centres
    if op.sampled is not None:
        cosines.masked_fill_(places >= op.sampled, -torch.inf)
    rows = None
    if op.statistics is not None:
        rows = statistic_rows(op.statistics, len(cosines))[0]
        if len(rows) > BEST:
            _find_nearest(op, rows[BEST:], cosines)
    cosines.masked_fill_(places == op.slots[:, None] // op.sub_centres, -torch.inf)
    cosines, derivatives, headroom = _reweight(op, cosines)

    row_max = cosines.amax(1).clamp_min(-1) * op.scale + headroom
    if op.row_max is not None:
        op.row_max[op.tile] = row_max
    values = cosines.mul_(op.scale).sub_(row_max[:, None]).exp_()
    if rows is not None:
        new_max = torch.maximum(rows[ROW_MAX], row_max)
        rows[SUM_EXP].mul_((rows[ROW_MAX] - new_max).exp()).add_(
            values.sum(1) * (row_max - new_max).exp()
        )
        rows[ROW_MAX] = new_max

    op.logits[:, : op.count] = values.mul_(derivatives)
    op.logits[:, op.count :].zero_()


def update_topk(op: ops.UpdateTopK) -> None:
    """Keep each row sorted, which is one valid order of a heap."""
    size, k = op.cosines.shape
    _keep_nearest_sub_centres(op.logits[:, : op.count], op.sub_centres)
    columns = torch.arange(op.count, device=op.classes.device).expand(size, -1)
    cosines = torch.cat([op.cosines.flip(1), op.logits[:, : op.count].to(op.cosines)], 1)
    classes = torch.cat([op.classes.flip(1), columns // op.sub_centres + op.first_class], 1)
    order = cosines.argsort(dim=1, descending=True, stable=True)[:, :k].flip(1)
    op.cosines.copy_(cosines.gather(1, order))
    op.classes.copy_(classes.gather(1, order))


def combine_ranks(op: ops.CombineRanks) -> None:
    rows = statistic_rows(op.statistics, op.results.shape[1])
    row_max, new_max = rows[:, ROW_MAX], rows[:, ROW_MAX].amax(0)
    sums = (rows[:, SUM_EXP] * (row_max - new_max).exp()).sum(0)
    op.results[ops.NEGATIVE_LSE] = new_max + sums.log()
    op.results[ops.POSITIVE_COSINE] = rows[:, COSINE].sum(0)
    if op.predictions is not None:
        winners = rows[:, BEST].argmax(0)[None]
        high, low = (rows[:, row].gather(0, winners)[0].long() for row in (CLASS_HIGH, CLASS_LOW))
        op.predictions.copy_(high * CLASS_BASE + low)

"""References for the ops of the forward pass, with the margins and the cross-entropy."""

import math

import torch
from torch import Tensor

from pyshard.head import ops
from pyshard.head.ops import BEST, CLASS_BASE, CLASS_HIGH, CLASS_LOW, COSINE, ROW_MAX, SUM_EXP
from pyshard.training.reference.sampling import LOW_32

_ADAFACE_EPSILON = 1e-3


def row_norms_of(rows: Tensor) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return found


def dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1)


def inverse_of_norm(lengths: Tensor) -> Tensor:
    return lengths.clamp_min(ops.MIN_NORM).reciprocal()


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


def _statistic_rows(statistics: Tensor, size: int) -> Tensor:
    """View the statistics as [ranks, rows, B], without the counts."""
    return torch.unflatten(statistics[:, 1:], 1, (-1, size))


def tile_factors(results: Tensor, row_max: Tensor) -> Tensor:
    lse = results[ops.NEGATIVE_LSE]
    return results[ops.LSE_GRAD] * torch.where(lse == -torch.inf, 0, (row_max - lse).exp())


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
    norms = op.results[ops.NORM] = row_norms_of(op.embeddings)
    torch.mul(op.embeddings, inverse_of_norm(norms)[:, None], out=op.normalized)
    op.normalized_compute.copy_(op.normalized)
    op.slots.copy_(_slots(op))

    capacity = len(op.weight if op.index is None else op.index)
    sampled = capacity if op.sampled is None else int(op.sampled)
    op.statistics.zero_()[0, 0] = sampled if sampled <= capacity else -1
    centres, _ = normalized_centres(op.weight, op.index, op.slots)
    rows = _statistic_rows(op.statistics, len(norms))[0]
    rows[ROW_MAX].fill_(-op.scale)
    rows[COSINE] = torch.where(op.slots >= 0, dot(op.normalized, centres), 0)
    rows[BEST : BEST + 1].fill_(-torch.inf)


def gather_centres(op: ops.GatherCentres) -> None:
    tile = slice(op.first_slot, op.first_slot + op.count)
    slots = torch.arange(tile.start, tile.stop, device=op.out.device)
    op.out[: op.count], inverses = normalized_centres(op.weight, op.index, slots)
    op.out[op.count :].zero_()
    if op.inverse_norms is not None:
        op.inverse_norms[tile] = inverses
    if op.checksums is not None:
        centres, exists = _centres_at(op.weight, op.index, slots)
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
        rows = _statistic_rows(op.statistics, len(cosines))[0]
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
    """Keep each row sorted, which is one valid order of a heap."""
    size, k = op.cosines.shape
    columns = torch.arange(op.count, device=op.classes.device).expand(size, -1)
    cosines = torch.cat([op.cosines.flip(1), op.logits[:, : op.count].to(op.cosines)], 1)
    classes = torch.cat([op.classes.flip(1), columns + op.first_class], 1)
    order = cosines.argsort(dim=1, descending=True, stable=True)[:, :k].flip(1)
    op.cosines.copy_(cosines.gather(1, order))
    op.classes.copy_(classes.gather(1, order))


def combine_ranks(op: ops.CombineRanks) -> None:
    rows = _statistic_rows(op.statistics, op.results.shape[1])
    row_max, new_max = rows[:, ROW_MAX], rows[:, ROW_MAX].amax(0)
    sums = (rows[:, SUM_EXP] * (row_max - new_max).exp()).sum(0)
    op.results[ops.NEGATIVE_LSE] = new_max + sums.log()
    op.results[ops.POSITIVE_COSINE] = rows[:, COSINE].sum(0)
    if op.predictions is not None:
        winners = rows[:, BEST].argmax(0)[None]
        high, low = (rows[:, row].gather(0, winners)[0].long() for row in (CLASS_HIGH, CLASS_LOW))
        op.predictions.copy_(high * CLASS_BASE + low)


def _angles(cosines: Tensor) -> tuple[Tensor, Tensor]:
    """Return the angles and their derivatives, which are 0 at cosines of -1 and 1."""
    is_at_end = cosines.abs() >= 1 - torch.finfo(cosines.dtype).eps
    derivatives = torch.where(is_at_end, 0, -((1 - cosines) * (1 + cosines)).rsqrt())
    return cosines.clamp(-1, 1).acos(), derivatives


def _combined(
    margin: ops.MarginParameters, cosines: Tensor, keeps_falling: bool
) -> tuple[Tensor, Tensor]:
    if margin.m1 == 1 and margin.m2 == 0:
        return cosines - margin.m3, torch.ones_like(cosines)
    angles, derivatives = _angles(cosines)
    angles = margin.m1 * angles + margin.m2
    turns = (angles / math.pi).floor().clamp_min(0) * keeps_falling
    angles = angles - turns * math.pi
    return angles.cos() - 2 * turns - margin.m3, -angles.sin() * margin.m1 * derivatives


def _adaface(
    margin: ops.MarginParameters, cosines: Tensor, norms: Tensor, is_counted: Tensor
) -> tuple[Tensor, Tensor]:
    mean, std = margin.batch_mean, margin.batch_std
    assert mean is not None
    assert std is not None
    clamped = norms.clamp(0.001, 100)
    seen = clamped[is_counted]
    if margin.momentum and len(seen) > 1 and norms[is_counted].isfinite().all():
        mean += margin.momentum * (seen.mean() - mean)
        std += margin.momentum * (seen.std() - std)
    quality = (margin.h * (clamped - mean) / (std + _ADAFACE_EPSILON)).clamp(-1, 1)
    angles, derivatives = _angles(cosines)
    moved = angles - margin.m2 * quality
    kept = moved.clamp(_ADAFACE_EPSILON, math.pi - _ADAFACE_EPSILON)
    derivatives = torch.where(kept == moved, -kept.sin() * derivatives, 0)
    return kept.cos() - margin.m2 * (1 + quality), derivatives


def _targets(op: ops.CrossEntropy, is_counted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positive cosines with their margin, and the margin's derivatives."""
    cosines, margin = op.results[ops.POSITIVE_COSINE], op.margin
    if margin is None:
        assert op.targets is not None
        targets, derivatives = op.targets, torch.zeros_like(cosines)
    elif margin.batch_mean is None:
        targets, derivatives = _combined(margin, cosines, keeps_falling=not op.straight_through)
    else:
        targets, derivatives = _adaface(margin, cosines, op.results[ops.NORM], is_counted)
    return targets, torch.ones_like(derivatives) if op.straight_through else derivatives


def _record_fault(op: ops.CrossEntropy) -> bool:
    if op.fault is None or op.cause is None:
        return False
    wrong, counts = (op.slots == ops.WRONG_LABEL).nonzero()[:1, 0], op.statistics[:, 0]
    if op.fault == 0 and (len(wrong) or (counts < 0).any()):
        op.fault.fill_(math.nan)
        if len(wrong) and op.own_start <= wrong < op.own_stop:
            op.cause[0], op.cause[1:] = ops.LABEL_FAULT, op.labels[wrong]
        elif counts[op.rank] < 0:
            op.cause[0] = ops.CAPACITY_FAULT
    return bool(op.fault != 0)


def _write_losses(op: ops.CrossEntropy, shares: Tensor, is_counted: Tensor) -> None:
    """Write each sample's loss and gradients. `shares` are the samples' weights in the mean."""
    results, scale, smoothing = op.results, op.scale, op.label_smoothing * op.scale
    targets, derivatives = _targets(op, is_counted)
    excess = results[ops.NEGATIVE_LSE] - scale * targets
    losses, negative_probability = (
        excess.clamp_min(0) + (-excess.abs()).exp().log1p(),
        excess.sigmoid(),
    )
    smoothing_share = 1 / op.statistics[:, 0].sum().clamp_min(1)
    if smoothing:
        sums = _statistic_rows(op.statistics, len(shares))[:, ops.COSINE_SUM].sum(0)
        means = (sums + targets - results[ops.POSITIVE_COSINE]) * smoothing_share
        losses += smoothing * (targets - means)

    sum_grads = -shares * smoothing * smoothing_share
    target_grads = shares * (smoothing - scale * negative_probability) + sum_grads
    results[ops.SAMPLE_LOSS] = losses
    results[ops.LSE_GRAD] = shares * scale * negative_probability
    results[ops.COSINE_GRAD] = target_grads * derivatives - sum_grads
    results[ops.TARGET_GRAD] = target_grads
    results[ops.SUM_GRAD] = sum_grads
    results[ops.SAMPLE_LOSS :].masked_fill_(~is_counted, 0)


def cross_entropy(op: ops.CrossEntropy) -> None:
    size = len(op.slots)
    is_faulty = size > 0 and _record_fault(op)
    op.loss.fill_(math.nan if is_faulty else 0)
    op.max_factor.fill_(1e-30)
    if is_faulty:
        op.results[ops.SAMPLE_LOSS :].zero_()[0] = math.nan
        return
    if op.draws is not None:
        op.draws += 1
    if size == 0:
        return

    is_counted = op.slots != ops.IGNORED
    weights = torch.where(is_counted, 1 if op.weights is None else op.weights, 0)
    total = weights.to(op.loss.dtype).sum()
    shares = weights / torch.where(total == 0, 1, total)
    _write_losses(op, shares, is_counted)
    op.loss.copy_((op.results[ops.SAMPLE_LOSS] * shares).sum())
    row_max = _statistic_rows(op.statistics, size)[op.rank, ops.ROW_MAX]
    op.max_factor.copy_(tile_factors(op.results, row_max).abs().amax().clamp_min(1e-30))

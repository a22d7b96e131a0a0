"""References for the built-in margins and the cross-entropy."""

import math

import torch
from torch import Tensor

from pyshard.head import ops
from pyshard.training.reference.forward import statistic_rows, tile_factors

_ADAFACE_EPSILON = 1e-3


def _angles(cosines: Tensor) -> tuple[Tensor, Tensor]:
    """Return the angles and their derivatives, which are 0 at cosines of -1 and 1."""
    is_at_end = cosines.abs() >= 1 - torch.finfo(cosines.dtype).eps
    derivatives = torch.where(is_at_end, 0, -((1 - cosines) * (1 + cosines)).rsqrt())
    return cosines.clamp(-1, 1).acos(), derivatives


def prepare_reweighting(op: ops.PrepareReweighting) -> None:
    margin, out = op.margin, op.reweighting
    cosines = statistic_rows(op.statistics, len(op.slots))[:, ops.COSINE].sum(0)
    wider = (_angles(cosines)[0] + margin.m2).cos() if margin.m2 else cosines
    out[ops.THRESHOLDS :] = wider - margin.m3
    if margin.running_t is None:
        out[: ops.HEADROOM] = out.new_tensor([margin.t, margin.t + 1, 0])
    else:
        t, mean = margin.running_t.data, cosines[op.slots != ops.IGNORED].mean()
        is_faulty = (op.slots == ops.WRONG_LABEL).any() or (op.statistics[:, 0] < 0).any()
        if mean.isfinite() and not is_faulty and (op.fault is None or op.fault == 0):
            t.copy_(t + margin.momentum * (mean - t.to(mean.dtype)))
        out[: ops.HEADROOM] = out.new_tensor([0, t.item(), 1])
    out[ops.HEADROOM] = (out[ops.LINEAR].abs() + 2 * out[ops.QUADRATIC]).log()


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
        keeps_falling = margin.keeps_falling and not op.straight_through
        targets, derivatives = _combined(margin, cosines, keeps_falling)
        is_low = cosines <= margin.min_cosine
        targets = torch.where(is_low, cosines - margin.fallback_margin, targets)
        derivatives = torch.where(is_low, 1, derivatives)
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
        sums = statistic_rows(op.statistics, len(shares))[:, ops.COSINE_SUM].sum(0)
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
    row_max = statistic_rows(op.statistics, size)[op.rank, ops.ROW_MAX]
    op.max_factor.copy_(tile_factors(op.results, row_max).abs().amax().clamp_min(1e-30))

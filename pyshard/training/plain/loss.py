"""The twin of the margins and the cross-entropy."""

import math

import torch
from torch import Tensor

from pyshard.head import passes
from pyshard.training.plain import vectors

_ADAFACE_EPSILON = 1e-3


def _angles(cosines: Tensor) -> tuple[Tensor, Tensor]:
    """With their slopes, which are 0 at the very ends."""
    is_at_end = cosines.abs() >= 1 - torch.finfo(cosines.dtype).eps
    slopes = torch.where(is_at_end, 0, -((1 - cosines) * (1 + cosines)).rsqrt())
    return cosines.clamp(-1, 1).acos(), slopes


def _combined(margin: passes.Margin, cosines: Tensor, keeps_falling: bool) -> tuple[Tensor, Tensor]:
    if margin.m1 == 1 and margin.m2 == 0:
        return cosines - margin.m3, torch.ones_like(cosines)
    angles, slopes = _angles(cosines)
    angles = margin.m1 * angles + margin.m2
    turns = (angles / math.pi).floor().clamp_min(0) * keeps_falling
    angles = angles - turns * math.pi
    return angles.cos() - 2 * turns - margin.m3, -angles.sin() * margin.m1 * slopes


def _adaface(
    margin: passes.Margin, cosines: Tensor, norms: Tensor, is_counted: Tensor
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
    angles, slopes = _angles(cosines)
    moved = angles - margin.m2 * quality
    kept = moved.clamp(_ADAFACE_EPSILON, math.pi - _ADAFACE_EPSILON)
    slopes = torch.where(kept == moved, -kept.sin() * slopes, 0)
    return kept.cos() - margin.m2 * (1 + quality), slopes


def _targets(work: passes.CrossEntropy, is_counted: Tensor) -> tuple[Tensor, Tensor]:
    """The own cosines with their margin, and the slopes of that."""
    cosines, margin = work.results[passes.OWN_COSINE], work.margin
    if margin is None:
        assert work.targets is not None
        targets, slopes = work.targets, torch.zeros_like(cosines)
    elif margin.batch_mean is None:
        targets, slopes = _combined(margin, cosines, keeps_falling=not work.straight_through)
    else:
        targets, slopes = _adaface(margin, cosines, work.results[passes.NORM], is_counted)
    return targets, torch.ones_like(slopes) if work.straight_through else slopes


def _record_fault(work: passes.CrossEntropy) -> bool:
    if work.fault is None or work.cause is None:
        return False
    wrong, counts = (work.slots == passes.WRONG_LABEL).nonzero()[:1, 0], work.statistics[:, 0]
    if work.fault == 0 and (len(wrong) or (counts < 0).any()):
        work.fault.fill_(math.nan)
        if len(wrong) and work.own_start <= wrong < work.own_stop:
            work.cause[0], work.cause[1:] = passes.LABEL_FAULT, work.labels[wrong]
        elif counts[work.rank] < 0:
            work.cause[0] = passes.CAPACITY_FAULT
    return bool(work.fault != 0)


def _write_losses(work: passes.CrossEntropy, shares: Tensor, is_counted: Tensor) -> None:
    """`shares` are the samples' weights in the mean."""
    results, scale, smoothing = work.results, work.scale, work.label_smoothing * work.scale
    targets, slopes = _targets(work, is_counted)
    excess = results[passes.NEGATIVE_LSE] - scale * targets
    losses, others = excess.clamp_min(0) + (-excess.abs()).exp().log1p(), excess.sigmoid()
    smoothing_share = 1 / work.statistics[:, 0].sum().clamp_min(1)
    if smoothing:
        sums = vectors.statistic_rows(work.statistics, len(shares))[:, passes.COSINE_SUM].sum(0)
        means = (sums + targets - results[passes.OWN_COSINE]) * smoothing_share
        losses += smoothing * (targets - means)

    sum_slopes = -shares * smoothing * smoothing_share
    target_slopes = shares * (smoothing - scale * others) + sum_slopes
    results[passes.SAMPLE_LOSS] = losses
    results[passes.LSE_SLOPE] = shares * scale * others
    results[passes.COSINE_SLOPE] = target_slopes * slopes - sum_slopes
    results[passes.TARGET_SLOPE] = target_slopes
    results[passes.SUM_SLOPE] = sum_slopes
    results[passes.SAMPLE_LOSS :].masked_fill_(~is_counted, 0)


def cross_entropy(work: passes.CrossEntropy) -> None:
    size = len(work.slots)
    is_faulty = size > 0 and _record_fault(work)
    work.loss.fill_(math.nan if is_faulty else 0)
    work.largest.fill_(1e-30)
    if is_faulty:
        work.results[passes.SAMPLE_LOSS :].zero_()[0] = math.nan
        return
    if work.draws is not None:
        work.draws += 1
    if size == 0:
        return

    is_counted = work.slots != passes.IGNORED
    weights = torch.where(is_counted, 1 if work.weights is None else work.weights, 0)
    total = weights.to(work.loss.dtype).sum()
    shares = weights / torch.where(total == 0, 1, total)
    _write_losses(work, shares, is_counted)
    work.loss.copy_((work.results[passes.SAMPLE_LOSS] * shares).sum())
    peaks = vectors.statistic_rows(work.statistics, size)[work.rank, passes.PEAK]
    work.largest.copy_(vectors.tile_factors(work.results, peaks).abs().amax().clamp_min(1e-30))

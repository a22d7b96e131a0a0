"""The twins of the passes around the forward pass's products."""

import torch
from torch import Tensor

from pyshard.head import passes
from pyshard.head.passes import BEST, CLASS_BASE, CLASS_HIGH, CLASS_LOW, COSINE, PEAK, SUM
from pyshard.training.plain import vectors
from pyshard.training.plain.hashes import LOW_32


def _slots(work: passes.PrepareSamples) -> Tensor:
    labels: Tensor = work.labels
    slots = labels - work.first_class
    is_ours = (slots >= 0) & (slots < len(work.weight))
    if work.index is not None:
        is_ours &= torch.isin(slots, work.index)
        slots = torch.searchsorted(work.index, slots)
    slots = slots.masked_fill(~is_ours, passes.OTHER_RANK)
    slots.masked_fill_((labels < 0) | (labels >= work.all_classes), passes.WRONG_LABEL)
    if work.ignore_index is not None:
        slots.masked_fill_(labels == work.ignore_index, passes.IGNORED)
    return slots


def prepare_samples(work: passes.PrepareSamples) -> None:
    if len(work.labels) == 0:
        return
    norms = work.results[passes.NORM] = vectors.norms(work.embeddings)
    torch.mul(work.embeddings, vectors.inverse(norms)[:, None], out=work.units)
    work.narrow_units.copy_(work.units)
    work.slots.copy_(_slots(work))

    capacity = len(work.weight if work.index is None else work.index)
    sampled = capacity if work.sampled is None else int(work.sampled)
    work.statistics.zero_()[0, 0] = sampled if sampled <= capacity else -1
    centres, _ = vectors.unit_centres(work.weight, work.index, work.slots)
    rows = vectors.statistic_rows(work.statistics, len(norms))[0]
    rows[PEAK].fill_(-work.scale)
    rows[COSINE] = torch.where(work.slots >= 0, vectors.dot(work.units, centres), 0)
    rows[BEST : BEST + 1].fill_(-torch.inf)


def gather_centres(work: passes.GatherCentres) -> None:
    tile = slice(work.first_slot, work.first_slot + work.count)
    slots = torch.arange(tile.start, tile.stop, device=work.out.device)
    work.out[: work.count], inverses = vectors.unit_centres(work.weight, work.index, slots)
    work.out[work.count :].zero_()
    if work.inverse_norms is not None:
        work.inverse_norms[tile] = inverses
    if work.checksums is not None:
        centres, exists = vectors.centres_at(work.weight, work.index, slots)
        columns = torch.arange(centres.shape[1], device=centres.device)
        bits = (centres.view(torch.int32).long() ^ (columns * 0x9E37_79B1)) & LOW_32
        work.checksums[tile] = (bits * bits).sum(1) * exists


def _find_nearest(work: passes.Exponentiate, nearest: Tensor, cosines: Tensor) -> None:
    best, columns = cosines.max(1)
    slots = columns + work.first_slot
    classes = (slots if work.index is None else work.index[slots]) + work.first_class
    parts = (classes // CLASS_BASE).to(best.dtype), (classes % CLASS_BASE).to(best.dtype)
    nearest.copy_(torch.where(best > nearest[0], torch.stack([best, *parts]), nearest))


def exponentiate(work: passes.Exponentiate) -> None:
    real = torch.promote_types(work.logits.dtype, torch.float32)
    cosines = work.logits[:, : work.count].to(real, copy=True)
    slots = torch.arange(work.count, device=cosines.device) + work.first_slot
    if work.sampled is not None:
        cosines.masked_fill_(slots >= work.sampled, -torch.inf)
    rows = None
    if work.statistics is not None:
        rows = vectors.statistic_rows(work.statistics, len(cosines))[0]
        if len(rows) > BEST:
            _find_nearest(work, rows[BEST:], cosines)
    cosines.masked_fill_(slots == work.slots[:, None], -torch.inf)
    is_filtered = cosines > work.filter_threshold if work.filter_threshold else None
    if is_filtered is not None:
        cosines.masked_fill_(is_filtered, 0)

    peaks = cosines.amax(1).clamp_min(-1) * work.scale
    if work.peaks is not None:
        work.peaks[work.tile] = peaks
    values = cosines.mul_(work.scale).sub_(peaks[:, None]).exp_()
    if rows is not None:
        highest = torch.maximum(rows[PEAK], peaks)
        rows[SUM].mul_((rows[PEAK] - highest).exp()).add_(values.sum(1) * (peaks - highest).exp())
        rows[PEAK] = highest

    if is_filtered is not None:
        values.masked_fill_(is_filtered, 0)
    work.logits[:, : work.count] = values
    work.logits[:, work.count :].zero_()


def keep_nearest(work: passes.KeepNearest) -> None:
    """Its heaps are sorted."""
    size, k = work.cosines.shape
    columns = torch.arange(work.count, device=work.classes.device).expand(size, -1)
    cosines = torch.cat([work.cosines.flip(1), work.logits[:, : work.count].to(work.cosines)], 1)
    classes = torch.cat([work.classes.flip(1), columns + work.first_class], 1)
    order = cosines.argsort(dim=1, descending=True, stable=True)[:, :k].flip(1)
    work.cosines.copy_(cosines.gather(1, order))
    work.classes.copy_(classes.gather(1, order))


def combine_ranks(work: passes.CombineRanks) -> None:
    rows = vectors.statistic_rows(work.statistics, work.results.shape[1])
    peaks, highest = rows[:, PEAK], rows[:, PEAK].amax(0)
    sums = (rows[:, SUM] * (peaks - highest).exp()).sum(0)
    work.results[passes.NEGATIVE_LSE] = highest + sums.log()
    work.results[passes.OWN_COSINE] = rows[:, COSINE].sum(0)
    if work.predictions is not None:
        winners = rows[:, BEST].argmax(0)[None]
        high, low = (rows[:, row].gather(0, winners)[0].long() for row in (CLASS_HIGH, CLASS_LOW))
        work.predictions.copy_(high * CLASS_BASE + low)

"""The twins of the passes between the matrix products."""

import torch
from torch import Tensor

from pyshard.head import passes
from pyshard.head.passes import BEST, CLASS_BASE, COSINE, PEAK, SUM


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1)


def _inverse(norms: Tensor) -> Tensor:
    return norms.clamp_min(passes.MIN_NORM).reciprocal()


def _unit_centres(weight: Tensor, index: Tensor | None) -> tuple[Tensor, Tensor]:
    """`weight[index]` as unit vectors, and the inverses of their norms."""
    centres = weight if index is None else weight.index_select(0, index)
    centres = centres.to(torch.promote_types(weight.dtype, torch.float32))
    inverse = _inverse(_norms(centres))
    return centres * inverse[:, None], inverse


def _own_centres(weight: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Like `_unit_centres`, but both are zero for a class of another rank."""
    if len(weight) == 0:
        weight = weight.new_zeros(1, weight.shape[1])
    units, inverse = _unit_centres(weight, classes.clamp_min(0))
    is_ours = classes >= 0
    return torch.where(is_ours[:, None], units, 0), torch.where(is_ours, inverse, 0)


def _tangent(gradient: Tensor, units: Tensor, factors: Tensor) -> Tensor:
    """From the gradient of unit vectors to the vectors', if `factors` are 1 / their norms."""
    radial = _dot(gradient, units)[:, None]
    return torch.addcmul(gradient, units, radial, value=-1).mul_(factors[:, None])


def prepare_samples(work: passes.PrepareSamples) -> None:
    work.norms.copy_(_norms(work.embeddings))
    work.inverse_norms.copy_(_inverse(work.norms))
    torch.mul(work.embeddings, work.inverse_norms[:, None], out=work.units)
    work.narrow_units.copy_(work.units)

    classes = work.labels - work.first_class
    is_ours = (classes >= 0) & (classes < len(work.weight))
    work.classes.copy_(torch.where(is_ours, classes, -1))
    slots = classes if work.index is None else torch.searchsorted(work.index, classes)
    work.slots.copy_(torch.where(is_ours, slots, -1))

    centres, _ = _own_centres(work.weight, work.classes)
    work.statistics[PEAK].fill_(-work.scale)
    work.statistics[SUM].zero_()
    work.statistics[COSINE] = torch.where(is_ours, _dot(work.units, centres), 0)


def gather_centres(work: passes.GatherCentres) -> None:
    units, _ = _unit_centres(work.weight, work.index)
    work.out[: len(units)] = units
    work.out[len(units) :].zero_()


def _find_nearest(work: passes.Exponentiate, nearest: Tensor, cosines: Tensor) -> None:
    columns = cosines.argmax(1)
    best = cosines.gather(1, columns[:, None])[:, 0]
    classes = columns + work.first_slot if work.index is None else work.index[columns]
    classes = classes + work.first_class
    parts = (classes // CLASS_BASE).to(best.dtype), (classes % CLASS_BASE).to(best.dtype)
    nearest.copy_(torch.where(best > nearest[BEST], torch.stack([best, *parts]), nearest))


def exponentiate(work: passes.Exponentiate) -> None:
    cosines = work.logits[:, : work.count].to(work.peaks.dtype, copy=True)
    if work.nearest is not None:
        _find_nearest(work, work.nearest, cosines)
    slots = torch.arange(work.count, device=cosines.device) + work.first_slot
    cosines.masked_fill_(slots == work.slots[:, None], -torch.inf)
    is_filtered = cosines > work.filter_threshold if work.filter_threshold else None
    if is_filtered is not None:
        cosines.masked_fill_(is_filtered, 0)

    work.peaks.copy_(cosines.amax(1).clamp_min(-1) * work.scale)
    values = cosines.mul_(work.scale).sub_(work.peaks[:, None]).exp_()
    if work.statistics is not None:
        peaks, sums = work.statistics[PEAK], work.statistics[SUM]
        highest = torch.maximum(peaks, work.peaks)
        sums.mul_((peaks - highest).exp()).add_(values.sum(1) * (work.peaks - highest).exp())
        peaks.copy_(highest)

    if is_filtered is not None:
        values.masked_fill_(is_filtered, 0)
    work.logits[:, : work.count] = values
    work.logits[:, work.count :].zero_()


def combine_ranks(work: passes.CombineRanks) -> None:
    peaks, sums = work.statistics[:, PEAK], work.statistics[:, SUM]
    highest = peaks.amax(0)
    work.others.copy_(highest + (sums * (peaks - highest).exp()).sum(0).log())
    work.cosines.copy_(work.statistics[:, COSINE].sum(0))


def tile_factors(work: passes.TileFactors) -> None:
    shares = torch.where(work.others == -torch.inf, 0, (work.peaks - work.others).exp())
    work.factors.copy_(work.d_others * work.scale * shares)
    work.largest.copy_(work.factors.abs().amax().clamp_min(1e-30))


def start_unit_gradient(work: passes.StartUnitGradient) -> None:
    centres, _ = _own_centres(work.weight, work.classes)
    torch.mul(centres, work.d_cosines[:, None], out=work.d_units)


def add_unit_gradient(work: passes.AddUnitGradient) -> None:
    work.d_units.addcmul_(work.product, work.factors[:, None])


def weigh_units(work: passes.WeighUnits) -> None:
    work.out.copy_((work.factors / work.largest)[:, None] * work.units)


def project_centres(work: passes.ProjectCentres) -> None:
    units, inverse = _unit_centres(work.weight, work.index)
    product = work.product[: len(units)].to(units.dtype)
    work.rows.copy_(_tangent(product, units, inverse * work.largest))
    work.row_norms.copy_(_norms(work.rows))


def add_own_gradient(work: passes.AddOwnGradient) -> None:
    if len(work.rows) == 0:
        return
    centres, inverse = _own_centres(work.weight, work.classes)
    # Another rank's sample adds zero to the first row.
    slots = work.slots.clamp_min(0)
    work.rows.index_add_(0, slots, _tangent(work.units, centres, inverse * work.d_cosines))
    work.row_norms.index_copy_(0, slots, _norms(work.rows.index_select(0, slots)))


def add_common_gradient(work: passes.AddCommonGradient) -> None:
    units, inverse = _unit_centres(work.weight, work.index)
    work.rows.add_(_tangent(work.d_unit.expand_as(units), units, inverse))
    work.row_norms.copy_(_norms(work.rows))


def project_embeddings(work: passes.ProjectEmbeddings) -> None:
    gradient = _tangent(work.d_units, work.units, work.inverse_norms)
    work.out.copy_(gradient.addcmul_(work.units, work.d_norms[:, None]).mul_(work.factor))

"""The twins of the passes around the backward pass's products."""

import torch
from torch import Tensor

from pyshard.head import passes
from pyshard.training.plain import vectors


def _add_tile(work: passes.NextTile | passes.ProjectEmbeddings, tile: int) -> None:
    assert work.product is not None
    assert work.d_units is not None
    share = vectors.tile_factors(work.results, work.peaks[tile])[:, None] * work.product
    work.d_units.copy_(share if tile == 0 else work.d_units + share)


def next_tile(work: passes.NextTile) -> None:
    if work.product is not None:
        _add_tile(work, work.tile - 1)
    if work.weighed is not None:
        factors = vectors.tile_factors(work.results, work.peaks[work.tile]) / work.largest
        work.weighed.copy_(factors[:, None] * work.units)


def project_centres(work: passes.ProjectCentres) -> None:
    tile = slice(work.first_slot, work.first_slot + work.count)
    inverses, of_product = work.inverse_norms[tile], work.d_loss * work.largest
    units = work.centres[: work.count].to(inverses.dtype)
    d_units = of_product * work.product[: work.count].to(inverses.dtype)
    if work.common is not None:
        d_units += work.common
    rows = vectors.tangent(d_units, units, inverses)
    work.row_norms[tile] = vectors.norms(rows)
    if work.factored is None:
        work.centres[: work.count] = rows
        return
    factors = [inverses * of_product, -inverses * vectors.dot(d_units, units)]
    work.factored.factors[tile] = torch.stack(factors, 1)
    work.factored.label_places[tile] = -1


def _unlabelled_rows(gradient: passes.FactoredGradient, slots: Tensor) -> Tensor:
    factors = gradient.factors[slots]
    rows: Tensor = factors[:, :1] * gradient.products[slots]
    rows += factors[:, 1:] * gradient.centres[slots]
    if gradient.common is not None:
        rows += gradient.inverse_norms[slots, None] * gradient.common
    return rows


def factored_rows(gradient: passes.FactoredGradient, slots: Tensor) -> Tensor:
    places = gradient.label_places[slots]
    whole = gradient.label_rows[places.clamp_min(0)]
    return torch.where((places >= 0)[:, None], whole, _unlabelled_rows(gradient, slots))


def expand_gradient(work: passes.ExpandGradient) -> None:
    slots = torch.arange(len(work.rows), device=work.rows.device)
    work.rows.copy_(factored_rows(work.factored, slots))


def _d_own_cosines(work: passes.AddOwnGradient | passes.ProjectEmbeddings) -> Tensor:
    native: Tensor = work.d_loss * work.results[passes.COSINE_SLOPE]
    return native if work.d_cosines is None else native + work.d_cosines


def add_own_gradient(work: passes.AddOwnGradient) -> None:
    centres, inverses = vectors.unit_centres(work.weight, work.index, work.slots)
    pulls = vectors.tangent(work.units, centres, inverses * _d_own_cosines(work))
    samples = (work.slots >= 0).nonzero()[:, 0]
    slots, places = work.slots[samples].unique(return_inverse=True)
    if work.factored is None:
        assert work.rows is not None
        rows = work.rows[slots] = work.rows[slots].index_add_(0, places, pulls[samples])
    else:
        rows = _unlabelled_rows(work.factored, slots).index_add_(0, places, pulls[samples])
        firsts = torch.empty_like(slots).scatter_reduce_(
            0, places, samples, "amin", include_self=False
        )
        work.factored.label_rows[firsts] = rows
        work.factored.label_places[slots] = firsts
    work.row_norms[slots] = vectors.norms(rows)


def project_embeddings(work: passes.ProjectEmbeddings) -> None:
    if work.product is None:
        work.d_units.zero_()
    else:
        _add_tile(work, len(work.peaks) - 1)
    if work.centre_sum is not None:
        work.d_units += work.results[passes.SUM_SLOPE, :, None] * work.centre_sum
    centres, _ = vectors.unit_centres(work.weight, work.index, work.slots)
    d_units = work.d_loss * work.d_units + _d_own_cosines(work)[:, None] * centres
    factors = work.factor * vectors.inverse(work.results[passes.NORM])
    work.d_units.copy_(vectors.tangent(d_units, work.units, factors))
    if work.d_norms is not None:
        work.d_units += work.d_norms[:, None] * work.units

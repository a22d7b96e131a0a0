"""References for the ops of the backward pass."""

import torch
from torch import Tensor

from pyshard.head import ops
from pyshard.training.reference.forward import (
    by_centre,
    dot,
    inverse_of_norm,
    normalized_centres,
    row_norms_of,
    tile_factors,
)


def _normalize_backward(gradient: Tensor, normalized: Tensor, factors: Tensor) -> Tensor:
    """Take a gradient back through a normalization, whose `factors` are 1 / the norms."""
    radial = dot(gradient, normalized)[:, None]
    return torch.addcmul(gradient, normalized, radial, value=-1).mul_(factors[:, None])


def _add_tile(op: ops.TileBackward | ops.EmbeddingsBackward, tile: int) -> None:
    assert op.product is not None
    assert op.d_normalized is not None
    share = tile_factors(op.results, op.row_max[tile])[:, None] * op.product
    op.d_normalized.copy_(share if tile == 0 else op.d_normalized + share)


def tile_backward(op: ops.TileBackward) -> None:
    if op.product is not None:
        _add_tile(op, op.tile - 1)
    if op.scaled_embeddings is not None:
        factors = tile_factors(op.results, op.row_max[op.tile]) / op.max_factor
        op.scaled_embeddings.copy_(factors[:, None] * op.normalized)


def centres_backward(op: ops.CentresBackward) -> None:
    tile = slice(op.first_slot, op.first_slot + op.count)
    inverses, of_product = op.inverse_norms[tile], op.d_loss * op.max_factor
    normalized = op.centres[: op.count].to(inverses.dtype)
    d_normalized = of_product * op.product[: op.count].to(inverses.dtype)
    if op.smoothing_grad is not None:
        d_normalized += op.smoothing_grad
    rows = _normalize_backward(d_normalized, normalized, inverses)
    op.row_norms[tile] = row_norms_of(rows)
    if op.factored is None:
        op.centres[: op.count] = rows
        return
    factors = [inverses * of_product, -inverses * dot(d_normalized, normalized)]
    op.factored.factors[tile] = torch.stack(factors, 1)
    op.factored.label_positions[tile] = -1


def _unlabelled_rows(gradient: ops.FactoredGradient, slots: Tensor) -> Tensor:
    factors = gradient.factors[slots]
    rows: Tensor = factors[:, :1] * gradient.products[slots]
    rows += factors[:, 1:] * gradient.centres[slots]
    if gradient.smoothing_grad is not None:
        rows += gradient.inverse_norms[slots, None] * gradient.smoothing_grad
    return rows


def factored_rows(gradient: ops.FactoredGradient, slots: Tensor) -> Tensor:
    places = gradient.label_positions[slots]
    whole = gradient.label_rows[places.clamp_min(0)]
    return torch.where((places >= 0)[:, None], whole, _unlabelled_rows(gradient, slots))


def expand_gradient(op: ops.ExpandGradient) -> None:
    slots = torch.arange(len(op.rows), device=op.rows.device)
    op.rows.copy_(factored_rows(op.factored, slots))


def _d_positive_cosines(op: ops.AddPositiveGradient | ops.EmbeddingsBackward) -> Tensor:
    native: Tensor = op.d_loss * op.results[ops.COSINE_GRAD]
    return native if op.d_cosines is None else native + op.d_cosines


def _positive_centres(
    op: ops.AddPositiveGradient | ops.EmbeddingsBackward,
) -> tuple[Tensor, Tensor]:
    return normalized_centres(*by_centre(op.weight, op.index, op.normalized.shape[1]), op.slots)


def add_positive_gradient(op: ops.AddPositiveGradient) -> None:
    centres, inverses = _positive_centres(op)
    positive_grads = _normalize_backward(op.normalized, centres, inverses * _d_positive_cosines(op))
    samples = (op.slots >= 0).nonzero()[:, 0]
    slots, places = op.slots[samples].unique(return_inverse=True)
    if op.factored is None:
        assert op.rows is not None
        rows = op.rows[slots] = op.rows[slots].index_add_(0, places, positive_grads[samples])
    else:
        rows = _unlabelled_rows(op.factored, slots).index_add_(0, places, positive_grads[samples])
        firsts = torch.empty_like(slots).scatter_reduce_(
            0, places, samples, "amin", include_self=False
        )
        op.factored.label_rows[firsts] = rows
        op.factored.label_positions[slots] = firsts
    op.row_norms[slots] = row_norms_of(rows)


def embeddings_backward(op: ops.EmbeddingsBackward) -> None:
    if op.product is None:
        op.d_normalized.zero_()
    else:
        _add_tile(op, len(op.row_max) - 1)
    if op.centre_sum is not None:
        op.d_normalized += op.results[ops.SUM_GRAD, :, None] * op.centre_sum
    centres, _ = _positive_centres(op)
    d_normalized = op.d_loss * op.d_normalized + _d_positive_cosines(op)[:, None] * centres
    factors = op.factor * inverse_of_norm(op.results[ops.NORM])
    op.d_normalized.copy_(_normalize_backward(d_normalized, op.normalized, factors))
    if op.d_norms is not None:
        op.d_normalized += op.d_norms[:, None] * op.normalized

"""The arithmetic on rows that several twins share."""

import torch
from torch import Tensor

from pyshard.head import ops


def norms(rows: Tensor) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return found


def dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1)


def inverse(lengths: Tensor) -> Tensor:
    return lengths.clamp_min(ops.MIN_NORM).reciprocal()


def tangent(gradient: Tensor, normalized: Tensor, factors: Tensor) -> Tensor:
    """From the gradient of unit vectors to the vectors', if `factors` are 1 / their norms."""
    radial = dot(gradient, normalized)[:, None]
    return torch.addcmul(gradient, normalized, radial, value=-1).mul_(factors[:, None])


def centres_at(weight: Tensor, index: Tensor | None, slots: Tensor) -> tuple[Tensor, Tensor]:
    """These slots' centres in the real type, and whether each has one. Those without are zero."""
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
    """These slots' centres as unit vectors, and the inverses of their norms, or else zeros."""
    centres, exists = centres_at(weight, index, slots)
    inverses = torch.where(exists, inverse(norms(centres)), 0)
    return centres * inverses[:, None], inverses


def statistic_rows(statistics: Tensor, size: int) -> Tensor:
    """A view of them as [ranks, rows, B], without the counts."""
    return torch.unflatten(statistics[:, 1:], 1, (-1, size))


def tile_factors(results: Tensor, row_max: Tensor) -> Tensor:
    lse = results[ops.NEGATIVE_LSE]
    return results[ops.LSE_GRAD] * torch.where(lse == -torch.inf, 0, (row_max - lse).exp())

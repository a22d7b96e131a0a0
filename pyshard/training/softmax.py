"""Cosines between the global batch and a rank's centres, a tile of classes at a time.

The loss needs only two numbers for each sample: its cosine with its own centre, and the log of the
sum of the exponentials of its other logits. The margin is then ordinary autograd on two vectors.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyshard.training.batch import GlobalBatch
from pyshard.training.recycler import Recycler
from pyshard.training.row_gradient import RowGradient, Rows

_MIN_NORM = 1e-12
# Elements in a tile of logits, or of centres. A processor wants them in its cache, and a GPU wants
# few launches.
_TILE = {"cpu": 1 << 20, "cuda": 1 << 26}
_MIN_CLASSES = 1024


@dataclass(frozen=True)
class Settings:
    scale: float
    filter_threshold: float
    # Of the operands of the matrix products.
    dtype: torch.dtype
    # Bytes of logits to keep for the backward pass, which computes the others again.
    budget: int
    has_backward: bool
    logit_memory: Recycler
    row_memory: Recycler


def _inverse_norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return norms.clamp_min_(_MIN_NORM).reciprocal_()


def _tangent(gradient: Tensor, units: Tensor, factor: Tensor, out: Tensor | None = None) -> Tensor:
    """From the gradient of unit vectors to that of the vectors, if `factor` is 1 / their norm."""
    radial = torch.linalg.vecdot(gradient, units)[:, None]
    return torch.addcmul(gradient, units, radial, value=-1, out=out).mul_(factor)


class _Tiles:
    def __init__(
        self, weight: Tensor, batch: GlobalBatch, units: Tensor, settings: Settings
    ) -> None:
        self._weight, self._batch, self._settings = weight.detach(), batch, settings
        self._units = units.to(settings.dtype)
        self.real = units.dtype
        self.count = len(weight if batch.index is None else batch.index)
        # A multiple of 64 keeps the rows of a tile aligned for tensor cores.
        size = max(_MIN_CLASSES, _TILE[weight.device.type] // max(units.shape) // 64 * 64)
        classes = range(self.count if len(units) else 0)
        self.spans = [classes[start : start + size] for start in classes[::size]]

    def new_rows(self) -> Tensor:
        shape = self.count, self._weight.shape[1]
        return self._settings.row_memory.empty(shape, self.real, self._weight.device)

    def centres(self, span: range, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """As unit vectors, in their place in `rows` if given, and the inverses of their norms."""
        part, index = slice(span.start, span.stop), self._batch.index
        stored = self._weight[part] if index is None else self._weight.index_select(0, index[part])
        inverse = _inverse_norms(stored := stored.to(self.real))
        return torch.mul(stored, inverse, out=None if rows is None else rows[part]), inverse

    def exponentials(
        self, span: range, centres: Tensor, out: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """exp(logit - peak), but 0 where no gradient flows. Also each sample's peak and sum."""
        settings, is_narrow = self._settings, self._settings.dtype != self.real
        cosines = torch.mm(self._units, centres.T, out=None if is_narrow else out).to(self.real)
        is_filtered = None
        if settings.filter_threshold:
            cosines.masked_fill_(is_filtered := cosines > settings.filter_threshold, 0)
        column = self._batch.slots[:, None] - span.start
        nearest = column.clamp(0, len(span) - 1)
        cosines.scatter_add_(1, nearest, (column != nearest).to(self.real).log_())
        # The floor is for a tile that holds nothing but the sample's own class.
        peaks = cosines.amax(1, keepdim=True).clamp_min_(-1).mul_(settings.scale)
        values = torch.add(-peaks, cosines, alpha=settings.scale, out=cosines).exp_()
        sums = values.sum(1, keepdim=True)
        if is_filtered is not None:
            values.masked_fill_(is_filtered, 0)
        return out.copy_(values) if is_narrow and out is not None else values, peaks, sums


def _own_centres(weight: Tensor, batch: GlobalBatch, like: Tensor) -> tuple[Tensor, Tensor]:
    """Like `centres`, for each sample's class. Zero where that is on another rank."""
    if len(weight) == 0:
        return torch.zeros_like(like), like.new_zeros(len(like), 1)
    rows = weight.detach()[batch.labels.clamp_min(0)].to(like.dtype)
    inverse = _inverse_norms(rows) * (batch.labels >= 0)[:, None]
    return rows.mul_(inverse), inverse


class CosineSoftmax(torch.autograd.Function):
    """For each sample: the log sum exp of other classes' logits, its own cosine, and its norm."""

    @staticmethod
    def forward(
        ctx: Any, local: Tensor, weight: Tensor, batch: GlobalBatch, settings: Settings
    ) -> tuple[Tensor, Tensor, Tensor]:
        norms = torch.linalg.vector_norm(batch.embeddings, dim=1)
        inverse = norms.clamp_min(_MIN_NORM).reciprocal_()[:, None]
        units, size = batch.embeddings * inverse, len(norms)
        tiles = _Tiles(weight, batch, units, settings)
        room = min(settings.budget // settings.dtype.itemsize, tiles.count * size)
        room *= settings.has_backward
        memory = settings.logit_memory.empty([room], settings.dtype, weight.device)
        # Gathering is slow, so sampled centres wait in the memory that their gradient will take.
        keeps_centres = settings.has_backward and weight.requires_grad and batch.index is not None
        keeps_centres &= not weight.is_leaf or weight.grad is None  # Or there would be two.
        ctx.rows, ctx.inverses = tiles.new_rows() if keeps_centres else None, []

        others, kept = units.new_full((size, 1), -torch.inf, dtype=torch.float64), []
        for span in tiles.spans:
            fits = span.stop * size <= room
            out = memory[span.start * size : span.stop * size].view(size, -1) if fits else None
            centres, centre_inverse = tiles.centres(span, ctx.rows)
            values, peaks, sums = tiles.exponentials(span, centres.to(settings.dtype), out)
            others = torch.logaddexp(others, sums.double().log_().add_(peaks))
            ctx.inverses += [centre_inverse] * keeps_centres
            kept += [values, peaks] * fits

        own, own_inverse = _own_centres(weight, batch, units)
        shares = torch.stack([others[:, 0].to(units.dtype), torch.linalg.vecdot(units, own)])
        shares = batch.ranks.gather(shares) if size else shares[None]
        others, cosines = shares[:, 0].logsumexp(0), shares[:, 1].sum(0)
        ctx.save_for_backward(weight, others, units, inverse, own, own_inverse, *kept)
        ctx.batch, ctx.settings = batch, settings
        return others, cosines, norms

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        with torch.autocast(gradients[0].device.type, enabled=False):
            return *_backward(ctx, *(gradient[:, None] for gradient in gradients)), None, None


def _backward(
    ctx: Any, d_others: Tensor, d_cosines: Tensor, d_norms: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    weight, others, units, inverse, own, own_inverse, *kept = ctx.saved_tensors
    batch: GlobalBatch = ctx.batch
    settings: Settings = ctx.settings
    tiles, trains_centres = _Tiles(weight, batch, units, settings), ctx.needs_input_grad[1]
    rows, inverses = ctx.rows, ctx.inverses
    ctx.rows, ctx.inverses = None, []  # A second backward pass gathers them again.
    if trains_centres and rows is None:
        rows = tiles.new_rows()
    if trains_centres and not tiles.spans:
        rows.zero_()
    d_units, d_others = d_cosines * own, d_others * settings.scale
    others = others.nan_to_num(torch.nan, torch.inf, torch.inf)[:, None]  # -inf: no other class.

    for number, span in enumerate(tiles.spans):
        if inverses:
            centres, centre_inverse = rows[span.start : span.stop], inverses[number]
        else:
            centres, centre_inverse = tiles.centres(span, rows)
        narrow = centres.to(settings.dtype)
        values, peaks, *_ = kept[2 * number : 2 * number + 2] or tiles.exponentials(
            span, narrow, None
        )
        values = values.to(settings.dtype)
        # The gradient of the cosines is `values` times a factor for each sample, which is cheaper
        # to apply to the other operand or to the product.
        factors = d_others * (peaks - others).exp_()
        if batch.needs_gradient:
            d_units.addcmul_(torch.mm(values, narrow), factors)
        if trains_centres:
            # Scaled to 1 at most, so that float16 neither overflows nor loses it all.
            largest = factors.abs().amax().clamp_min_(1e-30)
            product = torch.mm(values.T, (factors / largest * units).to(settings.dtype))
            _tangent(product.to(rows.dtype), centres, centre_inverse * largest, out=centres)

    d_local = d_weight = None
    if trains_centres:
        if tiles.count:
            rows.index_add_(
                0, batch.slots.clamp_min(0), _tangent(d_cosines * units, own, own_inverse)
            )
        d_weight = RowGradient(Rows(rows, batch.index, batch.ranks), weight)
    if batch.needs_gradient:
        d_local = _tangent(batch.return_gradient(d_units), units[batch.own], inverse[batch.own])
        # DDP will average the backbone's gradients over the ranks, where they should add up.
        d_local.addcmul_(units[batch.own], d_norms[batch.own]).mul_(batch.ranks.size)
    return d_local, d_weight

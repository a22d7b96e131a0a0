"""`pyshard.head.softmax` as an operator of torch's autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyshard.head import softmax
from pyshard.training.batch import GlobalBatch
from pyshard.training.row_gradient import RowGradient
from pyshard.training.rows import Rows


class CosineSoftmax(torch.autograd.Function):
    """For each sample: the log sum exp of other classes' logits, its own cosine, and its norm."""

    @staticmethod
    def forward(
        ctx: Any, own_embeddings: Tensor, weight: Tensor, batch: GlobalBatch, step: softmax.Step
    ) -> tuple[Tensor, Tensor, Tensor]:
        saved = softmax.forward(step, batch.embeddings, batch.labels, weight, batch.index)
        # The backward pass does not need these two, and a margin may change them in place.
        ctx.save_for_backward(*saved._replace(cosines=None, norms=None))
        ctx.batch, ctx.step = batch, step
        return saved.others, saved.cosines, saved.norms

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_others: Tensor, d_cosines: Tensor, d_norms: Tensor
    ) -> tuple[Tensor | None, Tensor | None, None, None]:
        batch: GlobalBatch = ctx.batch
        saved = softmax.Saved(*ctx.saved_tensors)
        backward = softmax.Backward(
            ctx.step, saved, of_units=batch.needs_gradient, of_centres=ctx.needs_input_grad[1]
        )
        d_embeddings = d_weight = None
        with torch.autocast(d_others.device.type, enabled=False):
            backward.run(d_others.contiguous(), d_cosines.contiguous())
            if backward.d_units is not None:
                d_own_units = batch.return_gradient(backward.d_units)
                d_embeddings = softmax.embedding_gradient(
                    ctx.step, saved, batch.own, d_own_units, d_norms.contiguous()
                )
        if backward.d_centres is not None:
            values, norms = backward.d_centres
            d_weight = RowGradient(Rows(values, batch.index, batch.ranks, norms), saved.weight)
        return d_embeddings, d_weight, None, None

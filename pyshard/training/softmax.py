"""`pyshard.head.softmax` as an operator of torch's autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyshard.head import gradients, softmax
from pyshard.head.batch import GlobalBatch
from pyshard.training.row_gradient import RowGradient
from pyshard.training.rows import Rows


class CosineSoftmax(torch.autograd.Function):
    """Gives the fields of `loss.Results`."""

    @staticmethod
    def forward(
        ctx: Any, own_embeddings: Tensor, weight: Tensor, batch: GlobalBatch, step: softmax.Step
    ) -> tuple[Tensor | None, ...]:
        saved = softmax.forward(step, batch.embeddings, batch.labels, weight, batch.index)
        # The backward pass does not need these, and a margin or the user may change them in place.
        ctx.save_for_backward(*saved._replace(cosines=None, norms=None, predictions=None))
        ctx.batch, ctx.step = batch, step
        constants = saved.share, saved.predictions
        ctx.mark_non_differentiable(*(each for each in constants if each is not None))
        return saved.others, saved.cosines, saved.norms, saved.means, *constants

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        batch, saved = ctx.batch, softmax.Saved(*ctx.saved_tensors)
        with torch.autocast(saved.weight.device.type, enabled=False):
            d_embeddings, d_centres = gradients.backward(
                ctx.step, saved, batch, d_results, of_centres=ctx.needs_input_grad[1]
            )
        d_weight = None
        if d_centres is not None:
            rows = Rows(d_centres.rows, batch.index, batch.ranks, d_centres.row_norms)
            d_weight = RowGradient(rows, saved.weight)
        return d_embeddings, d_weight, None, None

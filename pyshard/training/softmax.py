"""`pyshard.head.loss` as an operator of torch's autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyshard.head.forward import SavedTensors
from pyshard.head.loss import MarginSoftmax
from pyshard.training.row_gradient import RowGradient
from pyshard.training.rows import GradientRows


class CosineSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own_embeddings: Tensor, weight: Tensor, loss: MarginSoftmax
    ) -> tuple[Tensor, ...]:
        saved, outputs = loss.forward(weight)
        ctx.save_for_backward(*saved)
        ctx.loss = loss
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        loss, saved = ctx.loss, SavedTensors(*ctx.saved_tensors)
        d_embeddings, d_centres = loss.backward(
            saved, d_outputs, needs_centre_grad=ctx.needs_input_grad[1]
        )
        if d_centres is None:
            return d_embeddings, None, None
        rows = GradientRows(
            d_centres.rows, loss.tiling.sampled.index, loss.batch.comm, d_centres.row_norms
        )
        return d_embeddings, RowGradient(rows, saved.weight), None

"""Joins the tiled softmax to Paddle's autograd."""

from typing import Any

import paddle
from paddle import Tensor

from pyshard import private_api
from pyshard.errors import UnavailableError
from pyshard.head import softmax
from pyshard.head.batch import GlobalBatch
from pyshard.paddle.centres import Centres
from pyshard.paddle.rows import Rows
from pyshard.resharding.frameworks import PADDLE


class CosineSoftmax(paddle.autograd.PyLayer):
    """To each sample's log sum exp of other classes' logits, own cosine, and embedding norm."""

    @staticmethod
    def forward(
        ctx: Any, embeddings: Tensor, weight: Centres, batch: GlobalBatch, step: softmax.Step
    ) -> tuple[Tensor, Tensor, Tensor]:
        centres = weight.detach().contiguous()
        saved = softmax.forward(step, batch.embeddings, batch.labels, centres, batch.index)
        ctx.saved, ctx.batch, ctx.step, ctx.embeddings_dtype = saved, batch, step, embeddings.dtype
        ctx.weight, ctx.version = weight, weight.inplace_version
        ctx.of_centres = not weight.stop_gradient
        # The results will hold `ctx`, so it must not hold them.
        return saved.others.clone(), saved.cosines.clone(), saved.norms.clone()

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight: Centres = ctx.weight
        if weight.inplace_version != ctx.version:
            raise UnavailableError(
                "The centres have changed since the forward pass, so its gradient is lost. Call "
                "backward before the optimizer's step."
            )
        # `paddle.grad` stores no gradient, and must get None for those that it is not after.
        wanted = private_api.inputs_of_paddle_grad()
        of_centres = ctx.of_centres and (wanted is None or any(each is weight for each in wanted))
        with PADDLE.operating_on(weight):
            d_embeddings, d_centres = softmax.backward(
                ctx.step, ctx.saved, ctx.batch, d_results, of_centres=of_centres
            )
            if wanted is not None and all(each is weight for each in wanted):
                d_embeddings = None
            if d_embeddings is not None:
                d_embeddings = d_embeddings.astype(ctx.embeddings_dtype)
            if d_centres is None:
                return d_embeddings, None
            rows = Rows(d_centres.rows, ctx.batch.index, d_centres.row_norms)
            if weight.pending.optimizers and wanted is None:
                weight.pending.add(rows, weight)
                return d_embeddings, None
            return d_embeddings, rows.dense(weight.shape[0]).astype(weight.dtype)

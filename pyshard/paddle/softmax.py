"""Joins the tiled softmax to Paddle's autograd."""

import itertools
from typing import Any

import paddle
from paddle import Tensor

from pyshard import private_api
from pyshard.errors import UnavailableError
from pyshard.head import softmax
from pyshard.head.batch import GlobalBatch
from pyshard.paddle.centres import Centres
from pyshard.paddle.rows import Rows
from pyshard.paddle.tensors import joined
from pyshard.resharding.frameworks import PADDLE


def cosine_softmax(
    embeddings: Tensor, weight: Centres, batch: GlobalBatch, step: softmax.Step
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's log sum exp of other classes' logits, own cosine, and embedding norm."""
    results = _CosineSoftmax.apply(embeddings, weight, batch, step)
    passes = itertools.count()

    def refuse_a_second_pass(_: Tensor) -> None:
        """Paddle frees a PyLayer's context after one, and would crash in the next."""
        if next(passes):
            raise UnavailableError(
                "Paddle can go back through the head only once, even with retain_graph. Add up "
                "the losses, and call backward on their sum."
            )

    if not results.stop_gradient:
        results.register_hook(refuse_a_second_pass)
    return _thirds(results)


def _thirds(vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    size = vector.shape[0] // 3
    return (vector[:size], vector[size:-size], vector[-size:]) if size else (vector,) * 3


class _CosineSoftmax(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, embeddings: Tensor, weight: Centres, batch: GlobalBatch, step: softmax.Step
    ) -> Tensor:
        centres = weight.detach().contiguous()
        saved = softmax.forward(step, batch.embeddings, batch.labels, centres, batch.index)
        ctx.saved, ctx.batch, ctx.step, ctx.embeddings_dtype = saved, batch, step, embeddings.dtype
        ctx.weight, ctx.version = weight, weight.inplace_version
        ctx.of_centres = not weight.stop_gradient
        # As one: in Paddle 3.0, `paddle.grad` crashes on a PyLayer with several results.
        return joined([saved.others.detach(), saved.cosines, saved.norms])

    @staticmethod
    def backward(ctx: Any, d_results: Tensor) -> tuple[Tensor | None, Tensor | None]:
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
                ctx.step, ctx.saved, ctx.batch, _thirds(d_results), of_centres=of_centres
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

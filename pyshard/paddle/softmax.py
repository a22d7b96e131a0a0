"""Joins the tiled softmax to Paddle's autograd."""

import itertools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from pyshard.errors import UnavailableError
from pyshard.head import gradients, softmax
from pyshard.head.batch import GlobalBatch
from pyshard.head.loss import Results
from pyshard.paddle import private_api
from pyshard.paddle.centres import Centres
from pyshard.paddle.rows import Rows
from pyshard.paddle.tensors import joined
from pyshard.resharding.frameworks import PADDLE


def cosine_softmax(
    embeddings: Tensor, weight: Centres, batch: GlobalBatch, step: softmax.Step
) -> Results:
    with paddle.no_grad():
        centres = weight.detach().contiguous()
        saved = softmax.forward(step, batch.embeddings, batch.labels, centres, batch.index)
    results = _CosineSoftmax.apply(embeddings, weight, batch, step, lambda: saved)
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
    return Results(*_parts(results, saved))._replace(
        share=saved.share, predictions=saved.predictions
    )


def _differentiable(saved: softmax.Saved) -> list[Tensor]:
    vectors = [saved.others.detach(), saved.cosines, saved.norms]
    return vectors if saved.means is None else [*vectors, saved.means]


def _parts(vector: Tensor, saved: softmax.Saved) -> list[Tensor]:
    """The reverse of joining those."""
    size, count = saved.others.shape[0], len(_differentiable(saved))
    return [vector[n * size : (n + 1) * size] if size else vector for n in range(count)]


class _CosineSoftmax(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        weight: Centres,
        batch: GlobalBatch,
        step: softmax.Step,
        get_saved: Callable[[], softmax.Saved],
    ) -> Tensor:
        saved = get_saved()  # Paddle would take a tuple of tensors for more inputs.
        ctx.saved, ctx.batch, ctx.step, ctx.embeddings_dtype = saved, batch, step, embeddings.dtype
        ctx.weight, ctx.version = weight, weight.inplace_version
        ctx.of_centres = not weight.stop_gradient
        # As one: in Paddle 3.0, `paddle.grad` crashes on a PyLayer with several results.
        return joined(_differentiable(saved))

    @staticmethod
    def backward(ctx: Any, d_results: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight: Centres = ctx.weight
        weight.pending.is_awaited = False
        if weight.inplace_version != ctx.version:
            raise UnavailableError(
                "The centres have changed since the forward pass, so its gradient is lost. Call "
                "backward before the optimizer's step."
            )
        # `paddle.grad` stores no gradient, and must get None for those that it is not after.
        wanted = private_api.inputs_of_paddle_grad()
        of_centres = ctx.of_centres and (wanted is None or any(each is weight for each in wanted))
        with PADDLE.operating_on(weight):
            d_embeddings, d_centres = gradients.backward(
                ctx.step, ctx.saved, ctx.batch, _parts(d_results, ctx.saved), of_centres=of_centres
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

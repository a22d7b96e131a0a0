"""Joins the tiled softmax to Paddle's autograd."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from pyshard.errors import UnavailableError
from pyshard.head.forward import SavedTensors
from pyshard.head.loss import MarginSoftmax
from pyshard.paddle import private_api
from pyshard.paddle.centres import Centres
from pyshard.paddle.rows import PaddleGradientRows
from pyshard.paddle.tensors import concatenate
from pyshard.resharding.frameworks import PADDLE


def cosine_softmax(embeddings: Tensor, weight: Centres, loss: MarginSoftmax) -> list[Tensor]:
    """The outputs of `loss.forward`, as autograd knows them."""
    with paddle.no_grad():
        forward = loss.forward(weight.detach().contiguous())
    results = _CosineSoftmax.apply(embeddings, weight, loss, lambda: forward)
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
    return _parts(results)


def _as_one(outputs: Sequence[Tensor]) -> Tensor:
    """In Paddle 3.0, `paddle.grad` crashes on a PyLayer with several results."""
    return outputs[0] if len(outputs) == 1 else concatenate([outputs[0].reshape([1]), *outputs[1:]])


def _parts(results: Tensor) -> list[Tensor]:
    """The reverse of `_as_one`."""
    if results.ndim == 0:
        return [results]
    size = results.shape[0] // 2
    return [results[0], results[1 : 1 + size], results[1 + size :]]


class _CosineSoftmax(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        weight: Centres,
        loss: MarginSoftmax,
        get_forward: Callable[[], tuple[SavedTensors, Sequence[Tensor]]],
    ) -> Tensor:
        ctx.saved, outputs = get_forward()  # Paddle would take a tuple of tensors for more inputs.
        ctx.loss, ctx.embeddings_dtype = loss, embeddings.dtype
        ctx.weight, ctx.version = weight, weight.inplace_version
        ctx.needs_centre_grad = not weight.stop_gradient
        return _as_one(outputs)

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
        needs_centre_grad = ctx.needs_centre_grad and (
            wanted is None or any(each is weight for each in wanted)
        )
        with PADDLE.operating_on(weight):
            d_embeddings, d_centres = ctx.loss.backward(
                ctx.saved, _parts(d_results), needs_centre_grad=needs_centre_grad
            )
            if wanted is not None and all(each is weight for each in wanted):
                d_embeddings = None
            if d_embeddings is not None:
                d_embeddings = d_embeddings.astype(ctx.embeddings_dtype)
            if d_centres is None:
                return d_embeddings, None
            rows = PaddleGradientRows(
                d_centres.rows, ctx.loss.tiling.sampled.index, d_centres.row_norms
            )
            if weight.pending.optimizers and wanted is None:
                weight.pending.add(rows, weight)
                return d_embeddings, None
            return d_embeddings, rows.dense(weight.shape[0]).astype(weight.dtype)

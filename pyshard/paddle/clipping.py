"""Has Paddle's own clipping count all of a head's shards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from pyshard.errors import ArgumentError
from pyshard.paddle.centres import Centres
from pyshard.paddle.rows import PaddleGradientRows
from pyshard.paddle.trained import ScaledRows

Pairs = list[tuple[Tensor, Tensor]]


class Clipped(NamedTuple):
    weight: Centres
    gradient: ScaledRows
    # Over all ranks.
    norm: float


def require_known(clip: Any) -> None:
    if not isinstance(
        clip, nn.ClipGradByGlobalNorm | nn.ClipGradByNorm | nn.ClipGradByValue | None
    ):
        raise ArgumentError(
            f"{type(clip).__name__} cannot be applied to a head's shards. Use "
            "paddle.nn.ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue."
        )


def clip_with_heads(clip: Any, heads: Sequence[Clipped], pairs: Pairs) -> Pairs:
    """`clip(pairs)`, as it would be with the heads among them. It changes their shares."""
    heads = [head for head in heads if head.weight.need_clip]
    if isinstance(clip, nn.ClipGradByValue):
        for weight, gradient, _ in heads:
            if not gradient.rows.is_empty:
                ((_, values),) = clip([(weight, gradient.rows.times(gradient.factor).values)])
                gradient.rows = PaddleGradientRows(values, gradient.rows.classes)
                gradient.factor = paddle.ones_like(gradient.factor)
        return list(clip(pairs))
    # A gradient of one element has the norm of the whole head's, and shrinks as that should.
    norms = [(h.weight.pending.proxy, paddle.full_like(h.gradient.factor, h.norm)) for h in heads]
    clipped = list(clip([*pairs, *norms]))
    for head, (_, norm) in zip(heads, clipped[len(pairs) :], strict=True):
        if head.norm:
            head.gradient.factor = head.gradient.factor * (norm / head.norm)
    return clipped[: len(pairs)]

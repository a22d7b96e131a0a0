"""The margins as Paddle's layers."""

import paddle
from paddle import Tensor, nn

from pyshard.head import margins


def _softplus(x: Tensor) -> Tensor:
    """Paddle's own rounds a small loss to zero."""
    is_linear = x > margins.SOFTPLUS_IS_LINEAR
    curved = paddle.where(is_linear, paddle.zeros_like(x), x).exp().log1p()
    return paddle.where(is_linear, x, curved)


OPERATORS = margins.Operators(
    clip=paddle.clip,
    subtract=lambda x, y, factor: x - factor * y,
    floor_divide=lambda x, divisor: (x / divisor).floor(),
    softplus=_softplus,
)


class Margin(margins.Margin, nn.Layer):
    """No margin: a normalised softmax. Subclass it, and override `forward`, for one of your own.

    The arguments are those of `pyshard.Margin`.
    """

    _operators = OPERATORS


class CombinedMargin(margins.CombinedMargin, Margin):
    """cos(m1 * angle + m2) - m3."""


class ArcFace(margins.ArcFace, CombinedMargin):
    """cos(angle + margin)."""


class CosFace(margins.CosFace, CombinedMargin):
    """cos(angle) - margin."""

"""The margins as Paddle's layers."""

import paddle
from paddle import nn

from pyshard.head import margins, ops
from pyshard.paddle import private_api

OPERATORS = margins.Operators(
    clip=paddle.clip,
    subtract=lambda x, y, factor: x - factor * y,
    floor_divide=lambda x, divisor: (x / divisor).floor(),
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


def kernel_parameters(margin: Margin) -> ops.MarginParameters | None:
    """As `margins.kernel_parameters`."""
    if private_api.has_paddle_hooks(margin) or type(margin).__call__ is not nn.Layer.__call__:
        return None
    return margins.kernel_parameters(margin)

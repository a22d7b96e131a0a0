"""The margins as Paddle's layers."""

import paddle
from paddle import nn

from pyshard.head import hard_negatives, margins
from pyshard.paddle import private_api

_OPERATORS = margins.Operators(
    clip=paddle.clip,
    subtract=lambda x, y, factor: x - factor * y,
    floor_divide=lambda x, divisor: (x / divisor).floor(),
    where=paddle.where,
    cast_like=lambda x, like: x.astype(like.dtype),
    statistic=lambda value: paddle.full([1], value, "float32"),
)


class Margin(margins.Margin, nn.Layer):
    """A normalized softmax with no margin. For your own, subclass this and override `forward`.

    The arguments are those of `pyshard.Margin`.
    """

    __module__ = "pyshard.paddle"
    _operators = _OPERATORS

    def _is_intercepted(self) -> bool:
        """Whether a call runs more than `forward`, which the kernel would leave out."""
        return private_api.has_paddle_hooks(self) or type(self).__call__ is not nn.Layer.__call__


class CombinedMargin(margins.CombinedMargin, Margin):
    """The margin cos(m1 * angle + m2) - m3, with the arguments of `pyshard.CombinedMargin`."""

    __module__ = "pyshard.paddle"


class ArcFace(margins.ArcFace, CombinedMargin):
    """The margin cos(angle + margin), with the arguments of `pyshard.ArcFace`."""

    __module__ = "pyshard.paddle"


class CosFace(margins.CosFace, CombinedMargin):
    """The margin cos(angle) - margin, with the arguments of `pyshard.CosFace`."""

    __module__ = "pyshard.paddle"


class AdaFace(margins.AdaFace, Margin):
    """A margin that follows image quality, with the arguments of `pyshard.AdaFace`."""

    __module__ = "pyshard.paddle"


class CurricularFace(hard_negatives.CurricularFace, Margin):
    """A margin that weighs hard negatives, with the arguments of `pyshard.CurricularFace`."""

    __module__ = "pyshard.paddle"


class MVSoftmax(hard_negatives.MVSoftmax, Margin):
    """A margin that weighs hard negatives, with the arguments of `pyshard.MVSoftmax`."""

    __module__ = "pyshard.paddle"

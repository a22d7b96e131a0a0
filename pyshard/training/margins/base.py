"""The margins as torch's modules."""

import torch
from torch import nn

from pyshard import private_api
from pyshard.head import margins

_OPERATORS = margins.Operators(
    # hardtanh is clamp, with a backward pass of one launch and not five.
    clip=nn.functional.hardtanh,
    subtract=lambda x, y, factor: torch.add(x, y, alpha=-factor),
    floor_divide=torch.floor_divide,
)


class Margin(margins.Margin, nn.Module):
    """No margin: a normalised softmax. Subclass it, and override `forward`, for one of your own.

    Args:
        scale: Multiplies every cosine to give a logit.
        filter_threshold: A cosine with another class's centre that is above this counts as 0, and
            has no gradient. It protects against one person listed as two classes. 0 is off.
        straight_through: The backward pass takes the margin for a constant, as insightface does.
    """

    __module__ = "pyshard"
    _operators = _OPERATORS

    def _is_intercepted(self) -> bool:
        """Whether a call runs more than `forward`, which the kernel would leave out."""
        return private_api.has_hooks(self) or type(self).__call__ is not nn.Module.__call__


class CombinedMargin(margins.CombinedMargin, Margin):
    """cos(m1 * angle + m2) - m3."""

    __module__ = "pyshard"


class ArcFace(margins.ArcFace, CombinedMargin):
    """cos(angle + margin)."""

    __module__ = "pyshard"


class CosFace(margins.CosFace, CombinedMargin):
    """cos(angle) - margin."""

    __module__ = "pyshard"

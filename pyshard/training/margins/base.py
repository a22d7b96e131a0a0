"""The base class of torch's margins, and the margins of the form cos(m1 * angle + m2) - m3."""

import torch
from torch import nn

from pyshard.head import margins
from pyshard.training import private_api

_OPERATORS = margins.Operators(
    # hardtanh is clamp, with a backward pass of one launch and not five.
    clip=nn.functional.hardtanh,
    subtract=lambda x, y, factor: torch.add(x, y, alpha=-factor),
    floor_divide=torch.floor_divide,
)


class Margin(margins.Margin, nn.Module):
    """A normalized softmax with no margin. For your own, subclass this and override `forward`.

    Args:
        scale: Multiplies every cosine to give a logit.
        filter_threshold: A cosine with another class's centre that is above this counts as 0, and
            has no gradient. That protects against one person listed as two classes. 0 turns it off.
        straight_through: The backward pass takes the margin for a constant, as insightface does.
    """

    __module__ = "pyshard"
    _operators = _OPERATORS

    def _is_intercepted(self) -> bool:
        """Whether a call runs more than `forward`, which the kernel would leave out."""
        return private_api.has_hooks(self) or type(self).__call__ is not nn.Module.__call__


class CombinedMargin(margins.CombinedMargin, Margin):
    """The margin cos(m1 * angle + m2) - m3. The other arguments are those of `Margin`.

    Args:
        m1: Multiplies the angle, as in SphereFace.
        m2: Is added to the angle, in radians, as in ArcFace.
        m3: Is subtracted from the cosine, as in CosFace.
    """

    __module__ = "pyshard"


class ArcFace(margins.ArcFace, CombinedMargin):
    """The margin cos(angle + margin). The other arguments are those of `Margin`.

    Args:
        margin: Is added to the angle, in radians.
    """

    __module__ = "pyshard"


class CosFace(margins.CosFace, CombinedMargin):
    """The margin cos(angle) - margin. The other arguments are those of `Margin`.

    Args:
        margin: Is subtracted from the cosine.
    """

    __module__ = "pyshard"

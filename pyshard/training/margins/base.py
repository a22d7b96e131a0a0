"""The base class of torch's margins, and the margins of the form cos(m1 * angle + m2) - m3."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pyshard.head import margins
from pyshard.training import private_api

_OPERATORS = margins.Operators(
    # hardtanh is clamp, with a backward pass of one launch and not five.
    clip=nn.functional.hardtanh,
    subtract=lambda x, y, factor: torch.add(x, y, alpha=-factor),
    floor_divide=torch.floor_divide,
    where=torch.where,
    cast_like=lambda x, like: x.to(like.dtype),
    statistic=lambda value: torch.full([1], value, dtype=torch.float32),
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


class WithStatistics(Margin):
    """A margin whose buffers are running statistics, which 16 bits could not hold."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        statistics = {id(buffer) for buffer in self.buffers(recurse=False)}

        def without_narrowing(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_narrowed = id(tensor) in statistics and result.itemsize < min(tensor.itemsize, 4)
            return tensor.to(result.device) if is_narrowed else result

        return super()._apply(without_narrowing, *args, **kwargs)  # type: ignore[no-untyped-call]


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

"""The margins as torch's modules."""

import math

import torch
from torch import Tensor, nn

from pyshard import private_api
from pyshard.errors import number
from pyshard.head import margins, ops

OPERATORS = margins.Operators(
    # hardtanh is clamp, with a backward pass of one launch and not five.
    clip=nn.functional.hardtanh,
    subtract=lambda x, y, factor: torch.add(x, y, alpha=-factor),
    floor_divide=torch.floor_divide,
)
_ADAFACE_EPSILON = 1e-3


class Margin(margins.Margin, nn.Module):
    """No margin: a normalised softmax. Subclass it, and override `forward`, for one of your own.

    Args:
        scale: Multiplies every cosine to give a logit.
        filter_threshold: A cosine with another class's centre that is above this counts as 0, and
            has no gradient. It protects against one person listed as two classes. 0 is off.
        straight_through: The backward pass takes the margin for a constant, as insightface does.
    """

    _operators = OPERATORS


class CombinedMargin(margins.CombinedMargin, Margin):
    """cos(m1 * angle + m2) - m3."""


class ArcFace(margins.ArcFace, CombinedMargin):
    """cos(angle + margin)."""


class CosFace(margins.CosFace, CombinedMargin):
    """cos(angle) - margin."""


class AdaFace(Margin):
    """A margin that follows image quality, as the embedding's norm shows it (Kim et al., 2022).

    Args:
        h: How many margins one standard deviation of the norm is worth.
        momentum: The weight of each global batch in the running statistics of the norm.
    """

    _settings = ("margin", "h", "momentum")
    batch_mean: Tensor
    batch_std: Tensor

    def __init__(
        self,
        scale: float = 64.0,
        margin: float = 0.4,
        h: float = 0.333,
        momentum: float = 0.01,
        *,
        filter_threshold: float = 0.0,
    ) -> None:
        super().__init__(scale, filter_threshold=filter_threshold)
        self.margin, self.h = number(margin, "margin"), number(h, "h")
        self.momentum = number(momentum, "momentum", 0, 1)
        self.register_buffer("batch_mean", torch.full([1], 20.0))
        self.register_buffer("batch_std", torch.full([1], 100.0))

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        is_finite, norms = norms.isfinite().all(), norms.detach().clamp(0.001, 100)
        if self.training and len(norms) > 1:
            for running, seen in ((self.batch_mean, norms.mean()), (self.batch_std, norms.std())):
                running += torch.where(is_finite, self.momentum * (seen - running), 0)
        spread = self.batch_std + _ADAFACE_EPSILON
        quality = (self.h * (norms - self.batch_mean) / spread).clamp(-1, 1)
        angles: Tensor = margins.angles_of(cosines, OPERATORS) - self.margin * quality
        angles = angles.clamp(_ADAFACE_EPSILON, math.pi - _ADAFACE_EPSILON)
        return angles.cos() - self.margin * (1 + quality)


def kernel_parameters(
    margin: Margin, buffers: dict[str, Tensor] | None
) -> ops.MarginParameters | None:
    """As `margins.kernel_parameters`. Any `buffers` stand in for the margin's own."""
    if private_api.has_hooks(margin) or type(margin).__call__ is not nn.Module.__call__:
        return None
    forward = getattr(margin.forward, "__func__", None)
    if not isinstance(margin, AdaFace) or forward is not AdaFace.forward:
        return margins.kernel_parameters(margin)
    mean, std = margin.batch_mean, margin.batch_std
    if buffers is not None:
        mean, std = buffers["batch_mean"], buffers["batch_std"]
    is_float32 = mean.dtype == std.dtype == torch.float32
    if not (is_float32 and margins.are_numbers(margin.margin, margin.h, margin.momentum)):
        return None
    momentum = margin.momentum if margin.training else 0
    return ops.MarginParameters(
        m2=margin.margin, batch_mean=mean, batch_std=std, h=margin.h, momentum=momentum
    )

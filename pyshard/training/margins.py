"""What is done to each sample's cosine with its own centre, to make the task harder."""

import math

import torch
from torch import Tensor, nn

from pyshard.errors import number


class Margin(nn.Module):
    """No margin: a normalised softmax. Subclass it, and override `forward`, for one of your own.

    Args:
        scale: Multiplies every cosine to give a logit.
        filter_threshold: A cosine with another class's centre that is above this counts as 0, and
            has no gradient. It protects against one person listed as two classes. 0 is off.
        straight_through: The backward pass takes the margin for a constant, as insightface does.
    """

    def __init__(
        self, scale: float = 64.0, *, filter_threshold: float = 0.0, straight_through: bool = False
    ) -> None:
        super().__init__()
        self.scale = number(scale, "scale", math.ulp(0))
        self.filter_threshold = number(filter_threshold, "filter_threshold", 0, 1)
        self.straight_through = straight_through

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        """The cosines with the margin applied. `norms` are those of the embeddings.

        Both have an entry for each sample of the global batch, and are the same on every rank.
        """
        return cosines

    def extra_repr(self) -> str:
        settings = {k: v for k, v in vars(self).items() if k[0] != "_" and k != "training" and v}
        return ", ".join(f"{name}={value}" for name, value in settings.items())


def _angles(cosines: Tensor) -> Tensor:
    """arccos, but with no gradient at the very ends, where the true one is infinite."""
    limit = 1 - torch.finfo(cosines.dtype).eps
    # hardtanh is clamp, with a backward pass of one launch and not five.
    inner = nn.functional.hardtanh(cosines, -limit, limit).arccos()
    return inner + (cosines.clamp(-1, 1).arccos() - inner).detach()


class CombinedMargin(Margin):
    """cos(m1 * angle + m2) - m3."""

    def __init__(
        self,
        scale: float = 64.0,
        m1: float = 1.0,
        m2: float = 0.3,
        m3: float = 0.2,
        *,
        filter_threshold: float = 0.0,
        straight_through: bool = False,
    ) -> None:
        super().__init__(
            scale, filter_threshold=filter_threshold, straight_through=straight_through
        )
        self.m1, self.m2, self.m3 = number(m1, "m1", 0), number(m2, "m2"), number(m3, "m3")

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        if self.m1 == 1 and self.m2 == 0:
            return cosines - self.m3
        angles = _angles(cosines)
        if self.m1 != 1:
            angles = self.m1 * angles
        angles = angles + self.m2
        if self.straight_through:
            targets = angles.cos()
        else:
            # Past pi the cosine rises again, and would push a sample further off. Keep it falling.
            turns = torch.floor_divide(angles.detach(), math.pi).clamp_min(0)
            targets = angles.sub(turns, alpha=math.pi).cos().sub(turns, alpha=2)
        return targets - self.m3 if self.m3 else targets


class ArcFace(CombinedMargin):
    """cos(angle + margin)."""

    def __init__(
        self,
        scale: float = 64.0,
        margin: float = 0.5,
        *,
        filter_threshold: float = 0.0,
        straight_through: bool = False,
    ) -> None:
        super().__init__(
            scale,
            1,
            margin,
            0,
            filter_threshold=filter_threshold,
            straight_through=straight_through,
        )


class CosFace(CombinedMargin):
    """cos(angle) - margin."""

    def __init__(
        self, scale: float = 64.0, margin: float = 0.4, *, filter_threshold: float = 0.0
    ) -> None:
        super().__init__(scale, 1, 0, margin, filter_threshold=filter_threshold)


class AdaFace(Margin):
    """A margin that follows image quality, as the embedding's norm shows it (Kim et al., 2022).

    Args:
        h: How many margins one standard deviation of the norm is worth.
        momentum: The weight of each global batch in the running statistics of the norm.
    """

    batch_mean: Tensor
    batch_std: Tensor
    _EPS = 1e-3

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
        quality = (self.h * (norms - self.batch_mean) / (self.batch_std + self._EPS)).clamp(-1, 1)
        angles = (_angles(cosines) - self.margin * quality).clamp(self._EPS, math.pi - self._EPS)
        return angles.cos() - self.margin * (1 + quality)

"""AdaFace, whose margin depends on the embedding's norm."""

import math

import torch
from torch import Tensor

from pyshard.errors import number
from pyshard.head.margins import Buffers, angles_of, are_numbers
from pyshard.head.ops import MarginParameters
from pyshard.training.margins.base import Margin

_EPSILON = 1e-3


class AdaFace(Margin):
    """A margin that follows image quality, as the embedding's norm shows it (Kim et al., 2022).

    `scale` and `filter_threshold` are those of `Margin`.

    Args:
        margin: The margin of a sample whose norm is average.
        h: A sample's quality is `h` times its norm's standard score, clipped to [-1, 1].
        momentum: The weight of each global batch in the running statistics of the norm.
    """

    __module__ = "pyshard"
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
        spread = self.batch_std + _EPSILON
        quality = (self.h * (norms - self.batch_mean) / spread).clamp(-1, 1)
        angles: Tensor = angles_of(cosines, self._operators) - self.margin * quality
        angles = angles.clamp(_EPSILON, math.pi - _EPSILON)
        return angles.cos() - self.margin * (1 + quality)

    def _kernel_parameters(self, buffers: Buffers) -> MarginParameters | None:
        mean, std = self.batch_mean, self.batch_std
        if buffers is not None:
            mean, std = buffers["batch_mean"], buffers["batch_std"]
        is_float32 = mean.dtype == std.dtype == torch.float32
        if not (is_float32 and are_numbers(self.margin, self.h, self.momentum)):
            return None
        momentum = self.momentum if self.training else 0
        return MarginParameters(
            m2=self.margin, batch_mean=mean, batch_std=std, h=self.h, momentum=momentum
        )

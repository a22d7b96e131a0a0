"""The margins that also change a sample's cosines with other classes: its *hard negatives*.

As in `margins`, `forward` changes only the positive cosines. The head's kernels change the others.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

from pyshard.errors import ArgumentError, ArgumentTypeError, number
from pyshard.head import ops
from pyshard.head.margins import Buffers, Margin, angles_of, are_numbers
from pyshard.head.ops import Array

# The weight of each batch in CurricularFace's `t`.
_MOMENTUM = 0.01


class HardNegativeMargin(Margin, ABC):
    """A margin under which the negatives that are nearer than the target count for more."""

    @abstractmethod
    def _hard_negatives(self, buffers: Buffers) -> ops.HardNegatives:
        """Describe the change to the negative cosines to csrc/core/hard_negatives.h."""


class CurricularFace(HardNegativeMargin):
    _settings = ("margin",)

    def __init__(self, scale: float = 64.0, margin: float = 0.5) -> None:
        super().__init__(scale)
        self.margin = number(margin, "margin", 0, math.pi)
        self.register_buffer("t", self._operators.statistic(0.0))

    def _fallback(self) -> tuple[float, float]:
        """Return the cosine at which the widened angle reaches pi, and the margin below that."""
        margin = float(self.margin)
        return math.cos(math.pi - margin), margin * math.sin(margin)

    def forward(self, cosines: Array, norms: Array) -> Array:
        min_cosine, fallback_margin = self._fallback()
        targets = (angles_of(cosines, self._operators) + self.margin).cos()
        return self._operators.where(cosines > min_cosine, targets, cosines - fallback_margin)

    def _kernel_parameters(self, buffers: Buffers) -> ops.MarginParameters | None:
        if not are_numbers(self.margin):
            return None
        min_cosine, fallback_margin = self._fallback()
        return ops.MarginParameters(
            m2=self.margin, min_cosine=min_cosine, fallback_margin=fallback_margin
        )

    def _hard_negatives(self, buffers: Buffers) -> ops.HardNegatives:
        return ops.HardNegatives(
            m2=float(self.margin),
            running_t=self._statistic("t", buffers),
            momentum=_MOMENTUM if self.training else 0,
        )


class MVSoftmax(HardNegativeMargin):
    _settings = ("margin", "t", "angular", "easy_margin")

    def __init__(
        self,
        scale: float = 32.0,
        margin: float = 0.35,
        t: float = 0.2,
        *,
        angular: bool = False,
        easy_margin: bool = True,
    ) -> None:
        super().__init__(scale)
        for name, value in (("angular", angular), ("easy_margin", easy_margin)):
            if not isinstance(value, bool):
                raise ArgumentTypeError(f"{name} must be True or False, got {value!r}.")
        self.margin, self.t = number(margin, "margin", 0, math.pi), number(t, "t", 0)
        self.angular, self.easy_margin = angular, easy_margin

    def forward(self, cosines: Array, norms: Array) -> Array:
        if self.angular:
            targets = (angles_of(cosines, self._operators) + self.margin).cos()
        else:
            targets = cosines - self.margin
        return self._operators.where(cosines > 0, targets, cosines) if self.easy_margin else targets

    def _m2_and_m3(self) -> tuple[float, float]:
        return (float(self.margin), 0) if self.angular else (0, float(self.margin))

    def _kernel_parameters(self, buffers: Buffers) -> ops.MarginParameters | None:
        if not are_numbers(self.margin):
            return None
        m2, m3 = self._m2_and_m3()
        min_cosine = 0 if self.easy_margin else -math.inf
        return ops.MarginParameters(m2=m2, m3=m3, keeps_falling=False, min_cosine=min_cosine)

    def _hard_negatives(self, buffers: Buffers) -> ops.HardNegatives:
        m2, m3 = self._m2_and_m3()
        return ops.HardNegatives(m2=m2, m3=m3, t=number(self.t, "t", 0))


def hard_negatives_of(margin: Any, buffers: Buffers = None) -> ops.HardNegatives | None:
    """Return what a margin does to the negative cosines, or None if it leaves them alone."""
    if isinstance(margin, HardNegativeMargin):
        return margin._hard_negatives(buffers)  # noqa: SLF001
    return None


def require_none_inside(module: Any) -> None:
    """Refuse a margin that wraps one of these, of which it could use only `forward`."""
    for child in module.children():
        if isinstance(child, HardNegativeMargin):
            name = type(child).__name__
            raise ArgumentError(
                f"Inside another margin, {name} could not weigh the hard negatives. Subclass "
                f"{name}, and override its forward."
            )
        require_none_inside(child)

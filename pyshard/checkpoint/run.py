"""A training run without its head, in a form that any trainer's format can read or write."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pyshard.checkpoint.io.arrays import LazyArray

Tensors = dict[str, LazyArray]
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
# Sentences for `Run.lost` that the readers share.
AFRESH = "It is left out, and starts again from zero."
ONE_GROUP = "The backbone's parameter groups become one, with the first one's settings."


class Polynomial(NamedTuple):
    """A rate that rises evenly from 0 to `peak` at step `warmup`, and falls to 0 at `total`."""

    peak: float
    warmup: int
    total: int
    power: float

    @staticmethod
    def checked(peak: Any, warmup: Any, total: Any, power: Any) -> "Polynomial | None":
        """Build a schedule from a file's values, or return None if they make no sense."""
        values = peak, warmup, total, power
        if not all(type(value) in (int, float) and 0 <= value < 2**63 for value in values):
            return None
        if int(warmup) >= int(total) or power > 64:
            return None
        return Polynomial(float(peak), int(warmup), int(total), float(power))

    def rate(self, step: int) -> float:
        """Return the learning rate after `step` steps."""
        if step < self.warmup:
            return self.peak * step / self.warmup
        left = max(0, self.total - step) / (self.total - self.warmup)
        return float(self.peak * left**self.power)

    def __str__(self) -> str:
        return f"from {self.peak:g} down to 0 at step {self.total:,}, with power {self.power:g}"


@dataclass(frozen=True, kw_only=True)
class Run:
    """A backbone with its optimizer state, its counters and its learning-rate schedule."""

    # The backbone's parameters and statistics, in the model's order.
    weights: Tensors
    # By a weight's name: its "momentum", or its ADAM_MOMENTS.
    moments: dict[str, Tensors] = field(default_factory=dict)
    # The optimizer's plain settings under torch's names, and Adam's count of updates.
    settings: dict[str, Any] = field(default_factory=dict)
    adam_step: int | None = None
    # Of the backbone's gradient. Only PLSC records it, and it and arcface_torch usually have this.
    clip_norm: float | None = 5.0
    # How many of each are complete.
    epochs: int | None = None
    steps: int | None = None
    # None if it is of another shape, or not recorded. The schedule has a step count of its own.
    schedule: Polynomial | None = None
    schedule_step: int | None = None
    # Paddle's name for each weight's variable, where the weights go by other names.
    variables: dict[str, str] = field(default_factory=dict)
    # What the checkpoint holds but this cannot, as sentences.
    lost: Sequence[str] = ()

    @property
    def is_adam(self) -> bool:
        has_moments = any("exp_avg_sq" in each for each in self.moments.values())
        return has_moments or "betas" in self.settings

    @property
    def moment_names(self) -> tuple[str, ...]:
        return ADAM_MOMENTS if self.is_adam else ("momentum",)

    @property
    def rate(self) -> float | None:
        rate = self.settings.get("lr")
        return rate if isinstance(rate, int | float) else None

    def describe_rate(self) -> str:
        return "its rate" if self.rate is None else f"the rate {self.rate:g}"

    def with_prefix(self, prefix: str) -> "Run":
        """Return the run with `prefix` before the name of each weight."""
        weights = {prefix + name: array for name, array in self.weights.items()}
        moments = {prefix + name: each for name, each in self.moments.items()}
        return replace(self, weights=weights, moments=moments)

    def for_head(self, settings: dict[str, Any]) -> "Run":
        """Return the run with a head's settings, and its schedule scaled to the head's rate."""
        if ("betas" in settings) != self.is_adam:  # Those of another optimizer mean nothing here.
            return self
        own = replace(self, settings=self.settings | settings)
        if self.schedule is None or not self.rate or own.rate in (None, self.rate):
            return own
        peak = self.schedule.peak * settings["lr"] / self.rate
        return replace(own, schedule=self.schedule._replace(peak=peak))

    @property
    def position(self) -> int:
        """The step that the schedule has reached."""
        return (self.steps or 0) if self.schedule_step is None else self.schedule_step

"""Rates and thresholds for deciding whether two faces are one person's."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data.scoring.arguments import as_flags, as_numbers
from pyshard.errors import ArgumentError, number, warn

Floats = NDArray[np.float64]

# How far beyond the scores a threshold lies that accepts all pairs, or none.
_BEYOND = 1e-6


def allowed_errors(rate: float, trials: int) -> int:
    """Return how many of the trials may be errors, at a rate of at most `rate`."""
    return math.floor(round(rate * trials, 6))  # 0.29 * 100 is under 29.


def too_few(rate: float, trials: int, kind: str) -> str | None:
    """Say why the trials cannot show a rate of errors, or return None if they can."""
    if allowed_errors(rate, trials):
        return None
    if rate == 0:
        return f"No number of {kind} can show a rate of 0."
    needed = np.ceil(round(1 / rate, 6))
    return f"{trials:,} {kind} are too few for a rate of {rate:g}, which needs {needed:,.0f}."


def _count_above(ascending: Floats, threshold: float) -> int:
    return len(ascending) - int(np.searchsorted(ascending, threshold, "right"))


class Verification:
    """The rates and thresholds of scored pairs. A pair above a threshold is accepted.

    Attributes:
        genuine: The scores of the pairs of one person, in ascending order.
        impostor: The scores of the pairs of two people, in ascending order.
    """

    def __init__(self, scores: Floats, same: NDArray[np.bool_]) -> None:
        self.genuine, self.impostor = scores[same], scores[~same]
        self.genuine.sort()
        self.impostor.sort()

    @property
    def _has_both_kinds(self) -> bool:
        return bool(len(self.genuine) and len(self.impostor))

    @cached_property
    def threshold(self) -> float:
        """The threshold that decides the most pairs rightly, or NaN if they are of one kind.

        It lies midway between the two scores that it separates.
        """
        if not self._has_both_kinds:
            return math.nan
        # The lowest score that is accepted is a genuine pair's, unless none is.
        lowest = np.append(self.genuine, np.inf)
        missed, rejected = (np.searchsorted(x, lowest) for x in (self.genuine, self.impostor))
        best = np.argmax(rejected - missed)
        below = np.append(self.genuine[: missed[best]][-1:], self.impostor[: rejected[best]][-1:])
        if not len(below):
            return float(lowest[best] - _BEYOND)
        if np.isinf(lowest[best]):
            return float(below.max() + _BEYOND)
        return float(below.max() + lowest[best]) / 2

    def _highest_rejected(self, far: float) -> float:
        allowed = allowed_errors(far, len(self.impostor))
        if allowed == len(self.impostor):
            return float(np.append(self.genuine[:1], self.impostor[0]).min() - _BEYOND)
        return float(self.impostor[-1 - allowed])

    def threshold_at(self, far: float) -> float:
        """Return the lowest threshold whose false-accept rate is at most `far`.

        Raises an error if there are fewer than `1 / far` pairs of two people.
        """
        far = number(far, "far", 0, 1)
        if problem := self.why_unsupported(far):
            raise ArgumentError(f"{problem} Score more pairs, or choose a higher rate.")
        return self._highest_rejected(far)

    def why_unsupported(self, far: float) -> str | None:
        """Return why `threshold_at` has no answer for this rate, or None if it has one."""
        return too_few(number(far, "far", 0, 1), len(self.impostor), "pairs of two people")

    def tar(self, far: float) -> float:
        """Return the highest true-accept rate whose false-accept rate is at most `far`.

        The rate is over all the pairs. It is NaN if the pairs are all of one kind.
        """
        far = number(far, "far", 0, 1)
        if not self._has_both_kinds:
            return math.nan
        return _count_above(self.genuine, self._highest_rejected(far)) / len(self.genuine)

    @cached_property
    def _corners(self) -> tuple[Floats, Floats]:
        """The false-accept and true-accept rates that scikit-learn's `roc_curve` keeps, falling."""
        scores = np.concatenate([self.genuine, self.impostor])
        scores.sort(kind="stable")  # Which merges two sorted runs in one pass.
        scores = scores[np.append(True, scores[1:] != scores[:-1])]
        accepts = [len(x) - np.searchsorted(x, scores) for x in (self.impostor, self.genuine)]
        is_kept = np.ones(len(scores), bool)
        is_kept[1:-1] = (np.diff(accepts[0], 2) != 0) | (np.diff(accepts[1], 2) != 0)
        fars, tars = (np.append(counts[is_kept], 0) / counts[0] for counts in accepts)
        return fars, tars

    def tar_nearest(self, far: float) -> float:
        """Return the true-accept rate as insightface's IJB script reads it, for comparisons.

        That is at the corner of the ROC curve which is nearest to `far`, even if it is above.
        """
        far = number(far, "far", 0, 1)
        if not self._has_both_kinds:
            return math.nan
        fars, tars = self._corners
        return float(tars[np.argmin(np.abs(fars - far))])

    def __repr__(self) -> str:
        return f"<Verification: {len(self.genuine):,} genuine, {len(self.impostor):,} impostor>"


def warn_if_of_one_kind(same: NDArray[np.bool_]) -> None:
    if same.all() or not same.any():
        kind = "the same person" if same[0] else "different people"
        warn(
            f"All {len(same)} pairs are of {kind}. The accuracy then says nothing about the "
            "model, and there is no true-accept rate."
        )


def score_verification(scores: Any, same: Any) -> Verification:
    """Return the rates and thresholds of pairs that are already scored, as a `Verification`.

    Args:
        scores: A similarity for each pair, such as a cosine. Higher means more alike.
        same: Whether each pair is of one person.
    """
    values, flags = as_numbers(scores, "scores"), as_flags(same)
    if values.shape != flags.shape:
        raise ArgumentError(
            f"{len(flags):,} pairs need one score each, but the shape is {values.shape}. For "
            "embeddings, use score_pairs."
        )
    if not np.isfinite(values).all():
        raise ArgumentError(f"The score of pair {np.argmin(np.isfinite(values))} is not finite.")
    warn_if_of_one_kind(flags)
    return Verification(values.astype(np.float64, copy=False), flags)

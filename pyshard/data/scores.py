"""Verification accuracy, as insightface computes it, and the true-accept rate."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ArgumentError, ArgumentTypeError, number, warn

_FOLDS = 10
# Of the squared distance between unit vectors.
_THRESHOLDS = np.arange(0, 4, 0.01)
# Embeddings are widened to float64 in blocks of about this many values, which stay in the cache.
_BLOCK_VALUES = 1 << 15


def _right_by_threshold(distances: NDArray[Any], same: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Count the right decisions at each threshold. A distance below it accepts a pair."""
    true_accepts = np.searchsorted(np.sort(distances[same]), _THRESHOLDS)
    false_accepts = np.searchsorted(np.sort(distances[~same]), _THRESHOLDS)
    right: NDArray[np.int64] = true_accepts + (~same).sum() - false_accepts
    return right


def _fold_accuracies(distances: NDArray[Any], same: NDArray[np.bool_]) -> list[float]:
    """Score each fold with the lowest threshold that is best on the other folds."""
    folds = np.array_split(np.arange(len(same)), min(_FOLDS, len(same)))
    right = [_right_by_threshold(distances[fold], same[fold]) for fold in folds]
    overall = np.sum(right, axis=0)
    accuracies = []
    for fold, own in zip(folds, right, strict=True):
        accuracies.append(float(own[np.argmax(overall - own)] / len(fold)))
    return accuracies


class Scores:
    """Verification scores: `accuracy` is the mean over the folds, and `std` their deviation."""

    def __init__(self, distances: NDArray[Any], same: NDArray[np.bool_]) -> None:
        folds = _fold_accuracies(distances, same)
        self.accuracy, self.std = float(np.mean(folds)), float(np.std(folds))
        self._same, self._different = np.sort(distances[same]), np.sort(distances[~same])

    def tar(self, far: float) -> float:
        """Return the highest true-accept rate whose false-accept rate is at most `far`.

        The rate is over all the pairs. It is NaN if the pairs are all of one kind.
        """
        far = number(far, "far", 0, 1)
        if not len(self._same) or not len(self._different):
            return math.nan
        allowed = math.floor(round(far * len(self._different), 6))  # 0.29 * 100 is under 29.
        if allowed == len(self._different):
            return 1.0
        return float(np.searchsorted(self._same, self._different[allowed]) / len(self._same))

    def __repr__(self) -> str:
        return f"<Scores: accuracy {self.accuracy:.5f} +- {self.std:.5f}>"


def _as_array(values: Any, name: str) -> NDArray[Any]:
    """Return an array whose values convert to float64, without copying one that already does."""
    try:
        array = np.asarray(values)
        return array if np.can_cast(array.dtype, np.float64) else array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(
            f"{name} must be an array of numbers on the host, with no gradient: {error}"
        ) from None


def _squared_distances(vectors: NDArray[Any]) -> NDArray[np.float64]:
    """Return the squared distance within each pair of rows, once they are normalised."""
    distances = np.empty(len(vectors) // 2)
    step = 1 + _BLOCK_VALUES // max(1, 2 * vectors.shape[1])
    for start in range(0, len(distances), step):
        block = vectors[2 * start : 2 * (start + step)].astype(np.float64)
        lengths = np.linalg.norm(block, axis=1, keepdims=True)
        if len(unusable := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
            image = 2 * start + unusable[0]
            raise ArgumentError(f"The embedding of image {image} is zero or not finite.")
        block /= lengths
        distances[start : start + step] = np.square(block[0::2] - block[1::2]).sum(axis=1)
    return distances


def score_pairs(embeddings: Any, same: Any) -> Scores:
    """Score embeddings by ten-fold verification accuracy, and return their `Scores`.

    Args:
        embeddings: Pair i is rows 2i and 2i + 1. They are normalised here. insightface adds each
            image's embedding to its mirror image's first.
        same: Whether each pair is of one person.
    """
    vectors, flags = _as_array(embeddings, "embeddings"), _as_array(same, "same")
    if flags.ndim != 1 or not len(flags) or not np.isin(flags, (0, 1)).all():
        raise ArgumentError("same must have True or False for each pair, and at least one pair.")
    if vectors.ndim != 2 or len(vectors) != 2 * len(flags):
        raise ArgumentError(
            f"{len(flags)} pairs need {2 * len(flags)} rows of embeddings, one for each image, but "
            f"the shape is {vectors.shape}."
        )
    distances = _squared_distances(vectors)
    if flags.min() == flags.max():
        kind = "the same person" if flags[0] else "different people"
        warn(
            f"All {len(flags)} pairs are of {kind}. The accuracy then says nothing about the "
            "model, and there is no true-accept rate."
        )
    return Scores(distances, flags.astype(bool))

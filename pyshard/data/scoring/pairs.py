"""Ten-fold verification accuracy on pairs of embeddings, as insightface computes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data.scoring.arguments import as_flags, as_numbers, normalized
from pyshard.data.scoring.verification import Verification, warn_if_of_one_kind
from pyshard.errors import ArgumentError

_FOLDS = 10
# Of the squared distance between unit vectors.
_THRESHOLDS = np.arange(0, 4, 0.01)
# Embeddings are widened to float64 in blocks of about this many values, which stay in the cache.
_BLOCK_VALUES = 1 << 15
# More than a cosine changes if it is computed again in float32.
_ROUNDING = 5e-7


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


class Scores(Verification):
    """A `Verification` of cosines. `accuracy` is the mean over the folds, `std` their deviation."""

    def __init__(self, distances: NDArray[Any], same: NDArray[np.bool_]) -> None:
        super().__init__(1 - distances / 2, same)
        folds = _fold_accuracies(distances, same)
        self.accuracy, self.std = float(np.mean(folds)), float(np.std(folds))

    def threshold_at(self, far: float) -> float:
        """Return the lowest cosine to accept above, for a false-accept rate of at most `far`.

        Raises an error if there are fewer than `1 / far` pairs of two people.
        """
        return super().threshold_at(far) + _ROUNDING

    def __repr__(self) -> str:
        return f"<Scores: accuracy {self.accuracy:.5f} +- {self.std:.5f}>"


def _squared_distances(vectors: NDArray[Any]) -> NDArray[np.float64]:
    """Return the squared distance within each pair of rows, once they are normalised."""
    distances = np.empty(len(vectors) // 2)
    step = 1 + _BLOCK_VALUES // max(1, 2 * vectors.shape[1])
    for start in range(0, len(distances), step):
        rows = slice(2 * start, 2 * (start + step))
        block = normalized(vectors[rows], "image", range(len(vectors))[rows])
        distances[start : start + step] = np.square(block[0::2] - block[1::2]).sum(axis=1)
    return distances


def score_pairs(embeddings: Any, same: Any) -> Scores:
    """Score embeddings by ten-fold verification accuracy, and return their `Scores`.

    Args:
        embeddings: Pair i is rows 2i and 2i + 1. They are normalised here. insightface adds each
            image's embedding to its mirror image's first.
        same: Whether each pair is of one person.
    """
    vectors, flags = as_numbers(embeddings, "embeddings"), as_flags(same)
    if vectors.ndim != 2 or len(vectors) != 2 * len(flags):
        raise ArgumentError(
            f"{len(flags)} pairs need {2 * len(flags)} rows of embeddings, one for each image, but "
            f"the shape is {vectors.shape}."
        )
    distances = _squared_distances(vectors)
    warn_if_of_one_kind(flags)
    return Scores(distances, flags)

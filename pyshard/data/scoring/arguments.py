"""Checks the embeddings, labels and flags that the scoring functions are given."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ArgumentError, ArgumentTypeError


def as_numbers(values: Any, name: str) -> NDArray[Any]:
    """Return an array whose values convert to float64, without copying one that already does."""
    try:
        array = np.asarray(values)
        return array if np.can_cast(array.dtype, np.float64) else array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(
            f"{name} must be an array of numbers on the host, with no gradient: {error}"
        ) from None


def as_flags(same: Any) -> NDArray[np.bool_]:
    flags = as_numbers(same, "same")
    if flags.ndim != 1 or not len(flags) or not ((flags == 0) | (flags == 1)).all():
        raise ArgumentError("same must have True or False for each pair, and at least one pair.")
    return flags.astype(bool, copy=False)


def as_embeddings(values: Any, name: str) -> NDArray[Any]:
    array = as_numbers(values, name)
    if array.ndim != 2 or not array.size:
        raise ArgumentError(f"{name} must have a row for each embedding, not shape {array.shape}.")
    return array


def as_labels(values: Any, name: str, count: int | None = None) -> NDArray[Any]:
    """Return a list of numbers or of names, with `count` entries if that is given."""
    try:
        labels = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"{name} must be numbers or names on the host: {error}") from None
    if labels.ndim != 1 or count not in (None, len(labels)):
        wanted = "be a flat list" if count is None else f"have {count:,} entries"
        raise ArgumentError(f"{name} must {wanted}, but its shape is {labels.shape}.")
    if labels.dtype == object:  # As pandas has its strings.
        labels = np.array(labels.tolist())
    if labels.dtype == object or (labels.dtype.kind == "f" and np.isnan(labels).any()):
        raise ArgumentError(f"{name} has a missing value. Each entry must be a number or a name.")
    return labels


def normalized(vectors: NDArray[Any], kind: str, names: Any) -> NDArray[np.float64]:
    """Return the rows as unit vectors. An error calls row i the `kind` with `names[i]`."""
    units = vectors.astype(np.float64)
    lengths = np.sqrt(np.einsum("ij,ij->i", units, units))
    if len(unusable := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
        raise ArgumentError(f"The embedding of {kind} {names[unusable[0]]} is zero or not finite.")
    units /= lengths[:, None]
    return units

"""Pools the images of each template, which is a set of one person's images, and compares them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data.scoring.arguments import as_embeddings, as_labels, as_numbers, normalized
from pyshard.errors import ArgumentError

# Templates whose pairs are scored by one matrix product.
_BLOCK = 512


def _shares(owners: NDArray[Any], media: NDArray[Any], weights: Any) -> NDArray[np.float64]:
    """Return each image's factor in its template: its weight, over the size of its medium."""
    _, medium = np.unique(media, return_inverse=True)
    _, group, sizes = np.unique(
        owners * (medium.max() + 1) + medium, return_inverse=True, return_counts=True
    )
    factors = np.ones(len(owners)) if weights is None else as_numbers(weights, "weights")
    if factors.shape != owners.shape or not (np.isfinite(factors) & (factors >= 0)).all():
        raise ArgumentError(f"weights must be {len(owners):,} finite numbers, none below 0.")
    shares: NDArray[np.float64] = factors.astype(np.float64) / sizes[group]
    return shares


def pool_templates(
    embeddings: Any, templates: Any, media: Any, weights: Any = None
) -> tuple[NDArray[np.float64], NDArray[Any]]:
    """Return a unit vector for each template, and the templates in ascending order.

    As in the IJB protocols, a template is the sum of its media, and a medium is the mean of its
    images. So a video of many frames counts as much as one photograph.

    Args:
        embeddings: A row for each image. The rows are not normalised, so a longer one counts more.
        templates: Each image's template, as a number or a name.
        media: Each image's photograph or video, likewise.
        weights: A factor for each image, such as the detector's score.
    """
    vectors = as_embeddings(embeddings, "embeddings")
    names, owners, sizes = np.unique(
        as_labels(templates, "templates", len(vectors)), return_inverse=True, return_counts=True
    )
    shares = _shares(owners, as_labels(media, "media", len(vectors)), weights)
    sums = np.empty((len(names), vectors.shape[1]))
    members = np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])
    with np.errstate(all="ignore"):  # The error below names the template.
        for total, rows in zip(sums, members, strict=True):
            np.dot(shares[rows], vectors[rows].astype(np.float64, copy=False), out=total)
    return normalized(sums, "template", names), names


def rows_of(templates: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.int64]:
    """Return the position of each wanted template among `templates`."""
    if (templates.dtype.kind in "US") != (wanted.dtype.kind in "US"):
        raise ArgumentError("The templates must be all numbers or all names, but there are both.")
    rows: NDArray[np.int64]
    are_integers = templates.dtype.kind == wanted.dtype.kind == "i"
    if are_integers and 0 <= templates.min() <= templates.max() < len(wanted):
        # A table is ten times as quick as a search, and here it is no larger than the result.
        table = np.zeros(int(templates.max()) + 1, np.int64)
        table[templates] = np.arange(len(templates))
        rows = table.take(wanted, mode="clip")
    else:
        order = np.argsort(templates, kind="stable")
        rows = order.take(np.searchsorted(templates[order], wanted), mode="clip")
    if len(unknown := wanted[templates[rows] != wanted]):
        raise ArgumentError(f"The template {unknown[0]} has no images.")
    return rows


def compare_templates(vectors: Any, templates: Any, first: Any, second: Any) -> NDArray[np.float64]:
    """Return the cosine of each pair of templates. Millions of pairs take seconds.

    Args:
        vectors: A row for each template, as from `pool_templates`.
        templates: The template of each row.
        first: One template of each pair.
        second: The other.
    """
    vectors = as_embeddings(vectors, "vectors")
    names = as_labels(templates, "templates", len(vectors))
    if len(np.unique(names)) < len(names):
        raise ArgumentError("templates names a template twice. Pass what pool_templates returns.")
    units = normalized(vectors, "template", names)
    left = rows_of(names, as_labels(first, "first"))
    right = rows_of(names, as_labels(second, "second", len(left)))

    # A protocol pairs each template with thousands of others. One product of a block of templates
    # with all their partners is then far quicker than fetching two vectors for each pair.
    used, left = _compacted(left, len(units))
    blocks = (left // _BLOCK).astype(np.min_scalar_type(len(used) // _BLOCK))
    order = np.argsort(blocks, kind="stable")
    cosines = np.empty(len(left))
    for block, pairs in enumerate(np.split(order, np.cumsum(np.bincount(blocks))[:-1])):
        partners, columns = _compacted(right[pairs], len(units))
        products = units[used[block * _BLOCK :][:_BLOCK]] @ units[partners].T
        cosines[pairs] = products[left[pairs] % _BLOCK, columns]
    return cosines


def _compacted(rows: NDArray[Any], count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the distinct rows and each row's place among them, as `np.unique` but with no sort."""
    is_used = np.zeros(count, bool)
    is_used[rows] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[rows]

"""Refuses outputs that share memory with an input, with each other or with themselves."""

from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard._C import View
from pyshard.errors import ArgumentError

_MAX_WORK = 100_000


def require_disjoint(
    sources: Sequence[View], targets: Sequence[View], labels: list[str], spaces: list[Hashable]
) -> None:
    """Interleaved arrays are not overlapping, and nor are those in different address spaces.

    `labels` and `spaces` are the sources' and then the targets'.
    """
    views = [*sources, *targets]
    numbers = {space: number for number, space in enumerate(spaces)}  # They can be sorted.
    spans = sorted((numbers[spaces[i]], *view.extent, i) for i, view in enumerate(views))
    open_sources: list[tuple[int, int, int]] = []
    open_targets: list[tuple[int, int, int]] = []
    for space, low, high, i in spans:
        if low == high:
            continue
        is_target = i >= len(sources)
        open_targets = [span for span in open_targets if span[:2] > (space, low)]
        if is_target:
            if _overlaps_itself(views[i]):
                raise ArgumentError(f"Cannot write to {labels[i]}: its elements overlap.")
            open_sources = [span for span in open_sources if span[:2] > (space, low)]
        for _, _, j in open_targets + open_sources if is_target else open_targets:
            if _share_memory(views[i], views[j]):
                raise ArgumentError(
                    f"Cannot write to {labels[max(i, j)]}: it overlaps {labels[min(i, j)]}."
                )
        (open_targets if is_target else open_sources).append((space, high, i))


def _overlaps_itself(view: View) -> bool:
    reach = view.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _share_memory(a: View, b: View) -> bool:
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), _MAX_WORK))  # type: ignore[arg-type]
    except RuntimeError:  # NumPy's TooHardError. Assume the worst.
        return True


def _addresses(view: View) -> NDArray[Any]:
    """An array over the view's addresses, which may be a device's: it must never be read."""
    interface = {
        "version": 3,
        "data": (view.address, True),
        "shape": tuple(view.shape),
        "strides": tuple(view.strides),
        "typestr": f"|V{view.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

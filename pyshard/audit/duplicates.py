"""Finds every pair of classes whose centres are close, exactly and in bounded memory."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyshard.audit.centres import Centres, tile_side
from pyshard.communicator import Communicator
from pyshard.errors import ArgumentError

# docs/auditing.md states this limit.
MAX_PAIRS = 5_000_000
# A panel of this many tiles' rows stays in memory, while the later classes stream past it.
_PANEL_TILES = 16


class Duplicates(NamedTuple):
    """Pairs of classes, the nearest first. The first class of a pair is the lower one."""

    first: NDArray[np.int64]
    second: NDArray[np.int64]
    cosines: NDArray[np.float32]


def _require_few(count: int, threshold: float) -> None:
    if count > MAX_PAIRS:
        raise ArgumentError(
            f"More than {MAX_PAIRS:,} pairs of classes have a cosine above {threshold:g}. Raise "
            "--duplicate-threshold, or train the head for longer."
        )


def _pairs_above(tile: Tensor, threshold: float, top: int, left: int) -> Duplicates:
    # Most tiles have no such pair, and one quick pass shows that.
    rows = torch.nonzero(tile.amax(dim=1) > threshold)[:, 0]
    places, columns = torch.nonzero(tile[rows] > threshold).T
    rows = rows[places]
    first, second, cosines = (
        x.cpu().numpy() for x in (rows + top, columns + left, tile[rows, columns])
    )
    is_wanted = first < second  # A tile on the diagonal has each pair twice.
    return Duplicates(first[is_wanted], second[is_wanted], cosines[is_wanted])


def _tiles(
    centres: Centres, panel: range, ranks: Communicator
) -> Iterator[tuple[Tensor, int, int]]:
    """Yield this rank's tiles of the panel's cosines with itself and with all later classes."""
    side, count = tile_side(centres.device), centres.checkpoint.num_classes
    units = centres.read(panel)
    buffer = units.new_empty(min(side, count) ** 2)
    for left in range(panel.start, count, side)[ranks.rank :: ranks.world_size]:
        columns = centres.read(range(left, min(left + side, count)))
        for top in range(panel.start, min(panel.stop, left + 1), side):
            rows = units[top - panel.start :][:side]
            tile = buffer[: len(rows) * len(columns)].view(len(rows), len(columns))
            yield torch.mm(rows, columns.T, out=tile), top, left


def _search_panel(
    centres: Centres, panel: range, threshold: float, ranks: Communicator
) -> list[Duplicates]:
    found, count = [], 0
    for tile, top, left in _tiles(centres, panel, ranks):
        if len((pairs := _pairs_above(tile, threshold, top, left)).first):
            found.append(pairs)
            count += len(pairs.first)
            _require_few(count, threshold)
    return found


def find_duplicates(
    centres: Centres, threshold: float, ranks: Communicator, progress: Callable[[int, int], object]
) -> Duplicates:
    """Return the pairs whose cosine is above the threshold. A collective call."""
    count, step = centres.checkpoint.num_classes, _PANEL_TILES * tile_side(centres.device)
    none = np.empty(0, np.int64)
    found = [Duplicates(none, none, np.empty(0, np.float32))]
    for start in range(0, count, step):
        progress(math.comb(count, 2) - math.comb(count - start, 2), math.comb(count, 2))
        search = partial(
            _search_panel, centres, range(count)[start : start + step], threshold, ranks
        )
        found += [pairs for each in ranks.run_on_all_ranks(search) for pairs in each]
        _require_few(sum(len(pairs.first) for pairs in found), threshold)
    first, second, cosines = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((second, first, -cosines))
    return Duplicates(first[order], second[order], cosines[order])

"""Compares each image with every class. Each rank holds a share of the centres, as in training."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from pyshard.audit.centres import Centres, tile_side
from pyshard.communicator import Communicator
from pyshard.errors import ModelError
from pyshard.partition import Partition

Numbers = NDArray[np.int64]
Embeddings = NDArray[np.float32]


class Matches(NamedTuple):
    """For each image: its cosine with its label's centre, and the nearest other class."""

    own: NDArray[np.float32]
    nearest: Numbers
    nearest_cosines: NDArray[np.float32]


def _own_classes(centres: Centres, ranks: Communicator) -> range:
    return Partition.balanced(centres.checkpoint.num_classes, ranks.world_size).range(ranks.rank)


def _labelled(
    rounds: Iterable[Embeddings], labels: Numbers, centres: Centres
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each round's place among the images, and its unit vectors and labels on the device."""
    start, size = 0, centres.checkpoint.embedding_size
    for embeddings in rounds:
        if embeddings.shape[1] != size:
            raise ModelError(
                f"The model's embeddings have size {embeddings.shape[1]}, but the centres {size}. "
                "Use the backbone that was trained with this head."
            )
        place = slice(start, start + len(embeddings))
        start = place.stop
        units = normalize(torch.from_numpy(embeddings).to(centres.device))
        yield place, units, torch.tensor(labels[place], device=centres.device)


def _rows_in(classes: range, labels: Tensor) -> Tensor:
    return torch.nonzero((labels >= classes.start) & (labels < classes.stop))[:, 0]


def dominant_sub_centres(
    rounds: Iterable[Embeddings], labels: Numbers, centres: Centres, ranks: Communicator
) -> Numbers:
    """Return the sub-centre that is nearest to the most images of each class. Collective."""
    classes = _own_classes(centres, ranks)
    shard = ranks.run_locally(partial(centres.read_all, classes))
    votes = np.zeros(shard.shape[:2], np.int64)
    for _, units, own_labels in _labelled(rounds, labels, centres):
        rows = _rows_in(classes, own_labels)
        members = own_labels[rows] - classes.start
        choices = torch.einsum("nkd,nd->nk", shard[members], units[rows]).argmax(dim=1)
        np.add.at(votes, (members.cpu().numpy(), choices.cpu().numpy()), 1)
    return np.concatenate(ranks.all_gather_objects(votes.argmax(axis=1)))


def _match_shard(units: Tensor, labels: Tensor, shard: Tensor, classes: range) -> Matches:
    """Match the images with one rank's classes. A cosine that the rank lacks is -inf."""
    own, best = (units.new_full([len(units)], -torch.inf) for _ in range(2))
    nearest = torch.zeros_like(labels)
    step = max(1, tile_side(units.device) ** 2 // len(units))
    for start in range(0, len(classes), step):
        part = classes[start : start + step]
        tile = units @ shard[start : start + step].T
        rows = _rows_in(part, labels)
        columns = labels[rows] - part.start
        own[rows] = tile[rows, columns]
        tile[rows, columns] = -torch.inf
        # Finding where a maximum lies is slow, so it is done only for the rows that have a new one.
        rows = torch.nonzero(tile.amax(dim=1) > best)[:, 0]
        best[rows], columns = tile[rows].max(dim=1)
        nearest[rows] = columns + part.start
    return Matches(own.cpu().numpy(), nearest.cpu().numpy(), best.cpu().numpy())


def match_images(
    rounds: Iterable[Embeddings], labels: Numbers, centres: Centres, ranks: Communicator
) -> Matches:
    """Return the matches of all images on rank 0, and of none on the others. A collective call."""
    classes = _own_classes(centres, ranks)
    shard = ranks.run_locally(partial(centres.read, classes))
    count = len(labels) if ranks.rank == 0 else 0
    matches = Matches(
        np.empty(count, np.float32), np.empty(count, np.int64), np.empty(count, np.float32)
    )
    for place, units, own_labels in _labelled(rounds, labels, centres):
        parts = ranks.run_on_all_ranks(partial(_match_shard, units, own_labels, shard, classes))
        if ranks.rank == 0:
            own, nearest, cosines = map(np.stack, zip(*parts, strict=True))
            winners = cosines.argmax(axis=0), np.arange(len(units))
            matches.own[place] = own.max(axis=0)
            matches.nearest[place] = nearest[winners]
            matches.nearest_cosines[place] = cosines[winners]
    return matches

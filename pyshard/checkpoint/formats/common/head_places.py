"""Where a torch trainer's file for one rank keeps per-class tensors, told by their shapes.

Forks arrange their optimizers in any way, and add tensors of their own. Two ranks' files are
compared, since a length that follows uneven shards is no coincidence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pyshard.checkpoint import containers
from pyshard.checkpoint.contents import BUFFER, EXTRA, Head
from pyshard.checkpoint.formats.common import keys, shards, torch_state
from pyshard.checkpoint.formats.common.keys import KeyPath
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.optimizer_state import OptimizerState, is_matrix, is_optimizer
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.partition import Partition

MAIN_OPTIMIZER: KeyPath = ("optimizer",)


class RankFile(NamedTuple):
    weight: Shard
    # The head's state dict, without the centres.
    layer: dict[Any, Any]
    # All else, under the names of its roles.
    state: dict[Any, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.weight.array.shape
        return shape


def _follows(arrays: Sequence[Any], ranks: Sequence[RankFile]) -> bool:
    """Whether it has a row for each class on every one of these ranks."""
    for array, rank in zip(arrays, ranks, strict=True):
        if not isinstance(array, LazyArray) or array.shape[:1] != rank.shape[:1]:
            return False
    return bool(arrays[0].nbytes)


def _is_telling(array: LazyArray, ranks: Sequence[RankFile]) -> bool:
    """False if its length may as well be the embedding size, or that of a single number."""
    rows, width = ranks[0].shape
    is_uneven = ranks[0].shape != ranks[-1].shape
    return is_uneven or array.shape == (rows, width) or rows not in (1, width)


def per_class_buffers(ranks: Sequence[RankFile]) -> list[str]:
    """Their names in the head's state dict."""
    names = []
    for name, array in ranks[0].layer.items():
        is_long = _follows([rank.layer.get(name) for rank in ranks], ranks)
        if type(name) is str and is_long and _is_telling(array, ranks):
            names.append(name)
    return names


def take_buffers(rank: RankFile, names: Sequence[str]) -> dict[str, Shard]:
    """Removes them from the rank's layer, and returns them under their names in a Head."""
    return {BUFFER + name: Shard(rank.weight.file, rank.layer.pop(name, None)) for name in names}


def read_layers(files: Sequence[SourceFile], kind: str, num_classes: int | None) -> Head:
    """From files that are each a rank's head's state dict. Errors say that one is not `kind`."""
    ranks = []
    for file in files:
        with file.parsing(kind):
            layer = dict(shards.for_any_rank(containers.load(file)))
            ranks.append(RankFile(Shard(file, layer.pop("weight")), layer, {}))
    weights = [rank.weight for rank in ranks]
    shards.require_matrices(weights)
    names = per_class_buffers(ranks)
    tensors = [{"weight": rank.weight, **take_buffers(rank, names)} for rank in ranks]
    head = shards.join(shards.collect(tensors))
    shards.require_rule(head, weights, Partition.balanced, num_classes)
    return replace(head, buffers=ranks[0].layer)


class Place(NamedTuple):
    """Of the centres, in an optimizer."""

    optimizer: KeyPath
    parameter: Any


def optimizers(state: Mapping[Any, Any]) -> dict[KeyPath, OptimizerState]:
    others = {key: value for key, value in state.items() if key != "model"}
    return {path: OptimizerState(node) for path, node in keys.nodes(others) if is_optimizer(node)}


def _backbone_shapes(rank: RankFile) -> list[tuple[int, ...]]:
    model = rank.state.get("model", {})
    parameters = [model[name] for name in torch_state.parameter_names(model)]
    return [array.shape for array in parameters if isinstance(array, LazyArray)]


def _checksums(optimizer: OptimizerState, parameter: Any) -> list[tuple[int, ...]]:
    arrays = filter(is_matrix, optimizer.entries[parameter].values())
    return [payload.crcs for array in arrays for payload in array.payloads()]


def place_of_centres(first: RankFile, last: RankFile) -> Place | None:
    """None if no optimizer has them, or if nothing tells them from a layer of the backbone."""
    ours, theirs = optimizers(first.state), optimizers(last.state)
    fits = []
    for path, optimizer in ours.items():
        in_last = theirs[path].shaped(last.shape) if path in theirs else []
        fits += [Place(path, each) for each in optimizer.shaped(first.shape) if each in in_last]
    backbone = _backbone_shapes(first)
    twins = backbone.count(first.shape) if first.shape == last.shape else 0
    if fits and not twins:
        return min(fits, key=lambda place: place.optimizer != MAIN_OPTIMIZER)

    # The backbone's state is the same on all ranks.
    own = [
        place
        for place in fits
        if _checksums(ours[place.optimizer], place.parameter)
        != _checksums(theirs[place.optimizer], place.parameter)
    ]
    if len(own) == 1:
        return own[0]
    for place in fits:
        if len(fits) > twins and ours[place.optimizer].parameters == [place.parameter]:
            return place
    if MAIN_OPTIMIZER not in ours:
        return None
    parameter = ours[MAIN_OPTIMIZER].find_head(first.shape, backbone)
    return None if parameter is None else Place(MAIN_OPTIMIZER, parameter)


def extras(first: RankFile, last: RankFile) -> dict[str, KeyPath]:
    """The per-class tensors in the state, by their names in a Head. Doubtful ones are not."""
    ranks = first, last
    in_last = keys.arrays(last.state)
    backbone = {array.shape for array in keys.arrays(first.state.get("model")).values()}
    entries = {(*path, "state") for path in optimizers(first.state)}
    found: dict[str, KeyPath] = {}
    for path, array in keys.arrays(first.state).items():
        if path[0] == "model" or not _follows([array, in_last.get(path)], ranks):
            continue
        is_like_the_head = array.shape == first.shape or path[:-2] in entries
        is_likely = is_like_the_head and array.shape not in backbone and _is_telling(array, ranks)
        if first.shape != last.shape or is_likely:
            found.setdefault(EXTRA + keys.dotted(path), path)
    return found

"""Where a torch trainer's file for one rank keeps the centres' state, and declared tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pyshard.checkpoint import containers
from pyshard.checkpoint.contents import BUFFER, EXTRA, Head
from pyshard.checkpoint.formats.common import keys, shards, torch_state
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.formats.common.keys import KeyPath
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.optimizer_state import OptimizerState, is_matrix, is_optimizer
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


def per_class_buffers(rank: RankFile, options: ReadOptions) -> list[str]:
    """Their names in the head's state dict."""
    return [name for name in rank.layer if type(name) is str and options.is_per_class(name)]


def take_buffers(rank: RankFile, names: Sequence[str]) -> dict[str, Shard]:
    """Removes them from the rank's layer, and returns them under their names in a Head."""
    return {BUFFER + name: Shard(rank.weight.file, rank.layer.pop(name, None)) for name in names}


def read_layers(files: Sequence[SourceFile], kind: str, options: ReadOptions) -> Head:
    """From files that are each a rank's head's state dict. Errors say that one is not `kind`."""
    ranks = []
    for file in files:
        with file.parsing(kind):
            layer = dict(shards.for_any_rank(containers.load(file)))
            ranks.append(RankFile(Shard(file, layer.pop("weight")), layer, {}))
    weights = [rank.weight for rank in ranks]
    shards.require_matrices(weights)
    names = per_class_buffers(ranks[0], options)
    tensors = [{"weight": rank.weight, **take_buffers(rank, names)} for rank in ranks]
    head = shards.join(shards.collect(tensors))
    shards.require_rule(head, weights, Partition.balanced, options.num_classes)
    return replace(head, buffers=ranks[0].layer)


class Place(NamedTuple):
    """Of the centres, in an optimizer."""

    optimizer: KeyPath
    parameter: Any


def optimizers(state: Mapping[Any, Any]) -> dict[KeyPath, OptimizerState]:
    others = {key: value for key, value in state.items() if key != "model"}
    return {path: OptimizerState(node) for path, node in keys.nodes(others) if is_optimizer(node)}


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
    backbone = torch_state.shapes_of(first.state.get("model"))
    if first.shape == last.shape and first.shape in backbone:
        # The backbone's state is the same on all ranks.
        fits = [
            place
            for place in fits
            if _checksums(ours[place.optimizer], place.parameter)
            != _checksums(theirs[place.optimizer], place.parameter)
        ]
    fits = [place for place in fits if place.optimizer == MAIN_OPTIMIZER] or fits
    if len(fits) == 1:
        return fits[0]
    if MAIN_OPTIMIZER not in ours:
        return None
    parameter = ours[MAIN_OPTIMIZER].find_head(first.shape, backbone)
    return None if parameter is None else Place(MAIN_OPTIMIZER, parameter)


def extras(state: Mapping[Any, Any], rows: int, options: ReadOptions) -> dict[str, KeyPath]:
    """The tensors in a rank's state that are declared per class, by their names in a Head."""
    found: dict[str, KeyPath] = {}
    for path, array in keys.arrays(state).items() if options.per_class else ():
        is_shard = path[0] != "model" and array.shape[:1] == (rows,)
        if is_shard and options.is_per_class(keys.dotted(path)):
            found.setdefault(EXTRA + keys.dotted(path), path)
    return found

"""Refuses tensors that may be per class, and that the user has not declared either way.

A length cannot show that a tensor is per class, so it decides only whether to ask.
"""

from collections.abc import Iterator
from typing import Any

from pyshard.checkpoint.backbones import select
from pyshard.checkpoint.contents import RNG, Contents
from pyshard.checkpoint.formats.common import tensor_names
from pyshard.checkpoint.formats.dcp import DCP
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.tree import Global, Instance, dotted
from pyshard.checkpoint.opening import CheckpointReader
from pyshard.errors import AmbiguousError, listed

Shape = tuple[int, ...]
_MAX_NAMED = 32


def _shape(node: Any) -> Shape:
    """Return the shape of a tensor or of a pickled NumPy array, or () for any other node."""
    if isinstance(node, LazyArray):
        return node.shape
    if isinstance(node, Instance) and isinstance(node.callable, Global):
        match node.callable.name, node.state:
            case "_reconstruct", (_, tuple(shape), *_) if all(type(n) is int for n in shape):
                return shape
    return ()


def _tensors(tree: Any, seen: set[int], *root: Any) -> Iterator[tuple[str, Shape]]:
    """Yield the dotted path and the shape of each tensor that is not yet `seen`."""
    for path, node in tensor_names.walk_unwrapped(tree):
        if (shape := _shape(node)) and id(node) not in seen:
            seen.add(id(node))
            yield dotted((*root, *path)), shape


def _recognised(contents: Contents) -> set[int]:
    """Return the ids of a known network's tensors, none of which is per class."""
    if located := select.try_find_network(contents):
        return {id(located.part.state[key]) for key in located.found.keys.values()}
    return set()


def _suspects(
    source: CheckpointReader, shard_lengths: set[int], counts: set[int]
) -> dict[str, Shape]:
    contents, lengths = source.contents, shard_lengths | counts
    model_key, seen = contents.key_of("model"), set[int]()
    found: dict[str, Shape] = {}
    for head in source.heads.values():
        found |= _tensors(head.buffers, seen)

    # Every rank has the same backbone, so no layer of that is a shard.
    model = dict(_tensors(contents.role("model"), seen))
    layers = {name: shape for name, shape in model.items() if not name.startswith("head.")}
    for name, shape in _tensors(contents.role("model"), _recognised(contents) if counts else set()):
        if name not in layers or (len(shape) <= 2 and counts.intersection(shape)):
            found[f"{model_key}.{name}"] = shape

    # An optimizer and a trainer's own files have the layers' shapes, under other names. But one
    # with the centres' shape may be their state, unless that has been found.
    shapes = set(layers.values())
    for head in source.heads.values():
        if head.parameter is None and not head.optimizer_state:
            shapes -= {(length, head.tensors["weight"].shape[1]) for length in lengths}
    stock = {contents.key_of("optimizer"): contents.role("optimizer")}
    for key, tree in contents.state.items():
        for name, shape in _tensors(tree, seen, key) if key not in (RNG, *stock) else ():
            endings = (name.split(".", n)[-1] for n in range(name.count(".") + 1))
            if all(layers.get(ending) != shape for ending in endings):  # Or it is a layer's copy.
                found[name] = shape
    if extras := contents.format_extras:
        stock |= extras.sidecar_trees
        stock[contents.origin] = extras.record and extras.record.to_tree()
    for key, tree in stock.items():
        found |= {name: shape for name, shape in _tensors(tree, seen, key) if shape not in shapes}
    return {name: shape for name, shape in found.items() if lengths.intersection(shape[:2])}


def require_declared(
    source: CheckpointReader,
    *,
    format: str = "",
    world_size: int = 0,
    has_new_classes: bool = False,
) -> None:
    """Raise if writing the source in that format and world size could split such a tensor."""
    contents, heads = source.contents, source.heads.values()
    is_same_format = format == source.format
    if is_same_format and world_size == contents.world_size and not has_new_classes:
        return
    # DCP's tensors are whole, and save_training_state has refused what was not declared.
    shard_lengths = set()
    if contents.origin not in (DCP.origin, PYSHARD.origin):
        shard_lengths = {size for head in heads for size in head.partition.sizes} - {0, 1}
        shard_lengths |= {size * head.sub_centres for head in heads for size in shard_lengths}
    counts = {head.num_classes for head in heads} - {1}
    if contents.origin == DCP.origin and format not in (DCP.name, PYSHARD.name):
        shard_lengths = counts
    suspects = _suspects(source, shard_lengths, counts if has_new_classes else set())
    names = [name for name in suspects if not source.options.is_shared(name)]
    if not names:
        return
    described = listed((f"{name} {list(suspects[name])}" for name in names), _MAX_NAMED)
    remedy = (
        "Declare each one when you open it: as per_class (--per-class NAME) to have it move with "
        "its classes, or as shared (--shared NAME) to have it copied as it is. NAME may hold a *."
    )
    if stuck := list(filter(source.options.is_per_class, names)):
        remedy = (
            f"pyshard cannot move {listed(stuck)} from where it lies. Declare it as shared "
            "(--shared NAME), and rearrange it yourself."
        )
    raise AmbiguousError(
        f"{source.location} has tensors that may have an entry for each class: {described}. "
        + remedy
    )

"""Tensors that are as long as the classes or a shard, but that no reader took for the head's.

They do not follow their classes, so they are named. A network's layer can have such a length by
chance, and is known by its neighbours: what one layer gives, another takes.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pyshard.checkpoint.contents import Contents, Head
from pyshard.checkpoint.formats.common import keys
from pyshard.checkpoint.inert.tree import Global, Instance
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.errors import listed, warn

Shape = tuple[int, ...]

# A generator's state has 624, 625 or 5,056 numbers, as a shard may.
_RANDOM_STATE = re.compile(r"rng|random", re.I)
_MAX_NAMED = 32


class _Tensor(NamedTuple):
    name: str
    shape: Shape
    # The same for every parameter's momentum, say.
    kind: str


def _shape(node: Any) -> Shape:
    """Empty for all but tensors, and the NumPy arrays in torch's files."""
    if isinstance(node, LazyArray):
        return node.shape
    if isinstance(node, Instance) and isinstance(node.callable, Global):
        match node.callable.name, node.state:
            case "_reconstruct", (_, tuple(shape), *_) if all(type(n) is int for n in shape):
                return shape
    return ()


def _tensors(name: str, tree: Any, seen: set[int]) -> list[_Tensor]:
    found = []
    for path, node in keys.nodes(tree):
        if (shape := _shape(node)) and id(node) not in seen:
            seen.add(id(node))
            full_name = keys.dotted((name, *path))
            if not _RANDOM_STATE.search(full_name):
                found.append(_Tensor(full_name, shape, keys.dotted(path[-1:])))
    return found


def _widths(shapes: Iterable[Shape]) -> set[int]:
    """The lengths that these tensors show to be a network's."""
    widths: set[int] = set()
    matrices = set()
    for shape in shapes:
        if len(shape) > 3:
            widths.update(shape)
        elif len(shape) == 2 and shape[0] != shape[1]:
            matrices.add(shape)
    return widths | ({rows for rows, _ in matrices} & {columns for _, columns in matrices})


def _is_network(tensors: list[_Tensor]) -> bool:
    return sum(tensor.kind.endswith("weight") for tensor in tensors) > 1


class _Search:
    """For the tensors that may belong to one head's classes."""

    def __init__(self, head: Head, backbone: list[_Tensor], framework: str) -> None:
        self._classes, self._width = head.num_classes, head.embedding_size
        self._lengths = {head.num_classes, *head.partition.sizes} - {0, 1}
        self.in_backbone = self._in_network(backbone, is_transposed=framework == "paddle")
        self._ordinary = Counter(each.shape for each in backbone if each not in self.in_backbone)

    def in_buffers(self, tensors: list[_Tensor]) -> list[_Tensor]:
        return [tensor for tensor in tensors if self._lengths.intersection(tensor.shape)]

    def _in_network(self, tensors: list[_Tensor], is_transposed: bool) -> list[_Tensor]:
        """A classifier of its own, or a vector that belongs to no layer."""
        shapes = {tensor.shape for tensor in tensors}
        lengths = self._lengths - _widths(shapes) - {self._width}
        suspects: set[Shape] = set()
        if self._classes in lengths:
            classifier = self._classes, self._width
            suspects.add(classifier[::-1] if is_transposed else classifier)
        of_layers = {length for shape in shapes - suspects if len(shape) > 1 for length in shape}
        suspects |= {(length,) for length in lengths - of_layers}
        return [tensor for tensor in tensors if tensor.shape in suspects]

    def _is_long(self, shape: Shape, widths: Collection[int]) -> bool:
        lengths = list(shape[:2])
        if self._width in lengths:
            lengths.remove(self._width)
        return any(length in self._lengths and length not in widths for length in lengths)

    def in_part(self, tensors: list[_Tensor], may_be_of_backbone: bool) -> list[_Tensor]:
        """Optimizers, averaged weights and other networks have their layers' shapes."""
        shapes = {tensor.shape for tensor in tensors}
        widths = _widths(shapes)
        has_layers = any(len(shape) > 1 for shape in shapes & self._ordinary.keys())
        is_copy = may_be_of_backbone or (has_layers and len(shapes) > 1)
        counts = Counter((tensor.kind, tensor.shape) for tensor in tensors)
        found = []
        for tensor in tensors:
            shape, layers = tensor.shape, self._ordinary[tensor.shape]
            if is_copy and layers:
                # An optimizer that has one more of these than the backbone has the centres too.
                is_like_centres = shape[1:] == (self._width,) and shape[0] in self._lengths
                is_state = tensor.kind != "weight" and counts[tensor.kind, shape] > layers
                if is_like_centres and is_state:
                    found.append(tensor)
            elif self._is_long(shape, widths):
                found.append(tensor)
        return found


def _leftovers(contents: Contents) -> Iterator[tuple[str, Any]]:
    if contents.leftovers is None:
        return
    yield from contents.leftovers.companion_trees.items()
    if contents.leftovers.record is not None:
        yield contents.origin, contents.leftovers.record.to_tree()


def find(contents: Contents, heads: Mapping[str, Head]) -> list[str]:
    """`heads` are as they were read, with the classes that the rest of `contents` was saved for."""
    seen: set[int] = set()
    model = contents.key_of("model")
    buffers = {name: _tensors(name, head.buffers, seen) for name, head in heads.items()}
    backbone = _tensors(model, contents.role("model"), seen)
    state = {key: _tensors(key, tree, seen) for key, tree in contents.state.items()}
    leftovers = [_tensors(name, tree, seen) for name, tree in _leftovers(contents)]

    if not backbone:  # The user may have chosen any key for it.
        networks = [key for key, tensors in state.items() if _is_network(tensors)]
        backbone = state.pop(networks[0]) if networks else []

    found = []
    for name, head in heads.items():
        search = _Search(head, backbone, contents.framework)
        found += search.in_buffers(buffers[name]) + search.in_backbone
        for key, tensors in state.items():
            found += search.in_part(tensors, key == contents.key_of("optimizer"))
        for tensors in leftovers:
            found += search.in_part(tensors, may_be_of_backbone=True)
    return list(dict.fromkeys(f"{tensor.name} {list(tensor.shape)}" for tensor in found))


def warn_of_strays(contents: Contents, heads: Mapping[str, Head]) -> None:
    if found := find(contents, heads):
        warn(
            "These tensors are as long as the classes or as a shard, but are not resharded or "
            f"remapped with the centres: {listed(found, _MAX_NAMED)}. If they have an entry for "
            "each class, rearrange them yourself before you resume."
        )

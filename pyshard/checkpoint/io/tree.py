"""Inert trees, and the functions that walk and edit them.

An inert tree is what a checkpoint holds, as data that runs no code: Python's plain types, lazy
arrays, and the node types below, which stand for what a pickle would have imported or called.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.source import MAX_NESTING, LimitError, Payload
from pyshard.errors import CheckpointError

Node = TypeVar("Node")

# The keys and list positions that lead to a value.
KeyPath = tuple[Any, ...]
# Gives the (key, child) pairs of a node that a walk should enter, and none for a leaf.
Children = Callable[[Any], Iterable[tuple[Any, Any]]]


class Global(NamedTuple):
    """A name that a pickle refers to. It is never imported."""

    module: str
    name: str


def as_global(module: Any, name: Any) -> Global:
    """Make a Global from a file's values. Raises ValueError if it could not be pickled again."""
    if type(module) is not str or type(name) is not str or not f"{module}{name}".isprintable():
        raise ValueError("a global's name is malformed")
    return Global(module, name)


@dataclass(eq=False, slots=True)
class Instance:
    """A call that a pickle asks for. It is never made, only written back as it was."""

    callable: Any
    args: Any
    opcode: Literal["reduce", "new", "new_ex"] = "reduce"
    state: Any = None
    appended: list[Any] = field(default_factory=list)
    assigned: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to something outside the pickle."""

    id: Any


@dataclass(eq=False, slots=True)
class Storage:
    """The memory behind one or more torch tensors."""

    type: Global
    array: LazyArray
    device: str


class StateDict(dict[Any, Any]):
    """An OrderedDict, with the attributes that torch gives a module's (`_metadata`)."""

    attributes: Any = None


_BRANCHES = {dict, StateDict, list, tuple, set, frozenset, Instance, Persistent}


def checked(node: Any, kind: type[Node]) -> Node:
    """Return a value from a file if it has the expected type, and raise TypeError if not."""
    if not isinstance(node, kind):
        raise TypeError(f"it has a {type(node).__name__} in place of a {kind.__name__}")
    return node


def checked_array(node: Any) -> LazyArray:
    if not isinstance(node, LazyArray):
        raise TypeError(f"it has a {type(node).__name__} in place of an array")
    return node


def module_metadata(state: Any) -> dict[str, dict[str, Any]]:
    """Return the metadata that torch stores beside a state dict, by module."""
    attributes = getattr(state, "attributes", None)
    found = attributes.get("_metadata") if isinstance(attributes, dict) else None
    entries = found.items() if isinstance(found, dict) else ()
    return {name: entry for name, entry in entries if type(name) is str and isinstance(entry, dict)}


def _references(node: Any) -> Iterable[Any]:
    """Return all that a node refers to, including a dict's keys and an object's arguments."""
    kind = type(node)
    if kind is dict:
        return (*node, *node.values())
    if kind is StateDict:
        return (*node, *node.values(), node.attributes)
    if kind in (list, tuple, set, frozenset):
        return node  # type: ignore[no-any-return]
    if kind is Instance:
        return node.callable, node.args, node.state, node.appended, node.assigned
    if kind is Persistent:
        return (node.id,)
    return (node.array,) if kind is Storage else ()


def items_of(node: Any) -> Iterable[tuple[Any, Any]]:
    """Return the (key, child) pairs of a dict, a list or a tuple."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


class Visit(NamedTuple):
    """One node that `walk` has reached."""

    path: KeyPath
    node: Any
    # Whether the walk has been at this very object before, by another path.
    is_repeat: bool


def walk(tree: Any, children: Children = items_of, *, reenter: bool = False) -> Iterator[Visit]:
    """Visit a tree's nodes in order, parents first.

    A pickle can share a branch many times, or contain itself. So a branch is entered only once,
    unless `reenter` is given.
    """
    seen: set[int] = set()
    stack: list[tuple[KeyPath, Any]] = [((), tree)]
    while stack:
        path, node = stack.pop()
        is_repeat = id(node) in seen
        seen.add(id(node))
        yield Visit(path, node, is_repeat)
        if reenter or not is_repeat:
            stack += reversed([((*path, key), child) for key, child in children(node)])


def all_nodes(tree: Any) -> Iterator[Any]:
    """Yield every node once, including the dicts' keys and the parts of pickled objects."""
    visits = walk(tree, lambda node: enumerate(_references(node)))
    return (node for _, node, is_repeat in visits if not is_repeat)


def unflatten(values: Mapping[KeyPath, Any], branch: type[dict[Any, Any]]) -> dict[Any, Any]:
    """Nest values by their paths, in new dicts of the type `branch`."""
    root = branch()
    for path, value in values.items():
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, branch())
            if not isinstance(node, dict):
                raise CheckpointError(f"The checkpoint is damaged: {dotted(path)} is in no dict.")
        node[path[-1]] = value
    return root


def payloads(tree: Any) -> Iterator[Payload]:
    for node in all_nodes(tree):
        if isinstance(node, LazyArray):
            yield from node.payloads()


def require_shallow(tree: Any) -> None:
    """Refuse a tree that is nested too deeply for the code that recurses over it."""
    heights: dict[int, int] = {}

    def height(node: Any, depth: int) -> int:
        if id(node) not in heights and depth <= MAX_NESTING:
            heights[id(node)] = 0
            branches = [child for child in _references(node) if type(child) in _BRANCHES]
            if branches:
                heights[id(node)] = 1 + max(height(child, depth + 1) for child in branches)
        if depth + heights.get(id(node), 0) > MAX_NESTING:
            raise LimitError(f"its nesting is beyond the limit of {MAX_NESTING} levels")
        return heights[id(node)]

    height(tree, 0)


def rewrite(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Copy a tree with `change` applied to every node, leaves first. Shared nodes stay shared."""
    done: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if id(node) in done:
            return done[id(node)]
        kind, copy = type(node), node
        # Mutable nodes are registered before their contents, which may refer back to them.
        if kind in (dict, StateDict):
            copy = done[id(node)] = kind()
            copy.update((visit(key), visit(value)) for key, value in node.items())
            if isinstance(copy, StateDict):
                copy.attributes = visit(node.attributes)
        elif kind is list:
            copy = done[id(node)] = []
            copy.extend(map(visit, node))
        elif kind in (tuple, set, frozenset):
            copy = kind(map(visit, node))
        elif kind is Instance:
            copy = done[id(node)] = Instance(visit(node.callable), visit(node.args), node.opcode)
            copy.state, copy.appended = visit(node.state), visit(node.appended)
            copy.assigned = visit(node.assigned)
        done[id(node)] = change(copy)
        return done[id(node)]

    return visit(tree)


def updated(mapping: dict[Any, Any], changes: dict[Any, Any]) -> dict[Any, Any]:
    """Copy a dict with some entries replaced, and keep its type and attributes."""
    copy = type(mapping)({**mapping, **changes})
    if isinstance(mapping, StateDict) and isinstance(copy, StateDict):
        copy.attributes = mapping.attributes
    return copy


def dotted(path: KeyPath) -> str:
    return ".".join(map(_printable, path))


def _printable(key: Any) -> str:
    """Spell a key for a dotted path. A pickle's key can be any tree, or a huge number."""
    if type(key) is tuple and not any(type(part) is tuple for part in key):
        return dotted(key)
    return str(key) if type(key) is str or (type(key) is int and abs(key) < 2**63) else "_"


def value_at(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def with_value(tree: Any, path: KeyPath, value: Any) -> Any:
    """Copy a tree with a new value at `path`. Only the branches on the path are copied."""
    key, *rest = path
    child = with_value(tree[key], tuple(rest), value) if rest else value
    if isinstance(tree, dict):
        return updated(tree, {key: child})
    return type(tree)([*tree[:key], child, *tree[key + 1 :]])


def without_value(tree: Any, path: KeyPath) -> Any:
    """Copy a tree without the value at `path`. In a list, None keeps the value's place."""
    tree = with_value(tree, path, None)
    parent = value_at(tree, path[:-1])
    if isinstance(parent, dict):
        del parent[path[-1]]
    return tree

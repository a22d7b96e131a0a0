"""What a checkpoint holds, as inert data: Python's plain types, lazy arrays and these nodes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import MAX_NESTING, LimitError, Payload

Node = TypeVar("Node")


class Global(NamedTuple):
    """A name that a pickle refers to. It is never imported."""

    module: str
    name: str


def as_global(module: Any, name: Any) -> Global:
    """From a file. Raises ValueError for a name that could not be pickled again."""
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
    """A value from a file, which a parser is about to rely on."""
    if not isinstance(node, kind):
        raise TypeError(f"it has a {type(node).__name__} in place of a {kind.__name__}")
    return node


def checked_array(node: Any) -> LazyArray:
    if not isinstance(node, LazyArray):
        raise TypeError(f"it has a {type(node).__name__} in place of an array")
    return node


def module_metadata(state: Any) -> dict[str, dict[str, Any]]:
    """What torch stores beside a state dict, by module."""
    attributes = getattr(state, "attributes", None)
    found = attributes.get("_metadata") if isinstance(attributes, dict) else None
    entries = found.items() if isinstance(found, dict) else ()
    return {name: entry for name, entry in entries if type(name) is str and isinstance(entry, dict)}


def children(node: Any) -> Iterable[Any]:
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


def walk(tree: Any) -> Iterator[Any]:
    """Every node, once, however often it is shared."""
    seen, stack = set(), [tree]
    while stack:
        node = stack.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            stack.extend(children(node))


def payloads(tree: Any) -> Iterator[Payload]:
    for node in walk(tree):
        if isinstance(node, LazyArray):
            yield from node.payloads()


def require_shallow(tree: Any) -> None:
    """Code that recurses over a tree relies on this."""
    heights: dict[int, int] = {}

    def height(node: Any, depth: int) -> int:
        if id(node) not in heights and depth <= MAX_NESTING:
            heights[id(node)] = 0
            branches = [child for child in children(node) if type(child) in _BRANCHES]
            if branches:
                heights[id(node)] = 1 + max(height(child, depth + 1) for child in branches)
        if depth + heights.get(id(node), 0) > MAX_NESTING:
            raise LimitError(f"its nesting is beyond the limit of {MAX_NESTING} levels")
        return heights[id(node)]

    height(tree, 0)


def rewrite(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with `change` applied to every node, leaves first. What was shared stays shared."""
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
    """A shallow copy with some entries replaced, of the same kind and with the same attributes."""
    copy = type(mapping)({**mapping, **changes})
    if isinstance(mapping, StateDict) and isinstance(copy, StateDict):
        copy.attributes = mapping.attributes
    return copy

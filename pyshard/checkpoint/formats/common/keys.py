"""The values in a file by their paths, and which of them are likeliest to be the centres."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pyshard.checkpoint.containers.paddle_file import unwrap
from pyshard.checkpoint.inert.tree import updated
from pyshard.checkpoint.streaming.lazy import LazyArray

# The keys and list positions that lead to a value.
KeyPath = tuple[Any, ...]

_HEAD_WORDS = re.compile(r"head|cent(re|er)|class|softmax|partial|pfc|proto|kernel|logit|margin")
_STATE_WORDS = re.compile(r"optim|momentum|_mom\b|exp_avg|velocity|master|(^|[._])ema([._]|$)")


def dotted(path: KeyPath) -> str:
    return ".".join(map(_spelt, path))


def _spelt(key: Any) -> str:
    """A pickle's key can be any tree, or a number that is too long to print."""
    if type(key) is tuple and not any(type(part) is tuple for part in key):
        return dotted(key)
    return str(key) if type(key) is str or (type(key) is int and abs(key) < 2**63) else "_"


def nodes(tree: Any) -> Iterator[tuple[KeyPath, Any]]:
    """All that dicts, lists and tuples lead to, in order. A shared branch is entered once."""
    entered = set()
    stack: list[tuple[KeyPath, Any]] = [((), tree)]
    while stack:
        path, node = stack.pop()
        array = unwrap(node)
        yield path, node if array is None else array
        if array is None and isinstance(node, dict | list | tuple) and id(node) not in entered:
            entered.add(id(node))
            children = list(node.items() if isinstance(node, dict) else enumerate(node))
            stack.extend(((*path, key), child) for key, child in reversed(children))


def arrays(tree: Any) -> dict[KeyPath, LazyArray]:
    return {path: node for path, node in nodes(tree) if isinstance(node, LazyArray)}


def value_at(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def with_value(tree: Any, path: KeyPath, value: Any) -> Any:
    """A copy that shares all but the branches on the path."""
    key, *rest = path
    child = with_value(tree[key], tuple(rest), value) if rest else value
    if isinstance(tree, dict):
        return updated(tree, {key: child})
    return type(tree)([*tree[:key], child, *tree[key + 1 :]])


def without_value(tree: Any, path: KeyPath) -> Any:
    """The reverse of `with_value`. In a list, None keeps the value's place."""
    tree = with_value(tree, path, None)
    parent = value_at(tree, path[:-1])
    if isinstance(parent, dict):
        del parent[path[-1]]
    return tree


def stem_of(key: str) -> str:
    """How the dotted keys of the centres' neighbours begin."""
    return key.removesuffix("weight") if key.endswith("weight") else key[: key.rfind(".") + 1]


def likeliest_first(found: Mapping[str, LazyArray]) -> list[str]:
    """For an error that asks which is the centres, and has room for only a few."""

    def unlikeliness(name: str) -> tuple[bool, bool, bool, int]:
        shape = found[name].shape
        # A transformer's attention has heads too, and a backbone can have a large last layer.
        is_backbone = "backbone" in name or "att" in name
        is_named = bool(_HEAD_WORDS.search(name.lower())) and not is_backbone
        is_state = bool(_STATE_WORDS.search(name.lower()))
        return len(shape) != 2, is_state, not is_named, -math.prod(shape)

    return sorted(found, key=unlikeliness)

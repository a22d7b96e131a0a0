"""An inert tree as JSON, with its arrays set aside. docs/file-format.md specifies the tags."""

import base64
import math
from collections.abc import Mapping
from typing import Any

from pyshard.checkpoint.inert.tree import Global, Instance, StateDict, Storage
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import MAX_NESTING, MAX_NODES, Payload
from pyshard.checkpoint.streaming.stored import bytes_of
from pyshard.errors import ArgumentTypeError

_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def encode(tree: Any) -> tuple[Any, dict[str, LazyArray]]:
    """Shared arrays are stored once. Anything else that is shared is repeated."""
    arrays: dict[str, LazyArray] = {}
    keys: dict[int, str] = {}
    budget = iter(range(MAX_NODES))

    def visit(node: Any, path: str, depth: int) -> Any:
        def each(items: Any) -> list[Any]:
            return [visit(item, path, depth + 1) for item in items]

        def pairs(mapping: dict[Any, Any]) -> list[Any]:
            return [[*each([k]), visit(v, _join(path, k), depth + 1)] for k, v in mapping.items()]

        if depth > MAX_NESTING or next(budget, None) is None:
            raise ArgumentTypeError(f"{path[:200]} contains itself, or is too large to store.")
        kind = type(node)
        if node is None or kind in (bool, str):
            return node
        if kind is int:
            return node if abs(node) <= 2**53 else {"$int": hex(node)}
        if kind is float:
            return node if math.isfinite(node) else {"$float": str(node)}
        if kind is list:
            return each(node)
        if kind in _COLLECTIONS.values():
            return {f"${kind.__name__}": each(node)}
        if kind is dict and all(type(key) is str and key[:1] != "$" for key in node):
            return dict(pairs(node))
        if kind is dict:
            return {"$dict": pairs(node)}
        if kind is StateDict:
            return {"$ordered_dict": [pairs(node), *each([node.attributes])]}
        if kind in (bytes, Payload):
            data = node if kind is bytes else bytes_of(node).load().tobytes()
            return {"$bytes": base64.b64encode(data).decode()}
        if kind is Global:
            return {"$global": list(node)}
        if kind is Instance:
            parts = node.callable, node.args, node.opcode, node.state, node.appended, node.assigned
            return {"$object": each(parts)}
        if kind is Storage:
            return {"$storage": each([node.type, node.array, node.device])}
        if isinstance(node, LazyArray):
            if id(node) not in keys:
                keys[id(node)] = f"{path}#{len(keys)}" if path in arrays else path
                arrays[keys[id(node)]] = node
            return {"$tensor": keys[id(node)]}
        raise ArgumentTypeError(f"{path} is a {kind.__name__}, which cannot be stored.")

    return visit(tree, "", 0), arrays


def _join(path: str, key: Any) -> str:
    name = key[:200].encode(errors="replace").decode() if type(key) is str else "_"
    name = str(key) if type(key) is int and abs(key) < 2**63 else name
    return f"{path}.{name}" if path else name


def decode(document: Any, arrays: Mapping[str, LazyArray]) -> Any:
    """A malformed document raises ValueError, TypeError or LookupError."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        if not (tag := next(iter(node), "")).startswith("$"):
            return {key: visit(value) for key, value in node.items()}
        body = visit(node[tag])
        match tag:
            case "$int":
                return int(body, 16)
            case "$float":
                return float(body)
            case "$dict":
                return dict(body)
            case "$ordered_dict":
                ordered = StateDict(body[0])
                ordered.attributes = body[1]
                return ordered
            case "$bytes":
                return base64.b64decode(body, validate=True)
            case "$global":
                return Global(*body)
            case "$object":
                return Instance(*body)
            case "$storage":
                return Storage(*body)
            case "$tensor":
                return arrays[body]
        return _COLLECTIONS[tag](body)

    return visit(document)

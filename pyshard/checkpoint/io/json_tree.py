"""Stores an inert tree as JSON, with its arrays set aside. docs/file-format.md lists the tags."""

import base64
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from pyshard.checkpoint.io.arrays import LazyArray, bytes_of
from pyshard.checkpoint.io.source import MAX_NESTING, MAX_NODES, LimitError, Payload
from pyshard.checkpoint.io.tree import (
    Global,
    Instance,
    StateDict,
    Storage,
    as_global,
    checked,
    checked_array,
)
from pyshard.errors import ArgumentTypeError

_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def parse(data: bytes, limit: int = MAX_NODES) -> Any:
    """Parse JSON, and raise ValueError if its values would take too much memory."""
    # Every value but the first follows one of these.
    if sum(data.count(mark) for mark in (b",", b"[", b"{")) > limit:
        raise LimitError(f"it is beyond the limit of {limit} values")
    return json.loads(data)


def encode(tree: Any) -> tuple[Any, dict[str, LazyArray]]:
    """Return a JSON document and its arrays by name. A shared array is stored once."""
    encoder = _Encoder()
    return encoder.encode(tree, "", 0), encoder.arrays


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, LazyArray] = {}
        self._keys: dict[int, str] = {}
        self._count = 0

    def encode(self, node: Any, path: str, depth: int) -> Any:
        self._count += 1
        if depth > MAX_NESTING or self._count > MAX_NODES:
            raise ArgumentTypeError(f"{path[:200]} contains itself, or is too large to store.")
        kind = type(node)
        if node is None or kind in (bool, str):
            return node
        if kind is int:
            return node if abs(node) <= 2**53 else {"$int": hex(node)}
        if kind is float:
            return node if math.isfinite(node) else {"$float": str(node)}
        if kind is list:
            return self._items(node, path, depth)
        if kind in _COLLECTIONS.values():
            return {f"${kind.__name__}": self._items(node, path, depth)}
        if kind is dict:
            pairs = self._pairs(node, path, depth)
            is_plain = all(type(key) is str and not key.startswith("$") for key in node)
            return dict(pairs) if is_plain else {"$dict": pairs}
        if kind is StateDict:
            pairs = self._pairs(node, path, depth)
            return {"$ordered_dict": [pairs, self.encode(node.attributes, path, depth + 1)]}
        if kind in (bytes, Payload):
            data = node if kind is bytes else bytes_of(node).load().tobytes()
            return {"$bytes": base64.b64encode(data).decode()}
        if kind is Global:
            return {"$global": list(node)}
        if kind is Instance:
            parts = node.callable, node.args, node.opcode, node.state, node.appended, node.assigned
            return {"$object": self._items(parts, path, depth)}
        if kind is Storage:
            return {"$storage": self._items([node.type, node.array, node.device], path, depth)}
        if isinstance(node, LazyArray):
            return {"$tensor": self._set_aside(node, path)}
        raise ArgumentTypeError(f"{path} is a {kind.__name__}, which cannot be stored.")

    def _items(self, items: Iterable[Any], path: str, depth: int) -> list[Any]:
        return [self.encode(item, path, depth + 1) for item in items]

    def _pairs(self, mapping: dict[Any, Any], path: str, depth: int) -> list[Any]:
        pairs = []
        for key, value in mapping.items():
            encoded_key = self.encode(key, path, depth + 1)
            pairs.append([encoded_key, self.encode(value, _join(path, key), depth + 1)])
        return pairs

    def _set_aside(self, array: LazyArray, path: str) -> str:
        if id(array) not in self._keys:
            key = f"{path}#{len(self._keys)}" if path in self.arrays else path
            self._keys[id(array)] = key
            self.arrays[key] = array
        return self._keys[id(array)]


def _join(path: str, key: Any) -> str:
    if type(key) is str:
        name = key[:200].encode(errors="replace").decode()
    elif type(key) is int and abs(key) < 2**63:
        name = str(key)
    else:
        name = "_"
    return f"{path}.{name}" if path else name


def _instance(
    callable: Any, args: Any, opcode: Any, state: Any, appended: Any, assigned: Any
) -> Any:
    if opcode not in ("reduce", "new", "new_ex") or (opcode == "new_ex" and len(args) != 2):
        raise ValueError("an object's description is malformed")
    return Instance(callable, args, opcode, state, checked(appended, list), checked(assigned, dict))


def decode(document: Any, arrays: Mapping[str, LazyArray]) -> Any:
    """Rebuild a tree. A malformed document raises ValueError, TypeError or LookupError."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag = next(iter(node), "")
        if not tag.startswith("$"):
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
                return as_global(*body)
            case "$object":
                return _instance(*body)
            case "$storage":
                kind, array, device = body
                return Storage(checked(kind, Global), checked_array(array), checked(device, str))
            case "$tensor":
                return arrays[body]
        return _COLLECTIONS[tag](body)

    return visit(document)

"""Between live state dicts and the inert trees that checkpoints hold."""

import collections
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyshard.checkpoint.inert.tree import (
    Global,
    Instance,
    Persistent,
    StateDict,
    Storage,
    rewrite,
)
from pyshard.checkpoint.streaming.lazy import InMemory, LazyArray
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.source import MAX_NESTING
from pyshard.checkpoint.streaming.tensors import lazy, read_into
from pyshard.errors import ArgumentTypeError, CheckpointError

_COUNTER, _PATH = Global("collections", "Counter"), Global("pathlib", "Path")
_ARRAY, _SIZE, _DEVICE = (
    Global("numpy", "asarray"),
    Global("torch", "Size"),
    Global("torch", "device"),
)


def _numpy_scalar(dtype: Instance, data: bytes) -> Any:
    return np.frombuffer(data, np.dtype(dtype.args[0])).item()


# The only calls that are ever made for a checkpoint.
_CALLS: dict[tuple[str, str], Callable[..., Any]] = {
    _COUNTER: collections.Counter,
    _PATH: pathlib.Path,
    _ARRAY: lambda tensor: tensor.numpy(),
    _SIZE: torch.Size,
    _DEVICE: torch.device,
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
    ("numpy.core.multiarray", "scalar"): _numpy_scalar,
    ("numpy._core.multiarray", "scalar"): _numpy_scalar,
}


def inert(value: Any, name: str, depth: int = 0) -> Any:
    """Tensors are not copied. Errors call the value `name`."""
    kind = type(value)
    if depth > MAX_NESTING // 2:
        raise ArgumentTypeError(f"{name[:200]} contains itself, or is nested too deeply to store.")
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
        return lazy(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
        return Instance(_ARRAY, (InMemory(value),))
    if isinstance(value, np.number | np.bool_):
        return inert(value.item(), name)
    if isinstance(value, Mapping):
        entries = {
            inert(k, name, depth + 1): inert(v, f"{name}[{k!r}]", depth + 1)
            for k, v in value.items()
        }
        if kind is collections.OrderedDict:
            (ordered := StateDict(entries)).attributes = inert(vars(value) or None, name, depth + 1)
            return ordered
        return Instance(_COUNTER, (entries,)) if kind is collections.Counter else entries
    if kind in (list, tuple, set, frozenset):
        return kind(inert(item, f"{name}[{i}]", depth + 1) for i, item in enumerate(value))
    if kind is torch.Size:
        return Instance(_SIZE, (tuple(value),))
    if kind is torch.dtype:
        return Global("torch", str(value).removeprefix("torch."))
    if kind is torch.device or isinstance(value, pathlib.PurePath):
        return Instance(_DEVICE if kind is torch.device else _PATH, (str(value),))
    raise ArgumentTypeError(
        f"{name} is a {kind.__name__}, which cannot be stored without code. Use tensors, arrays, "
        "numbers, strings, lists and dicts."
    )


def materialise(tree: Any, name: str = "The checkpoint") -> Any:
    """With host tensors and plain containers. An object of any other class is refused."""
    with Reader() as reader:

        def change(node: Any) -> Any:
            kind = type(node)
            if isinstance(node, LazyArray):
                return read_into(
                    node,
                    torch.empty(node.shape, dtype=getattr(torch, node.dtype.name), device="cpu"),
                    reader,
                )
            if kind is StateDict:
                ordered = collections.OrderedDict(node)
                if isinstance(node.attributes, dict) and "_metadata" in node.attributes:
                    vars(ordered)["_metadata"] = node.attributes["_metadata"]
                return ordered
            if (
                kind is Global
                and node.module == "torch"
                and isinstance(vars(torch).get(node.name), torch.dtype)
            ):
                return vars(torch)[node.name]
            if kind not in (Instance, Storage, Persistent):
                return node
            called = (
                node.callable
                if kind is Instance and type(node.callable) is Global
                else ("torch", "object")
            )
            if called == ("numpy", "dtype"):
                return node
            if called not in _CALLS:
                raise CheckpointError(
                    f"{name} holds a {'.'.join(called)}, which only running its code could restore."
                )
            try:
                return _CALLS[called](*node.args)
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                raise CheckpointError(f"{name} holds a damaged {'.'.join(called)}.") from error

        return rewrite(tree, change)

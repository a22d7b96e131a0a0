"""Between live state dicts and the inert trees that checkpoints hold."""

import collections
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyshard import private_api
from pyshard.checkpoint.inert.tree import (
    Global,
    Instance,
    Persistent,
    StateDict,
    Storage,
    module_metadata,
    rewrite,
)
from pyshard.checkpoint.streaming.lazy import InMemory, LazyArray
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.source import MAX_NESTING
from pyshard.checkpoint.streaming.tensors import lazy, read_into
from pyshard.errors import ArgumentTypeError, CheckpointError
from pyshard.training.dtensors import is_dtensor

_COUNTER = Global("collections", "Counter")
_PATH = Global("pathlib", "Path")
_ARRAY = Global("numpy", "asarray")
_SIZE = Global("torch", "Size")
_DEVICE = Global("torch", "device")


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
    if is_dtensor(value):
        raise ArgumentTypeError(
            f"{name} is a DTensor, and only a module's or an optimizer's are gathered. Put that "
            "module into state, or call full_tensor() on every rank."
        )
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
        return lazy(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
        return Instance(_ARRAY, (InMemory(value),))
    if isinstance(value, np.number | np.bool_):
        return inert(value.item(), name)
    if isinstance(value, Mapping):
        return _inert_mapping(value, name, depth)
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


def _inert_mapping(mapping: Mapping[Any, Any], name: str, depth: int) -> Any:
    entries = {}
    for key, value in mapping.items():
        entries[inert(key, name, depth + 1)] = inert(value, f"{name}[{key!r}]", depth + 1)
    if type(mapping) is collections.OrderedDict:
        ordered = StateDict(entries)
        ordered.attributes = inert(vars(mapping) or None, name, depth + 1)
        return ordered
    if type(mapping) is collections.Counter:
        return Instance(_COUNTER, (entries,))
    return entries


def read_tensor(array: LazyArray, reader: Reader) -> Tensor:
    """On the host."""
    dtype = _torch_dtype(array.dtype.name)
    if dtype is None:
        raise CheckpointError(f"A stored tensor is {array.dtype.name}, which torch does not have.")
    tensor: Tensor = read_into(array, torch.empty(array.shape, dtype=dtype, device="cpu"), reader)
    return tensor


def _torch_dtype(name: str) -> torch.dtype | None:
    # Not getattr, which would import whichever of torch's lazy modules a file names.
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


def materialise(tree: Any, name: str = "The checkpoint") -> Any:
    """With host tensors and plain containers. An object of any other class is refused."""
    with Reader() as reader:
        return rewrite(tree, lambda node: _live(node, name, reader))


def _live(node: Any, name: str, reader: Reader) -> Any:
    """One node, whose children are live already."""
    if isinstance(node, LazyArray):
        return read_tensor(node, reader)
    if isinstance(node, StateDict):
        ordered = collections.OrderedDict(node)
        if metadata := module_metadata(node):
            private_api.set_state_metadata(ordered, collections.OrderedDict(metadata))
        return ordered
    if isinstance(node, Global) and node.module == "torch":
        return _torch_dtype(node.name) or node
    if isinstance(node, Instance) and isinstance(node.callable, Global):
        return _call(node, name)
    if isinstance(node, Instance | Storage | Persistent):
        raise _needs_code(name, "torch.object")
    return node


def _call(call: Instance, name: str) -> Any:
    function = ".".join(call.callable)
    if function == "numpy.dtype":  # The scalar that it belongs to looks inside it.
        return call
    if call.callable not in _CALLS:
        raise _needs_code(name, function)
    try:
        return _CALLS[call.callable](*call.args)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{name} holds a damaged {function}.") from error


def _needs_code(name: str, kind: str) -> CheckpointError:
    return CheckpointError(f"{name} holds a {kind}, which only running its code could restore.")

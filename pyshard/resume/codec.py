"""Converts between live state dicts and the inert trees that checkpoints hold."""

import collections
import pathlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from pyshard.checkpoint.io.arrays import InMemory, LazyArray
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.source import MAX_NESTING
from pyshard.checkpoint.io.tree import (
    Global,
    Instance,
    Persistent,
    StateDict,
    Storage,
    module_metadata,
    rewrite,
)
from pyshard.errors import ArgumentTypeError, CheckpointError
from pyshard.head.ops import Array

ARRAY = Global("numpy", "asarray")
SIZE = Global("torch", "Size")
DEVICE = Global("torch", "device")
_COUNTER = Global("collections", "Counter")
_PATH = Global("pathlib", "Path")


def _numpy_scalar(dtype: Instance, data: bytes) -> Any:
    return np.frombuffer(data, np.dtype(dtype.args[0])).item()


class TreeCodec(ABC):
    """Converts values in both directions. A framework's subclass converts its tensors."""

    # The only calls that are ever made for a checkpoint.
    calls: ClassVar[dict[tuple[str, str], Callable[..., Any]]] = {
        _COUNTER: collections.Counter,
        _PATH: pathlib.Path,
        ARRAY: lambda tensor: tensor.numpy(),
        SIZE: tuple,
        DEVICE: str,
        ("builtins", "set"): set,
        ("builtins", "frozenset"): frozenset,
        ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
        ("numpy.core.multiarray", "scalar"): _numpy_scalar,
        ("numpy._core.multiarray", "scalar"): _numpy_scalar,
    }

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def lazy(self, tensor: Array) -> LazyArray: ...

    @abstractmethod
    def read_tensor(self, array: LazyArray, reader: Reader) -> Array:
        """Read an array into a new tensor on the host."""

    @abstractmethod
    def read_into(self, array: LazyArray, out: Array, reader: Reader) -> None:
        """Read an array into `out`, which may be on any device and of another float dtype."""

    @abstractmethod
    def _own_to_inert(self, value: Any, name: str) -> Any:
        """Convert a tensor or another of the framework's values. Return None for all else."""

    def _live_global(self, node: Global) -> Any:
        return node

    def to_inert(self, value: Any, name: str, depth: int = 0) -> Any:
        """Convert a live value without copying its tensors. Errors call the value `name`."""
        kind = type(value)
        if depth > MAX_NESTING // 2:
            raise ArgumentTypeError(
                f"{name[:200]} contains itself, or is nested too deeply to store."
            )
        if value is None or kind in (bool, int, float, str, bytes):
            return value
        if (own := self._own_to_inert(value, name)) is not None:
            return own
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = value.astype(value.dtype.newbyteorder("="), copy=False)
            return Instance(ARRAY, (InMemory(value),))
        if isinstance(value, np.number | np.bool_):
            return self.to_inert(value.item(), name)
        if isinstance(value, Mapping):
            return self._mapping_to_inert(value, name, depth + 1)
        if kind in (list, tuple, set, frozenset):
            return kind(
                self.to_inert(item, f"{name}[{i}]", depth + 1) for i, item in enumerate(value)
            )
        if isinstance(value, pathlib.PurePath):
            return Instance(_PATH, (str(value),))
        raise ArgumentTypeError(
            f"{name} is a {kind.__name__}, which cannot be stored without code. Use tensors, "
            "arrays, numbers, strings, lists and dicts."
        )

    def _mapping_to_inert(self, mapping: Mapping[Any, Any], name: str, depth: int) -> Any:
        entries = {}
        for key, value in mapping.items():
            entries[self.to_inert(key, name, depth)] = self.to_inert(
                value, f"{name}[{key!r}]", depth
            )
        if type(mapping) is collections.OrderedDict:
            ordered = StateDict(entries)
            ordered.attributes = self.to_inert(vars(mapping) or None, name, depth)
            return ordered
        if type(mapping) is collections.Counter:
            return Instance(_COUNTER, (entries,))
        return entries

    def materialise(self, tree: Any, name: str = "The checkpoint") -> Any:
        """Load a tree as host tensors and plain containers, and refuse any other object."""
        with Reader() as reader:
            return rewrite(tree, lambda node: self._live(node, name, reader))

    def _live(self, node: Any, name: str, reader: Reader) -> Any:
        """Convert one node, whose children have been converted already."""
        if isinstance(node, LazyArray):
            return self.read_tensor(node, reader)
        if isinstance(node, StateDict):
            ordered = collections.OrderedDict(node)
            if metadata := module_metadata(node):
                vars(ordered)["_metadata"] = collections.OrderedDict(metadata)
            return ordered
        if isinstance(node, Global):
            return self._live_global(node)
        if isinstance(node, Instance) and isinstance(node.callable, Global):
            return self._call(node, name)
        if isinstance(node, Instance | Storage | Persistent):
            raise _needs_code(name, "torch.object")
        return node

    def _call(self, call: Instance, name: str) -> Any:
        function = ".".join(call.callable)
        if function == "numpy.dtype":  # The scalar that it belongs to looks inside it.
            return call
        if call.callable not in self.calls:
            raise _needs_code(name, function)
        try:
            return self.calls[call.callable](*call.args)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise CheckpointError(f"{name} holds a damaged {function}.") from error


def _needs_code(name: str, kind: str) -> CheckpointError:
    return CheckpointError(f"{name} holds a {kind}, which only running its code could restore.")

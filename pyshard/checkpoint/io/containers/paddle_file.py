"""What `paddle.save` writes: one pickle, with NumPy arrays in it.

Paddle wraps a dynamic tensor in a call of `tuple`, and a static one in a call of `eval`. The tree
keeps these as inert calls; `unwrap` looks inside them.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyshard.checkpoint.io.arrays import Columns, InMemory, LazyArray, StoredArray, Writable
from pyshard.checkpoint.io.pickles import (
    LATIN_1,
    TOO_LONG,
    LongText,
    Pickler,
    Unpickler,
    bytes_opcode,
)
from pyshard.checkpoint.io.sink import OutputFile
from pyshard.checkpoint.io.source import MAX_HEADER_BYTES, LimitError, Payload, SourceFile
from pyshard.checkpoint.io.tree import Global, Instance, all_nodes, payloads, rewrite
from pyshard.resharding.dtypes import numpy_dtype

NAME_TABLE = "StructuredToParameterName@@"
_SPLIT_TABLE = "UnpackBigParamInfor@@"
_TUPLE, _EVAL = Global("builtins", "tuple"), Global("builtins", "eval")
# NumPy 2 writes `numpy._core`, which NumPy 1.23 cannot load. Both load this spelling.
_RECONSTRUCT = Global("numpy.core.multiarray", "_reconstruct")


def dynamic(name: str, array: Writable) -> Instance:
    return Instance(_TUPLE, ((name, array),))


def static(array: Writable) -> Instance:
    return Instance(_EVAL, ("data", {"data": array}))


def variable_name(node: Any) -> str | None:
    """Return a dynamic tensor's variable name, or None for any other node."""
    return node.args[0][0] if _calls(node, _TUPLE) and unwrap(node) else None


def is_static(node: Any) -> bool:
    return _calls(node, _EVAL)


def unwrap(node: Any) -> LazyArray | None:
    """Return the array in any of Paddle's forms of a tensor, or None for any other node."""
    if isinstance(node, Instance):
        match node.args:
            case ((str(), inner),) if _calls(node, _TUPLE):
                node = inner
            case ("data", {"data": inner}) if is_static(node):
                node = inner
    elif type(node) is tuple and len(node) == 2 and isinstance(node[0], str):
        node = node[1]
    return node if isinstance(node, LazyArray) else None


def _calls(node: Any, function: Global) -> bool:
    if not isinstance(node, Instance) or type(node.callable) is not Global:
        return False
    module, name = node.callable
    return (module.replace("numpy._core", "numpy.core"), name) == function


def _as_array(node: Any) -> Any:
    if _calls(node, _RECONSTRUCT):
        _, shape, description, fortran, data = node.state
    elif _calls(node, Global("numpy.core.numeric", "_frombuffer")):  # Protocol 5.
        data, description, shape, order = node.args
        fortran = order == "F"
        if _calls(data, Global("builtins", "bytearray")):
            data = data.args[0]
    else:
        return node
    code, byte_order = description.args[0], description.state[1]
    if byte_order == ">" or not re.fullmatch(r"[biufc]\d{1,2}", code):
        return node
    # Paddle stores bfloat16 as uint16, and has no uint16 of its own.
    dtype = numpy_dtype("bfloat16" if code == "u2" else code)
    if isinstance(data, Payload):
        return StoredArray.at(data, dtype, shape, fortran=bool(fortran))
    # Protocol 2 stores bytes as text, which has to be decoded whole.
    if _calls(data, LATIN_1):
        data = data.args[0]
    elif _calls(data, Global("builtins", "bytes")):
        data = b""
    if isinstance(data, LongText):
        if data.payload.size > 2 * math.prod(shape) * dtype.itemsize:
            raise ValueError("an array has more bytes than its shape allows")
        data = data.load()
    if isinstance(data, str):
        data = data.encode("latin-1")
    return InMemory(np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C"))


def _with_texts(tree: Any) -> Any:
    """Load the long strings that are not arrays. They count towards the pickle's limit."""
    sizes = [node.payload.size for node in all_nodes(tree) if isinstance(node, LongText)]
    if not sizes:
        return tree
    if sum(sizes) > MAX_HEADER_BYTES:
        raise LimitError(TOO_LONG)
    return rewrite(tree, lambda node: node.load() if isinstance(node, LongText) else node)


def recognises(file: SourceFile, start: bytes) -> bool:
    return start.startswith(b"\x80")


def load(file: SourceFile, offset: int = 0) -> Any:
    with file.parsing("a Paddle file"), file.stream() as stream:
        stream.seek(offset)
        tree = rewrite(Unpickler(stream, file.size, file).load(), _as_array)
        tree = _with_texts(tree)
        if isinstance(tree, dict):  # Protocols 2 and 3 cut arrays of 1 GiB or more into slices.
            for key, split in tree.pop(_SPLIT_TABLE, {}).items():
                slices = [tree.pop(name).load() for name in split["slices"]]
                tree[key] = InMemory(np.concatenate(slices).reshape(split["OriginShape"]))
        return tree


def load_within(data: StoredArray) -> Any:
    """Read a Paddle file that is embedded in another file, whose checksums then cover it."""
    outer = data.payload

    def rebased(node: Any) -> Any:
        if not isinstance(node, StoredArray):
            return node
        offset = node.payload.offset - outer.offset + node.offset
        return StoredArray(outer, node.dtype, node.shape, node.strides, offset)

    tree = rewrite(load(outer.file, outer.offset + data.offset), rebased)
    if not any(payloads(tree)):
        data.load()  # Nothing else would check it.
    return tree


@dataclass
class _Bytes:
    array: Writable


class _PaddlePickler(Pickler):
    def __init__(self, file: OutputFile) -> None:
        super().__init__(file.write, protocol=4)
        self._file = file

    def save_other(self, node: Any) -> None:
        if isinstance(node, _Bytes):
            self.write(bytes_opcode(node.array.nbytes))
            self._file.stream(node.array)
        elif isinstance(node, LazyArray | Columns):
            code = "<u2" if node.dtype.name == "bfloat16" else node.dtype.str
            dtype = Instance(Global("numpy", "dtype"), (code[1:], False, True))
            dtype.state = 3, code[0], None, None, None, -1, -1, 0
            array = Instance(_RECONSTRUCT, (Global("numpy", "ndarray"), (0,), b"b"))
            array.state = 1, node.shape, dtype, False, _Bytes(node)
            self.save(array)
        else:
            super().save_other(node)


def save(tree: Any, file: OutputFile) -> None:
    _PaddlePickler(file).dump(tree)

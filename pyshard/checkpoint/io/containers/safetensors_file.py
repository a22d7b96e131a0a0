"""Reads and writes safetensors files. The safetensors library cannot stream them."""

import json
import struct
from collections.abc import Mapping

from pyshard.checkpoint.io import json_tree
from pyshard.checkpoint.io.arrays import LazyArray, StoredArray, Writable
from pyshard.checkpoint.io.sink import OutputFile
from pyshard.checkpoint.io.source import Payload, SourceFile
from pyshard.checkpoint.io.tree import checked
from pyshard.errors import ArgumentTypeError
from pyshard.resharding.dtypes import numpy_dtype

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}


def recognises(file: SourceFile, start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def load(file: SourceFile) -> dict[str, LazyArray]:
    with file.parsing("a safetensors file"):
        (length,) = file.unpack("<Q", 0)
        arrays = {}
        for name, entry in json_tree.parse(file.read(8, length)).items():
            if name != "__metadata__":
                begin, end = (checked(offset, int) for offset in entry["data_offsets"])
                if begin < 0:
                    raise ValueError("a tensor begins inside the header")
                payload = Payload(file, 8 + length + begin, end - begin)
                dtype = numpy_dtype(_DTYPES[entry["dtype"]])
                arrays[name] = StoredArray.at(payload, dtype, list(entry["shape"]))
        return arrays


def write_header(arrays: Mapping[str, Writable], file: OutputFile) -> tuple[list[str], bytes]:
    """Write the header. Return the order in which the data must follow, and the header."""
    order = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)
    entries, position = {}, 0
    for name in order:
        array = arrays[name]
        if array.dtype.name not in _CODES:
            raise ArgumentTypeError(f"safetensors cannot hold a tensor of dtype {array.dtype}.")
        entries[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [position, position + array.nbytes],
        }
        position += array.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % 64)
    header = struct.pack("<Q", len(header)) + header
    file.write(header)
    return order, header


def save(arrays: Mapping[str, Writable], file: OutputFile) -> None:
    order, _ = write_header(arrays, file)
    for name in order:
        file.stream(arrays[name])

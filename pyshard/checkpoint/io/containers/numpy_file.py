"""Reads and writes `.npy` files, and uncompressed `.npz` archives."""

import io
import tokenize
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pyshard.checkpoint.io.arrays import LazyArray, StoredArray, Writable, reversed_axes
from pyshard.checkpoint.io.containers import zip_file
from pyshard.checkpoint.io.sink import OutputFile
from pyshard.checkpoint.io.source import LimitError, Payload, SourceFile
from pyshard.errors import ArgumentTypeError

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_MAX_HEADER_BYTES = 10_000


def recognises(file: SourceFile, start: bytes) -> bool:
    is_archive = start.startswith(zip_file.MAGIC) and file.location.suffix == ".npz"
    return is_archive or start.startswith(npy.MAGIC_PREFIX)


def _array(payload: Payload) -> LazyArray:
    header = io.BytesIO(payload.file.read(payload.offset, min(payload.size, _MAX_HEADER_BYTES)))
    length_bytes = 2 if header.getvalue()[6:7] == b"\1" else 4
    length = 8 + length_bytes + int.from_bytes(header.getvalue()[8:][:length_bytes], "little")
    if _MAX_HEADER_BYTES < length <= payload.size:
        raise LimitError(f"its header is beyond the limit of {_MAX_HEADER_BYTES} bytes")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, fortran, dtype = _HEADER_READERS[npy.read_magic(header)](header)
    except (SyntaxError, tokenize.TokenError, MemoryError) as error:
        raise ValueError("its header is malformed") from error
    if dtype.kind not in "biufc" or not dtype.isnative:
        raise payload.file.error(f"holds {dtype}, which is not a little-endian number type.")
    array = StoredArray(payload, dtype, shape[::-1] if fortran else shape, offset=header.tell())
    return reversed_axes(array) if fortran else array


def load(file: SourceFile) -> LazyArray | dict[str, LazyArray]:
    with file.parsing("a NumPy file"):
        if file.read(0, 4) != zip_file.MAGIC:
            return _array(file.whole())
        members = zip_file.members(file.whole())
        return {name.removesuffix(".npy"): _array(member) for name, member in members.items()}


def header_of(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Return what a .npy file has before an array's rows."""
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _header(array: Writable) -> bytes:
    if array.dtype.kind not in "biufc":
        raise ArgumentTypeError(
            f"NumPy's files cannot hold {array.dtype}. Pass dtype float32 (--dtype), which is "
            "exact, or write safetensors."
        )
    return header_of(array.dtype, array.shape)


def save(tree: Writable | Mapping[str, Writable], file: OutputFile) -> None:
    if isinstance(tree, Mapping):
        archive = zip_file.ZipWriter(file)
        for name, array in tree.items():
            archive.add(f"{name}.npy", array, _header(array))
        archive.close()
    else:
        file.write(_header(tree))
        file.stream(tree)

"""Paddle 1.x variables: a short header, a protobuf descriptor, and the data."""

import math
import struct
from collections.abc import Iterator

from pyshard.checkpoint.io.arrays import LazyArray, StoredArray, Writable
from pyshard.checkpoint.io.sink import OutputFile
from pyshard.checkpoint.io.source import Payload, SourceFile
from pyshard.errors import CheckpointError
from pyshard.resharding.dtypes import numpy_dtype

_PREFIX = bytes(16)  # Two versions and the number of LoD levels, all zero.
_TYPES = {0: "?", 1: "i2", 2: "i4", 3: "i8", 4: "f2", 5: "f4", 6: "f8", 20: "u1", 21: "i1"}
_TYPES |= {22: "bfloat16", 23: "c8", 24: "c16"}
_MAX_LOD_LEVELS = 8
_MAX_CHECKED_TENSORS = 10_000
_TYPE_FIELD, _DIMENSION_FIELD = 0x08, 0x10


def recognises(file: SourceFile, start: bytes) -> bool:
    if start.startswith(_PREFIX):
        return start[20:21] == bytes([_TYPE_FIELD])
    if not start.startswith(bytes(4)):
        return False
    try:
        _descriptor_place(file, 0)
    except (CheckpointError, ValueError):
        return False
    return True


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = shift = 0


def _varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _descriptor_place(file: SourceFile, position: int) -> int:
    """Return the offset of a tensor's descriptor, past the LoD that splits it into sequences."""
    version, levels = file.unpack("<IQ", position)
    if version or levels > _MAX_LOD_LEVELS:
        raise ValueError("a tensor's header is malformed")
    position += 12
    for _ in range(levels):
        position += 8 + file.unpack("<Q", position)[0]
    version, length, first_field = file.unpack("<IiB", position)
    if version or not 0 < length <= 1024 or first_field != _TYPE_FIELD:
        raise ValueError("a tensor's header is malformed")
    return position + 4


def _tensor(file: SourceFile, position: int) -> tuple[LazyArray, int]:
    """Return the tensor at `position`, and the offset at which it ends."""
    position = _descriptor_place(file, position)
    (length,) = file.unpack("<i", position)
    _, kind, *fields = _varints(file.read(position + 4, length))
    if set(fields[::2]) - {_DIMENSION_FIELD}:
        raise ValueError("a tensor's descriptor has unknown fields")
    if kind not in _TYPES:
        raise ValueError(f"a tensor has the unknown type {kind}")
    dtype, shape = numpy_dtype(_TYPES[kind]), fields[1::2]
    payload = Payload(file, position + 4 + length, math.prod(shape) * dtype.itemsize)
    return StoredArray.at(payload, dtype, shape), payload.offset + payload.size


def load(file: SourceFile) -> LazyArray:
    with file.parsing("a Paddle 1.x variable"):
        array, end = _tensor(file, 0)
        if end == file.size:
            return array
        # Whatever follows is either more tensors, or damage.
        for _ in range(_MAX_CHECKED_TENSORS):
            if end < file.size:
                _, end = _tensor(file, end)
    raise file.error(
        "is in Paddle's combined layout for inference (.pdiparams), whose tensors have no names. "
        "Use the .pdparams file that paddle.save(model.state_dict(), ...) writes."
    )


def save(array: Writable, file: OutputFile) -> None:
    kind = next(code for code, name in _TYPES.items() if numpy_dtype(name) == array.dtype)
    fields = [_TYPE_FIELD, kind]
    for size in array.shape:
        fields += [_DIMENSION_FIELD, size]
    descriptor = b"".join(map(_varint, fields))
    file.write(_PREFIX + struct.pack("<i", len(descriptor)) + descriptor)
    file.stream(array)

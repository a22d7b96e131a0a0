"""Paddle 1.x variables: a short header, a protobuf descriptor, and the data."""

import struct
from collections.abc import Iterator

import numpy as np

from pyshard.checkpoint.streaming.lazy import LazyArray, Writable
from pyshard.checkpoint.streaming.sink import OutputFile
from pyshard.checkpoint.streaming.source import Payload, SourceFile
from pyshard.checkpoint.streaming.stored import StoredArray

_PREFIX = bytes(16)  # Two versions and the number of LoD levels, all zero.
_TYPES = {0: "?", 1: "i2", 2: "i4", 3: "i8", 4: "f2", 5: "f4", 6: "f8", 20: "u1", 21: "i1"}
_TYPE_FIELD, _DIMENSION_FIELD = 0x08, 0x10


def recognises(file: SourceFile, start: bytes) -> bool:
    return start.startswith(_PREFIX) and start[20:21] == bytes([_TYPE_FIELD])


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


def load(file: SourceFile) -> LazyArray:
    with file.parsing("a Paddle 1.x variable"):
        (length,) = file.unpack("<i", len(_PREFIX))
        if not recognises(file, file.read(0, 21)) or length > 1024:
            raise ValueError("its header is malformed")
        _, kind, *fields = _varints(file.read(20, length))
        if set(fields[::2]) - {_DIMENSION_FIELD}:
            raise ValueError("its descriptor has unknown fields")
        payload = Payload(file, 20 + length, file.size - 20 - length)
        return StoredArray.at(payload, np.dtype(_TYPES[kind]), fields[1::2])


def save(array: Writable, file: OutputFile) -> None:
    kind = next(code for code, name in _TYPES.items() if np.dtype(name) == array.dtype)
    fields = [_TYPE_FIELD, kind]
    for size in array.shape:
        fields += [_DIMENSION_FIELD, size]
    descriptor = b"".join(map(_varint, fields))
    file.write(_PREFIX + struct.pack("<i", len(descriptor)) + descriptor)
    file.stream(array)

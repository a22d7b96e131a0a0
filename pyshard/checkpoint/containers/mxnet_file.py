"""What MXNet's `nd.save` writes. Read only."""

import math
import struct

import numpy as np

from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import Payload, SourceFile
from pyshard.checkpoint.streaming.stored import MAX_DIMENSIONS, StoredArray

_MAGIC = (0x112).to_bytes(16, "little")
# What an array begins with. From version 2 on, its storage type follows.
_VERSION_1 = 0xF993FAC8
_LATER_VERSIONS = (0xF993FAC9, 0xF993FACA)
_DENSE = 0
_TYPES = dict(enumerate(["f4", "f8", "f2", "u1", "i4", "i1", "i8", "?"]))
_MAX_ARRAYS = 100_000


def recognises(file: SourceFile, start: bytes) -> bool:
    return start.startswith(_MAGIC)


class _Parser:
    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._position = len(_MAGIC)

    def _skip(self, length: int) -> int:
        """Returns where the skipped bytes begin."""
        start = self._position
        self._position += length
        return start

    def _numbers(self, code: str, count: int) -> tuple[int, ...]:
        layout = f"<{count}{code}"
        return self._file.unpack(layout, self._skip(struct.calcsize(layout)))

    def _number(self, code: str) -> int:
        return self._numbers(code, 1)[0]

    def count(self) -> int:
        count = self._number("Q")
        if count > _MAX_ARRAYS:
            raise ValueError(f"it is beyond the limit of {_MAX_ARRAYS} arrays")
        return count

    def array(self) -> LazyArray:
        version = self._number("I")
        is_dense = version == _VERSION_1
        if version in _LATER_VERSIONS:
            is_dense = self._number("i") == _DENSE
        if not is_dense:
            raise ValueError("an array is not dense")
        # One too many is enough for the array to be refused.
        dimensions = min(self._number("I"), MAX_DIMENSIONS + 1)
        shape = self._numbers("q", dimensions)
        _device_type, _device_index, type_code = self._numbers("i", 3)
        dtype = np.dtype(_TYPES[type_code])
        size = math.prod(shape) * dtype.itemsize
        return StoredArray.at(Payload(self._file, self._skip(size), size), dtype, shape)

    def name(self) -> str:
        length = self._number("Q")
        return self._file.read(self._skip(length), length).decode()


def load(file: SourceFile) -> list[LazyArray] | dict[str, LazyArray]:
    with file.parsing("an MXNet file"):
        if not recognises(file, file.start(len(_MAGIC))):
            raise ValueError("its magic number is wrong")
        parser = _Parser(file)
        arrays = [parser.array() for _ in range(parser.count())]
        names = [parser.name() for _ in range(parser.count())]
        return dict(zip(names, arrays, strict=True)) if names else arrays

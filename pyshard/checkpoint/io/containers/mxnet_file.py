"""Reads the files that MXNet's `nd.save` writes."""

import math
import struct

from pyshard.checkpoint.io.arrays import MAX_DIMENSIONS, LazyArray, StoredArray
from pyshard.checkpoint.io.source import LimitError, Payload, SourceFile
from pyshard.resharding.dtypes import numpy_dtype

_MAGIC = (0x112).to_bytes(16, "little")
# What an array begins with. From version 2 on, its storage type follows.
_VERSION_1 = 0xF993FAC8
_VERSION_2 = 0xF993FAC9
_VERSION_3 = 0xF993FACA  # It has scalars.
_UNDEFINED, _DENSE = -1, 0
_SPARSE = {1: "row_sparse", 2: "csr"}
_TYPES = dict(
    enumerate(["f4", "f8", "f2", "u1", "i4", "i1", "i8", "?", "i2", "u2", "u4", "u8", "bfloat16"])
)
_MAX_ARRAYS = 100_000


def recognises(file: SourceFile, start: bytes) -> bool:
    return start.startswith(_MAGIC)


class _Parser:
    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._position = len(_MAGIC)

    def _skip(self, length: int) -> int:
        """Move past `length` bytes, and return where they begin."""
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
        self._file.require_range(self._position, count)  # A count that cannot fit is damage.
        if count > _MAX_ARRAYS:
            raise LimitError(f"it is beyond the limit of {_MAX_ARRAYS} arrays")
        return count

    def _shape(self) -> tuple[int, ...] | None:
        """Read an array's shape, or return None if the array was never given any data."""
        marker = self._number("I")
        if marker in (_VERSION_2, _VERSION_3):
            self._require_dense(self._number("i"))
        # Early files have no marker. They begin with the number of sizes, which have 32 bits.
        is_marked = marker in (_VERSION_1, _VERSION_2, _VERSION_3)
        dimensions = self._number("i") if is_marked else marker
        if dimensions == (-1 if marker == _VERSION_3 else 0):
            return None
        if not 0 <= dimensions <= self._file.size:
            raise ValueError("an array's header is malformed")
        if dimensions > MAX_DIMENSIONS:
            raise LimitError(f"an array is beyond the limit of {MAX_DIMENSIONS} dimensions")
        return self._numbers("q" if is_marked else "I", dimensions)

    def _require_dense(self, storage: int) -> None:
        if storage in _SPARSE:
            raise self._file.error(
                f"holds a sparse MXNet array ({_SPARSE[storage]}), and pyshard reads only dense "
                "ones. In MXNet, convert it with tostype('default') and save it again."
            )
        if storage not in (_DENSE, _UNDEFINED):
            raise ValueError("an array has an unknown kind of storage")

    def array(self) -> LazyArray | None:
        shape = self._shape()
        if shape is None:
            return None
        _device_type, _device_index, type_code = self._numbers("i", 3)
        if type_code not in _TYPES:
            raise ValueError(f"an array has the unknown type {type_code}")
        dtype = numpy_dtype(_TYPES[type_code])
        size = math.prod(shape) * dtype.itemsize
        return StoredArray.at(Payload(self._file, self._skip(size), size), dtype, shape)

    @property
    def is_at_end(self) -> bool:
        return self._position == self._file.size

    def name(self) -> str:
        length = self._number("Q")
        return self._file.read(self._skip(length), length).decode()


def load(file: SourceFile) -> list[LazyArray | None] | dict[str, LazyArray | None]:
    with file.parsing("an MXNet file"):
        if not recognises(file, file.start(len(_MAGIC))):
            raise ValueError("its magic number is wrong")
        parser = _Parser(file)
        arrays = [parser.array() for _ in range(parser.count())]
        names = [parser.name() for _ in range(parser.count())]
        # A run of zeros, as a crash can leave, reads as arrays without data.
        if None in arrays and not parser.is_at_end:
            raise ValueError("it goes on after its last array")
        return dict(zip(names, arrays, strict=True)) if names else arrays

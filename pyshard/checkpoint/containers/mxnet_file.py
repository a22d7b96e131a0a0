"""What MXNet's `nd.save` writes. Read only."""

import math

import numpy as np

from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import Payload, SourceFile
from pyshard.checkpoint.streaming.stored import StoredArray

_MAGIC = (0x112).to_bytes(16, "little")
_WITHOUT_STORAGE_TYPE, _WITH_STORAGE_TYPE = [0xF993FAC8], [0xF993FAC9, 0xF993FACA]
_TYPES = dict(enumerate(["f4", "f8", "f2", "u1", "i4", "i1", "i8", "?"]))
_MAX_ARRAYS = 100_000


def recognises(file: SourceFile, start: bytes) -> bool:
    return start.startswith(_MAGIC)


def load(file: SourceFile) -> list[LazyArray] | dict[str, LazyArray]:
    position = len(_MAGIC)

    def take(code: str, count: int = 1) -> tuple[int, ...]:
        nonlocal position
        start, position = position, position + np.dtype(code).itemsize * count
        return file.unpack(f"<{count}{code}", start)

    def array() -> LazyArray:
        nonlocal position
        (magic,) = take("I")
        if magic not in _WITHOUT_STORAGE_TYPE and (magic not in _WITH_STORAGE_TYPE or take("i")[0]):
            raise ValueError("an array is not dense")
        shape = take("q", min(take("I")[0], 33))
        dtype = np.dtype(_TYPES[take("i", 3)[2]])
        payload = Payload(file, position, math.prod(shape) * dtype.itemsize)
        position += payload.size
        return StoredArray.at(payload, dtype, shape, False)

    def name() -> str:
        nonlocal position
        (length,) = take("Q")
        position += length
        return file.read(position - length, length).decode()

    def count() -> range:
        if (number := take("Q")[0]) > _MAX_ARRAYS:
            raise ValueError(f"it is beyond the limit of {_MAX_ARRAYS} arrays")
        return range(number)

    with file.parsing("an MXNet file"):
        if not recognises(file, file.read(0, position)):
            raise ValueError("its magic number is wrong")
        arrays = [array() for _ in count()]
        names = [name() for _ in count()]
        return dict(zip(names, arrays, strict=True)) if names else arrays

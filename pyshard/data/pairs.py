"""A verification file such as `lfw.bin`: a pickle of encoded images and of a flag for each pair."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import DataError, storage_errors
from pyshard.storage.paths import PathLike, as_path

_MALFORMED = (
    pickle.UnpicklingError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)


class _Dtype:
    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code
        if self.code not in ("b1", "u1", "i1", "i2", "i4", "i8"):
            raise ValueError(f"it has an array of type {self.code!r:.20}")

    def __setstate__(self, state: Any) -> None:
        """It has the byte order, and these files are all little-endian."""


class _Array:
    """In place of NumPy's own, which a pickle could point at any memory."""

    values: NDArray[Any] = np.empty(0, np.uint8)

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        _, _, dtype, _, data = state
        self.values = np.frombuffer(data, dtype.code)


def _from_buffer(data: Any, dtype: _Dtype, *_: Any) -> _Array:
    array = _Array()
    array.values = np.frombuffer(data, dtype.code)
    return array


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.code).item()


def _latin_1(text: str, *_: Any) -> bytes:
    """How Python 3 stores bytes in protocol 2."""
    return text.encode("latin-1")


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("_codecs", "encode"): _latin_1,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _STAND_INS.get((module.replace("numpy._core", "numpy.core"), name))
        if found is None:
            raise ValueError(f"it refers to {f'{module}.{name}'!r:.100}, and no code is run")
        # A function of its own each time, since a pickle can set attributes on what it is given.
        return lambda *arguments: found(*arguments)


def _encoded(image: Any) -> bytes:
    if isinstance(image, _Array) and image.values.itemsize == 1:
        return image.values.tobytes()
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    raise ValueError(f"it has a {type(image).__name__} in place of an encoded image")


def _parts(content: Any) -> tuple[list[bytes], NDArray[np.bool_]]:
    if not isinstance(content, tuple | list) or len(content) != 2:
        raise ValueError("it does not hold two lists, of images and of flags")
    images, flags = content
    flags = flags.values.tolist() if isinstance(flags, _Array) else flags
    if not isinstance(images, tuple | list) or not isinstance(flags, tuple | list):
        raise ValueError("it does not hold two lists, of images and of flags")
    if any(flag not in (0, 1) for flag in flags):
        raise ValueError("its flags are not all true or false")
    if not flags or len(images) != 2 * len(flags):
        raise ValueError(f"it has {len(images)} images for {len(flags)} pairs")
    return [_encoded(image) for image in images], np.array(flags, bool)


def read_pairs(path: PathLike) -> tuple[list[bytes], NDArray[np.bool_]]:
    """The encoded images, and whether each pair is of one person. No code in the file is run.

    Pair i is images 2i and 2i + 1.
    """
    path = as_path(path, "path", is_read=True)
    with storage_errors("read", path), path.open("rb") as file:
        try:
            # Python 2's strings are the images' bytes.
            return _parts(_Unpickler(file, encoding="bytes").load())
        except _MALFORMED as error:
            reason = str(error)[:200].rstrip(".")
            raise DataError(
                f"{path} is truncated, or not a verification file such as lfw.bin: {reason}."
            ) from None

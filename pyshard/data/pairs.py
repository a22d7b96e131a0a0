"""A verification file such as `lfw.bin`: a pickle of encoded images and of a flag for each pair."""

import pickle
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data.lfw import read_pair_list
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
# Protocols 2 to 5 begin with their number, and the older ones with a tuple or a list.
_PICKLE_STARTS = (b"\x80", b"(", b"]")
_TEXT = re.compile(rb"[\t\n\r\x20-\xff]+")


class _Dtype:
    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code
        if not re.fullmatch(r"[biufSO]\d+", self.code):
            raise ValueError(f"it has an array of type {self.code!r:.20}")

    def __setstate__(self, state: Any) -> None:
        if state[1] in (">", b">"):
            self.code = f">{self.code}"


class _Array:
    """Stands in for a NumPy array, which a pickle could point at any memory."""

    values: NDArray[Any] | list[Any] = np.empty(0, np.uint8)

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, _, data = state
        # An array of objects is pickled as a list, and `frombuffer` refuses to make one.
        is_list = isinstance(data, list)
        self.values = data if is_list else np.frombuffer(data, dtype.code).reshape(shape)


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, *_: Any) -> _Array:
    array = _Array()
    array.values = np.frombuffer(data, dtype.code).reshape(shape)
    return array


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return data if dtype.code.startswith("S") else np.frombuffer(data, dtype.code).item()


def _bytes(data: str | bytes = b"", *_: Any) -> bytes:
    """Rebuild bytes or a bytearray, which protocol 2 stores as Latin-1 text."""
    return data.encode("latin-1") if isinstance(data, str) else memoryview(data).tobytes()


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("_codecs", "encode"): _bytes,
    ("builtins", "bytearray"): _bytes,
    ("builtins", "bytes"): _bytes,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        spelling = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        found = _STAND_INS.get((spelling, name))
        if found is None:
            raise ValueError(f"it refers to {f'{module}.{name}'!r:.100}, and no code is run")
        # A function of its own each time, since a pickle can set attributes on what it is given.
        return lambda *arguments: found(*arguments)


def _encoded(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    array = image.values if isinstance(image, _Array) else image
    if not isinstance(array, np.ndarray):
        raise ValueError(f"it has a {type(array).__name__} in place of an encoded image")
    if array.itemsize > 1 or array.squeeze().ndim > 1:
        raise ValueError(f"it has a {array.dtype} array {array.shape} in place of an encoded image")
    return array.tobytes()


def _items(part: Any) -> Sequence[Any]:
    """Return the images or the flags, which may be a list, a tuple or an array."""
    part = part.values if isinstance(part, _Array) else part
    if isinstance(part, np.ndarray):
        part = part.ravel().tolist() if part.squeeze().ndim < 2 else None
    if not isinstance(part, tuple | list):
        raise ValueError("it does not hold two lists, of images and of flags")
    return part


def _parts(content: Any) -> tuple[list[bytes], NDArray[np.bool_]]:
    if len(_items(content)) != 2:
        raise ValueError("it does not hold two lists, of images and of flags")
    images, flags = map(_items, _items(content))
    if any(flag not in (0, 1) for flag in flags):
        raise ValueError("its flags are not all true or false")
    if not flags or len(images) != 2 * len(flags):
        raise ValueError(f"it has {len(images)} images for {len(flags)} pairs")
    return [_encoded(image) for image in images], np.array(flags, bool)


def read_pairs(
    path: PathLike, images: PathLike | None = None
) -> tuple[list[bytes], NDArray[np.bool_]]:
    """Read a verification file such as `lfw.bin`, without running any code in it.

    Returns the encoded images, and for each pair whether it shows one person. Pair i is images 2i
    and 2i + 1.

    Args:
        path: A file that holds the images, or LFW's `pairs.txt`.
        images: For `pairs.txt`, the folder that has a folder for each person.
    """
    path = as_path(path, "path", is_read=True)
    if images is not None:
        return read_pair_list(path, as_path(images, "images", is_read=True))
    with storage_errors("read", path), path.open("rb") as file:
        start = file.peek(512)[:512]
        if _TEXT.fullmatch(start) and not start.startswith(_PICKLE_STARTS):
            raise DataError(
                f"{path} is text, such as LFW's pairs.txt, which names images and holds none. "
                "Pass a verification file with the images in it, such as lfw.bin, or pass the "
                "folder of the images as images (--images)."
            )
        try:
            if start and not start.startswith(_PICKLE_STARTS):
                raise ValueError("it is not a pickle")
            # Python 2's strings are the images' bytes.
            return _parts(_Unpickler(file, encoding="bytes").load())
        except _MALFORMED as error:
            reason = str(error)[:200].rstrip(".")
            if isinstance(error, EOFError) or reason == "pickle data was truncated":
                raise DataError(f"{path} is truncated. Copy it again.") from None
            raise DataError(
                f"{path} is not a verification file such as lfw.bin: {reason}. It must be a "
                "pickle of a list of encoded images, and a list with a flag for each pair."
            ) from None

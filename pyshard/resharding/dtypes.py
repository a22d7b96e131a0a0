"""Converts between dtypes and the names that all frameworks share."""

from functools import lru_cache
from typing import Any

import numpy as np

from pyshard.errors import ArgumentTypeError

CONVERTIBLE = ("float64", "float32", "float16", "bfloat16")


def dtype_name(dtype: Any) -> str:
    """Name a NumPy, torch, Paddle or JAX dtype, or one that is a string such as "f4"."""
    package = type(dtype).__module__.partition(".")[0]
    if package == "torch":
        return str(dtype).removeprefix("torch.")
    if package == "paddle":
        return str(dtype).removeprefix("paddle.")
    try:
        return _numpy_name(numpy_dtype(dtype))
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{dtype!r} is not a dtype.") from None


@lru_cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    """Cache the name, which NumPy computes slowly enough to show in a small reshard."""
    return str(dtype)


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Like np.dtype, but it also knows the names of bfloat16 and the 8-bit floats."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8_")):
        import ml_dtypes  # Only now, since it can take most of a second.

        dtype = getattr(ml_dtypes, dtype, dtype)
    result: np.dtype[Any] = np.dtype(dtype)
    return result


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def require_convertible(source: str, target: str) -> None:
    if source != target and not (source in CONVERTIBLE and target in CONVERTIBLE):
        raise ArgumentTypeError(
            f"Cannot convert {source} to {target}: only {', '.join(CONVERTIBLE)} "
            "convert, and only in the machine's byte order."
        )

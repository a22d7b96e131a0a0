"""Ways to reach the reference, and values that tell one rounding from another."""

from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np

from pyshard import _C, devices
from pyshard.resharding import mover
from tests import standin

FLOAT_NAMES = ["float64", "float32", "float16", "bfloat16"]
NO_KERNEL_IMAGE = 209


@contextmanager
def plain_operators():
    """The reference does all the moving, on any device."""
    with (
        mock.patch.object(mover, "has_kernels", return_value=False),
        mock.patch.object(_C, "move", side_effect=AssertionError("a kernel ran")),
    ):
        yield


@contextmanager
def probing_afresh():
    devices.obstacle.cache_clear()
    devices._reported.clear()
    try:
        yield
    finally:
        devices.obstacle.cache_clear()
        devices._reported.clear()


@contextmanager
def unfit_gpu():
    with probing_afresh(), standin.unfit_driver(NO_KERNEL_IMAGE):
        yield


def hard_to_round(dtype):
    """Every 16-bit value, the ties between neighbours, and what lies just beside the ties."""
    halves = np.arange(2**16).astype(np.uint16)
    if np.dtype(dtype).itemsize == 2:
        return halves.view(dtype)
    with np.errstate(all="ignore"):
        kinds = np.float16, ml_dtypes.bfloat16
        exact = np.concatenate([halves.view(kind).astype(np.float64) for kind in kinds])
        ties = (exact + np.roll(exact, 1)) / 2
        beside = [ties * (1 + error) for error in (2**-23, -(2**-23), 2**-40, -(2**-40))]
        edges = [65519.99, 65520, 1e300, -1e300, 1e-320, 3.4e38]
        return np.concatenate([exact, ties, *beside, edges]).astype(dtype)


def assert_same_bits(actual, expected):
    """Of NumPy arrays. NaNs must stay NaNs, but libraries disagree on their payloads."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), is_nan)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual[~is_nan].view(bits), expected[~is_nan].view(bits))

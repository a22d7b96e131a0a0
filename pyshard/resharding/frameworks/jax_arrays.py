"""JAX arrays, which are immutable.

On the host, results are built in NumPy, and adopted by JAX without a copy. Elsewhere JAX's own
operators compute them, because JAX has no stream that a kernel of ours could join.
"""

import math
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pyshard import _C
from pyshard.errors import ArgumentTypeError
from pyshard.partition import Segment
from pyshard.resharding.dtypes import dtype_name
from pyshard.resharding.frameworks.base import CPU, Device, Framework
from pyshard.resharding.frameworks.numpy_arrays import require_numeric

_HOST_PLATFORM = "cpu"
_ALIGNMENT = 64  # JAX copies anything less aligned.


class JaxPlan(NamedTuple):
    """The static arguments for which JAX compiles a computation, besides its inputs' shapes."""

    segments: tuple[Segment, ...]
    result_count: int
    source_axis: int
    result_axis: int
    dtype: Any


class Jax(Framework):
    name = "JAX"
    module_name = "jax"
    accepts_out = False

    def _view(self, array: Any, axis: int) -> _C.View:
        require_numeric(array.dtype)
        # A result is NumPy's until `finish`.
        if isinstance(array, np.ndarray) or self.device(array) == CPU:
            return _C.View.of_numpy(np.asarray(array), axis)
        return _C.View.unreachable(
            address=0,
            shape=array.shape,
            strides=[0] * array.ndim,
            itemsize=array.dtype.itemsize,
            axis=axis,
        )

    def device(self, array: Any) -> Device:
        device = _only_device(array)
        return CPU if device.platform == _HOST_PLATFORM else Device(device.platform, device.id)

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        self._require_kept(dtype)
        size = math.prod(shape) * dtype.itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + size].view(dtype).reshape(shape)

    def finish(self, arrays: list[Any], like: Any) -> list[Any]:
        return [self.module.device_put(array, _only_device(like)) for array in arrays]

    def compute(self, arrays: list[Any], jax_plan: JaxPlan) -> list[Any]:
        """Return the results, from one computation on the device that all the arrays are on."""
        self._require_kept(jax_plan.dtype)
        if self._narrowed(arrays[0].dtype) != arrays[0].dtype:
            raise ArgumentTypeError(
                f"JAX would narrow the {arrays[0].dtype} inputs. Enable jax_enable_x64."
            )
        # Arrays that are not committed to their device would be taken to the default one.
        with self.module.default_device(_only_device(arrays[0])):
            return list(_jitted_assemble()(arrays, jax_plan))

    def _narrowed(self, dtype: Any) -> Any:
        return self.module.dtypes.canonicalize_dtype(dtype)

    def _require_kept(self, dtype: Any) -> None:
        kept = self._narrowed(dtype)
        if kept != dtype:
            raise ArgumentTypeError(
                f"JAX would narrow the {dtype_name(dtype)} result to {kept}. Enable jax_enable_x64."
            )


def _only_device(array: Any) -> Any:
    device, *others = array.devices()
    if others:
        raise TypeError("it is spread over several devices; put it on one with jax.device_put")
    return device


@cache
def _jitted_assemble() -> Any:
    return sys.modules["jax"].jit(_assemble, static_argnums=1)


def _assemble(arrays: list[Any], jax_plan: JaxPlan) -> list[Any]:
    jax, axis = sys.modules["jax"], jax_plan.source_axis
    source_dtype = arrays[0].dtype
    arrays = [array.view(_copy_dtype(source_dtype)) for array in arrays]
    # An empty slice gives a result with no segments its shape.
    nothing = jax.lax.slice_in_dim(arrays[0], 0, 0, axis=axis)
    pieces = [[nothing] for _ in range(jax_plan.result_count)]
    for segment in jax_plan.segments:
        piece = jax.lax.slice_in_dim(arrays[segment.source], segment.start, segment.stop, axis=axis)
        pieces[segment.target].append(piece)

    results = []
    for parts in pieces:
        joined = jax.numpy.concatenate(parts, axis)
        moved = jax.numpy.moveaxis(joined, axis, jax_plan.result_axis)
        results.append(_convert(moved.view(source_dtype), jax_plan.dtype))
    return results


def _copy_dtype(dtype: Any) -> Any:
    """Copy small floats as integers: XLA may widen a float to copy it, which changes NaNs."""
    if dtype.name.startswith(("float16", "bfloat16", "float8_")):
        return np.dtype(f"u{dtype.itemsize}")
    return dtype


def _convert(array: Any, dtype: Any) -> Any:
    if array.dtype == np.float64 and dtype.itemsize == 2:
        # The kernels round twice, and XLA is free to merge two conversions into one.
        array = sys.modules["jax"].lax.optimization_barrier(array.astype(np.float32))
    return array.astype(dtype)


JAX = Jax()

"""The checked inputs and outputs of one in-memory operation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyshard._C import View
from pyshard.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, integer
from pyshard.resharding.dtypes import dtype_name, require_convertible
from pyshard.resharding.frameworks import HOST, Framework, framework_of
from pyshard.resharding.overlap import require_disjoint


@dataclass(slots=True)
class Operands:
    """Arrays of one framework, dtype and width, each with a view that puts `axis` first."""

    framework: Framework
    axis: int
    arrays: list[Any]
    views: list[View]
    labels: list[str]

    @property
    def dtype(self) -> Any:
        return self.arrays[0].dtype

    def shape_with(self, classes: int, axis: int) -> tuple[int, ...]:
        """The shape of an array like these, with `classes` along `axis`."""
        shape = self.views[0].shape[1:]
        shape.insert(axis, classes)
        return tuple(shape)

    def require_one_device(self, remedy: str) -> None:
        for view, label in zip(self.views, self.labels, strict=True):
            if view.device != self.views[0].device:
                raise ArgumentError(
                    f"Mixed devices: {label} is on {device_name(view)}, but {self.labels[0]} "
                    f"is on {device_name(self.views[0])}. {remedy}"
                )


def device_name(view: View) -> str:
    return "cpu" if view.device == HOST else f"cuda:{view.device}"


def checked_axis(axis: Any, ndim: int, name: str, label: str) -> int:
    number = integer(axis, name)
    if not -ndim <= number < ndim:
        raise OutOfRangeError(f"{name} {number} is out of range: {label} has {ndim} dimensions.")
    return number % ndim


def inputs(arrays: Sequence[Any], labels: list[str], axis: Any, axis_name: str) -> Operands:
    first = arrays[0]
    framework = framework_of(first, labels[0])
    axis = checked_axis(axis, first.ndim, axis_name, labels[0])
    result = Operands(framework, axis, [], [], labels)
    for array, label in zip(arrays, labels, strict=True):
        _require_framework(array, label, result)
        if array.dtype != first.dtype:
            raise ArgumentTypeError(
                f"Mixed dtypes: {label} is {dtype_name(array.dtype)}, "
                f"but {labels[0]} is {dtype_name(first.dtype)}."
            )
        if array.ndim == first.ndim:
            result.arrays.append(framework.readable(array))
            result.views.append(framework.view(result.arrays[-1], axis, label))
            if result.views[-1].shape[1:] == result.views[0].shape[1:]:
                continue
        raise ArgumentError(
            f"Mixed widths: {label} has shape {tuple(array.shape)}, but {labels[0]} has "
            f"{tuple(first.shape)}. Only axis {axis} may differ."
        )
    return result


def result_dtype(sources: Operands, dtype: Any) -> Any:
    if dtype is None or (name := dtype_name(dtype)) == dtype_name(sources.dtype):
        return sources.dtype
    require_convertible(dtype_name(sources.dtype), name)
    return sources.framework.dtype(name)


def fresh_outputs(
    sources: Operands, sizes: Sequence[int], axis: int, dtype: Any, likes: Sequence[Any]
) -> Operands:
    """New arrays, each on the device of its entry in `likes`."""
    framework = sources.framework
    arrays = [
        framework.empty(sources.shape_with(size, axis), dtype, like)
        for size, like in zip(sizes, likes, strict=True)
    ]
    views = [framework.view(array, axis, "the result") for array in arrays]
    for view in views:
        view.advise_huge_pages()
    return Operands(framework, axis, arrays, views, [])


def given_outputs(
    sources: Operands,
    sizes: Sequence[int],
    axis: int,
    dtype: Any,
    arrays: list[Any],
    labels: list[str],
) -> Operands:
    """The caller's `out` arrays, once it is certain that every one can be written."""
    framework = sources.framework
    if not framework.accepts_out:
        raise ArgumentTypeError(f"{framework.name} arrays are immutable, so out cannot be used.")
    views = []
    for array, size, label in zip(arrays, sizes, labels, strict=True):
        _require_framework(array, label, sources)
        shape = sources.shape_with(size, axis)
        if tuple(array.shape) != shape:
            raise ArgumentError(f"Expected {label} of shape {shape}, got {tuple(array.shape)}.")
        if array.dtype != dtype:
            raise ArgumentTypeError(
                f"Expected {label} of dtype {dtype_name(dtype)}, got {dtype_name(array.dtype)}."
            )
        views.append(framework.view(array, axis, label))
        if not views[-1].writable:
            raise ArgumentError(f"Cannot write to {label}: it is read-only.")
    require_disjoint(sources.views, views, sources.labels + labels)
    return Operands(framework, axis, arrays, views, labels)


def _require_framework(array: Any, label: str, others: Operands) -> None:
    framework = framework_of(array, label)
    if framework is not others.framework:
        raise ArgumentTypeError(
            f"Mixed frameworks: {label} is a {framework.name} array, "
            f"but {others.labels[0]} is a {others.framework.name} one."
        )

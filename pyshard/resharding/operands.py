"""Checks the inputs and outputs of an in-memory operation, and allocates its results."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard._C import View
from pyshard.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, integer
from pyshard.resharding.dtypes import dtype_name, require_convertible
from pyshard.resharding.frameworks import Device, Framework, framework_of

# Bounds NumPy's search for shared memory, which can take exponential time.
_MAX_WORK = 100_000


@dataclass(slots=True)
class Operands:
    """Arrays of one framework, dtype and width, each with a view that puts `axis` first."""

    framework: Framework
    axis: int
    arrays: list[Any]
    labels: list[str]
    views: list[View]
    devices: list[Device]
    sizes: Sequence[int]  # Along `axis`.

    @property
    def dtype(self) -> Any:
        return self.arrays[0].dtype

    def require_one_device(self, remedy: str) -> None:
        first = self.devices[0]
        for position, device in enumerate(self.devices):
            if device != first:
                raise ArgumentError(
                    f"Mixed devices: {self.labels[position]} is on {device}, "
                    f"but {self.labels[0]} is on {first}. {remedy}"
                )


@dataclass(slots=True)
class OutputSpec:
    """The results' numbers of classes, the axis that holds the classes, and their dtype."""

    sizes: Sequence[int]
    axis: int
    dtype: Any

    def shapes(self, sources: Operands) -> list[tuple[int, ...]]:
        shape = sources.views[0].shape
        shape.insert(self.axis, shape.pop(0))
        shapes = []
        for size in self.sizes:
            shape[self.axis] = size
            shapes.append(tuple(shape))
        return shapes


def checked_axis(axis: Any, ndim: int, name: str, label: str) -> int:
    number = integer(axis, name)
    if not -ndim <= number < ndim:
        raise OutOfRangeError(f"{name} {number} is out of range: {label} has {ndim} dimensions.")
    return number % ndim


def inputs(arrays: Sequence[Any], labels: list[str], axis: Any, axis_name: str) -> Operands:
    """Check that arrays agree in framework, dtype and width. Errors call them by `labels`."""
    first = arrays[0]
    framework = framework_of(first, labels[0])
    dtype, ndim = first.dtype, first.ndim
    axis = checked_axis(axis, ndim, axis_name, labels[0])
    readable, views, devices, sizes = [], [], [], []
    first_width = None
    for array, label in zip(arrays, labels, strict=True):
        if type(array) is not type(first):
            _require_framework(array, label, framework, labels[0])
        if array.dtype != dtype:
            raise ArgumentTypeError(
                f"Mixed dtypes: {label} is {dtype_name(array.dtype)}, "
                f"but {labels[0]} is {dtype_name(dtype)}."
            )
        if array.ndim != ndim:
            raise _mixed_widths(array, label, first, labels[0], axis)
        try:
            view = framework.view(array, axis, label)
        except ArgumentTypeError:
            # Few arrays need a readable copy, so it is cheaper not to ask first.
            copy = framework.readable(array)
            if copy is array:
                raise
            array, view = copy, framework.view(copy, axis, label)
        width = view.shape
        size = width.pop(0)
        if first_width is None:
            first_width = width
        elif width != first_width:
            raise _mixed_widths(array, label, first, labels[0], axis)
        readable.append(array)
        views.append(view)
        devices.append(framework.device(array))
        sizes.append(size)
    return Operands(framework, axis, readable, labels, views, devices, sizes)


def _mixed_widths(array: Any, label: str, first: Any, first_label: str, axis: int) -> ArgumentError:
    return ArgumentError(
        f"Mixed widths: {label} has shape {tuple(array.shape)}, but {first_label} has "
        f"{tuple(first.shape)}. Only axis {axis} may differ."
    )


def result_dtype(sources: Operands, dtype: Any) -> Any:
    if dtype is None or (name := dtype_name(dtype)) == dtype_name(sources.dtype):
        return sources.dtype
    require_convertible(dtype_name(sources.dtype), name)
    return sources.framework.dtype(name)


def fresh_outputs(sources: Operands, spec: OutputSpec, likes: Sequence[Any]) -> Operands:
    """Allocate the results, all on the device of a single `like`, or each on that of its own."""
    framework, shapes = sources.framework, spec.shapes(sources)
    groups = [shapes] if len(likes) == 1 else [[shape] for shape in shapes]
    arrays: list[Any] = []
    views: list[View] = []
    devices: list[Device] = []
    for group, like in zip(groups, likes, strict=True):
        new_arrays, new_views = framework.allocate(group, spec.dtype, like, spec.axis)
        arrays += new_arrays
        views += new_views
        devices += [framework.device(like)] * len(group)
    for view in views:
        view.advise_huge_pages()
    labels = ["the result"] * len(arrays)
    return Operands(framework, spec.axis, arrays, labels, views, devices, spec.sizes)


def given_outputs(
    sources: Operands, spec: OutputSpec, arrays: list[Any], labels: list[str]
) -> Operands:
    """Check that every one of the caller's `out` arrays fits and can be written."""
    framework = sources.framework
    if not framework.accepts_out:
        raise ArgumentTypeError(f"{framework.name} arrays are immutable, so out cannot be used.")
    views = []
    for array, shape, label in zip(arrays, spec.shapes(sources), labels, strict=True):
        _require_framework(array, label, framework, sources.labels[0])
        if tuple(array.shape) != shape:
            raise ArgumentError(f"Expected {label} of shape {shape}, got {tuple(array.shape)}.")
        if array.dtype != spec.dtype:
            raise ArgumentTypeError(
                f"Expected {label} of dtype {dtype_name(spec.dtype)}, "
                f"got {dtype_name(array.dtype)}."
            )
        view = framework.view(array, spec.axis, label)
        if not view.writable:
            raise ArgumentError(f"Cannot write to {label}: it is read-only.")
        views.append(view)
    spaces = [framework.address_space(array) for array in sources.arrays + arrays]
    require_disjoint(sources.views, views, sources.labels + labels, spaces)
    devices = [framework.device(array) for array in arrays]
    return Operands(framework, spec.axis, arrays, labels, views, devices, spec.sizes)


def _require_framework(array: Any, label: str, expected: Framework, first_label: str) -> None:
    framework = framework_of(array, label)
    if framework is not expected:
        raise ArgumentTypeError(
            f"Mixed frameworks: {label} is a {framework.name} array, "
            f"but {first_label} is a {expected.name} one."
        )


def require_disjoint(
    sources: Sequence[View], targets: Sequence[View], labels: list[str], spaces: list[Hashable]
) -> None:
    """Refuse a target that shares memory with a source, another target or itself.

    Interleaved arrays do not overlap, and nor do arrays in different address spaces. `labels` and
    `spaces` list the sources and then the targets.
    """
    views = [*sources, *targets]
    numbers = {space: number for number, space in enumerate(spaces)}  # They can be sorted.
    spans = sorted((numbers[spaces[i]], *view.extent, i) for i, view in enumerate(views))
    open_sources: list[tuple[int, int, int]] = []
    open_targets: list[tuple[int, int, int]] = []
    for space, low, high, i in spans:
        if low == high:
            continue
        is_target = i >= len(sources)
        open_targets = [span for span in open_targets if span[:2] > (space, low)]
        if is_target:
            if _overlaps_itself(views[i]):
                raise ArgumentError(f"Cannot write to {labels[i]}: its elements overlap.")
            open_sources = [span for span in open_sources if span[:2] > (space, low)]
        for _, _, j in open_targets + open_sources if is_target else open_targets:
            if _share_memory(views[i], views[j]):
                raise ArgumentError(
                    f"Cannot write to {labels[max(i, j)]}: it overlaps {labels[min(i, j)]}."
                )
        (open_targets if is_target else open_sources).append((space, high, i))


def _overlaps_itself(view: View) -> bool:
    reach = view.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _share_memory(a: View, b: View) -> bool:
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), _MAX_WORK))  # type: ignore[arg-type]
    except RuntimeError:  # NumPy's TooHardError. Assume the worst.
        return True


def _addresses(view: View) -> NDArray[Any]:
    """Return an array over the view's addresses, which may be a GPU's and must never be read."""
    interface = {
        "version": 3,
        "data": (view.address, True),
        "shape": tuple(view.shape),
        "strides": tuple(view.strides),
        "typestr": f"|V{view.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

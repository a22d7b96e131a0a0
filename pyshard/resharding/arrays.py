"""The public functions that concatenate and reshard arrays in memory."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from pyshard.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, integer
from pyshard.partition import Partition, Segment, plan, require_no_empty_rank
from pyshard.resharding import operands
from pyshard.resharding.frameworks import CPU, JAX, TORCH
from pyshard.resharding.frameworks.jax_arrays import JaxPlan
from pyshard.resharding.mover import move
from pyshard.resharding.operands import Operands, OutputSpec

Weights = TypeVar("Weights", bound=Mapping[str, Any])

_PADDLE_VARIABLE = re.compile(r"((?:[^.]*@)?)([0-9]{5})((?:\..*)?)", re.DOTALL)
_ONLY_TORCH_CROSSES = "Move them to one device: only torch tensors are carried between devices."


def sliced_concat(pieces: Iterable[tuple[Any, int, int]], *, axis: int = 0, out: Any = None) -> Any:
    """Concatenate slices of arrays in one copy, and return the result.

    Args:
        pieces: `(array, start, stop)` for each slice. The arrays share a framework (NumPy, torch,
            Paddle, JAX or CuPy), a dtype and a device. Ranges are not clamped and do not count from
            the end: `0 <= start <= stop <= length`.
        axis: The axis along which the arrays are sliced and joined.
        out: An array to fill. By default the result is a new array, with no autograd history.
    """
    items = _listed(pieces, "pieces")
    labels = [f"piece {i}" for i in range(len(items))]
    for item, label in zip(items, labels, strict=True):
        if not isinstance(item, tuple | list) or len(item) != 3:
            raise ArgumentTypeError(f"Expected (array, start, stop) as {label}.")
    sources = operands.inputs([item[0] for item in items], labels, axis, "axis")
    sources.require_one_device("Move them to one device.")

    segments, total = [], 0
    for i, (_, start, stop) in enumerate(items):
        start, stop = (
            integer(start, f"The start of piece {i}"),
            integer(stop, f"The stop of piece {i}"),
        )
        length = sources.sizes[i]
        if not 0 <= start <= stop <= length:
            raise OutOfRangeError(
                f"The range [{start}, {stop}) of piece {i} does not fit its length of {length}."
            )
        segments.append(Segment(i, start, stop, 0, total))
        total += stop - start

    spec = OutputSpec(sizes=[total], axis=sources.axis, dtype=sources.dtype)
    if out is None:
        return _create(sources, spec, segments, likes=sources.arrays[:1])[0]
    targets = operands.given_outputs(sources, spec, [out], ["out"])
    if targets.devices[0] != sources.devices[0]:
        raise ArgumentError(
            f"Mixed devices: out is on {targets.devices[0]}, "
            f"but the pieces are on {sources.devices[0]}."
        )
    return _fill(sources, targets, segments)[0]


def reshard(
    shards: Iterable[Any],
    to: Partition | int,
    *,
    class_axis: int = 0,
    out_class_axis: int | None = None,
    dtype: Any = None,
    out: Sequence[Any] | None = None,
    device: Any = None,
) -> list[Any]:
    """Split the classes that `shards` hold, in rank order, in another way.

    This works on arrays in memory. To reshard a checkpoint's files, use `convert`.

    Args:
        shards: NumPy, torch, Paddle, JAX or CuPy arrays of one dtype, with any strides.
        to: The new partition, or a world size for a balanced one.
        class_axis: The axis along which the shards hold classes.
        out_class_axis: Where the results hold them, as by `moveaxis`. By default, the same.
        dtype: Convert among float64, float32, float16 and bfloat16, rounding as torch does.
        out: One array for each new rank, to be filled. For torch, they may be on any devices.
        device: For torch, where new results go: one device, or one for each new rank. By default,
            the device that all the shards are on.

    Returns:
        One array for each new rank. They share no memory with `shards`, and have no gradient.
    """
    if isinstance(shards, str | os.PathLike):
        raise ArgumentTypeError(
            "reshard takes arrays. For a checkpoint, call convert(src, dst, world_size=...)."
        )
    arrays = _listed(shards, "shards")
    labels = [f"shard {i}" for i in range(len(arrays))]
    return _reshard_operands(
        operands.inputs(arrays, labels, class_axis, "class_axis"),
        to,
        out_class_axis,
        dtype,
        out,
        device,
    )


def _reshard_operands(
    sources: Operands,
    to: Partition | int,
    out_class_axis: int | None = None,
    dtype: Any = None,
    out: Sequence[Any] | None = None,
    device: Any = None,
) -> list[Any]:
    """Do `reshard` on checked inputs, which carry the caller's names for its errors."""
    target = to if isinstance(to, Partition) else Partition.balanced(sum(sources.sizes), to)
    segments = _plan(tuple(sources.sizes), target)
    axis = sources.axis
    if out_class_axis is not None:
        ndim = sources.arrays[0].ndim
        axis = operands.checked_axis(out_class_axis, ndim, "out_class_axis", sources.labels[0])
    spec = OutputSpec(sizes=target.sizes, axis=axis, dtype=operands.result_dtype(sources, dtype))

    if out is None:
        return _create(sources, spec, segments, _placements(sources, device, target.world_size))
    if device is not None:
        raise ArgumentError("Pass either out or device: out already says where the results go.")
    given = _listed(out, "out")
    if len(given) != target.world_size:
        raise ArgumentError(f"Expected {target.world_size} arrays as out, got {len(given)}.")
    labels = [f"out[{i}]" for i in range(len(given))]
    targets = operands.given_outputs(sources, spec, given, labels)
    if sources.framework is not TORCH:
        _require_no_crossing(sources, targets, segments)
    return _fill(sources, targets, segments)


@lru_cache(maxsize=4)
def _plan(sizes: tuple[int, ...], target: Partition) -> Sequence[Segment]:
    """Plan once for the centres and all parts of their optimizer state."""
    return tuple(plan(Partition(sizes), target))


def _listed(items: Any, name: str) -> list[Any]:
    if type(items) is not list and not _is_collection(items):
        raise ArgumentTypeError(f"Expected a list as {name}, got {type(items).__name__}.")
    if not (listed := list(items)):
        raise ArgumentError(f"Expected at least one item in {name}.")
    return listed


def _is_collection(items: Any) -> bool:
    """Whether `items` can stand for a list. An array or a dict is iterable, but a mistake."""
    is_mistake = hasattr(items, "shape") or isinstance(items, Mapping)
    return isinstance(items, Iterable) and not is_mistake


def _placements(sources: Operands, device: Any, count: int) -> list[Any]:
    """Return one array on the device of all the results, or one on each result's device."""
    if device is None:
        if sources.framework is TORCH:
            sources.require_one_device("Pass device= or out= to say where the results go.")
        else:
            sources.require_one_device(_ONLY_TORCH_CROSSES)
        return sources.arrays[:1]
    if sources.framework is not TORCH:
        raise ArgumentError(
            f"device applies to torch, not to {sources.framework.name} arrays. "
            "Leave it out, and the results are on the shards' device."
        )
    devices = device if isinstance(device, list | tuple) else [device] * count
    if len(devices) != count:
        raise ArgumentError(f"Expected one device or {count}, got {len(devices)}.")
    try:
        return [sources.arrays[0].new_empty(0, device=each) for each in devices]
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"Cannot place results on {device!r}: {error}") from error


def _require_no_crossing(sources: Operands, targets: Operands, segments: Sequence[Segment]) -> None:
    for segment in segments:
        origin, destination = sources.devices[segment.source], targets.devices[segment.target]
        if origin != destination:
            raise ArgumentError(
                f"Mixed devices: {targets.labels[segment.target]} is on {destination}, "
                f"but {sources.labels[segment.source]} is on {origin}. {_ONLY_TORCH_CROSSES}"
            )


def _create(
    sources: Operands, spec: OutputSpec, segments: Sequence[Segment], likes: list[Any]
) -> list[Any]:
    """Return new results, on the devices of `likes` as in `operands.fresh_outputs`."""
    if sources.framework is JAX and sources.devices[0] != CPU:
        jax_plan = JaxPlan(
            segments=tuple(segments),
            result_count=len(spec.sizes),
            source_axis=sources.axis,
            result_axis=spec.axis,
            dtype=spec.dtype,
        )
        return JAX.compute(sources.arrays, jax_plan)
    targets = operands.fresh_outputs(sources, spec, likes)
    move(sources, targets, segments)
    return sources.framework.finish(targets.arrays, sources.arrays[0])


def _fill(sources: Operands, targets: Operands, segments: Sequence[Segment]) -> list[Any]:
    move(sources, targets, segments)
    for array in targets.arrays:
        sources.framework.mark_written(array)
    return targets.arrays


def rearrange_weight(
    weight_dict: Weights, init_num_rank: int, new_num_rank: int
) -> Weights | dict[str, Any]:
    """Reshard variables by Paddle's ceil rule, as arcface_paddle's function of this name does.

    With equal rank counts or no entries, the result is `weight_dict` itself.

    Args:
        weight_dict: `[D, n]` or `[n]` arrays with names like `dist@fc@rank@00003.w_0`. They may
            have any sizes, be in any order, and belong to several variables.
        init_num_rank: The world size that the arrays are split for.
        new_num_rank: The world size to split them for.
    """
    if not isinstance(weight_dict, Mapping):
        raise ArgumentTypeError(f"weight_dict must be a dict, got {type(weight_dict).__name__}.")
    old = integer(init_num_rank, "init_num_rank", 1)
    new = integer(new_num_rank, "new_num_rank", 1)
    if old == new or not weight_dict:
        return weight_dict

    variables: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for name in weight_dict:
        match = _PADDLE_VARIABLE.fullmatch(name) if isinstance(name, str) else None
        if not match:
            raise ArgumentError(f"{name!r} has no five-digit rank, as dist@fc@rank@00003.w_0 has.")
        if int(match[2]) >= old:
            raise ArgumentError(f"{name!r} is beyond the {old} ranks of init_num_rank.")
        variables[match[1], match[3]].add(int(match[2]))

    jobs = []
    for (prefix, suffix), ranks in sorted(variables.items()):
        if len(ranks) != old:
            missing = next(rank for rank in range(old) if rank not in ranks)
            raise ArgumentError(f"{prefix}{missing:05d}{suffix} is missing from weight_dict.")
        names = [f"{prefix}{rank:05d}{suffix}" for rank in range(old)]
        sources = operands.inputs([weight_dict[name] for name in names], names, -1, "axis")
        target = Partition.ceil(sum(sources.sizes), new)
        jobs.append((prefix, suffix, sources, require_no_empty_rank(target, "arcface_paddle")))
    return {
        f"{prefix}{rank:05d}{suffix}": shard
        for prefix, suffix, sources, target in jobs
        for rank, shard in enumerate(_reshard_operands(sources, target))
    }

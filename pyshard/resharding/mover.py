"""Runs a resharding plan: one native call for each device with our kernels, else the reference."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from pyshard import _C
from pyshard.devices import has_kernels
from pyshard.partition import Segment
from pyshard.resharding import reference
from pyshard.resharding.frameworks import TORCH, UNREACHABLE, Device
from pyshard.resharding.operands import Operands

_STAGING_BYTES = 32 << 20
_CALLING_THREAD = _C.Queue(threads=1)


def move(sources: Operands, targets: Operands, segments: Sequence[Segment]) -> None:
    if segments and len({*sources.devices, *targets.devices}) == 1:
        _move_within(sources, targets, segments)
        return
    # A kernel stays on its device.
    local: defaultdict[Device, list[Segment]] = defaultdict(list)
    for segment in segments:
        device = targets.devices[segment.target]
        if sources.devices[segment.source] == device:
            local[device].append(segment)
        else:
            _move_across(sources, targets, segment)
    for batch in local.values():
        _move_within(sources, targets, batch)


def _is_native(targets: Operands, position: int) -> bool:
    # AMD's GPUs are called "cuda" too. Only their memory gives them away.
    device, view = targets.devices[position], targets.views[position]
    return has_kernels(device.kind, device.ordinal) and view.device != UNREACHABLE


def _move_within(sources: Operands, targets: Operands, segments: Sequence[Segment]) -> None:
    first = segments[0].target
    if _is_native(targets, first):
        queue = sources.framework.queue(targets.views[first].device)
        _C.move(sources.views, targets.views, segments, queue)
        return
    for segment in segments:
        for part in _bounded_parts(sources, segment):
            reference.move(sources, targets, part)


def _move_across(sources: Operands, targets: Operands, segment: Segment) -> None:
    """Move a segment from one device to another, which only torch's tensors may do."""
    move_part = _stage_and_move if _is_native(targets, segment.target) else reference.move
    for part in _bounded_parts(sources, segment):
        move_part(sources, targets, part)


def _stage_and_move(sources: Operands, targets: Operands, segment: Segment) -> None:
    """Have torch copy the segment to the target's device, where a kernel puts it in place."""
    count, target = segment.stop - segment.start, targets.views[segment.target]
    piece = sources.arrays[segment.source].detach().narrow(sources.axis, segment.start, count)
    staged = piece.to(targets.arrays[segment.target].device)
    _C.move(
        [TORCH.view(staged, sources.axis, sources.labels[segment.source])],
        [target],
        [Segment(source=0, start=0, stop=count, target=0, offset=segment.offset)],
        TORCH.queue(target.device),
    )


def _bounded_parts(sources: Operands, segment: Segment) -> Iterator[Segment]:
    """Cut a segment into parts whose temporary copies are small."""
    source = sources.views[segment.source]
    class_bytes = math.prod(source.shape[1:]) * source.itemsize
    if class_bytes == 0:
        return
    step = max(1, _STAGING_BYTES // class_bytes)
    for start in range(segment.start, segment.stop, step):
        stop = min(start + step, segment.stop)
        yield segment._replace(
            start=start, stop=stop, offset=segment.offset + start - segment.start
        )


def copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    """`target[...] = source` on the calling thread, for callers that run threads of their own."""
    _copy(source, target, _CALLING_THREAD)


def copy_on_all_threads(
    source: NDArray[Any], target: NDArray[Any], threads: int | None = None
) -> None:
    """`target[...] = source` on several threads, by default all that OMP_NUM_THREADS allows."""
    _copy(source, target, _C.Queue(threads=threads))


def _copy(source: NDArray[Any], target: NDArray[Any], queue: _C.Queue) -> None:
    views = [_C.View.of_numpy(source, 0)], [_C.View.of_numpy(target, 0)]
    whole = Segment(source=0, start=0, stop=len(source), target=0, offset=0)
    _C.move(*views, [whole], queue)


def take(source: NDArray[Any], index: NDArray[Any], target: NDArray[Any]) -> None:
    """`target[...] = source[index]`, on the calling thread."""
    view = _C.View.of_numpy
    _C.gather(view(source, 0), view(index, 0), view(target, 0), _CALLING_THREAD)

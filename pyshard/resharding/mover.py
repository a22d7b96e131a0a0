"""Runs a plan: one native call for each device. A kernel stays on its device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from pyshard import _C
from pyshard.partition import Run
from pyshard.resharding.operands import Operands

_STAGING_BYTES = 32 << 20
_CALLING_THREAD = _C.Queue(threads=1)


def move(sources: Operands, targets: Operands, runs: Sequence[Run]) -> None:
    local: defaultdict[int, list[Run]] = defaultdict(list)
    for run in runs:
        device = targets.views[run.target].device
        if sources.views[run.source].device == device:
            local[device].append(run)
        else:
            _move_across(sources, targets, run)
    for device, batch in local.items():
        _C.move(sources.views, targets.views, batch, sources.framework.queue(device))


def _move_across(sources: Operands, targets: Operands, run: Run) -> None:
    """torch carries bounded slices to the target's device, and the engine puts them in place."""
    source, target = sources.views[run.source], targets.views[run.target]
    step = max(1, _STAGING_BYTES // max(1, math.prod(source.shape[1:]) * source.itemsize))
    framework = sources.framework
    for start in range(run.start, run.stop, step):
        count = min(step, run.stop - start)
        piece = sources.arrays[run.source].detach().narrow(sources.axis, start, count)
        staged = piece.to(targets.arrays[run.target].device)
        _C.move(
            [framework.view(staged, sources.axis, sources.labels[run.source])],
            [target],
            [Run(source=0, start=0, stop=count, target=0, offset=run.offset + start - run.start)],
            framework.queue(target.device),
        )


def copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    """`target[...] = source` on the calling thread, for callers that run threads of their own."""
    views = [_C.View.of_numpy(source, 0)], [_C.View.of_numpy(target, 0)]
    whole = Run(source=0, start=0, stop=len(source), target=0, offset=0)
    _C.move(*views, [whole], _CALLING_THREAD)


def take(source: NDArray[Any], index: NDArray[Any], target: NDArray[Any]) -> None:
    """`target[...] = source[index]`, likewise."""
    view = _C.View.of_numpy
    _C.gather(view(source, 0), view(index, 0), view(target, 0), _CALLING_THREAD)

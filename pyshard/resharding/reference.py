"""The native move's reference, in the framework's operators, for devices without our kernels.

It gives the same bits. Only the payload of a NaN that is converted may differ.
"""

from typing import Any

from pyshard.partition import Segment
from pyshard.resharding.frameworks import Framework
from pyshard.resharding.operands import Operands


def move(sources: Operands, targets: Operands, segment: Segment) -> None:
    """Copy one segment. Temporary copies may be as large as the segment, so keep segments short."""
    framework = sources.framework
    source, target = sources.arrays[segment.source], targets.arrays[segment.target]
    taken = _along(sources.axis, segment.start, segment.stop)
    filled = _along(targets.axis, segment.offset, segment.offset + segment.stop - segment.start)
    with framework.operating_on(target):
        values = framework.detach(source)[taken]
        if sources.axis != targets.axis:
            values = framework.module.moveaxis(values, sources.axis, targets.axis)
        framework.detach(target)[filled] = _converted(framework, values, target.dtype)


def _along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, stop),)


def _converted(framework: Framework, values: Any, dtype: Any) -> Any:
    """Cast through float32, as the kernels do. Some libraries would round float64 only once."""
    if values.dtype == dtype:
        return values
    for step in (framework.dtype("float32"), dtype):
        if values.dtype != step:
            values = framework.cast(values, step)
    return values

"""Runs `pyshard bench`: checks that the sizes fit, then checks and times each job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyshard.bench import report
from pyshard.bench.devices import BenchDevice
from pyshard.bench.memory import free_memory, require_room
from pyshard.bench.report import (
    BenchReport,
    HeadReport,
    HeadSizes,
    LayoutReport,
    ReshardReport,
    ReshardSizes,
    results,
)
from pyshard.bench.resharding import BARE_COPY, LAYOUTS, Resharding, ShardBuffers
from pyshard.bench.timing import time_host_and_gpu, time_interleaved
from pyshard.errors import UnavailableError

# Is told what the run is about to do.
Announce = Callable[[str], object]

# With fewer dimensions many cosines are nearly 1, where rounding decides ArcFace's gradient.
_MIN_HEAD_WIDTH = 8


def run(
    device: BenchDevice,
    resharding: ReshardSizes,
    head: HeadSizes | None,
    *,
    rounds: int,
    announce: Announce,
) -> BenchReport:
    notes = []
    if head is not None and not device.has_torch:
        notes.append("Install torch to measure a head step, and torch.cat.")
        head = None
    if head is not None and head.width < _MIN_HEAD_WIDTH:
        notes.append(f"Pass --width {_MIN_HEAD_WIDTH} or more to measure a head step.")
        head = None
    require_room(free_memory(device), resharding, head)

    with _gpu_memory_errors(device):
        return BenchReport(
            machine=report.describe_machine(device),
            rounds=rounds,
            reshard=_measure_resharding(device, resharding, rounds, announce),
            head=None if head is None else _measure_head(device, head, rounds, announce),
            notes=notes,
        )


def _measure_resharding(
    device: BenchDevice, sizes: ReshardSizes, rounds: int, announce: Announce
) -> ReshardReport:
    workspace = ShardBuffers(sizes, device)
    layouts = {}
    for name, layout in LAYOUTS.items():
        announce(f"Resharding {name}")
        job = Resharding(workspace, layout)
        timings = time_interleaved(job.checked_contenders(), device, rounds=rounds)
        layouts[name] = LayoutReport(
            bytes=job.traffic, results=results(timings, baseline=BARE_COPY)
        )
    return ReshardReport(sizes=sizes, layouts=layouts)


def _measure_head(
    device: BenchDevice, sizes: HeadSizes, rounds: int, announce: Announce
) -> HeadReport:
    from pyshard.bench.head import PRODUCTS, Training, check_head, contenders

    training = Training.usual(sizes, device.name)
    announce("Checking the head")
    check_head(training)
    announce("Stepping the head")
    steps, splits = contenders(training), {}
    timings = time_interleaved(steps, device, rounds=rounds)
    for name, step in steps.items():
        if device.is_gpu and (split := time_host_and_gpu(step, device, rounds=rounds)):
            splits[name] = split
    return HeadReport(
        sizes=sizes,
        dtype=str(training.dtype).removeprefix("torch."),
        results=results(timings, baseline=PRODUCTS),
        splits=splits,
    )


@contextmanager
def _gpu_memory_errors(device: BenchDevice) -> Iterator[None]:
    """Explain a lack of GPU memory, which another program may have taken since the start."""
    if not device.has_torch:
        yield
        return
    import torch

    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        raise UnavailableError(
            f"{device.name} ran out of memory. Lower --classes or --batch, or see with nvidia-smi "
            "what else is using it."
        ) from error

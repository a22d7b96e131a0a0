"""A whole run: see that it fits, then check and time each job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyshard.bench import machine
from pyshard.bench.devices import Device
from pyshard.bench.free_memory import free_memory
from pyshard.bench.needed_memory import require_room
from pyshard.bench.report import HeadReport, LayoutReport, Report, ReshardReport, results
from pyshard.bench.resharding import BARE_COPY, LAYOUTS, Resharding, Workspace
from pyshard.bench.sizes import HeadSizes, ReshardSizes
from pyshard.bench.timing import time_host_and_gpu, time_interleaved
from pyshard.errors import UnavailableError

# Is told what the run is about to do.
Announce = Callable[[str], object]

# With fewer dimensions many cosines are nearly 1, where rounding decides ArcFace's gradient.
_MIN_HEAD_WIDTH = 8


def run(
    device: Device,
    resharding: ReshardSizes,
    head: HeadSizes | None,
    *,
    rounds: int,
    announce: Announce,
) -> Report:
    notes = []
    if head is not None and not device.has_torch:
        notes.append("Install torch to measure a head step, and torch.cat.")
        head = None
    if head is not None and head.width < _MIN_HEAD_WIDTH:
        notes.append(f"Pass --width {_MIN_HEAD_WIDTH} or more to measure a head step.")
        head = None
    require_room(free_memory(device), resharding, head)

    with _gpu_memory_errors(device):
        return Report(
            machine=machine.describe(device),
            rounds=rounds,
            reshard=_measure_resharding(device, resharding, rounds, announce),
            head=None if head is None else _measure_head(device, head, rounds, announce),
            notes=notes,
        )


def _measure_resharding(
    device: Device, sizes: ReshardSizes, rounds: int, announce: Announce
) -> ReshardReport:
    workspace = Workspace(sizes, device)
    layouts = {}
    for name, layout in LAYOUTS.items():
        announce(f"Resharding {name}")
        job = Resharding(workspace, layout)
        timings = time_interleaved(job.checked_contenders(), device, rounds=rounds)
        layouts[name] = LayoutReport(
            bytes=job.traffic, results=results(timings, baseline=BARE_COPY)
        )
    return ReshardReport(sizes=sizes, layouts=layouts)


def _measure_head(device: Device, sizes: HeadSizes, rounds: int, announce: Announce) -> HeadReport:
    from pyshard.bench.head import PRODUCTS, Training, contenders
    from pyshard.bench.head_check import check_head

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
def _gpu_memory_errors(device: Device) -> Iterator[None]:
    """Another program can take the memory that was free at the start."""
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

"""Times several ways of doing one job, so that a machine's changing load falls on all alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pyshard.bench.devices import BenchDevice

Work = Callable[[], object]

# Quick work is repeated until a timing lasts this long.
_MIN_SECONDS = 0.02
# Calls are queued back to back, so that a GPU does not idle while the host waits for it.
_MIN_GPU_CALLS = 10
# Of the GPU's clock: about 10 ms and half a second.
_FIRST_DELAY_CYCLES, _LONGEST_DELAY_CYCLES = 1 << 24, 1 << 30


@dataclass(frozen=True)
class Timing:
    """The seconds that one call took, in each round."""

    rounds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


def time_interleaved(
    contenders: Mapping[str, Work], device: BenchDevice, *, rounds: int
) -> dict[str, Timing]:
    """Time each contender once in every round."""
    calls = {name: _warm_up(work, device) for name, work in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    shuffler = random.Random(0)
    for _ in range(rounds):
        # Each leaves the caches and its idle threads to the next, so the order must vary.
        shuffler.shuffle(order)
        for name in order:
            seconds[name].append(_seconds_per_call(contenders[name], device, calls[name]))
    return {name: Timing(each) for name, each in seconds.items()}


def _warm_up(work: Work, device: BenchDevice) -> int:
    """Run the work, and return how many calls make one timing."""
    work()  # The first call allocates, and loads kernels.
    calls = math.ceil(_MIN_SECONDS / _seconds_per_call(work, device, calls=1))
    return max(calls, _MIN_GPU_CALLS) if device.is_gpu else calls


def _seconds_per_call(work: Work, device: BenchDevice, calls: int) -> float:
    device.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    device.synchronize()
    return (time.perf_counter() - start) / calls


@dataclass(frozen=True)
class Split:
    """The seconds that one call keeps the host and the GPU busy."""

    host: float
    device: float


def time_host_and_gpu(work: Work, device: BenchDevice, *, rounds: int) -> Split | None:
    """Time the host and the GPU apart, by queueing calls while the GPU is busy.

    Returns None if the host waits for the GPU all the same, or its queue is too short for the work.
    """
    import torch

    from pyshard.training import private_api

    with torch.cuda.device(device.name):
        cycles = _FIRST_DELAY_CYCLES
        splits: list[Split] = []
        while len(splits) < rounds:
            if cycles > _LONGEST_DELAY_CYCLES:
                return None
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            private_api.keep_gpu_busy(cycles)
            start.record()
            began = time.perf_counter()
            work()
            host = time.perf_counter() - began
            end.record()
            has_gpu_started = start.query()
            device.synchronize()
            if has_gpu_started:
                cycles *= 4
            else:
                splits.append(Split(host, start.elapsed_time(end) / 1000))
    return Split(
        host=statistics.median(each.host for each in splits),
        device=statistics.median(each.device for each in splits),
    )

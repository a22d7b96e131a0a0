"""Times several ways of doing one job, so that a machine's changing load falls on all alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pyshard.bench.devices import Device

Work = Callable[[], object]

# Quick work is repeated until a timing lasts this long.
_MIN_SECONDS = 0.02
# Calls are queued back to back, so that a GPU does not idle while the host waits for it.
_MIN_GPU_CALLS = 10


@dataclass(frozen=True)
class Timing:
    """The seconds that one call took, in each round."""

    rounds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


def time_interleaved(
    contenders: Mapping[str, Work], device: Device, *, rounds: int
) -> dict[str, Timing]:
    """Every round times each contender once."""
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


def _warm_up(work: Work, device: Device) -> int:
    """Returns how many calls make one timing."""
    work()  # The first call allocates, and loads kernels.
    calls = math.ceil(_MIN_SECONDS / _seconds_per_call(work, device, calls=1))
    return max(calls, _MIN_GPU_CALLS) if device.is_gpu else calls


def _seconds_per_call(work: Work, device: Device, calls: int) -> float:
    device.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    device.synchronize()
    return (time.perf_counter() - start) / calls

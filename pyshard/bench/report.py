"""A benchmark's sizes, machine and results. `pyshard bench --json` prints these records."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import pyshard
from pyshard import _C
from pyshard.bench.devices import BenchDevice
from pyshard.bench.timing import Split, Timing
from pyshard.errors import number
from pyshard.partition import Partition


@dataclass(frozen=True, kw_only=True)
class ReshardSizes:
    classes: int
    width: int
    old_ranks: int
    new_ranks: int

    @property
    def old(self) -> Partition:
        return Partition.balanced(self.classes, self.old_ranks)

    @property
    def new(self) -> Partition:
        return Partition.balanced(self.classes, self.new_ranks)


@dataclass(frozen=True, kw_only=True)
class HeadSizes:
    classes: int
    width: int
    batch: int
    sample_rate: float

    def __post_init__(self) -> None:
        number(self.sample_rate, "The sample rate", 0, 1)

    def __str__(self) -> str:
        return f"{self.classes:,} classes, rate {self.sample_rate}, batch {self.batch:,}"

    @property
    def sampled(self) -> int:
        """The classes in an average step: those in the batch, and a share of the others."""
        absent = self.classes * (1 - 1 / self.classes) ** self.batch
        return round(self.classes - (1 - self.sample_rate) * absent)


@dataclass(frozen=True, kw_only=True)
class Machine:
    device: str
    processor: str
    threads: int
    gpu: str | None
    versions: dict[str, str]


def describe_machine(device: BenchDevice) -> Machine:
    versions = {
        "pyshard": pyshard.__version__,
        "Python": platform.python_version(),
        "numpy": np.__version__,
    }
    gpu = None
    if device.has_torch:
        import torch

        versions["torch"] = str(torch.__version__)
        if device.is_gpu:
            gpu = torch.cuda.get_device_name(device.name)
    return Machine(
        device=device.name,
        processor=_processor(),
        threads=_C.thread_limit(),
        gpu=gpu,
        versions=versions,
    )


def _processor() -> str:
    """Name the processor. On Linux, `platform` knows only the architecture."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    match = re.search(r"^model name\s*: (.+)$", text, re.MULTILINE)
    return match[1] if match else platform.machine()


@dataclass(frozen=True, kw_only=True)
class Result:
    # For one call: the median of the rounds, and each of them.
    seconds: float
    rounds: list[float]
    # `seconds` over the baseline's.
    ratio: float


def results(timings: Mapping[str, Timing], *, baseline: str) -> dict[str, Result]:
    limit = timings[baseline].median
    return {
        name: Result(seconds=timing.median, rounds=timing.rounds, ratio=timing.median / limit)
        for name, timing in timings.items()
    }


@dataclass(frozen=True, kw_only=True)
class LayoutReport:
    # Read plus written.
    bytes: int
    results: dict[str, Result]


@dataclass(frozen=True, kw_only=True)
class ReshardReport:
    sizes: ReshardSizes
    layouts: dict[str, LayoutReport]


@dataclass(frozen=True, kw_only=True)
class HeadReport:
    sizes: HeadSizes
    # Of the matrix products.
    dtype: str
    results: dict[str, Result]
    # On a GPU, for each of them that does not wait for it.
    splits: dict[str, Split]


@dataclass(frozen=True, kw_only=True)
class BenchReport:
    machine: Machine
    rounds: int
    reshard: ReshardReport
    head: HeadReport | None
    notes: list[str]

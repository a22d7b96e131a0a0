"""What a run found. `pyshard bench --json` prints these records as they are."""

from collections.abc import Mapping
from dataclasses import dataclass

from pyshard.bench.machine import Machine
from pyshard.bench.sizes import HeadSizes, ReshardSizes
from pyshard.bench.timing import Split, Timing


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
class Report:
    machine: Machine
    rounds: int
    reshard: ReshardReport
    head: HeadReport | None
    notes: list[str]

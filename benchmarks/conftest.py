"""Sizes from the command line, and a closing table of ratios within each group."""

import json
from collections import defaultdict
from itertools import groupby
from pathlib import Path

import pytest
import torch

from pyshard.bench.devices import find_device
from pyshard.bench.report import ReshardSizes, Result, results
from pyshard.bench.timing import time_interleaved

FIGURES = pytest.StashKey[list[dict]]()
COMPARISONS = pytest.StashKey[dict[str, dict[str, Result]]]()


def pytest_addoption(parser):
    parser.addoption("--classes", type=int, default=1_000_000)
    parser.addoption("--width", type=int, default=512)
    parser.addoption("--old-ranks", type=int, default=8)
    parser.addoption("--new-ranks", type=int, default=6)
    parser.addoption("--rounds", type=int, default=5)
    parser.addoption("--figures", type=Path, help="write the closing table here too, for plots.py")


def pytest_itemcollected(item):
    # Conversions say what they leave out, which is no concern of their speed.
    item.add_marker(pytest.mark.filterwarnings("ignore::pyshard.errors.PyshardWarning"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def sizes(pytestconfig):
    return pytestconfig.option


@pytest.fixture(scope="session")
def reshard_sizes(sizes):
    return ReshardSizes(
        classes=sizes.classes,
        width=sizes.width,
        old_ranks=sizes.old_ranks,
        new_ranks=sizes.new_ranks,
    )


@pytest.fixture
def compare(pytestconfig, sizes):
    """Times contenders in interleaved rounds, each as a multiple of the one named `over`."""
    comparisons = pytestconfig.stash.setdefault(COMPARISONS, {})

    def run(group, contenders, *, over, device="cpu", rounds=None):
        timings = time_interleaved(contenders, find_device(device), rounds=rounds or sizes.rounds)
        comparisons[group] = results(timings, baseline=over)

    return run


@pytest.fixture
def measure(benchmark, sizes):
    """Times `work` alone, as the contender `who` in `group`: for work too large to interleave."""

    def run(group, who, work, setup=None, rounds=None, warmup=1):
        benchmark.group = group
        benchmark.extra_info["who"] = who
        benchmark.pedantic(work, setup=setup, rounds=rounds or sizes.rounds, warmup_rounds=warmup)

    return run


@pytest.fixture
def report(pytestconfig):
    """Adds a figure that is not a time to the closing table. `x` is the size that it is for."""
    figures = pytestconfig.stash.setdefault(FIGURES, [])
    return lambda group, who, x, value: figures.append(
        {"group": group, "who": who, "x": x, "value": value}
    )


def show_comparisons(terminal, comparisons):
    if comparisons:
        terminal.section("interleaved rounds: medians, ratios and ranges")
    for group, members in comparisons.items():
        terminal.line(group)
        for who, result in members.items():
            median = f"{result.seconds * 1e3:11.3f} ms{result.ratio:8.2f}x"
            spread = f"{min(result.rounds) * 1e3:.3f} to {max(result.rounds) * 1e3:.3f}"
            terminal.line(f"  {who:34}{median}   {spread}")


def pytest_terminal_summary(terminalreporter, config):
    groups = defaultdict(dict)
    for result in config._benchmarksession.benchmarks:
        if result:
            groups[result.group][result.extra_info["who"]] = result.stats.median
    if groups:
        terminalreporter.section("medians, and each as a multiple of pyshard's")
    for group, medians in groups.items():
        terminalreporter.line(group)
        ours = medians.get("pyshard", min(medians.values()))
        for who, seconds in medians.items():
            terminalreporter.line(f"  {who:34}{seconds * 1e3:11.3f} ms{seconds / ours:8.2f}x")
    comparisons = config.stash.get(COMPARISONS, {})
    show_comparisons(terminalreporter, comparisons)
    for group, members in comparisons.items():
        groups[group] = {who: result.seconds for who, result in members.items()}
    figures = sorted(config.stash.get(FIGURES, []), key=lambda figure: figure["group"])
    if figures:
        terminalreporter.section("other figures")
    for group, members in groupby(figures, lambda figure: figure["group"]):
        terminalreporter.line(group)
        for each in members:
            terminalreporter.line(f"  {each['who']:34}{each['x']:14,}{each['value']:12.3f}")
    if path := config.option.figures:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"medians": groups, "figures": figures}, indent=1))

"""Draws what `pytest benchmarks --figures FILE` measured: `python -m benchmarks.plots FILE DIR`."""

import json
import math
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

_LIMITS = ("bare", "cp -r", "copy")
_BARS = {"memory": "in memory", "disk": "on disk", "head": "head step"}


def _colour(who: str) -> str:
    return (
        "#1f6fb4"
        if who.startswith("pyshard")
        else "#a0a0a0"
        if any(w in who for w in _LIMITS)
        else "#e08a2e"
    )


def _panels(titles: list[str], path: Path) -> Iterator[tuple[str, Any]]:
    columns = min(2, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = Figure((10 if columns > 1 else 7, 2.5 * rows), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_title(textwrap.fill(title, 40), fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
        yield title, axes
    figure.savefig(path, dpi=90)


def bars(medians: dict[str, dict[str, float]], path: Path) -> None:
    for title, axes in _panels(list(medians), path):
        names, seconds = zip(*sorted(medians[title].items(), key=lambda x: -x[1]), strict=True)
        drawn = axes.barh(names, seconds, color=[_colour(name) for name in names])
        axes.bar_label(drawn, [f"{value:.3g} s" for value in seconds], padding=3, fontsize=9)
        axes.margins(x=0.2)


def curves(figures: list[dict[str, Any]], path: Path) -> None:
    groups: Any = defaultdict(lambda: defaultdict(list))
    for each in figures:
        groups[each["group"]][each["who"]].append((each["x"], each["value"]))
    for title, axes in _panels(list(groups), path):
        for number, (who, points) in enumerate(groups[title].items()):
            axes.plot(
                *zip(*points, strict=True), marker="osv"[number % 3], color=_colour(who), label=who
            )
        axes.set_xscale("log")
        axes.set_xticks(sorted({x for points in groups[title].values() for x, _ in points}))
        axes.xaxis.set(
            major_formatter=EngFormatter(sep="") if "classes" in title else "{x:,.0f}",
            minor_formatter=NullFormatter(),
        )
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.legend(fontsize=8, frameon=False)


def main(source: Path, folder: Path) -> None:
    results = json.loads(source.read_text())
    folder.mkdir(parents=True, exist_ok=True)
    for name, start in _BARS.items():
        if medians := {k: v for k, v in results["medians"].items() if k.startswith(start)}:
            bars(medians, folder / f"{name}.png")
    if figures := [each for each in results["figures"] if " by " in each["group"]]:
        curves(figures, folder / "scaling.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

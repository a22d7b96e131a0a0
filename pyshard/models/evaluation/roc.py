"""A plot of the ROC curves, and of the scores of genuine and of impostor pairs."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from pyshard.data.scoring.verification import Verification
from pyshard.errors import ArgumentError
from pyshard.extras import import_optional
from pyshard.storage.paths import PathLike, locate
from pyshard.storage.text import write_bytes

_SUFFIXES = (".png", ".svg", ".pdf")
_BINS = 60


def _draw_curves(axes: Any, results: Mapping[str, Verification]) -> None:
    lines = []
    for scores in results.values():
        # A curve begins at the lowest rate that its pairs can show.
        rates = np.geomspace(1 / max(len(scores.impostor), 2), 1, 400)
        lines += axes.semilogx(rates, [scores.tar(far) for far in rates], drawstyle="steps-post")
    legend = axes.legend(lines, ["name"] * len(lines), loc="lower right")
    for text, name in zip(legend.get_texts(), results, strict=True):
        text.set(text=name, parse_math=False)
    axes.set(xlabel="False-accept rate", ylabel="True-accept rate")
    axes.grid(alpha=0.3)


def _draw_scores(axes: Any, name: str, scores: Verification) -> None:
    kinds = {"Two people": scores.impostor, "One person": scores.genuine}
    kinds = {label: cosines for label, cosines in kinds.items() if len(cosines)}
    ends = np.concatenate([cosines[[0, -1]] for cosines in kinds.values()])
    edges = np.linspace(ends.min() - 1e-3, ends.max() + 1e-3, _BINS + 1)
    for label, cosines in kinds.items():
        shares = np.histogram(cosines, edges)[0] / len(cosines)
        axes.stairs(shares, edges, fill=True, alpha=0.5, label=label)
    if len(kinds) == 2:
        axes.axvline(scores.threshold, color="black", linestyle=":", label="Best accuracy")
    axes.set_title(name, parse_math=False)
    axes.set(xlabel="Cosine", ylabel="Share of the pairs of that kind")
    axes.legend()


class RocPlot:
    """A plot file, whose destination is checked before any model is scored."""

    def __init__(self, path: PathLike, *, overwrite: bool) -> None:
        location = locate(path, "--plot")
        self._suffix = location.suffix.lower()
        if self._suffix not in _SUFFIXES:
            raise ArgumentError(f"{location} must end in {', '.join(_SUFFIXES)}.")
        self._figures = import_optional("matplotlib.figure", "A plot")
        self._staging = location.stage_file(overwrite=overwrite)
        self._staging.check()

    def write(self, results: Mapping[str, Verification]) -> None:
        size = 11, max(4.5, 2.5 * len(results))
        figure = self._figures.Figure(figsize=size, layout="constrained")
        grid = figure.add_gridspec(len(results), 2)
        _draw_curves(figure.add_subplot(grid[:, 0]), results)
        for row, (name, scores) in enumerate(results.items()):
            _draw_scores(figure.add_subplot(grid[row, 1]), name, scores)
        data = io.BytesIO()
        figure.savefig(data, format=self._suffix[1:], dpi=150)
        write_bytes(self._staging, data.getvalue())

"""A plot of the true-accept rate against the false-accept rate."""

import io
from collections.abc import Mapping

import numpy as np

from pyshard.data.scores import Scores
from pyshard.errors import ArgumentError
from pyshard.extras import import_optional
from pyshard.storage.paths import PathLike, locate
from pyshard.storage.text import write_bytes

_SUFFIXES = (".png", ".svg", ".pdf")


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

    def write(self, curves: Mapping[str, Scores]) -> None:
        figure = self._figures.Figure(figsize=(6, 4.5), layout="constrained")
        axes = figure.subplots()
        rates = np.logspace(-4, 0, 400)
        lines = []
        for scores in curves.values():
            lines += axes.semilogx(
                rates, [scores.tar(far) for far in rates], drawstyle="steps-post"
            )
        legend = axes.legend(lines, ["name"] * len(lines), loc="lower right")
        for text, name in zip(legend.get_texts(), curves, strict=True):
            text.set(text=name, parse_math=False)
        axes.set(xlabel="False-accept rate", ylabel="True-accept rate", xlim=(rates[0], 1))
        axes.grid(alpha=0.3)
        data = io.BytesIO()
        figure.savefig(data, format=self._suffix[1:], dpi=150)
        write_bytes(self._staging, data.getvalue())

"""Refuses an export that verifies faces worse than its checkpoint does."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from pyshard.errors import ArgumentError, ModelError
from pyshard.models.evaluation import files, modules
from pyshard.models.evaluation.embedder import Pairs, Progress
from pyshard.models.inputs import Fields, ImageInput

_BATCH_SIZE = 32


class Comparison(NamedTuple):
    name: str
    before: float
    after: float

    def __str__(self) -> str:
        return f"Accuracy on {self.name}: {self.before:.2%} in torch, {self.after:.2%} exported."


class Gate:
    """With no `max_drop`, it only measures."""

    def __init__(
        self, paths: Sequence[str], max_drop: float | None, progress: Progress | None
    ) -> None:
        self._sets = [Pairs(path) for path in paths]
        self._max_drop, self._progress = max_drop, progress
        self._before: list[float] = []
        self.comparisons: list[Comparison] = []
        for pairs in self._sets:
            if pairs.is_of_one_kind and max_drop is not None:
                raise ArgumentError(
                    f"All pairs in {pairs.name} are of one kind, so any model would pass on them."
                )

    def measure_source(self, model: nn.Module, input: Fields) -> None:
        embedder = modules.embedder(model, ImageInput(**input), _BATCH_SIZE, torch.device("cpu"))
        self._before = [embedder.score(pairs, self._progress).accuracy for pairs in self._sets]

    def check(self, draft: Path) -> None:
        """For `validate`. The file itself records which input it takes."""
        embedder = files.embedder(draft, _BATCH_SIZE, options={})
        for pairs, before in zip(self._sets, self._before, strict=True):
            found = Comparison(pairs.name, before, embedder.score(pairs, self._progress).accuracy)
            self.comparisons.append(found)
            # Means of fractions, which can differ in their last bits.
            if self._max_drop is not None and round(before - found.after, 9) > self._max_drop:
                raise ModelError(
                    f"{found} It may drop by only {self._max_drop:.2%}, so nothing was written."
                )

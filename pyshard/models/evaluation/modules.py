"""Makes an Embedder of a torch module, and compares its accuracy with an export's."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import nn

from pyshard.errors import ArgumentError, ModelError, model_errors
from pyshard.models import modules
from pyshard.models.evaluation import files
from pyshard.models.evaluation.embedder import Embedder, Pairs, Progress
from pyshard.models.inputs import Fields, ImageInput

_BATCH_SIZE = 32


def own_device(name: str | None) -> torch.device:
    """Return the named device, or by default a GPU if there is one. Each local rank has its own."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ArgumentError(f"{name!r} is not a device on this machine.") from error


def _run(model: nn.Module, device: torch.device, batch: NDArray[Any]) -> NDArray[Any]:
    images = torch.from_numpy(batch).to(device)
    # The model is built in float32, whatever it was trained in.
    output = modules.run_forward(model, (images.float() if images.is_floating_point() else images,))
    if isinstance(output, tuple | list) and output:  # AdaFace's also gives the norms.
        output = output[0]
    if not isinstance(output, torch.Tensor):
        raise ModelError(f"The model must return embeddings, not a {type(output).__name__}.")
    with model_errors(f"The output of {type(model).__name__} cannot be read"):
        return output.detach().float().cpu().numpy()


def embedder(
    model: nn.Module, input: ImageInput, batch_size: int, device: torch.device
) -> Embedder:
    """Move the model to the device, put it in eval mode, and return its Embedder."""
    with model_errors(f"{type(model).__name__} cannot be put on {device} in eval mode"):
        model.to(device)
        model.eval()
    return Embedder(run=partial(_run, model, device), input=input, batch_size=batch_size)


class Comparison(NamedTuple):
    name: str
    before: float
    after: float

    def __str__(self) -> str:
        return f"Accuracy on {self.name}: {self.before:.2%} in torch, {self.after:.2%} exported."


class AccuracyGate:
    """Refuses an export that loses more than `max_drop`. Without one, it only measures."""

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
        in_torch = embedder(model, ImageInput(**input), _BATCH_SIZE, torch.device("cpu"))
        self._before = [in_torch.score(pairs, self._progress).accuracy for pairs in self._sets]

    def check(self, draft: Path) -> None:
        """Score a draft of the export, whose file records which input it takes."""
        exported = files.embedder(draft, _BATCH_SIZE, options={})
        for pairs, before in zip(self._sets, self._before, strict=True):
            found = Comparison(pairs.name, before, exported.score(pairs, self._progress).accuracy)
            self.comparisons.append(found)
            # Means of fractions, which can differ in their last bits.
            if self._max_drop is not None and round(before - found.after, 9) > self._max_drop:
                raise ModelError(
                    f"{found} It may drop by only {self._max_drop:.2%}, so nothing was written."
                )

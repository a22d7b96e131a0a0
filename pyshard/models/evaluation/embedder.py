"""Turns encoded images into embeddings and scores, whatever runs the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data import images
from pyshard.data.pairs import read_pairs
from pyshard.data.scores import Scores, score_pairs
from pyshard.errors import DataError, ModelError
from pyshard.models.inputs import ImageInput
from pyshard.storage.paths import PathLike, shown

# Receives the images done, and the images in all.
Progress = Callable[[int, int], object]


class Pairs:
    def __init__(self, path: PathLike, folder: PathLike | None = None) -> None:
        self.name = shown(path)
        self.images, self.same = read_pairs(path, folder)
        images.pillow()  # Before a model has been loaded in vain.

    @property
    def is_of_one_kind(self) -> bool:
        return bool(self.same.all() or not self.same.any())


@dataclass(frozen=True, kw_only=True)
class Embedder:
    run: Callable[[NDArray[Any]], NDArray[Any]]
    input: ImageInput
    batch_size: int = 64
    # Whether the model takes no smaller batch.
    is_batch_fixed: bool = False

    def score(self, pairs: Pairs, progress: Progress | None = None) -> Scores:
        """Score the pairs, with each embedding added to its mirror image's as insightface does."""
        count, embeddings = len(pairs.images), []
        for start in range(0, count, self.batch_size):
            stop = min(start + self.batch_size, count)
            batch = np.stack([self._decoded(pairs, index) for index in range(start, stop)])
            mirrored = np.flip(batch, self.input.layout.index("w"))
            embeddings.append(self._embed(batch) + self._embed(mirrored))
            if progress:
                progress(stop, count)
        return score_pairs(np.concatenate(embeddings), pairs.same)

    def _decoded(self, pairs: Pairs, index: int) -> NDArray[Any]:
        try:
            image = images.decode(pairs.images[index])
        except ValueError as error:
            raise DataError(f"Image {index} of {pairs.name} {error}.") from None
        return self.input.prepare(image)

    def _embed(self, batch: NDArray[Any]) -> NDArray[np.float64]:
        count = len(batch)
        if self.is_batch_fixed:
            batch = np.resize(batch, (self.batch_size, *batch.shape[1:]))
        output = np.asarray(self.run(np.ascontiguousarray(batch)), np.float64)
        if output.ndim < 2 or len(output) != len(batch):
            raise ModelError(
                f"The model gives shape {output.shape} for {len(batch)} images, and not an "
                "embedding for each."
            )
        return output[:count].reshape(count, -1)

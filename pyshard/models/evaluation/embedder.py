"""From encoded images to embeddings, whatever runs the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data import images
from pyshard.data.pairs import read_pairs
from pyshard.data.scores import Scores, score_pairs
from pyshard.errors import ArgumentError, DataError, ModelError
from pyshard.storage.paths import PathLike, shown

Floats = NDArray[np.float32]
# Receives the images done, and the images in all.
Progress = Callable[[int, int], object]

USUAL_SIZE = (3, 112, 112)
USUAL_MEAN = USUAL_SCALE = (127.5,)


class Pairs:
    def __init__(self, path: PathLike) -> None:
        self.name = shown(path)
        self.images, self.same = read_pairs(path)
        images.pillow()  # Before a model has been loaded in vain.

    @property
    def is_of_one_kind(self) -> bool:
        return bool(self.same.all() or not self.same.any())


@dataclass(frozen=True, kw_only=True)
class Input:
    """What a model takes: (pixels - mean) / scale, channels first."""

    size: Sequence[int] = USUAL_SIZE
    mean: Sequence[float] = USUAL_MEAN
    scale: Sequence[float] = USUAL_SCALE
    is_bgr: bool = False

    def __post_init__(self) -> None:
        if len(self.size) != 3 or self.size[0] not in (1, 3):
            raise ArgumentError(
                f"The model must take images of 1 or 3 channels, a height and a width, not "
                f"{list(self.size)}."
            )
        for name, values in (("mean", self.mean), ("scale", self.scale)):
            if len(values) not in (1, self.size[0]) or not np.isfinite(values).all():
                raise ArgumentError(f"{name} must be one finite number, or one for each channel.")
        if not all(self.scale):
            raise ArgumentError("scale cannot be 0, since the input is divided by it.")

    def of(self, image: Any) -> Floats:
        channels, height, width = self.size
        if image.size != (width, height):
            image = image.resize((width, height), images.pillow().BILINEAR)
        pixels = np.atleast_3d(np.asarray(image if channels == 3 else image.convert("L")))
        if self.is_bgr:
            pixels = pixels[..., ::-1]
        scaled: Floats = ((pixels - self.mean) / self.scale).astype(np.float32)
        return scaled.transpose(2, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Embedder:
    run: Callable[[Floats], NDArray[Any]]
    input: Input
    batch_size: int = 64
    # Whether the model takes no smaller batch.
    is_batch_fixed: bool = False

    def score(self, pairs: Pairs, progress: Progress | None = None) -> Scores:
        """As insightface does, each image's embedding is added to its mirror image's."""
        count, embeddings = len(pairs.images), []
        for start in range(0, count, self.batch_size):
            stop = min(start + self.batch_size, count)
            batch = np.stack([self._decoded(pairs, index) for index in range(start, stop)])
            embeddings.append(self._embed(batch) + self._embed(batch[..., ::-1]))
            if progress:
                progress(stop, count)
        return score_pairs(np.concatenate(embeddings), pairs.same)

    def _decoded(self, pairs: Pairs, index: int) -> Floats:
        try:
            image = images.decode(pairs.images[index])
        except ValueError as error:
            raise DataError(f"Image {index} of {pairs.name} {error}.") from None
        return self.input.of(image)

    def _embed(self, batch: Floats) -> NDArray[np.float64]:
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

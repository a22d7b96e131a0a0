"""Turns encoded images into embeddings and scores, whatever runs the model."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pyshard.data import images
from pyshard.data.pairs import read_pairs
from pyshard.data.scoring.pairs import Scores, score_pairs
from pyshard.errors import DataError, ModelError
from pyshard.models.inputs import ImageInput
from pyshard.storage.paths import PathLike, shown

# Receives the images done, and the images in all.
Progress = Callable[[int, int], object]
Item = TypeVar("Item")

# Threads that decode the next batches while the model runs.
_DECODERS = min(8, os.cpu_count() or 1)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class Pairs:
    def __init__(self, path: PathLike, folder: PathLike | None = None) -> None:
        self.name = shown(path)
        self.images, self.same = read_pairs(path, folder)
        images.pillow()  # Before a model has been loaded in vain.

    @property
    def is_of_one_kind(self) -> bool:
        return bool(self.same.all() or not self.same.any())

    def picture(self, index: int) -> Any:
        try:
            return images.decode(self.images[index])
        except ValueError as error:
            raise DataError(f"Image {index} of {self.name} {error}.") from None


@dataclass(frozen=True, kw_only=True)
class Embedder:
    run: Callable[[NDArray[Any]], NDArray[Any]]
    input: ImageInput
    batch_size: int = 64
    # Whether the model takes no smaller batch.
    is_batch_fixed: bool = False

    def stream(
        self, batches: Iterable[Sequence[Item]], decode: Callable[[Item], Any]
    ) -> Generator[NDArray[np.float32], None, None]:
        """Yield each batch's embeddings, each added to its mirror image's as insightface does.

        `decode` turns an item into a Pillow image, on another thread.
        """
        with ThreadPoolExecutor(_DECODERS) as pool:
            submitted = (pool.submit(self._prepared, decode, items) for items in batches)
            ahead = deque(islice(submitted, _DECODERS))
            while ahead:
                batch, mirrored = ahead.popleft().result()
                ahead.extend(islice(submitted, 1))
                yield self._embed(batch) + self._embed(mirrored)

    def embed(
        self, count: int, decode: Callable[[int], Any], progress: Progress | None = None
    ) -> NDArray[np.float32]:
        """Return the embeddings of the images 0 to `count` - 1."""
        embeddings, done = np.empty((0, 0), np.float32), 0
        with closing(self.stream(batched(range(count), self.batch_size), decode)) as parts:
            for part in parts:
                if done == 0:
                    embeddings = np.empty((count, part.shape[1]), np.float32)
                embeddings[done : done + len(part)] = part
                done += len(part)
                if progress:
                    progress(done, count)
        return embeddings

    def score(self, pairs: Pairs, progress: Progress | None = None) -> Scores:
        return score_pairs(self.embed(len(pairs.images), pairs.picture, progress), pairs.same)

    def _prepared(
        self, decode: Callable[[Item], Any], items: Sequence[Item]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        batch = np.empty((len(items), *self.input.shape), self.input.dtype)
        for row, item in enumerate(items):
            batch[row] = self.input.prepare(decode(item))
        return batch, np.flip(batch, self.input.layout.index("w")).copy()

    def _embed(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        count = len(batch)
        if self.is_batch_fixed:
            batch = np.resize(batch, (self.batch_size, *batch.shape[1:]))
        output = np.asarray(self.run(batch), np.float32)
        if output.ndim < 2 or len(output) != len(batch):
            raise ModelError(
                f"The model gives shape {output.shape} for {len(batch)} images, and not an "
                "embedding for each."
            )
        if not np.isfinite(output).all():
            raise ModelError("The model gives NaN or infinity. Check its weights and its input.")
        return output[:count].reshape(count, -1)

"""Loads batches as bytes. The workers only decode: all else happens on the device."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pyshard import ElasticBatchSampler, PyshardError
from pyshard.data import RecordDataset
from pyshard.trainer.ranks import Ranks
from pyshard.trainer.recipe import Recipe

_SAMPLED_RECORDS = 256


class Batch(NamedTuple):
    # [images, height, width, 3], in RGB.
    pixels: Tensor
    labels: Tensor
    # What is wrong with each record that could not be used, by its index.
    bad_records: dict[int, str]


def fingerprint(records: RecordDataset) -> str:
    """Describe a set by its size, and by a checksum of evenly spaced images and their labels."""
    checksum = 0
    for index in range(0, len(records), 1 + len(records) // _SAMPLED_RECORDS):
        with suppress(ValueError):  # A bad record is reported when its turn comes.
            _, label = records.pixels(index)
            checksum = zlib.crc32(b"%d" % label + records.encoded(index), checksum)
    return f"{len(records):,} images in {records.num_classes:,} classes, checksum {checksum:08x}"


def fitted(pixels: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Stretch an image to the model's size, as `ImageInput.prepare` does."""
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


class Batches(Dataset[Batch]):
    """Maps a list of indices to a batch. A bad record gives its place to the next sound one."""

    def __init__(self, records: RecordDataset, recipe: Recipe) -> None:
        self._records, self._attempts = records, recipe.max_bad_records + 1
        _, self._height, self._width = recipe.input_size

    def __getitem__(self, indices: Sequence[int]) -> Batch:
        pixels = np.zeros((len(indices), self._height, self._width, 3), np.uint8)
        labels, bad_records = np.zeros(len(indices), np.int64), {}
        for row, first in enumerate(indices):
            for index in range(first, first + self._attempts):
                index %= len(self._records)
                try:
                    image, labels[row] = self._records.pixels(index)
                except PyshardError as error:
                    if not isinstance(error, ValueError):  # The machine is at fault.
                        raise
                    bad_records[index] = str(error)
                else:
                    pixels[row] = fitted(image, self._height, self._width)
                    break
        return Batch(torch.from_numpy(pixels), torch.from_numpy(labels), bad_records)


def _as_it_is(batch: Batch) -> Batch:
    return batch


def endless_batches(
    records: RecordDataset, sampler: ElasticBatchSampler, recipe: Recipe, ranks: Ranks
) -> Iterator[Batch]:
    """Yield this rank's part of each step's images, from the sampler's position on."""
    loader = DataLoader(
        Batches(records, recipe),
        sampler=sampler,
        batch_size=None,
        collate_fn=_as_it_is,  # type: ignore[arg-type]
        num_workers=recipe.workers,
        persistent_workers=recipe.workers > 0,
        pin_memory=ranks.device.type == "cuda",
        # Or each epoch would draw from the global stream, at other steps after a resume.
        generator=torch.Generator(),
    )
    while True:
        yield from loader

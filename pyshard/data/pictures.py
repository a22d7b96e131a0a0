"""Decodes the images of folders, lists and RecordIO sets for a model, in the order of `pack`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyshard.data import images
from pyshard.data.alignment import Landmarks, align
from pyshard.data.mappings import read_record_indices
from pyshard.data.sources import ImageSource, each_image, join_classes, open_source
from pyshard.errors import DataError
from pyshard.storage.store import Location


class Entry(NamedTuple):
    # Among all the sources' images, as `--skip` counts.
    number: int
    source: ImageSource
    key: str


class Pictures:
    """The images that are neither skipped nor without a face. Iterating reads none of them."""

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        skip: Location | None = None,
        landmarks: Location | None = None,
        needs_people: bool = True,
    ) -> None:
        images.pillow()  # Before a model has been loaded in vain.
        self._sources = [open_source(path, needs_people=needs_people) for path in paths]
        self.names, labels, _ = join_classes(self._sources)
        self.left_out = sum((source.passed_over for source in self._sources), Counter[str]())
        self._is_kept = np.ones(len(labels), bool)
        if skip is not None:
            self._leave_out("skipped", read_record_indices(skip, labels))
        self._landmarks = None if landmarks is None else Landmarks(landmarks)
        if self._landmarks is not None:
            faceless = [each.number for each in self if self._landmarks.of(each.key) is None]
            self._leave_out("without a face", faceless)
        # Each kept image's class, or a negative number.
        self.labels = labels[self._is_kept]
        if not len(self.labels):
            raise DataError("Every image is skipped, or has no face.")

    def _leave_out(self, reason: str, numbers: Any) -> None:
        self._is_kept[numbers] = False
        self.left_out += Counter({reason: len(np.unique(numbers))})

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Entry]:
        for number, (source, key) in enumerate(each_image(self._sources)):
            if self._is_kept.item(number):
                yield Entry(number, source, key)

    def decode(self, entry: Entry) -> Any:
        """Return the Pillow image that training on these sources would see."""
        number, source, key = entry
        try:
            data = source.read(key)
            if self._landmarks is not None and (points := self._landmarks.of(key)) is not None:
                return align(images.decode_upright(data), points)
            return images.decode(data) if source.is_packed else images.decode_upright(data)
        except DataError as error:
            problem = str(error)
        except ValueError as error:
            problem = f"The image {error}."
        raise DataError(f"{source.describe(key)} (index {number}): {problem}")

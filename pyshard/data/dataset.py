"""`RecordDataset`: one or several training sets in `train.rec`."""

import operator
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data import images
from pyshard.data.record_set import RecordSet
from pyshard.data.shared import SharedNumbers, share
from pyshard.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, listed
from pyshard.storage.paths import PathLike, as_path


class RecordDataset:
    """The images of RecordIO files, in ascending order of their keys, for a DataLoader.

    `dataset[i]` is an RGB Pillow image, or what `transform` makes of that, and its class.

    Args:
        path: A `.rec` file, or the folder that has it. With an `.idx` beside it, opening reads
            little else. Without one, it takes a pass over the file. Several sets in a list follow
            each other, and each set's classes come after those of the set before.
    """

    def __init__(
        self, path: PathLike | Sequence[PathLike], transform: Callable[[Any], Any] | None = None
    ) -> None:
        if transform is not None and not callable(transform):
            raise ArgumentTypeError(f"transform must be a function, got {transform!r:.100}.")
        self.transform = transform
        paths = path if isinstance(path, list | tuple) else [path]
        if not paths:
            raise ArgumentError("path must name at least one set.")
        self._sets = [RecordSet(as_path(each, "path", is_read=True)) for each in paths]
        files = [each.path.resolve() for each in self._sets]
        if repeated := [file for file in files if files.count(file) > 1]:
            raise ArgumentError(
                f"{repeated[0]} is named twice, so each person would be two classes."
            )
        self._starts = [0, *accumulate(map(len, self._sets))]
        self._first_classes = [0, *accumulate(each.num_classes for each in self._sets[:-1])]
        self._labels: SharedNumbers | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, i: int) -> tuple[Any, int]:
        image, label = self._decoded(i, images.decode)
        return image if self.transform is None else self.transform(image), label

    def pixels(self, i: int) -> tuple[NDArray[np.uint8], int]:
        """Return image `i` as `decode_image` does, and its class. `transform` is not applied."""
        return self._decoded(i, images.pixels)

    def encoded(self, i: int) -> bytes:
        """Return image `i` as it is stored, for a decoder of your own."""
        number, own = self._locate(i)
        return self._sets[number].sample(own)[1]

    @property
    def labels(self) -> NDArray[np.int64]:
        """Each image's class, read-only. The first use reads the start of every record."""
        if len(self._sets) == 1:
            return self._sets[0].labels
        if self._labels is None:
            pairs = zip(self._sets, self._first_classes, strict=True)
            parts = [each.labels + first * (each.labels >= 0) for each, first in pairs]
            self._labels = share(np.concatenate(parts))
        return self._labels.array

    @property
    def num_classes(self) -> int:
        """The count in each set's `property` file, or else its highest label plus one, in all."""
        return self._first_classes[-1] + self._sets[-1].num_classes

    def __repr__(self) -> str:
        paths = listed(repr(str(each.path)) for each in self._sets)
        return f"<RecordDataset {paths}, {len(self):,} images>"

    def _locate(self, i: int) -> tuple[int, int]:
        """Return the set that has an image, and the image's position in that set."""
        try:
            position, count = operator.index(i), self._starts[-1]
        except TypeError:
            raise ArgumentTypeError(f"An image is chosen by an integer, got {i!r:.100}.") from None
        if not -count <= position < count:
            raise OutOfRangeError(f"There is no image {i} among {count:,}.")
        number = bisect_right(self._starts, position % count) - 1
        return number, position % count - self._starts[number]

    def _decoded(self, i: int, decode: Callable[[bytes], Any]) -> tuple[Any, int]:
        number, own = self._locate(i)
        records = self._sets[number]
        label, payload = records.sample(own)
        try:
            image = decode(payload)
        except ValueError as error:
            raise records.error(own, str(error)) from None
        # A negative label means "ignore", in any set.
        own_class = records.class_of(own, label)
        return image, own_class + self._first_classes[number] * (own_class >= 0)

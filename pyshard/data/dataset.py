"""`RecordDataset`, a training set in `train.rec`."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data import images, index
from pyshard.data.recordio import BadRecordError, RecordFile
from pyshard.data.shared import SharedNumbers, share
from pyshard.errors import ArgumentTypeError, DataError, OutOfRangeError, listed, storage_errors
from pyshard.storage.paths import PathLike, as_path
from pyshard.storage.text import decode

_USUAL_NAME = "train.rec"
_PROPERTY = "property"
# float32 has every whole number up to this one, and then only some.
_MAX_CLASSES = 2**24
_LIMIT = (
    f"the limit is {_MAX_CLASSES:,} classes, beyond which RecordIO's float32 labels give "
    "different people one label. Pack the people in several sets, each with labels from 0"
)


def _record_path(path: Path) -> Path:
    if not path.is_dir():
        return path.with_suffix(".rec") if path.suffix == ".idx" else path
    if (path / _USUAL_NAME).exists():
        return path / _USUAL_NAME
    # macOS leaves "._name" beside each file that it copies to a foreign disk.
    found = sorted(each for each in path.glob("*.rec") if not each.name.startswith("._"))
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(
            f"{path} has no {_USUAL_NAME}. Name one of {listed(p.name for p in found)}."
        )
    raise DataError(f"{path} has no .rec file.")


def _stated_classes(path: Path) -> int | None:
    """Read the class count from a `property` file of `classes,height,width`, if it exists."""
    if not path.is_file():
        return None
    with storage_errors("read", path):
        data = path.read_bytes()
    try:
        numbers = [int(each) for each in decode(data).strip().splitlines()[0].split(",")]
    except (ValueError, IndexError):
        numbers = []
    if len(numbers) not in (1, 3) or numbers[0] < 1:
        raise DataError(
            f"{path} must begin with the classes, the height and the width, as in 93431,112,112. "
            "Without it, the classes are counted from the labels."
        )
    if numbers[0] > _MAX_CLASSES:
        raise DataError(f"{path} says that there are {numbers[0]:,} classes, but {_LIMIT}.")
    return numbers[0]


class RecordDataset:
    """The images of a RecordIO file, in ascending order of their keys, for a DataLoader.

    `dataset[i]` is an RGB Pillow image, or what `transform` makes of that, and its class.

    Args:
        path: A `.rec` file, or the folder that has it. With an `.idx` beside it, opening reads
            little else. Without one, it takes a pass over the file.
    """

    def __init__(self, path: PathLike, transform: Callable[[Any], Any] | None = None) -> None:
        if transform is not None and not callable(transform):
            raise ArgumentTypeError(f"transform must be a function, got {transform!r:.100}.")
        self.transform = transform
        self._file = file = RecordFile(_record_path(as_path(path, "path", is_read=True)).absolute())
        index_path = file.path.with_suffix(".idx")
        found = index.read(file, index_path) if index_path.exists() else index.scan(file)
        if not len(found.offsets):
            raise DataError(f"{file.path} holds no images.")
        self._offsets = share(found.offsets)
        self._keys = found.keys if isinstance(found.keys, range) else share(found.keys)
        self._labels: SharedNumbers | None = None
        self._stated_classes = _stated_classes(file.path.with_name(_PROPERTY))
        # A file that was cut between two records has lost its header, which is written last.
        is_doubtful = not found.is_confirmed and file.path.name == _USUAL_NAME
        if is_doubtful and self._stated_classes and self.labels.max() + 1 < self._stated_classes:
            raise DataError(
                f"{file.path} has labels up to {self.labels.max()}, but {_PROPERTY} says that "
                f"there are {self._stated_classes} classes. Copy the file again if it was cut "
                f"short. If it is whole, put its index beside it, or correct {_PROPERTY}."
            )

    def __len__(self) -> int:
        return len(self._offsets.array)

    def __getitem__(self, i: int) -> tuple[Any, int]:
        label, payload = self._sample(i)
        try:
            image = images.decode(payload)
        except ValueError as error:
            raise self._error(i, str(error)) from None
        return image if self.transform is None else self.transform(image), self._class(i, label)

    def encoded(self, i: int) -> bytes:
        """Return image `i` as it is stored, for a decoder of your own."""
        return self._sample(i)[1]

    @property
    def labels(self) -> NDArray[np.int64]:
        """Each image's class, read-only. The first use reads the start of every record."""
        if self._labels is None:
            offsets = self._offsets.array
            labels = np.empty(len(offsets), np.int64)
            for i in map(int, np.argsort(offsets, kind="stable")):
                try:
                    labels[i] = self._class(i, self._file.label(offsets.item(i)))
                except BadRecordError as error:
                    raise index.damage(self._file, self._key(i), offsets.item(i), error) from None
            self._labels = share(labels)
        return self._labels.array

    @property
    def num_classes(self) -> int:
        """The count in the set's `property` file, or else the highest label plus one."""
        return self._stated_classes or int(self.labels.max()) + 1

    def __repr__(self) -> str:
        return f"<RecordDataset {str(self._file.path)!r}, {len(self):,} images>"

    def _sample(self, i: int) -> tuple[float, bytes]:
        try:
            offset = self._offsets.array.item(operator.index(i))
            return self._file.sample(offset)
        except (IndexError, OverflowError):
            raise OutOfRangeError(f"There is no image {i} among {len(self):,}.") from None
        except TypeError:
            raise ArgumentTypeError(f"An image is chosen by an integer, got {i!r:.100}.") from None
        except BadRecordError as error:
            raise index.damage(self._file, self._key(i), offset, error) from None

    def _class(self, i: int, label: float) -> int:
        if not label.is_integer() or label <= -_MAX_CLASSES:
            raise self._error(i, f"has the label {label:g}, which is no class")
        if self._stated_classes is not None and label >= self._stated_classes:
            raise self._error(
                i,
                f"has the label {label:.0f}, but {_PROPERTY} says that there are "
                f"{self._stated_classes} classes. Correct that file, or move it away",
            )
        if label >= _MAX_CLASSES:
            raise self._error(i, f"has the label {label:,.0f}, but {_LIMIT}")
        return int(label)

    def _key(self, i: int) -> int:
        return self._keys[i] if isinstance(self._keys, range) else self._keys.array.item(i)

    def _error(self, i: int, problem: str) -> DataError:
        return DataError(f"{self._file.path}: record {self._key(i)} {problem}.")

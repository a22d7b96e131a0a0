"""One training set: a `.rec` file, with its index and its `property` file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyshard.data import index
from pyshard.data.recordio import BadRecordError, RecordFile
from pyshard.data.shared import SharedNumbers, share
from pyshard.errors import DataError, listed, storage_errors
from pyshard.storage.text import decode

USUAL_NAME = "train.rec"
PROPERTY = "property"
# float32 has every whole number up to this one, and then only some.
MAX_CLASSES = 2**24
_LIMIT = (
    f"the limit is {MAX_CLASSES:,} classes, beyond which RecordIO's float32 labels give "
    "different people one label. Pack the people in several sets, each with labels from 0"
)


def _record_path(path: Path) -> Path:
    if not path.is_dir():
        return path.with_suffix(".rec") if path.suffix == ".idx" else path
    if (path / USUAL_NAME).exists():
        return path / USUAL_NAME
    # macOS leaves "._name" beside each file that it copies to a foreign disk.
    found = sorted(each for each in path.glob("*.rec") if not each.name.startswith("._"))
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(f"{path} has no {USUAL_NAME}. Name one of {listed(p.name for p in found)}.")
    raise DataError(f"{path} has no .rec file. `pyshard pack` makes one from folders of images.")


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
    if numbers[0] > MAX_CLASSES:
        raise DataError(f"{path} says that there are {numbers[0]:,} classes, but {_LIMIT}.")
    return numbers[0]


class RecordSet:
    """A set's encoded images and labels, by their position in ascending order of the keys."""

    def __init__(self, path: Path) -> None:
        self._file = file = RecordFile(_record_path(path).absolute())
        self.path = file.path
        index_path = file.path.with_suffix(".idx")
        found = index.read(file, index_path) if index_path.exists() else index.scan(file)
        if not len(found.offsets):
            raise DataError(f"{file.path} holds no images.")
        self._offsets = share(found.offsets)
        self._keys = found.keys if isinstance(found.keys, range) else share(found.keys)
        self._labels: SharedNumbers | None = None
        self._stated_classes = _stated_classes(file.path.with_name(PROPERTY))
        # A file that was cut between two records has lost its header, which is written last.
        is_doubtful = not found.is_confirmed and file.path.name == USUAL_NAME
        if is_doubtful and self._stated_classes and self.labels.max() + 1 < self._stated_classes:
            raise DataError(
                f"{file.path} has labels up to {self.labels.max()}, but {PROPERTY} says that "
                f"there are {self._stated_classes} classes. Copy the file again if it was cut "
                f"short. If it is whole, put its index beside it, or correct {PROPERTY}."
            )

    def __len__(self) -> int:
        return len(self._offsets.array)

    @property
    def labels(self) -> NDArray[np.int64]:
        """Each image's class, read-only. The first use reads the start of every record."""
        if self._labels is None:
            offsets = self._offsets.array
            labels = np.empty(len(offsets), np.int64)
            for i in map(int, np.argsort(offsets, kind="stable")):
                try:
                    labels[i] = self.class_of(i, self._file.label(offsets.item(i)))
                except BadRecordError as error:
                    raise index.damage(self._file, self.key(i), offsets.item(i), error) from None
            self._labels = share(labels)
        return self._labels.array

    @property
    def num_classes(self) -> int:
        """The count in the set's `property` file, or else the highest label plus one."""
        return self._stated_classes or int(self.labels.max()) + 1

    def sample(self, i: int) -> tuple[float, bytes]:
        """Return a record's label as it is stored, and its image."""
        offset = self._offsets.array.item(i)
        try:
            return self._file.sample(offset)
        except BadRecordError as error:
            raise index.damage(self._file, self.key(i), offset, error) from None

    def class_of(self, i: int, label: float) -> int:
        if not label.is_integer() or label <= -MAX_CLASSES:
            raise self.error(i, f"has the label {label:g}, which is no class")
        if self._stated_classes is not None and label >= self._stated_classes:
            raise self.error(
                i,
                f"has the label {label:.0f}, but {PROPERTY} says that there are "
                f"{self._stated_classes} classes. Correct that file, or move it away",
            )
        if label >= MAX_CLASSES:
            raise self.error(i, f"has the label {label:,.0f}, but {_LIMIT}")
        return int(label)

    def key(self, i: int) -> int:
        return self._keys[i] if isinstance(self._keys, range) else self._keys.array.item(i)

    def error(self, i: int, problem: str) -> DataError:
        return DataError(f"{self._file.path}: record {self.key(i)} {problem}.")

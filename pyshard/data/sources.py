"""Lists the labelled images of a folder of people, a list file or a RecordIO set."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyshard.data.lists import Rows, read_rows, unquoted
from pyshard.data.names import NAMES_FILE, read_names
from pyshard.data.record_set import RecordSet
from pyshard.errors import ArgumentError, DataError, storage_errors
from pyshard.storage.paths import locate

# The label of an image that is of nobody, or is not for training.
NO_CLASS = -1

_IMAGES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".pgm", ".ppm", ".pnm")
# Passing over these would lose photographs.
_OTHER_IMAGES = (".heic", ".heif", ".avif", ".tif", ".tiff", ".gif", ".jp2", ".jxl", ".dng")
_WHOLE_NUMBER = re.compile(r"-?[0-9]+(?:\.0+)?")


@dataclass(frozen=True, kw_only=True)
class ImageSource:
    """Labelled images, in a fixed order. Their bytes are read only when asked for."""

    path: Path
    # Each class's name, and each image's class.
    names: list[str]
    labels: NDArray[np.int64]
    # Yields each image's name within the source: a relative path, or a record's position.
    keys: Callable[[], Iterator[str]]
    # From a key to the image's bytes, and to the words that name it in an error.
    read: Callable[[str], bytes]
    describe: Callable[[str], str]
    # Whether training reads these bytes as they are, and so does not turn a picture upright.
    is_packed: bool = False
    # How many files were no images, for each reason.
    passed_over: Counter[str] = field(default_factory=Counter)


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise DataError(f"It cannot be read: {error.strerror}.") from None


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with storage_errors("list", folder), os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str], passed_over: Counter[str]) -> bool:
    name = entry.name.lower()
    # macOS leaves "._name" beside each file that it copies to a foreign disk.
    if name.startswith(".") or not name.endswith(_IMAGES + _OTHER_IMAGES):
        passed_over["not images"] += 1
        return False
    if name.endswith(_OTHER_IMAGES):
        raise DataError(f"{entry.path} is in a format that cannot be packed. Save it as a JPEG.")
    with storage_errors("read", entry.path):
        is_empty = entry.stat().st_size == 0
    passed_over["empty"] += is_empty
    return not is_empty


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    """Whether a folder is a system's own. Synology keeps thumbnails in @eaDir."""
    return entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir")


def _images_below(folder: str, prefix: str, passed_over: Counter[str]) -> Iterator[str]:
    for entry in _entries(folder):
        if entry.is_dir():
            if entry.is_symlink() and Path(folder).resolve().is_relative_to(Path(entry).resolve()):
                raise DataError(f"{entry.path} links to a folder that it is in. Remove the link.")
            if not _is_hidden(entry):
                yield from _images_below(entry.path, f"{prefix}{entry.name}/", passed_over)
        elif _is_image(entry, passed_over):
            yield prefix + entry.name


def _in_order(names: set[str]) -> list[str]:
    """Sort names, as numbers if they all are, so that the labels 0 to n - 1 stay as they are."""
    if all(name.isascii() and name.isdigit() for name in names):
        return sorted(names, key=lambda name: (len(name.lstrip("0")), name.lstrip("0"), name))
    return sorted(names)


def _folder_of_people(path: Path, needs_people: bool) -> ImageSource:
    passed_over: Counter[str] = Counter()
    # One string for each person takes a fifth of the memory of a string for each image.
    files: dict[str, str] = {}
    loose: list[str] = []
    for entry in _entries(str(path)):
        if not entry.is_dir():
            if not _is_image(entry, passed_over):
                continue
            if needs_people:
                raise DataError(
                    f"{entry.path} is in no person's folder. Move it, or name the folder that "
                    "holds a folder for each person."
                )
            loose.append(entry.name)
        elif not _is_hidden(entry) and (
            own := "\0".join(_images_below(entry.path, "", passed_over))
        ):
            files[entry.name] = own
    names = _in_order(set(files))
    counts = [files[name].count("\0") + 1 for name in names]
    return ImageSource(
        path=path,
        names=names,
        labels=np.repeat([*range(len(names)), NO_CLASS], [*counts, len(loose)]),
        keys=lambda: chain((f"{x}/{file}" for x in names for file in files[x].split("\0")), loose),
        read=lambda key, root=str(path): _read_file(f"{root}/{key}"),  # type: ignore[misc]
        describe=lambda key: str(path / key),
        passed_over=+passed_over,
    )


def _names_an_image(text: str) -> bool:
    return unquoted(text).lower().endswith(_IMAGES + _OTHER_IMAGES)


def _files_and_people(rows: Rows) -> tuple[list[str], list[str]]:
    columns = list(rows.columns().values())
    if not columns and not _names_an_image(rows.whole()[0]):
        halves = [text.rsplit(None, 1) for text in rows.whole()]
        columns = [[unquoted(each[0]) for each in halves], [each[-1] for each in halves]]
    if not columns:
        files = list(map(unquoted, rows.whole()))
        return files, [file.replace("\\", "/").rpartition("/")[0] for file in files]
    if len(columns) == 3 and columns[0] == list(map(str, range(len(rows)))):
        del columns[0]  # pandas and MXNet number the rows.
    place = next((n for n, column in enumerate(columns) if _names_an_image(column[0])), None)
    if place is not None and len(columns) == 2:
        return columns[place], columns[1 - place]
    if place in (1, 2) and rows.path.suffix == ".lst":
        # MXNet's rows are a number, the label and the file. insightface's have the file before it.
        return columns[place], columns[3 - place]
    raise rows.error(0, "must be an image's path and its person, or a path in a person's folder.")


def _list_of_files(path: Path, needs_people: bool) -> ImageSource:
    rows = read_rows(locate(path, "A source"))
    # A header names no image.
    if len(rows) > 1 and not any(suffix in rows.texts[0].lower() for suffix in _IMAGES):
        rows = rows.below_header()
    files, people = _files_and_people(rows) if rows else ([], [])
    for row, (file, person) in enumerate(zip(files, people, strict=True)):
        if not (_names_an_image(file) and (person or not needs_people) and person != file):
            raise rows.error(row, "needs the path of an image, and its person.")
    files = [file.replace("\\", "/") for file in files]
    rows.positions(files)
    people = [" ".join(person.split()) for person in people]
    if all(map(_WHOLE_NUMBER.fullmatch, people)):  # 3.0 is 3, and -1 is nobody.
        people = [person.partition(".")[0] for person in people]
        names = _in_order({person for person in people if not person.startswith("-")})
    else:
        names = _in_order(set(people) - {""})
    classes = {name: number for number, name in enumerate(names)}

    def read(key: str) -> bytes:
        # Lists are read in composed form, and macOS spells a file's accents with separate marks.
        file = path.parent / key
        if not key.isascii() and not file.exists():
            file = path.parent / unicodedata.normalize("NFD", key)
        return _read_file(str(file))

    return ImageSource(
        path=path,
        names=names,
        labels=np.array([classes.get(person, NO_CLASS) for person in people], np.int64),
        keys=lambda: iter(files),
        read=read,
        describe=lambda key: str(path.parent / key),
    )


def _one_image(path: Path) -> ImageSource:
    return ImageSource(
        path=path,
        names=[],
        labels=np.array([NO_CLASS]),
        keys=lambda: iter([path.name]),
        read=lambda _: _read_file(str(path)),
        describe=lambda _: str(path),
    )


def _record_set(path: Path) -> ImageSource:
    records = RecordSet(path)
    names = list(map(str, range(records.num_classes)))
    if (listed := records.path.with_name(NAMES_FILE)).exists():
        names = read_names(locate(listed, NAMES_FILE), records.num_classes)
    return ImageSource(
        path=path,
        names=names,
        labels=records.labels,
        keys=lambda: map(str, range(len(records))),
        read=lambda key: records.sample(int(key))[1],
        describe=lambda key: f"{records.path}, record {records.key(int(key))}",
        is_packed=True,
    )


def open_source(path: Path, *, needs_people: bool = True) -> ImageSource:
    """List a source's images. Without `needs_people`, an image may be in no person's folder."""
    if path.suffix in (".rec", ".idx") or (path.is_dir() and any(path.glob("[!.]*.rec"))):
        source = _record_set(path)
    elif path.is_dir():
        source = _folder_of_people(path, needs_people)
    elif _names_an_image(path.name):
        if needs_people:
            raise ArgumentError(
                f"{path} is one image. Name a folder that has a folder for each person."
            )
        source = _one_image(path)
    elif path.suffix == ".bin":
        raise ArgumentError(f"{path} is a verification file, which only `evaluate` takes.")
    else:
        source = _list_of_files(path, needs_people)
    if len(source.labels) == 0:
        raise DataError(f"{path} has no images. It needs a folder of images for each person.")
    return source


def join_classes(sources: list[ImageSource]) -> tuple[list[str], NDArray[np.int64], int]:
    """Return all the sources' names and labels, and how many names were made distinct."""
    names: list[str] = []
    labels, repeated = [], 0
    for number, source in enumerate(sources, 1):
        earlier = set(names)
        labels.append(np.where(source.labels < 0, NO_CLASS, source.labels + len(names)))
        repeated += len(earlier.intersection(source.names))
        names += [f"{number}/{name}" if name in earlier else name for name in source.names]
    return names, np.concatenate(labels), repeated


def each_image(sources: list[ImageSource]) -> Iterator[tuple[ImageSource, str]]:
    """Yield every image's source and key, in order."""
    return chain.from_iterable(zip(repeat(source), source.keys()) for source in sources)

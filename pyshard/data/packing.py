"""Packs sources of labelled images as one training set, and some people as verification pairs."""

import hashlib
import math
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyshard.data import images
from pyshard.data.alignment import Landmarks, align
from pyshard.data.joins import joining_mapping, read_groups
from pyshard.data.lists import read_rows
from pyshard.data.mappings import read_mapping, read_record_indices
from pyshard.data.names import NAMES_FILE, names_as_text
from pyshard.data.record_set import MAX_CLASSES
from pyshard.data.sources import NO_CLASS, ImageSource, each_image, join_classes, open_source
from pyshard.data.writer import RecordWriter
from pyshard.errors import ArgumentError, DataError
from pyshard.storage.store import Location

Numbers = NDArray[np.int64]

PAIRS_FILE = "pairs.bin"
# Of each kind, as in LFW.
_MAX_PAIRS = 3000
_MAX_NAMED = 20


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    held_out: int = 0
    label_map: Location | None = None
    join: Location | None = None
    skip: Location | None = None
    landmarks: Location | None = None
    decodes: bool = False


@dataclass(frozen=True, kw_only=True)
class PackReport:
    images: int
    classes: int
    pairs: int
    # How many files or images were left out, for each reason.
    left_out: Counter[str]
    # How many names occur in several sources, and so have their source's number before them.
    repeated_names: int


def _mapped(names: list[str], labels: Numbers, mapping: Numbers) -> tuple[list[str], Numbers]:
    """Give each class its new number, or drop it. Joined classes take the first one's name."""
    new_names = [f"class {number}" for number in range(mapping.max() + 1)]
    for old in np.flatnonzero(mapping >= 0)[::-1]:
        new_names[mapping[old]] = names[old]
    return new_names, np.where(labels < 0, NO_CLASS, mapping[labels])


def _choose_held_out(names: list[str], labels: Numbers, count: int) -> list[int]:
    """Choose by a hash of the name, so that the choice does not depend on the people's order."""
    sizes = np.bincount(labels[labels >= 0], minlength=len(names))
    candidates = np.flatnonzero(sizes > 1).tolist()
    people = int(np.count_nonzero(sizes))
    if not 2 <= count <= min(len(candidates), people - 2):
        raise ArgumentError(
            f"--held-out must be at least 2, and leave two people for training. There are "
            f"{people:,} people, and {len(candidates):,} have several images."
        )
    candidates.sort(key=lambda n: hashlib.sha256(names[n].encode(errors="replace")).digest())
    return candidates[:count]


def _draw_pairs(labels: Numbers, people: list[int]) -> list[tuple[int, int]]:
    """Return pairs of images. The same person and two people take turns, so each fold has both."""
    random = np.random.RandomState(0)  # It draws the same in every release of NumPy.
    members = np.flatnonzero(np.isin(labels, people))
    members = members[np.argsort(labels[members], kind="stable")]
    owners = labels[members]
    groups = np.split(members, np.flatnonzero(np.diff(owners)) + 1)
    matching = sum(math.comb(len(group), 2) for group in groups)
    count = min(_MAX_PAIRS, matching, math.comb(len(members), 2) - matching)
    same: dict[tuple[int, int], None] = {}
    different: dict[tuple[int, int], None] = {}
    while len(same) < count or len(different) < count:
        # A random image and one of its person's, and a random image of anyone else.
        first, stranger = members[random.randint(len(members), size=2)]
        start, stop = np.searchsorted(owners, [labels[first], labels[first] + 1])
        second = members[random.randint(start, stop)]
        if first != second and len(same) < count:
            same[int(min(first, second)), int(max(first, second))] = None
        if labels[first] != labels[stranger] and len(different) < count:
            different[int(min(first, stranger)), int(max(first, stranger))] = None
    return [pair for both in zip(same, different, strict=True) for pair in both]


def _without_faces(sources: list[ImageSource], labels: Numbers, landmarks: Landmarks) -> list[int]:
    """Return the images that have no face, and raise if one has no line."""
    if len(sources) > 1:
        raise ArgumentError("--landmarks is for one source. Pack each alone, and then join them.")
    keys = enumerate(sources[0].keys())
    return [index for index, key in keys if labels[index] >= 0 and landmarks.of(key) is None]


def _prepared(data: bytes, key: str, landmarks: Landmarks | None, decodes: bool) -> bytes:
    try:
        if landmarks is not None and (points := landmarks.of(key)) is not None:
            return images.as_jpeg(align(images.decode_upright(data), points))
        if decodes:
            images.pixels(data)
    except ValueError as error:
        raise DataError(f"The image {error}.") from None
    return data


def _require_none_broken(broken: list[str], count: int) -> None:
    if count:
        more = f" The first {len(broken)} are:" if count > len(broken) else ""
        raise DataError(
            f"Nothing was written, since {count:,} of the images are broken. Replace or remove "
            f"them, or list their indices in --skip.{more} {' '.join(broken)}"
        )


def pack(
    paths: Sequence[Path], out: Path, options: PackOptions, progress: Callable[[int, int], object]
) -> PackReport:
    """Write the set, and call `progress` with the images done and the images in all."""
    RecordWriter(out)  # Refuses the destination before the sources are listed.
    resolved = [path.resolve() for path in paths]
    if len(set(resolved)) < len(paths) or any(map(out.resolve().is_relative_to, resolved)):
        raise ArgumentError("Name each source once, and a destination outside all of them.")
    sources = [open_source(path) for path in paths]
    names, labels, repeated_names = join_classes(sources)
    left_out = sum((source.passed_over for source in sources), Counter[str]())
    left_out["unlabelled"] = int(np.count_nonzero(labels < 0))

    def leave_out(reason: str, new_labels: Numbers) -> Numbers:
        left_out[reason] = int(np.count_nonzero((new_labels < 0) & (labels >= 0)))
        return new_labels

    def without(indices: Sequence[int] | Numbers) -> Numbers:
        return np.where(np.isin(np.arange(len(labels)), indices), NO_CLASS, labels)

    if options.skip is not None:
        labels = leave_out("skipped", without(read_record_indices(options.skip, labels)))
    if options.label_map is not None:
        mapping = read_mapping(options.label_map, len(names), MAX_CLASSES - len(names), names=names)
        names, mapped = _mapped(names, labels, mapping)
        labels = leave_out("in dropped classes", mapped)
    if options.join is not None:
        groups = read_groups(read_rows(options.join), len(names), names)
        names, labels = _mapped(names, labels, joining_mapping(groups))
    landmarks = None if options.landmarks is None else Landmarks(options.landmarks)
    if landmarks is not None:
        labels = leave_out("without a face", without(_without_faces(sources, labels, landmarks)))
    pairs = []
    if options.held_out:
        people = _choose_held_out(names, labels, options.held_out)
        pairs = _draw_pairs(labels, people)
        is_kept = ~np.isin(np.arange(len(names)), people)
        names, labels = _mapped(names, labels, np.where(is_kept, is_kept.cumsum() - 1, -1))

    held: dict[int, bytes | None] = {index: None for pair in pairs for index in pair}
    broken: list[str] = []
    broken_count = 0
    with RecordWriter(out, num_classes=len(names)) as writer:
        for index, (source, key) in enumerate(each_image(sources)):
            if index % 256 == 0:
                progress(index, len(labels))
            if (label := labels.item(index)) < 0 and index not in held:
                continue
            try:
                data = _prepared(source.read(key), key, landmarks, options.decodes or label < 0)
                if label < 0:
                    held[index] = images.upright(data)[0]
                else:
                    writer.add(data, label)
            except DataError as error:  # The rest are checked too, so that one run names them all.
                broken_count += 1
                if len(broken) < _MAX_NAMED:
                    broken.append(f"{source.describe(key)} (index {index}): {error}")
        _require_none_broken(broken, broken_count)
        writer.add_file(NAMES_FILE, names_as_text(names).encode(errors="backslashreplace"))
        if pairs:
            encoded = [held[index] for pair in pairs for index in pair]
            same = [True, False] * (len(pairs) // 2)
            writer.add_file(PAIRS_FILE, pickle.dumps((encoded, same), protocol=4))
    return PackReport(
        images=int(np.count_nonzero(labels >= 0)),
        classes=len(names),
        pairs=len(pairs),
        left_out=+left_out,
        repeated_names=repeated_names,
    )

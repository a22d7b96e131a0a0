"""IJB-B and IJB-C, in the layout that insightface's scripts read, and their protocols."""

import math
import os
import warnings
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard.data import images
from pyshard.data.alignment import align, can_be_aligned
from pyshard.data.scoring.identification import Identification, score_identification, search
from pyshard.data.scoring.templates import compare_templates, pool_templates, rows_of
from pyshard.data.scoring.verification import Verification, score_verification
from pyshard.errors import ArgumentError, DataError, storage_errors

FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
FPIRS = (0.01, 0.1)
RANKS = (1, 5, 10)

_GALLERIES = {"ijbb": ("S1", "S2"), "ijbc": ("G1", "G2")}
_FACES = np.dtype([("name", object), ("points", np.float32, 10), ("score", np.float32)])
_MEDIA = np.dtype([("name", object), ("template", np.int64), ("medium", np.int64)])
_PAIRS = np.dtype([("first", np.int32), ("second", np.int32), ("same", np.int8)])
# So that a template still has a direction if the detector gave all its images a score of 0.
_MIN_SCORE = 1e-12


class Subjects(NamedTuple):
    """Distinct templates, and the person in each."""

    templates: NDArray[np.int64]
    people: NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class IjbScores:
    verification: Verification
    # For both galleries as one, and then for each. Empty if the folder has no lists for 1:N.
    searches: dict[str, Identification]
    # What insightface's ijb_1n.py gives for both galleries as one, for each of FPIRS.
    joined_tpirs: dict[float, float]


def _read_table(path: Path, contents: str, **options: Any) -> NDArray[Any]:
    with storage_errors("read", path), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # NumPy only warns of an empty file.
        try:
            path.stat()
            table: NDArray[Any] = np.loadtxt(path, encoding="utf-8-sig", comments=None, **options)
        except (ValueError, UserWarning) as error:
            reason = str(error).partition("; use `usecols`")[0].rstrip(".")
            raise DataError(f"Each line of {path} must have {contents}: {reason}.") from None
    return table


def _read_subjects(path: Path) -> Subjects:
    contents = "a template and its subject, with commas, below a header"
    table = _read_table(
        path, contents, dtype=np.int64, delimiter=",", skiprows=1, usecols=(0, 1), ndmin=2
    )
    subjects = Subjects(*np.unique(table, axis=0).T)
    if len(repeated := subjects.templates[1:][np.diff(subjects.templates) == 0]):
        raise DataError(f"{path} gives the template {repeated[0]} two subjects.")
    return subjects


def _joined_tpirs(*arguments: Any) -> dict[float, float]:
    """With no strangers, ijb_1n.py takes any probe's cosine with another person for an alarm."""
    counts = {fpir: math.ceil(len(arguments[0]) * fpir) for fpir in FPIRS}
    owns, highest = [], np.empty(0)
    for own, others in search(*arguments):
        owns.append(own)
        floor = highest[-1] if len(highest) == max(counts.values()) else -np.inf
        highest = np.sort(np.append(highest, others[others > floor]))[::-1][: max(counts.values())]
    own = np.concatenate(owns)
    own = own[np.isfinite(own)]
    return {fpir: float(np.mean(own > highest[count - 1])) for fpir, count in counts.items()}


class Ijb:
    """Opening reads and checks all the lists, so that no fault shows only after the embedding."""

    def __init__(self, folder: Path) -> None:
        self.name, self._crops = str(folder), folder / "loose_crop"
        found = [x for x in _GALLERIES if (folder / f"meta/{x}_face_tid_mid.txt").exists()]
        if len(found) != 1:
            raise DataError(
                f"{folder} is a folder, but not IJB-B's or IJB-C's, which has loose_crop and "
                "either meta/ijbb_face_tid_mid.txt or meta/ijbc_face_tid_mid.txt. Give one MODEL, "
                "and after it only such folders, or files such as lfw.bin."
            )
        self._prefix = f"{folder}/meta/{found[0]}_"
        self._read_images()
        self._templates = np.unique(self._media["template"])
        self._read_pairs()
        self._galleries: dict[str, Subjects] = {}
        if any(folder.glob(f"meta/{found[0]}_1N_*.csv")):
            self._probes = self._read_subjects("1N_probe_mixed.csv")
            for name in _GALLERIES[found[0]]:
                self._galleries[name] = self._read_subjects(f"1N_gallery_{name}.csv")

    def _path(self, name: str) -> Path:
        return Path(self._prefix + name)

    def _read_images(self) -> None:
        faces, media = self._path("name_5pts_score.txt"), self._path("face_tid_mid.txt")
        contents = "an image's name, five x and y, and a score"
        self._faces = _read_table(faces, contents, dtype=_FACES, ndmin=1)
        self._media = _read_table(media, "a name, a template and a medium", dtype=_MEDIA, ndmin=1)
        names, others = self._faces["name"].tolist(), self._media["name"].tolist()
        if len(names) != len(others) or (names != others and sorted(names) == sorted(others)):
            line = next(n for n, (a, b) in enumerate(zip_longest(names, others), 1) if a != b)
            raise DataError(
                f"{faces} and {media} must list the same images in the same order, but they "
                f"differ from line {line}."
            )
        scores = self._faces["score"]
        is_sound = can_be_aligned(self._faces["points"]) & np.isfinite(scores) & (scores >= 0)
        if not is_sound.all():
            name = names[np.argmin(is_sound)]
            raise DataError(
                f"{faces} has no five distinct points and score of 0 or more for {name}."
            )
        if missing := [name for name in names if not os.path.isfile(f"{self._crops}/{name}")]:
            raise DataError(
                f"{self._crops} lacks {len(missing):,} of the images, such as {missing[0]}. "
                "Leaving them out would change the scores."
            )

    def _require_known(self, templates: NDArray[Any], path: Path) -> None:
        try:
            rows_of(self._templates, templates)
        except ArgumentError as error:
            raise DataError(f"{path} does not fit the list of images. {error}") from None

    def _read_pairs(self) -> None:
        path, contents = self._path("template_pair_label.txt"), "two templates, and 1 or 0"
        self._pairs = _read_table(path, contents, dtype=_PAIRS, ndmin=1)
        if (self._pairs["same"].min(), self._pairs["same"].max()) != (0, 1):
            raise DataError(f"Each line of {path} must end in 1 or 0, and both must occur.")
        for column in ("first", "second"):
            self._require_known(self._pairs[column], path)

    def _read_subjects(self, name: str) -> Subjects:
        subjects = _read_subjects(self._path(name))
        self._require_known(subjects.templates, self._path(name))
        return subjects

    def __len__(self) -> int:
        return len(self._faces)

    def picture(self, index: int) -> Any:
        """Return an image, aligned by its landmarks."""
        path = self._crops / self._faces["name"][index]
        with storage_errors("read", path):
            data = path.read_bytes()
        try:
            return align(images.decode_upright(data), self._faces["points"][index])
        except ValueError as error:
            raise DataError(f"{path} {error}.") from None

    def score(self, embeddings: NDArray[Any]) -> IjbScores:
        weights = np.maximum(self._faces["score"], _MIN_SCORE)
        pooled = pool_templates(embeddings, self._media["template"], self._media["medium"], weights)
        cosines = compare_templates(*pooled, self._pairs["first"], self._pairs["second"])
        verification = score_verification(cosines, self._pairs["same"])
        if not self._galleries:
            return IjbScores(verification=verification, searches={}, joined_tpirs={})

        def labelled(subjects: Subjects) -> tuple[Any, Any]:
            return pooled[0][rows_of(pooled[1], subjects.templates)], subjects.people

        probes, joined = labelled(self._probes), Subjects(*np.hstack([*self._galleries.values()]))
        galleries = {" + ".join(self._galleries): joined, **self._galleries}
        return IjbScores(
            verification=verification,
            searches={k: score_identification(*probes, *labelled(v)) for k, v in galleries.items()},
            joined_tpirs=_joined_tpirs(*probes, *labelled(joined)),
        )

"""Aligns a face to ArcFace's template, by five landmarks."""

import re
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data import images
from pyshard.data.lists import SEPARATORS, read_rows, unquoted
from pyshard.errors import ArgumentError
from pyshard.storage.store import Location

SIZE = 112
# The eyes, the nose and the corners of the mouth, from the picture's left, as x + iy.
_TEMPLATE = np.array(
    [
        38.2946 + 51.6963j,
        73.5318 + 51.5014j,
        56.0252 + 71.7366j,
        41.5493 + 92.3655j,
        70.7299 + 92.2041j,
    ]
)
_GAP = rf"[\s{SEPARATORS}]+"
_NUMBER = r"(?:[-+]?\.?\d[\d.eE+-]*|nan)"
# A name, which may hold spaces, and then ten coordinates and perhaps the detector's score.
_ROW = re.compile(rf'(.+?)((?:{_GAP}"?{_NUMBER}"?){{10,11}})', re.IGNORECASE)
# A good detector's points lie a few pixels from the template's. Mirrored ones lie about 20 away.
_MAX_MISFIT = 15
# The eyes are then under two pixels apart.
_MAX_ENLARGEMENT = 20


def _similarity(points: NDArray[Any]) -> tuple[complex, complex]:
    """Return the a and b for which a * points + b is nearest to the template."""
    source = points[0::2] + 1j * points[1::2].astype(np.float64)
    centred = source - source.mean()
    factor = np.vdot(centred, _TEMPLATE) / np.vdot(centred, centred)
    return factor, _TEMPLATE.mean() - factor * source.mean()


def align(image: Any, points: NDArray[Any]) -> Any:
    """Warp an RGB Pillow image so that its points, x and y in turn, lie on the template.

    The result is that of OpenCV's bilinear `warpAffine`, to within a grey level.
    """
    factor, shift = _similarity(points)
    # Pillow maps the output to the input, and has pixels' centres at halves.
    back, half = 1 / factor, 0.5 + 0.5j
    offset = half - back * (half + shift)
    # Only the face is converted, with a black rim where the image ends.
    corners = offset + back * SIZE * np.array([0, 1, 1j, 1 + 1j])
    left, right = _span(corners.real, image.width)
    top, bottom = _span(corners.imag, image.height)
    matrix = back.real, -back.imag, offset.real - left, back.imag, back.real, offset.imag - top
    pillow = images.pillow()
    # In 8 bits Pillow would round down, which darkens the face enough to move a score.
    bands = [
        band.convert("F").transform((SIZE, SIZE), pillow.AFFINE, matrix, pillow.BILINEAR)
        for band in image.crop((left, top, right, bottom)).split()
    ]
    return pillow.fromarray(np.rint(np.dstack(bands)).astype(np.uint8))


def _span(coordinates: NDArray[Any], size: int) -> tuple[int, int]:
    start = int(np.clip(np.floor(coordinates.min()) - 1, -1, size))
    return start, int(np.clip(np.ceil(coordinates.max()) + 1, start + 1, size + 1))


def can_be_aligned(points: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each row's five points are finite, and are not all one point."""
    is_spread = (points[..., 2:] != points[..., :-2]).any(axis=-1)
    result: NDArray[np.bool_] = np.isfinite(points).all(axis=-1) & is_spread
    return result


def _misfit(points: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        factor, shift = _similarity(points)
        placed = factor * (points[0::2] + 1j * points[1::2]) + shift
        return float(np.abs(placed - _TEMPLATE).mean())


class Landmarks:
    """A file with a line for each image: its name, and five points or ten times `nan`."""

    def __init__(self, path: Location) -> None:
        rows = read_rows(path)
        if len(rows) > 1 and not _ROW.fullmatch(rows.whole()[0]):
            rows = rows.below_header()
        self.path, self._points, names = path, np.empty((len(rows), 10), np.float32), []
        for row, text in enumerate(rows.whole()):
            try:
                name, numbers = _ROW.fullmatch(text).groups()  # type: ignore[union-attr]
                self._points[row] = list(map(float, re.split(_GAP, numbers.replace('"', ""))[1:11]))
            except (AttributeError, ValueError):
                raise rows.error(row, "must be an image's name, and five x and y.") from None
            names.append(unquoted(name).replace("\\", "/").removeprefix("./"))
        is_sound = can_be_aligned(self._points) | np.isnan(self._points).all(axis=1)
        if not is_sound.all():
            problem = "has no five distinct points. For no face, write ten nan."
            raise rows.error(int(np.argmin(is_sound)), problem)
        self._rows = rows.positions(names)
        self._require_faces()

    def _require_faces(self) -> None:
        faces = self._points[~np.isnan(self._points[:, 0])]
        sample = faces[:: max(1, len(faces) // 1000)]
        if not len(sample):
            return
        if np.median([abs(_similarity(points)[0]) for points in sample]) > _MAX_ENLARGEMENT:
            raise ArgumentError(
                f"The faces in {self.path} are about a pixel wide. Write the points in pixels, and "
                "not as fractions of the picture."
            )
        # The second reading has all five x first.
        readings = sample, sample.reshape(-1, 2, 5).transpose(0, 2, 1).reshape(-1, 10)
        misfit, other = (np.median(list(map(_misfit, reading))) for reading in readings)
        if misfit > _MAX_MISFIT or other < misfit:
            raise ArgumentError(
                f"Most lines of {self.path} do not form a face. Write x and then y of the eye on "
                "the picture's left, the other eye, the nose, and the mouth's two corners."
            )

    def of(self, name: str) -> NDArray[np.float32] | None:
        """Return an image's points, or None if the file says that it has no face."""
        if (row := self._rows.get(unicodedata.normalize("NFC", name))) is None:
            example = f" Its names are like {next(iter(self._rows))!r}." if self._rows else ""
            raise ArgumentError(f"{self.path} has no line for {name!r}.{example}")
        points: NDArray[np.float32] = self._points[row]
        return None if np.isnan(points[0]) else points

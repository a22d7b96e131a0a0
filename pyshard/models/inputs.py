"""From an image to what a model takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data import images
from pyshard.errors import ArgumentError

Floats = NDArray[np.float32]

USUAL_SIZE = (3, 112, 112)
USUAL_MEAN = USUAL_SCALE = (127.5,)


@dataclass(frozen=True, kw_only=True)
class Input:
    """What a model takes: (pixels - mean) / scale, channels first."""

    size: Sequence[int] = USUAL_SIZE
    mean: Sequence[float] = USUAL_MEAN
    scale: Sequence[float] = USUAL_SCALE
    is_bgr: bool = False

    def __post_init__(self) -> None:
        if len(self.size) != 3 or self.size[0] not in (1, 3):
            raise ArgumentError(
                f"The model must take images of 1 or 3 channels, a height and a width, not "
                f"{list(self.size)}."
            )
        for name, values in (("mean", self.mean), ("scale", self.scale)):
            if len(values) not in (1, self.size[0]) or not np.isfinite(values).all():
                raise ArgumentError(f"{name} must be one finite number, or one for each channel.")
        if not all(self.scale):
            raise ArgumentError("scale cannot be 0, since the input is divided by it.")

    def of(self, image: Any) -> Floats:
        channels, height, width = self.size
        if image.size != (width, height):
            image = image.resize((width, height), images.pillow().BILINEAR)
        pixels = np.atleast_3d(np.asarray(image if channels == 3 else image.convert("L")))
        if self.is_bgr:
            pixels = pixels[..., ::-1]
        scaled: Floats = ((pixels - self.mean) / self.scale).astype(np.float32)
        return scaled.transpose(2, 0, 1)


def before_export(
    size: Sequence[int], mean: Sequence[float] | None, scale: Sequence[float] | None
) -> Input:
    """That of a torch model whose export is to have this `mean` and `scale`."""
    if mean or scale:
        return Input(size=size, mean=mean or [0], scale=scale or [1])
    return Input(size=size)

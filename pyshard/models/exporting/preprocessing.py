"""What an exported file computes before the model, and so which input the file takes."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ArgumentError
from pyshard.models import inputs
from pyshard.models.inputs import RAW_PIXELS, USUAL_SIDES, Fields, ImageInput

# Each feeds RGB pixels from 0 to 255, as float32 in NCHW. Some fix the height and width too.
CONSUMERS = {"insightface": None, "opencv": USUAL_SIDES}


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The steps from raw pixels to the model's input, in the order of the fields."""

    reverses_channels: bool = False
    # Each has the rank of a batch, and a value for each channel.
    mean: NDArray[np.float32]
    scale: NDArray[np.float32]
    moves_channels_last: bool = False

    def invert(self, batch: NDArray[Any]) -> NDArray[Any]:
        """Give the pixels from which these steps make `batch`."""
        batch = batch.transpose(0, 3, 1, 2) if self.moves_channels_last else batch
        pixels = batch * self.scale + self.mean
        return np.ascontiguousarray(pixels[:, ::-1] if self.reverses_channels else pixels)


def normalisation(mean: Any, scale: Any) -> Fields:
    """Check an export's mean and scale. With only one of them, the other does nothing."""
    given = {"mean": mean, "scale": scale}
    fields = {k: inputs.per_channel(value, k) for k, value in given.items() if value is not None}
    return RAW_PIXELS | fields if fields else {}


def _normalising(fields: Fields, channels: int, axis: int, rank: int) -> Preprocessing:
    inputs.require_channels(fields, channels)
    shape = [channels if index == axis else 1 for index in range(rank)]
    mean, scale = (np.resize(np.array(fields[name], np.float32), shape) for name in RAW_PIXELS)
    return Preprocessing(mean=mean, scale=scale)


def plan(
    known: Fields, normalises: bool, consumer: str | None
) -> tuple[Preprocessing | None, ImageInput | None]:
    """Return the steps that the file needs before the model, and the image input it takes."""
    size = known["size"]
    if consumer is None and not inputs.is_image_size(size):
        return _normalising(known, size[0], 1, len(size) + 1) if normalises else None, None
    own = ImageInput(**known)
    if own.dtype == "uint8":
        raise ArgumentError("An export takes floats, but this model takes uint8. Wrap it to cast.")
    if consumer is None:
        taken = replace(own, dtype="float32", **RAW_PIXELS if normalises else {})
        steps = _normalising(asdict(own), size[0], own.layout.index("c"), 4)
        return steps if normalises else None, taken
    taken = ImageInput((3, *(CONSUMERS[consumer] or size[1:])), **RAW_PIXELS)
    if taken.size != own.size:
        raise ArgumentError(
            f"{consumer} feeds images of size {taken.size}, but the model takes {own.size}. Export "
            "it for no consumer, and prepare its input yourself."
        )
    steps = replace(
        _normalising(asdict(own), 3, 1, 4),
        reverses_channels=own.order == "bgr",
        moves_channels_last=own.layout == "nhwc",
    )
    return steps, taken

"""What a model takes as its input, and how that is decided. Nothing here needs a framework."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint.backbones.image_input import RECORD
from pyshard.data import images
from pyshard.errors import ArgumentError, CheckpointError, integer, listed

# Some of ImageInput's fields, by name. The others take their defaults.
Fields = dict[str, Any]

USUAL_SIDES = (112, 112)
RAW_PIXELS: Fields = {"mean": 0.0, "scale": 1.0}

_CHOICES = {
    "order": ("rgb", "bgr"),
    "layout": ("nchw", "nhwc"),
    "dtype": ("float32", "float16", "uint8"),
}
_OPTIONS = {"size": "--input-size", "order": "--rgb or --bgr", "mean": "--mean", "scale": "--scale"}


def is_image_size(size: Any) -> bool:
    return isinstance(size, Sequence) and len(size) == 3 and size[0] in (1, 3)


def per_channel(value: Any, name: str) -> float | tuple[float, ...]:
    """Check a mean or a scale, and give it as one number if all channels have the same."""
    array = np.array(value.tolist() if hasattr(value, "tolist") else value, object).ravel()
    is_numeric = array.size and all(np.asarray(each).dtype.kind in "iuf" for each in array)
    if not is_numeric or not np.isfinite(array.tolist()).all():
        raise ArgumentError(f"{name} must be a finite number, or one per channel, got {value!r}.")
    if name == "scale" and not array.all():
        raise ArgumentError(f"scale cannot be 0, since it divides the input, but got {value!r}.")
    numbers = tuple(map(float, array))
    return numbers[0] if len(set(numbers)) == 1 else numbers


def require_channels(fields: Fields, channels: int) -> None:
    for name in ("mean", "scale"):
        if np.size(fields[name]) not in (1, channels):
            raise ArgumentError(
                f"{name} must be one number, or one for each of the {channels} channels, got "
                f"{fields[name]}."
            )


@dataclass(frozen=True)
class ImageInput:
    """The images that a model takes: `(pixels - mean) / scale`, for pixels from 0 to 255.

    As an entry of a training state, it is saved with the weights. `pyshard evaluate` and
    `pyshard export` then need no options for it, and a resume with another input is refused.

    Args:
        size: The channels (1 or 3), height and width, in this order whatever the layout.
        order: "rgb" or "bgr".
        mean: One number, or one for each channel in `order`. So is `scale`.
        layout: "nchw", or "nhwc" for channels last.
        dtype: "float32", "float16", or "uint8", which needs mean 0 and scale 1.
    """

    size: Sequence[int]
    order: str = "rgb"
    mean: float | Sequence[float] = 127.5
    scale: float | Sequence[float] = 127.5
    _: KW_ONLY
    layout: str = "nchw"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if not is_image_size(self.size):
            raise ArgumentError(
                "An image's size must be 1 or 3 channels, a height and a width, such as "
                f"[3, 112, 112], got {self.size!r}."
            )
        object.__setattr__(self, "size", tuple(integer(each, "size", 1) for each in self.size))
        for name in ("mean", "scale"):
            object.__setattr__(self, name, per_channel(getattr(self, name), name))
        require_channels(vars(self), self.size[0])
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ArgumentError(f"{name} must be one of {listed(choices)}, got {value!r}.")
        if self.dtype == "uint8" and (self.mean, self.scale) != (0, 1):
            raise ArgumentError("uint8 holds only raw pixels, so it needs mean=0 and scale=1.")

    def __str__(self) -> str:
        colours = self.order.upper() if self.size[0] == 3 else "grey"
        values = f"(pixels - {self.mean}) / {self.scale}"
        if (self.mean, self.scale) == (0, 1):
            values = "pixels from 0 to 255"
        size = " x ".join(map(str, self.size))
        return f"{size}, {colours}, {self.layout.upper()}, {self.dtype}, {values}"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image in the model's layout."""
        channels, *sides = self.size
        return (*sides, channels) if self.layout == "nhwc" else (channels, *sides)

    def prepare(self, image: Any) -> NDArray[Any]:
        """Turn a Pillow image into this input. An image of another size is stretched to fit."""
        if (mode := getattr(image, "mode", type(image).__name__)) not in ("RGB", "L"):
            raise ArgumentError(f"image must be a Pillow image in mode RGB or L, got {mode}.")
        channels, height, width = self.size
        image = image.resize((width, height), images.pillow().BILINEAR)
        pixels = np.atleast_3d(np.asarray(image.convert("RGB" if channels == 3 else "L")))
        if self.order == "bgr":
            pixels = pixels[..., ::-1]
        values: NDArray[Any] = ((pixels - np.array(self.mean)) / self.scale).astype(self.dtype)
        return values if self.layout == "nhwc" else values.transpose(2, 0, 1)

    def state_dict(self) -> dict[str, Any]:
        """Return the record that a checkpoint stores."""
        return {RECORD: asdict(self)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Check that the checkpoint has this same input. Nothing is changed."""
        record = state.get(RECORD) if isinstance(state, Mapping) else None
        for name, stored in read_record(record, "The checkpoint").items():
            if stored != (own := getattr(self, name)):
                raise CheckpointError(
                    f"The checkpoint's input has {name}={stored!r}, but this ImageInput has "
                    f"{name}={own!r}. Give it the checkpoint's value. To train on another input "
                    "on purpose, leave the ImageInput out of the state that you load."
                )


def read_record(record: Any, source: str) -> Fields:
    try:
        return asdict(ImageInput(**record))
    except (TypeError, ArgumentError) as error:
        raise CheckpointError(f"{source} has no valid record of its input: {error}") from error


def decide(
    source: str, options: Fields, *, recorded: Fields, declared: Fields, doubts: dict[str, str]
) -> Fields:
    """Decide a model's input, or raise with the options that would.

    Args:
        source: The model's name, for errors.
        options: What the user says.
        recorded: What pyshard recorded or the graph fixes. An option may not contradict it.
        declared: What else is known, such as a trainer's configuration. An option replaces it.
        doubts: For each field whose default cannot be trusted, why, as the rest of a sentence.
    """
    for name, value in options.items():
        if recorded.get(name, value) != value:
            raise ArgumentError(
                f"{source} takes an input with {name}={recorded[name]!r}, but {name}={value!r} was "
                "given. Give its own value, or none. If a wrong value was recorded, save or export "
                "the model again with the right ImageInput."
            )
    known = options | recorded
    if unknown := [name for name in doubts if name not in known]:
        reasons = ", and ".join(dict.fromkeys(doubts[name] for name in unknown))
        remedy = "Save it again with one ImageInput"
        if set(unknown) <= _OPTIONS.keys():
            remedy = "Pass " + " and ".join(_OPTIONS[name] for name in unknown)
        raise ArgumentError(f"{source} {reasons}. {remedy}.")
    return declared | known

"""Turns bytes into the model's input on its device, with random changes for training.

The changes follow from the seed and the step alone, so they are the same on any number of ranks.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pyshard.models import ImageInput
from pyshard.trainer.recipe import Recipe

# From RGB to brightness and two axes of colour.
_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
# The ranges of arcface_torch's `dali_aug`.
_SHRUNK_SIZES = 0.5, 0.8
_BLUR_WINDOWS = 3, 5
_HUE_DEGREES = 0, 20
_SATURATIONS = 1, 1.2


def normalized(images: Tensor, input: ImageInput) -> Tensor:
    """Turn RGB images, channels first and from 0 to 255, into the model's input."""
    images = images.float()
    if input.size[0] == 1:
        red, green, blue = (images[:, n : n + 1] * weight for n, weight in enumerate(_YIQ[0]))
        images = red + green + blue
    return (images - input.mean) / input.scale  # type: ignore[operator]


class _Draws:
    """Draws numbers for every image of a step, and puts this rank's on the device."""

    def __init__(self, recipe: Recipe, step: int, own: slice, device: torch.device) -> None:
        # Unlike NumPy's newer generators, this one draws the same in every release.
        self.random = np.random.RandomState([recipe.seed, step % 2**32])
        self._count, self._own, self._device = recipe.step_size, own, device

    def uniform(self, low: float, high: float) -> NDArray[np.float64]:
        return self.random.uniform(low, high, self._count)[self._own]

    def chosen(self, chance: float) -> NDArray[np.bool_]:
        return self.uniform(0, 1) < chance

    def on_device(self, array: NDArray[np.generic]) -> Tensor:
        tensor = torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def rows(self, chance: float) -> Tensor:
        """Return the positions of the images that get a change."""
        return self.on_device(np.flatnonzero(self.chosen(chance)))


def _jittered(images: Tensor, share: float, draws: _Draws) -> Tensor:
    """Crop up to `share` from each side, and vary the brightness."""
    left, right, top, bottom = (draws.uniform(0, share) for _ in range(4))
    zero = np.zeros_like(left)
    rows = [[1 - left - right, zero, left - right], [zero, 1 - top - bottom, top - bottom]]
    matrices = draws.on_device(np.array(rows).transpose(2, 0, 1))
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    # An even spread with a deviation of `share`, in the model's units.
    brightness = draws.uniform(-1, 1) * 3**0.5 * share * 127.5
    return images + draws.on_device(brightness)[:, None, None, None]


def _shrunk(images: Tensor, factor: float) -> Tensor:
    size = [max(1, round(side * factor)) for side in images.shape[2:]]
    small = functional.interpolate(images, size, mode="bilinear", antialias=True)
    result: Tensor = functional.interpolate(small, images.shape[2:], mode="bilinear")
    return result


def _blurred(images: Tensor, window: int, draws: _Draws) -> Tensor:
    deviation, radius = 0.3 * (window // 2 - 1) + 0.8, window // 2  # OpenCV's rule, as in DALI.
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviation) ** 2)
    kernel = draws.on_device(np.outer(weights, weights) / weights.sum() ** 2)
    padded = functional.pad(images, [radius] * 4, mode="reflect")
    return functional.conv2d(padded, kernel.expand(3, 1, -1, -1), groups=3)


def _recoloured(images: Tensor, colour: float, grey: float, draws: _Draws) -> Tensor:
    is_shifted = draws.chosen(colour)
    angles = np.radians(draws.uniform(*_HUE_DEGREES)) * is_shifted
    factors = np.where(is_shifted, draws.uniform(*_SATURATIONS), 1) * ~draws.chosen(grey)
    turns = np.zeros((len(angles), 3, 3))
    turns[:, 0, 0] = 1
    turns[:, 1, 1] = turns[:, 2, 2] = factors * np.cos(angles)
    turns[:, 1, 2], turns[:, 2, 1] = factors * np.sin(angles), -factors * np.sin(angles)
    matrices = draws.on_device(np.linalg.inv(_YIQ) @ turns @ _YIQ)
    return torch.einsum("nij,njhw->nihw", matrices, images).clamp(0, 255)


def augmented(pixels: Tensor, recipe: Recipe, step: int, own: slice) -> Tensor:
    """Return the model's input for this rank's part of a step. `pixels` are channels last."""
    draws, chances = _Draws(recipe, step, own, pixels.device), recipe.augment
    is_flipped = draws.on_device(draws.chosen(chances.flip))[:, None, None, None]
    images = torch.where(is_flipped, pixels.flip(2), pixels).permute(0, 3, 1, 2).float()
    # One size and one window serve a whole step, so that each change is one call.
    factor, window = draws.random.uniform(*_SHRUNK_SIZES), int(draws.random.choice(_BLUR_WINDOWS))
    if chances.shrink and len(rows := draws.rows(chances.shrink)):
        images[rows] = _shrunk(images[rows], factor)
    if chances.blur and len(rows := draws.rows(chances.blur)):
        images[rows] = _blurred(images[rows], window, draws)
    if chances.colour or chances.grey:
        images = _recoloured(images, chances.colour, chances.grey, draws)
    if recipe.jitter:
        images = _jittered(images, recipe.jitter, draws)
    return normalized(images, ImageInput(recipe.input_size))

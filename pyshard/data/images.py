"""Decodes images with Pillow."""

import io
from typing import Any

import numpy as np

from pyshard.extras import import_optional

# Some of Pillow's other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM")
_JPEG_START = b"\xff\xd8\xff"


def pillow() -> Any:
    return import_optional("PIL.Image", "Decoding images")


def _load(data: bytes) -> Any:
    images = pillow()
    try:
        image = images.open(io.BytesIO(data), formats=_FORMATS)
    except images.UnidentifiedImageError:
        if data.startswith(_JPEG_START):
            # `open` hides the reader's own error, which names a depth such as 12 bits.
            import_optional("PIL.JpegImagePlugin", "Decoding images").JpegImageFile(
                io.BytesIO(data)
            )
        raise
    image.load()
    return image


def decode(data: bytes) -> Any:
    """Decode an image as 8-bit RGB. A 16-bit image keeps the high byte of each value.

    Raises:
        ValueError: With what is wrong, as the rest of a sentence.
    """
    images = pillow()
    try:
        image = _load(data)
    except images.UnidentifiedImageError:
        raise ValueError(
            "is not a JPEG, PNG, WebP, BMP or PPM image" if data else "is empty"
        ) from None
    except images.DecompressionBombError:
        limit = 2 * images.MAX_IMAGE_PIXELS
        raise ValueError(f"has more pixels than the limit of {limit:,}. Scale it down") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise ValueError(
            f"cannot be decoded ({error}). Replace it with a whole image of 8 bits"
        ) from None
    if image.mode == "F":
        raise ValueError("has 32-bit float pixels, of no known range. Save it with 8 or 16 bits")
    # Pillow scales 16-bit colour itself, but would clip 16-bit grey, whose mode is I or I;16.
    if image.mode.startswith("I"):
        image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")

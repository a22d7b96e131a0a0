"""Decoding an image, with Pillow."""

import io
from typing import Any

from pyshard.extras import import_optional

# Some of Pillow's other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM")


def pillow() -> Any:
    return import_optional("PIL.Image", "Decoding images")


def decode(data: bytes) -> Any:
    """As RGB.

    Raises:
        ValueError: With what is wrong, as the rest of a sentence.
    """
    images = pillow()
    try:
        return images.open(io.BytesIO(data), formats=_FORMATS).convert("RGB")
    except images.UnidentifiedImageError:
        raise ValueError("is not a JPEG, PNG, WebP, BMP or PPM image") from None
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        raise ValueError(f"is a damaged image ({error})") from None

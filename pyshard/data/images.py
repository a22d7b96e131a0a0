"""Decodes, checks and encodes images."""

import io
import struct
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import DataError
from pyshard.extras import import_optional

# Some of Pillow's other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM")
_JPEG_START = b"\xff\xd8\xff"
# A JPEG's markers: those of the 8-bit frames that every decoder takes, and of metadata and pixels.
_FRAMES, _EXIF, _SCAN = (0xC0, 0xC1, 0xC2), 0xE1, 0xDA
_END = b"\xff\xd9"
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_ORIENTATION = 0x0112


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


@cache
def _fast_decoder() -> Any:
    return import_optional("simplejpeg", "Decoding images").decode_jpeg


def pixels(data: bytes) -> NDArray[np.uint8]:
    """Return what `decode` does as an array, in half the time for a sound JPEG."""
    if _plain_jpeg_size(data) is not None:
        with suppress(ValueError):  # Pillow then reads it, or says why it cannot.
            array: NDArray[np.uint8] = _fast_decoder()(data)
            return array
    return np.array(decode(data))


def decode_image(encoded: bytes) -> NDArray[np.uint8]:
    """Decode the bytes of an image file to RGB pixels, `[height, width, 3]`."""
    try:
        return pixels(encoded)
    except ValueError as error:
        raise DataError(f"The image {error}.") from None


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Return the height and width of a whole, ordinary JPEG that has no EXIF, or else None."""
    position, size = 2, None
    try:
        while data.startswith(_JPEG_START):
            lead, marker, length = _SEGMENT.unpack_from(data, position)
            if lead != 0xFF or marker == _EXIF:
                break
            if marker == _SCAN:
                return size if data.rfind(_END) > position + length else None
            if marker in _FRAMES:
                bits, height, width, channels = _FRAME.unpack_from(data, position + _SEGMENT.size)
                is_usual = bits == 8 and channels in (1, 3) and 0 < height * width <= 1 << 26
                size = (height, width) if is_usual else None
            position += 2 + length
    except struct.error:
        pass
    return None


def _turned(image: Any) -> Any:
    """Turn an image as its metadata says, or return the same image."""
    with suppress(OSError, ValueError, SyntaxError, struct.error):  # Viewers ignore bad metadata.
        if image.getexif().get(_ORIENTATION) in range(2, 9):
            return import_optional("PIL.ImageOps", "Decoding images").exif_transpose(image)
    return image


def decode_upright(data: bytes) -> Any:
    """Decode an image, and turn it as its metadata says."""
    return _turned(decode(data))


def as_jpeg(image: Any) -> bytes:
    """Encode an image with no metadata, at the quality that insightface's sets have."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95)
    return file.getvalue()


def upright(data: bytes) -> tuple[bytes, tuple[int, int]]:
    """Check an image, and return bytes that every decoder shows upright, with its height and width.

    A plain JPEG is not decoded. Raises ValueError, as `decode` does.
    """
    if (size := _plain_jpeg_size(data)) is not None:
        return data, size
    image = decode(data)
    if (turned := _turned(image)) is not image:
        data = as_jpeg(turned)
    return data, (turned.height, turned.width)

"""Cuts the sampled classes into tiles, so that only one tile's logits need exist at once."""

import math
from typing import NamedTuple

# Tiles are padded to a multiple of this, so every row of their logits starts on 128 bytes. cuBLAS
# takes far slower kernels for rows that are not aligned.
ALIGNMENT = 64
# Elements in a tile of logits, or of centres. A processor wants them in its cache, and a GPU wants
# few launches.
_HOST_ELEMENTS = 1 << 21
_DEVICE_ELEMENTS = 1 << 27
_MIN_CLASSES = 1024
# A sum of this many products of numbers up to 1 cannot overflow float16. A GPU's block also holds
# a 16-bit row of this length in its registers.
_MAX_CLASSES = 32_768
# With more, a tile could not hold whole classes and be aligned.
MAX_SUB_CENTRES = _MAX_CLASSES // ALIGNMENT


class Tile(NamedTuple):
    """The `size` slots from `start` on. `padded` is that size with the padding."""

    number: int
    start: int
    size: int
    padded: int


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def cut(slots: int, batch_size: int, width: int, is_host: bool, sub_centres: int = 1) -> list[Tile]:
    """Return tiles of whole classes. Only the last has padding, and the first is the widest."""
    if batch_size == 0:
        return []
    elements = _HOST_ELEMENTS if is_host else _DEVICE_ELEMENTS
    widest = elements // max(batch_size, width) // ALIGNMENT * ALIGNMENT
    # On a processor, rows that are a power of two apart compete for the same sets of its cache.
    widest = min(max(widest, _MIN_CLASSES) | (ALIGNMENT if is_host else 0), _MAX_CLASSES)
    unit = math.lcm(ALIGNMENT, sub_centres)
    widest = max(widest // unit, 1) * unit
    found = []
    for number, start in enumerate(range(0, slots, widest)):
        size = min(widest, slots - start)
        found.append(Tile(number, start, size, padded(size)))
    return found

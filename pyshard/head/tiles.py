"""How a sample's classes are cut into tiles, so that only one tile's logits need exist at once."""

from dataclasses import dataclass

# Tiles are padded to a multiple of this, so every row of their logits starts on 128 bytes. cuBLAS
# takes far slower kernels for rows that are not aligned.
ALIGNMENT = 64
# Elements in a tile of logits, or of centres. A processor wants them in its cache, and a GPU wants
# few launches.
_HOST_ELEMENTS = 1 << 20
_DEVICE_ELEMENTS = 1 << 26
_MIN_CLASSES = 1024
# A sum of this many products of numbers up to 1 cannot overflow float16. A GPU's block also holds
# a 16-bit row of this length in its registers.
_MAX_CLASSES = 32_768


@dataclass(frozen=True)
class Tile:
    """The slots [start, stop) of the sample."""

    start: int
    stop: int

    @property
    def count(self) -> int:
        return self.stop - self.start

    @property
    def padded(self) -> int:
        return -(-self.count // ALIGNMENT) * ALIGNMENT


def cut(sampled: int, batch_size: int, width: int, is_host: bool) -> list[Tile]:
    """Only the last tile has padding, and none is wider than the first."""
    if batch_size == 0:
        return []
    elements = _HOST_ELEMENTS if is_host else _DEVICE_ELEMENTS
    size = elements // max(batch_size, width) // ALIGNMENT * ALIGNMENT
    size = min(max(size, _MIN_CLASSES), _MAX_CLASSES)
    return [Tile(start, min(start + size, sampled)) for start in range(0, sampled, size)]

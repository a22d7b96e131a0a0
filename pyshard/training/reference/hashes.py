"""The hashes of csrc/core/random.h, bit for bit, on int64 tensors: their products wrap around."""

from collections.abc import Iterator

from torch import Tensor

LOW_32 = 0xFFFF_FFFF
# A hash takes several times the memory of what it is for, so large arrays go in pieces.
_PIECE_ELEMENTS = 1 << 22


def pieces(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _PIECE_ELEMENTS // width)
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def signed(bits: int) -> int:
    return bits - (1 << 64) if bits >> 63 else bits


def shift_right(bits: Tensor, places: int) -> Tensor:
    """With zeros coming in, where `>>` would copy the sign."""
    return (bits >> places) & ((1 << (64 - places)) - 1)


def hash64(key: int, counters: Tensor) -> Tensor:
    x = (counters + 1) * signed(0x9E37_79B9_7F4A_7C15) + signed(key)
    x = (x ^ shift_right(x, 30)) * signed(0xBF58_476D_1CE4_E5B9)
    x = (x ^ shift_right(x, 27)) * signed(0x94D0_49BB_1331_11EB)
    return x ^ shift_right(x, 31)


def hash32(x: Tensor) -> Tensor:
    """Of the low 32 bits."""
    x = x & LOW_32
    x = ((x ^ (x >> 16)) * 0x7FEB_352D) & LOW_32
    x = ((x ^ (x >> 15)) * 0x846C_A68B) & LOW_32
    return x ^ (x >> 16)

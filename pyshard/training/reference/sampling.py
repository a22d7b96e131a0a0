"""References for the random ops, with the hashes of csrc/core/random.h, bit for bit."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pyshard.head import keys, ops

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
    """Shift zeros in, where `>>` would copy the sign."""
    return (bits >> places) & ((1 << (64 - places)) - 1)


def hash64(key: int, counters: Tensor) -> Tensor:
    """Compute SplitMix64 on int64 tensors, whose products wrap around."""
    x = (counters + 1) * signed(0x9E37_79B9_7F4A_7C15) + signed(key)
    x = (x ^ shift_right(x, 30)) * signed(0xBF58_476D_1CE4_E5B9)
    x = (x ^ shift_right(x, 27)) * signed(0x94D0_49BB_1331_11EB)
    return x ^ shift_right(x, 31)


def hash32(x: Tensor) -> Tensor:
    """Hash the low 32 bits."""
    x = x & LOW_32
    x = ((x ^ (x >> 16)) * 0x7FEB_352D) & LOW_32
    x = ((x ^ (x >> 15)) * 0x846C_A68B) & LOW_32
    return x ^ (x >> 16)


def init_centres(op: ops.InitCentres) -> None:
    rows, width = op.out.shape
    unit = op.deviation * (math.sqrt(3) / 0x10000)
    for piece in pieces(rows, width):
        start, stop = (op.first_class + row for row in (piece.start, piece.stop))
        bits = hash64(op.key, torch.arange(start * width, stop * width, device=op.out.device))
        total = torch.full_like(bits, -2 * 0xFFFF)
        for shift in (0, 16, 32, 48):
            total += (bits >> shift) & 0xFFFF
        op.out[piece] = (total.float() * unit).view(-1, width)


def mark_classes(op: ops.MarkClasses) -> None:
    count, device = len(op.marks), op.marks.device
    # Room for whole chunks, and then one place for the labels that are not ours.
    marks = op.marks.new_zeros(len(op.counts) * ops.CHUNK + 1)
    key = keys.numbered(op.key_prefix, int(op.draws))
    for piece in pieces(count, 1):
        classes = torch.arange(piece.start, piece.stop, device=device) + op.first_class
        marks[piece] = shift_right(hash64(key, classes), 11) < op.threshold
    own = op.labels - op.first_class
    is_ours = (own >= 0) & (own < count)
    if op.ignore_index is not None:
        is_ours &= op.labels != op.ignore_index
    marks.index_fill_(0, torch.where(is_ours, own, len(marks) - 1), 1)
    op.marks.copy_(marks[:count])
    op.counts.copy_(marks[:-1].view(-1, ops.CHUNK).sum(1))


def list_classes(op: ops.ListClasses) -> None:
    marked_so_far = op.marks.cumsum(0)
    wanted = torch.arange(1, len(op.index) + 1, device=op.index.device)
    op.index.copy_(torch.searchsorted(marked_so_far, wanted))
    if op.sampled is not None:
        op.sampled.copy_(marked_so_far[-1])

"""The twins that draw random numbers. They give exactly the kernels' centres and samples."""

import math

import torch

from pyshard.head import keys, ops
from pyshard.training.reference.hashes import hash64, pieces, shift_right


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

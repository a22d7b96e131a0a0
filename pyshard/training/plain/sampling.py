"""The twins that draw random numbers. They give exactly the kernels' centres and samples."""

import math

import torch

from pyshard.head import keys, passes
from pyshard.training.plain.hashes import hash64, pieces, shift_right


def draw_centres(work: passes.DrawCentres) -> None:
    rows, width = work.out.shape
    unit = work.deviation * (math.sqrt(3) / 0x10000)
    for piece in pieces(rows, width):
        start, stop = (work.first_class + row for row in (piece.start, piece.stop))
        bits = hash64(work.key, torch.arange(start * width, stop * width, device=work.out.device))
        total = torch.full_like(bits, -2 * 0xFFFF)
        for shift in (0, 16, 32, 48):
            total += (bits >> shift) & 0xFFFF
        work.out[piece] = (total.float() * unit).view(-1, width)


def mark_sample(work: passes.MarkSample) -> None:
    count, device = len(work.marks), work.marks.device
    # Room for whole chunks, and then one place for the labels that are not ours.
    marks = work.marks.new_zeros(len(work.counts) * passes.CHUNK + 1)
    key = keys.numbered(work.key_prefix, int(work.draws))
    for piece in pieces(count, 1):
        classes = torch.arange(piece.start, piece.stop, device=device) + work.first_class
        marks[piece] = shift_right(hash64(key, classes), 11) < work.threshold
    own = work.labels - work.first_class
    is_ours = (own >= 0) & (own < count)
    if work.ignore_index is not None:
        is_ours &= work.labels != work.ignore_index
    marks.index_fill_(0, torch.where(is_ours, own, len(marks) - 1), 1)
    work.marks.copy_(marks[:count])
    work.counts.copy_(marks[:-1].view(-1, passes.CHUNK).sum(1))


def list_sample(work: passes.ListSample) -> None:
    marked_so_far = work.marks.cumsum(0)
    wanted = torch.arange(1, len(work.index) + 1, device=work.index.device)
    work.index.copy_(torch.searchsorted(marked_so_far, wanted))
    if work.sampled is not None:
        work.sampled.copy_(marked_so_far[-1])

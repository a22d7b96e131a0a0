"""Resharding between live ranks, by the same plan as in memory and on disk."""

import math
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.partition import Partition, Run, plan
from pyshard.resharding.arrays import sliced_concat
from pyshard.training.backend import empty
from pyshard.training.collectives import Ranks

_BUFFER_BYTES = 64 << 20


def _size(partition: Partition, rank: int) -> int:
    return partition.sizes[rank] if rank < partition.world_size else 0


def _describe(local: Any, source: Any, target: Any, ranks: Ranks) -> str:
    if not isinstance(local, Tensor) or local.ndim == 0:
        raise ArgumentTypeError("local must be a tensor, with classes along its first axis.")
    for name, partition in (("source", source), ("target", target)):
        if not isinstance(partition, Partition):
            raise ArgumentTypeError(f"{name} must be a Partition, got {type(partition).__name__}.")
        if partition.world_size > ranks.size:
            raise ArgumentError(
                f"{name} is for {partition.world_size} ranks, but the group has {ranks.size}."
            )
    if len(local) != _size(source, ranks.rank):
        raise ArgumentError(
            f"local has {len(local)} classes, but source gives this rank "
            f"{_size(source, ranks.rank)}."
        )
    return f"{local.dtype} rows of shape {tuple(local.shape[1:])}, from {source} to {target}"


def redistribute(
    local: Tensor, source: Partition, target: Partition, *, group: Any = None
) -> Tensor:
    """This rank's shard under `target`, from every rank's under `source`. A collective call.

    Classes go straight from their old rank to their new one. A partition may be for fewer ranks
    than the group has: the others pass, or get, a tensor with no rows.
    """
    ranks = Ranks.of(group)
    views = ranks.together(lambda: _describe(local, source, target, ranks))
    for rank, view in enumerate(views):
        if view != views[0]:
            raise ArgumentError(f"Rank 0 has {views[0]}, but rank {rank} has {view}.")
    runs, local = plan(source, target), local.detach()
    out = empty((_size(target, ranks.rank), *local.shape[1:]), local.dtype, local.device)
    row_bytes = math.prod(local.shape[1:]) * local.itemsize
    if crossing := [run for run in runs if run.source != run.target and row_bytes]:
        peers = max(Counter(rank for run in crossing for rank in (run.source, run.target)).values())
        step = max(1, _BUFFER_BYTES // peers // row_bytes)
        ours = [run for run in crossing if ranks.rank in (run.source, run.target)]
        for done in range(0, max((run.stop - run.start for run in ours), default=0), step):
            pieces = [
                Run(
                    r.source,
                    r.start + done,
                    min(r.start + done + step, r.stop),
                    r.target,
                    r.offset + done,
                )
                for r in ours
            ]
            _exchange([piece for piece in pieces if piece.start < piece.stop], local, out, ranks)
    for run in runs:
        if run.source == run.target == ranks.rank:
            sliced_concat(
                [(local, run.start, run.stop)],
                out=out[run.offset : run.offset + run.stop - run.start],
            )
    return out


def _exchange(pieces: list[Run], local: Tensor, out: Tensor, ranks: Ranks) -> None:
    # gloo sends only host memory, and neither backend knows every dtype.
    device = "cpu" if dist.get_backend(ranks.group) == "gloo" else local.device
    operations, arrivals = [], []
    for piece in pieces:
        if piece.source == ranks.rank:
            call, peer, rows = (
                dist.isend,
                piece.target,
                local[piece.start : piece.stop].to(device).contiguous(),
            )
        else:
            place = out[piece.offset : piece.offset + piece.stop - piece.start]
            call, peer = dist.irecv, piece.source  # type: ignore[assignment]
            rows = (
                place
                if place.device == torch.device(device)
                else torch.empty_like(place, device=device)
            )
            arrivals += [(place, rows)] * (rows is not place)
        peer = peer if ranks.group is None else dist.get_global_rank(ranks.group, peer)
        operations.append(
            dist.P2POp(
                call, rows.as_strided([rows.numel()], [1]).view(torch.uint8), peer, ranks.group
            )
        )
    for request in dist.batch_isend_irecv(operations):
        request.wait()
    for place, rows in arrivals:
        place.copy_(rows)

"""Resharding between live ranks, by the same plan as in memory and on disk."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from pyshard.errors import ArgumentError, ArgumentTypeError
from pyshard.partition import Partition, Segment, plan
from pyshard.resharding.arrays import sliced_concat
from pyshard.training.backend import empty
from pyshard.training.communicator import Message, TorchCommunicator

# What one rank sends and receives at a time, and so the most that it may need to stage.
_BUFFER_BYTES = 64 << 20


def redistribute(
    local: Tensor, source: Partition, target: Partition, *, group: Any = None
) -> Tensor:
    """Reshard a tensor between live ranks, and return this rank's new shard. A collective call.

    Classes go straight from their old rank to their new one. A partition may be for fewer ranks
    than the group has: the other ranks pass, or get, a tensor with no rows.

    Args:
        local: This rank's shard, with classes along the first axis. The result is on its device,
            whichever devices the group's backend serves.
        source: How the classes are split now.
        target: How the classes are to be split.
        group: The process group, by default all processes.
    """
    comm = TorchCommunicator.from_group(group)
    if isinstance(local, Tensor):
        comm = comm.on_device(local.device)
    requests = comm.run_on_all_ranks(lambda: _describe(local, source, target, comm))
    for rank, request in enumerate(requests):
        if request != requests[0]:
            raise ArgumentError(f"Rank 0 has {requests[0]}, but rank {rank} has {request}.")

    segments = plan(source, target)
    local = local.detach()
    out = comm.run_locally(lambda: _new_shard(local, segments, target, comm.rank))
    _move_between_ranks(
        local, out, [segment for segment in segments if segment.source != segment.target], comm
    )
    return out


def _size(partition: Partition, rank: int) -> int:
    return partition.sizes[rank] if rank < partition.world_size else 0


def _describe(local: Any, source: Any, target: Any, comm: TorchCommunicator) -> str:
    """Check this rank's arguments, and describe what all ranks must agree on."""
    if not isinstance(local, Tensor) or local.ndim == 0:
        raise ArgumentTypeError("local must be a tensor, with classes along its first axis.")
    if local.layout != torch.strided or local.is_meta:
        raise ArgumentTypeError(
            f"local must be a dense tensor with values, got a {local.layout} one on {local.device}."
        )
    for name, partition in (("source", source), ("target", target)):
        if not isinstance(partition, Partition):
            raise ArgumentTypeError(f"{name} must be a Partition, got {type(partition).__name__}.")
        if partition.world_size > comm.world_size:
            raise ArgumentError(
                f"{name} is for {partition.world_size} ranks, but the group has {comm.world_size}."
            )
    if len(local) != _size(source, comm.rank):
        raise ArgumentError(
            f"local has {len(local)} classes, but source gives this rank "
            f"{_size(source, comm.rank)}."
        )
    return f"{local.dtype} rows of shape {tuple(local.shape[1:])}, from {source} to {target}"


def _room(segment: Segment, out: Tensor) -> Tensor:
    return out[segment.offset : segment.offset + segment.stop - segment.start]


def _new_shard(local: Tensor, segments: list[Segment], target: Partition, rank: int) -> Tensor:
    """Allocate this rank's new shard, and copy in the classes that stay on the rank."""
    out = empty((_size(target, rank), *local.shape[1:]), local.dtype, local.device)
    for segment in segments:
        if segment.source == segment.target == rank:
            sliced_concat([(local, segment.start, segment.stop)], out=_room(segment, out))
    return out


def _move_between_ranks(
    local: Tensor, out: Tensor, segments: list[Segment], comm: TorchCommunicator
) -> None:
    row_bytes = math.prod(local.shape[1:]) * local.itemsize
    if not segments or not row_bytes:
        return
    # Both ends of a segment must cut it alike, so the busiest rank sets the size for all.
    peers = Counter(segment.source for segment in segments) + Counter(
        segment.target for segment in segments
    )
    rows_at_once = max(1, _BUFFER_BYTES // max(peers.values()) // row_bytes)
    longest = max(segment.stop - segment.start for segment in segments)

    sends, receives = [], []
    for segment in segments:
        if segment.source == comm.rank:
            sends.append(Message(segment.target, local[segment.start : segment.stop]))
        elif segment.target == comm.rank:
            receives.append(Message(segment.source, _room(segment, out)))

    comm = comm.connect()
    for start in range(0, longest, rows_at_once):
        stop = start + rows_at_once
        comm.exchange(_pieces(sends, start, stop), _pieces(receives, start, stop))


def _pieces(messages: list[Message], start: int, stop: int) -> list[Message]:
    return [Message(peer, rows[start:stop]) for peer, rows in messages if start < len(rows)]

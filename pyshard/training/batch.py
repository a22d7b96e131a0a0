"""From each rank's batch to the global one and its sample of classes.

That takes one collective and one wait for the device, although sizes vary: every rank sends as
many rows as the largest batch lately had, and again only if that proves too few.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyshard.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, PyshardError
from pyshard.partition import Partition
from pyshard.training.collectives import Ranks
from pyshard.training.kernels import arithmetic_dtype, key
from pyshard.training.shard import Shard

# The batch size or -1 for an error, whether a gradient is needed, and a hash of the settings.
_HEADER = 3


@dataclass(frozen=True)
class GlobalBatch:
    ranks: Ranks
    samples: Partition
    embeddings: Tensor
    needs_gradient: bool
    # This rank's sampled classes, counted from its first. None is all.
    index: Tensor | None
    # Each sample's class among this rank's, and its place in `index`. Negative if it is not ours.
    labels: Tensor
    slots: Tensor

    @property
    def own(self) -> slice:
        rows = self.samples.range(self.ranks.rank)
        return slice(rows.start, rows.stop)

    def return_gradient(self, gradient: Tensor) -> Tensor:
        """From this rank's share of every sample's gradient to the whole of its own samples'."""
        sizes = self.samples.sizes
        if len(sizes) == 1 or not any(sizes):
            return gradient
        if len(set(sizes)) == 1:
            return self.ranks.scatter_sum(gradient.view(len(sizes), sizes[0], -1))
        padded = torch.nn.utils.rnn.pad_sequence(
            list(gradient.split(list(sizes))), batch_first=True
        )
        return self.ranks.scatter_sum(padded)[: sizes[self.ranks.rank]]


def _check(embeddings: Any, labels: Any, weight: Tensor) -> None:
    for name, tensor in (("embeddings", embeddings), ("labels", labels)):
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    if embeddings.ndim != 2 or embeddings.shape[1] != weight.shape[1]:
        raise ArgumentError(
            f"embeddings must have shape (batch, {weight.shape[1]}), the head's embedding size, "
            f"got {tuple(embeddings.shape)}."
        )
    if not embeddings.is_floating_point():
        raise ArgumentTypeError(f"embeddings must be floats, got {embeddings.dtype}.")
    if embeddings.device != weight.device:
        raise ArgumentError(
            f"embeddings are on {embeddings.device}, but the head is on {weight.device}."
        )
    if labels.numel() and (
        labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool
    ):
        raise ArgumentTypeError(f"labels must be integers, got {labels.dtype}.")
    if labels.shape not in ((len(embeddings),), (len(embeddings), 1)):
        raise ArgumentError(
            f"labels must have shape ({len(embeddings)},), one for each embedding, got "
            f"{tuple(labels.shape)}."
        )


class Gatherer:
    def __init__(self) -> None:
        self._capacity = 0

    def __call__(
        self, embeddings: Any, labels: Any, weight: Tensor, shard: Shard, drawn: Tensor | None
    ) -> GlobalBatch:
        """`drawn` marks the classes that are sampled by chance, and ends in a spare entry."""
        ranks, classes, given = shard.ranks, shard.classes, (embeddings, labels, weight)
        use = "unsampled" if drawn is None else "sampled"
        settings = f"{shard.partition.num_classes} x {weight.shape[1]} {use} {weight.dtype} centres"
        fingerprint = key(settings) >> 1
        try:
            _check(*given)
            header = len(labels), int(embeddings.requires_grad), fingerprint
        except PyshardError:
            if ranks.size == 1:
                raise
            header = -1, 0, fingerprint
            embeddings, labels = weight[:0], weight.new_empty(0)
        embeddings = embeddings.detach().to(arithmetic_dtype(weight.dtype))
        labels = labels.reshape(-1).to(weight.device, torch.int64, non_blocking=weight.is_cuda)

        while True:
            headers, all_labels, all_embeddings = self._exchange(header, labels, embeddings, ranks)
            is_real = torch.arange(all_labels.shape[1], device=weight.device) < headers[:, :1]
            is_wrong = is_real & ((all_labels < 0) | (all_labels >= shard.partition.num_classes))
            local = all_labels - classes.start
            local = torch.where(is_real & (local >= 0) & (local < len(classes)), local, -1)
            counts = [is_wrong.sum()]
            if drawn is not None:
                drawn.index_fill_(0, local.view(-1) % len(drawn), True)[-1].fill_(False)
                places = drawn.cumsum(0, dtype=torch.int32)
                counts.append(places[-1].long())
            numbers = torch.cat([headers.T.reshape(-1), torch.stack(counts)]).tolist()
            sizes, needs, prints = (numbers[i * ranks.size :][: ranks.size] for i in range(_HEADER))
            wrong, *sampled = numbers[_HEADER * ranks.size :]
            if len(set(prints)) > 1:
                kinds = " and ".join(dict.fromkeys(ranks.gather_objects(settings)))
                raise ArgumentError(f"Every rank's head must be the same, but they have {kinds}.")
            if min(sizes) < 0:
                ranks.together(lambda: _check(*given))
            if not max(sizes) <= self._capacity <= 2 * max(sizes):
                self._capacity = max(sizes)
            if max(sizes) <= all_labels.shape[1]:
                break
        if wrong:
            raise OutOfRangeError(
                f"Labels must be from 0 to {shard.partition.num_classes - 1}, but rank "
                f"{int(is_wrong.nonzero()[0, 0])} has {int(all_labels[is_wrong][0])}. Is "
                "num_classes right?"
            )

        def joined(padded: Tensor) -> Tensor:
            if min(sizes) == padded.shape[1]:
                return padded.flatten(0, 1)
            return torch.cat([part[:size] for part, size in zip(padded, sizes, strict=True)])

        index, slots = None, (local := joined(local))
        if drawn is not None:
            index = torch.searchsorted(
                places, torch.arange(1, sampled[0] + 1, dtype=torch.int32, device=weight.device)
            )
            slots = torch.where(local >= 0, places[local] - 1, local)
        return GlobalBatch(
            ranks, Partition(sizes), joined(all_embeddings), any(needs), index, local, slots
        )

    def _exchange(
        self, header: tuple[int, ...], labels: Tensor, embeddings: Tensor, ranks: Ranks
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each of the three from every rank, cut or padded to the capacity."""
        capacity, width = len(labels) if ranks.size == 1 else self._capacity, embeddings.shape[1]
        floats = 0 if ranks.size == 1 else capacity * width
        packet = labels.new_zeros(_HEADER + capacity + -(-floats * embeddings.itemsize // 8))
        for position, value in enumerate(header):
            packet[position].fill_(value)
        if ranks.size == 1:
            return packet[None, :_HEADER], labels[None], embeddings[None]

        def parts(packets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            rows = packets.view(embeddings.dtype)[
                :, 8 // embeddings.itemsize * (_HEADER + capacity) :
            ][:, :floats]
            return (
                packets[:, :_HEADER],
                packets[:, _HEADER : _HEADER + capacity],
                rows.unflatten(1, (capacity, width)),
            )

        for part, values in zip(parts(packet[None])[1:], (labels, embeddings), strict=True):
            part[0, : len(values)] = values[:capacity]
        return parts(ranks.gather(packet))

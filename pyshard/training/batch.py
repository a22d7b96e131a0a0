"""From each rank's batch to the global one and its sample: one collective, and one wait."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyshard.errors import ArgumentError, ArgumentTypeError, PyshardError
from pyshard.head import packets, sampling
from pyshard.head.keys import key
from pyshard.head.packets import HEADER_LENGTH, Header
from pyshard.head.shard import Shard
from pyshard.partition import Partition
from pyshard.training.backend import TorchBackend, arithmetic_dtype
from pyshard.training.collectives import Ranks


@dataclass(frozen=True, kw_only=True)
class GlobalBatch:
    ranks: Ranks
    samples: Partition
    embeddings: Tensor
    labels: Tensor
    needs_gradient: bool
    # This rank's sampled classes, counted from its first. None is all.
    index: Tensor | None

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


def holds_every_label(dtype: torch.dtype, num_classes: int) -> bool:
    """For a dtype of floats, which skips whole numbers beyond some size."""
    return num_classes - 1 <= 2 / torch.finfo(dtype).eps


def _check(embeddings: Any, labels: Any, weight: Tensor, num_classes: int) -> None:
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
        problem = f"labels must be integers, got {labels.dtype}"
        if labels.is_floating_point() and not holds_every_label(labels.dtype, num_classes):
            raise ArgumentTypeError(
                f"{problem}, which cannot tell {num_classes} classes apart. They may have been "
                "rounded already, so keep them as torch.int64 from the dataset on."
            )
        raise ArgumentTypeError(f"{problem}.")
    if labels.shape not in ((len(embeddings),), (len(embeddings), 1)):
        raise ArgumentError(
            f"labels must have shape ({len(embeddings)},), one for each embedding, got "
            f"{tuple(labels.shape)}."
        )


@dataclass(frozen=True)
class _Exchanged:
    """Every rank's batch, along a first axis, cut or padded to one length."""

    headers: Tensor | None  # None where there is only our own.
    labels: Tensor
    embeddings: Tensor


@dataclass(frozen=True)
class _Report:
    """What the host must know before it can go on."""

    headers: list[Header]
    labels: NDArray[np.int64]
    sampled: int


def _exchange(
    header: Header, labels: Tensor, embeddings: Tensor, capacity: int, ranks: Ranks
) -> _Exchanged:
    if ranks.size == 1:
        return _Exchanged(None, labels[None], embeddings[None])
    width, per_integer = embeddings.shape[1], 8 // embeddings.itemsize
    integers = HEADER_LENGTH + capacity

    def embeddings_in(rows_of_packets: Tensor) -> Tensor:
        floats = rows_of_packets.view(embeddings.dtype)[:, integers * per_integer :]
        return torch.unflatten(floats[:, : capacity * width], 1, (capacity, width))

    sent = min(len(labels), capacity)
    packet = labels.new_full([integers + -(-capacity * width // per_integer)], packets.NO_LABEL)
    packet[:HEADER_LENGTH].copy_(torch.tensor(header, device="cpu"), non_blocking=packet.is_cuda)
    packet[HEADER_LENGTH : HEADER_LENGTH + sent] = labels[:sent]
    embeddings_in(packet[None])[0, :sent] = embeddings[:sent]
    received = ranks.gather(packet)
    return _Exchanged(
        headers=received[:, :HEADER_LENGTH],
        labels=received[:, HEADER_LENGTH:integers].contiguous(),
        embeddings=embeddings_in(received),
    )


def _report(own: Header, exchanged: _Exchanged, marks: sampling.Marks | None) -> _Report:
    """The step's one wait for the device."""
    parts = [exchanged.labels.view(-1)]
    if exchanged.headers is not None:
        parts.append(exchanged.headers.reshape(-1))
    if marks is not None:
        parts.append(marks.counts)
    numbers = torch.cat(parts).cpu().numpy()

    labels, rest = numbers[: len(parts[0])], numbers[len(parts[0]) :]
    headers = [own]
    if exchanged.headers is not None:
        rows, rest = rest[: len(parts[1])], rest[len(parts[1]) :]
        headers = [Header(*row) for row in rows.reshape(-1, HEADER_LENGTH).tolist()]
    return _Report(headers, labels.reshape(exchanged.labels.shape), sampled=int(rest.sum()))


def _without_padding(padded: Tensor, sizes: list[int]) -> Tensor:
    if min(sizes) == padded.shape[1]:
        return padded.flatten(0, 1).contiguous()
    return torch.cat([part[:size] for part, size in zip(padded, sizes, strict=True)]).contiguous()


class Gatherer:
    def __init__(self) -> None:
        self._capacity = 0

    def __call__(
        self,
        embeddings: Any,
        labels: Any,
        weight: Tensor,
        shard: Shard[Ranks],
        draw: sampling.Draw | None,
        backend: TorchBackend,
        *,
        unverified: int,
    ) -> GlobalBatch:
        """A collective call. One rank's wrong batch raises the same error on all."""
        ranks, num_classes = shard.ranks.on(weight.device), shard.partition.num_classes
        use = "unsampled" if draw is None else "sampled"
        settings = f"{num_classes} x {weight.shape[1]} {use} {weight.dtype} centres"
        fingerprint = key(settings) >> 1
        try:
            _check(embeddings, labels, weight, num_classes)
            header = Header(len(labels), int(embeddings.requires_grad), fingerprint, unverified)
            own_embeddings, own_labels = embeddings, labels
        except PyshardError:
            if ranks.size == 1:
                raise
            header = Header(packets.REFUSED, 0, fingerprint, unverified)
            own_embeddings, own_labels = weight[:0], weight.new_empty(0)
        own_embeddings = own_embeddings.detach().to(arithmetic_dtype(weight.dtype))
        own_labels = own_labels.to(weight.device, torch.int64, non_blocking=weight.is_cuda)
        own_labels = own_labels.reshape(-1).contiguous()

        while True:
            exchanged = _exchange(header, own_labels, own_embeddings, self._capacity, ranks)
            marks = None
            if draw is not None:
                marks = sampling.mark_sample(draw, exchanged.labels.view(-1), shard, backend)
            report = _report(header, exchanged, marks)
            sizes = [each.size for each in report.headers]
            if any(each.fingerprint != fingerprint for each in report.headers):
                kinds = " and ".join(dict.fromkeys(ranks.gather_objects(settings)))
                raise ArgumentError(f"Every rank's head must be the same, but they have {kinds}.")
            if packets.REFUSED in sizes:
                ranks.together(lambda: _check(embeddings, labels, weight, num_classes))
            self._capacity = packets.next_capacity(self._capacity, sizes)
            if max(sizes) <= exchanged.labels.shape[1]:
                break

        packets.require_valid_labels(report.labels, sizes, num_classes)
        packets.warn_of_equal_shards(report.headers)
        return GlobalBatch(
            ranks=ranks,
            samples=Partition(sizes),
            embeddings=_without_padding(exchanged.embeddings, sizes),
            labels=_without_padding(exchanged.labels, sizes),
            needs_gradient=any(each.needs_gradient for each in report.headers),
            index=sampling.list_sample(marks, report.sampled, backend) if marks else None,
        )

"""torch's part in gathering the global batch."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyshard.head import batch, packets
from pyshard.head.packets import HEADER_LENGTH, Header
from pyshard.training.backend import arithmetic_dtype


class Gatherer(batch.Gatherer):
    tensor_type = Tensor

    def _device(self, tensor: Tensor) -> torch.device:
        return tensor.device

    def _needs_gradient(self, embeddings: Tensor) -> bool:
        return embeddings.requires_grad

    def _converted(
        self, embeddings: Tensor, labels: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        labels = labels.to(weight.device, torch.int64, non_blocking=weight.is_cuda)
        real = arithmetic_dtype(weight.dtype)
        return embeddings.detach().to(real), labels.reshape(-1).contiguous()

    def _replaced(self, labels: Tensor, old: int, new: int) -> Tensor:
        return labels.masked_fill(labels == old, new)

    def _exchange(
        self, header: Header, labels: Tensor, embeddings: Tensor, ranks: Any
    ) -> batch.Exchanged:
        capacity, width, per_integer = self._capacity, embeddings.shape[1], 8 // embeddings.itemsize
        integers = HEADER_LENGTH + capacity

        def embeddings_in(rows_of_packets: Tensor) -> Tensor:
            floats = rows_of_packets.view(embeddings.dtype)[:, integers * per_integer :]
            return torch.unflatten(floats[:, : capacity * width], 1, (capacity, width))

        sent = min(len(labels), capacity)
        packet = labels.new_full([integers + -(-capacity * width // per_integer)], packets.NO_LABEL)
        on_host = torch.tensor(header, device="cpu")
        packet[:HEADER_LENGTH].copy_(on_host, non_blocking=packet.is_cuda)
        packet[HEADER_LENGTH : HEADER_LENGTH + sent] = labels[:sent]
        embeddings_in(packet[None])[0, :sent] = embeddings[:sent]
        received = ranks.gather(packet)
        return batch.Exchanged(
            headers=received[:, :HEADER_LENGTH],
            labels=received[:, HEADER_LENGTH:integers].contiguous(),
            embeddings=embeddings_in(received),
        )

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts)

    def _on_host(self, numbers: Tensor) -> NDArray[np.int64]:
        return numbers.cpu().numpy()

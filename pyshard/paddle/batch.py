"""Paddle's part in gathering the global batch."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from pyshard.head import batch, packets
from pyshard.head.layer import real_dtype
from pyshard.head.packets import HEADER_LENGTH, Header
from pyshard.paddle.tensors import beside, joined


class Gatherer(batch.Gatherer):
    tensor_type = Tensor

    def _device(self, tensor: Tensor) -> str:
        return str(tensor.place)

    def _needs_gradient(self, embeddings: Tensor) -> bool:
        return not embeddings.stop_gradient

    def _converted(
        self, embeddings: Tensor, labels: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        labels = beside(labels.detach(), weight).astype("int64")
        return embeddings.detach().astype(real_dtype(weight)), labels.flatten().contiguous()

    def _replaced(self, labels: Tensor, old: int, new: int) -> Tensor:
        if not labels.shape[0]:
            return labels
        return paddle.where(labels == old, paddle.full_like(labels, new), labels)

    def _exchange(
        self, header: Header, labels: Tensor, embeddings: Tensor, ranks: Any
    ) -> batch.Exchanged:
        """In two parts, since Paddle's views of a tensor as another dtype cannot be relied on."""
        capacity = max(self._capacity, 1)
        sent = min(labels.shape[0], capacity)
        integers = paddle.to_tensor([*header, *[packets.NO_LABEL] * capacity], "int64")
        floats = paddle.zeros([capacity, embeddings.shape[1]], embeddings.dtype)
        if sent:
            integers[HEADER_LENGTH : HEADER_LENGTH + sent] = labels[:sent]
            floats[:sent] = embeddings[:sent]
        received = ranks.gather(integers)
        return batch.Exchanged(
            headers=received[:, :HEADER_LENGTH].contiguous(),
            labels=received[:, HEADER_LENGTH:].contiguous(),
            embeddings=ranks.gather(floats),
        )

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return joined(parts)

    def _on_host(self, numbers: Tensor) -> NDArray[np.int64]:
        return np.asarray(numbers.numpy())

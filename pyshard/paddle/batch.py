"""Paddle's part in gathering the global batch."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from pyshard.head import batch, packets
from pyshard.head.layer import real_dtype
from pyshard.head.packets import HEADER_LENGTH, Header
from pyshard.paddle.tensors import beside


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

    def _exchange(
        self, header: Header, labels: Tensor, embeddings: Tensor, ranks: Any
    ) -> batch.Exchanged:
        capacity, width = self._capacity, embeddings.shape[1]
        per_integer = 8 // embeddings.element_size()
        integers, sent = HEADER_LENGTH + capacity, min(labels.shape[0], capacity)
        parts = [paddle.to_tensor(list(header), "int64")]
        if capacity:
            padded = paddle.full([capacity], packets.NO_LABEL, "int64")
            length = -(-capacity * width // per_integer) * per_integer
            floats = paddle.zeros([length], embeddings.dtype)
            if sent:
                padded[:sent] = labels[:sent]
                floats[: sent * width] = embeddings[:sent].flatten()
            # Only of whole tensors: Paddle's view of a slice, as another dtype, starts elsewhere.
            parts += [padded, floats.view("int64")]
        received = ranks.gather(paddle.concat(parts))
        start = integers * per_integer
        floats = received.view(embeddings.dtype)[:, start : start + capacity * width]
        return batch.Exchanged(
            headers=received[:, :HEADER_LENGTH],
            labels=received[:, HEADER_LENGTH:integers].contiguous(),
            embeddings=_unflattened(floats, capacity, width),
        )

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return paddle.concat(parts)

    def _on_host(self, numbers: Tensor) -> NDArray[np.int64]:
        return np.asarray(numbers.numpy())


def _unflattened(floats: Tensor, rows: int, width: int) -> Tensor:
    shape = [floats.shape[0], rows, width]
    # To `reshape`, 0 means "as before".
    return floats.reshape(shape) if rows else paddle.empty(shape, floats.dtype)

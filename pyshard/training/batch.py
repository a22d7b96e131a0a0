"""torch's part in gathering the global batch."""

import torch
from torch import Tensor

from pyshard.head import batch
from pyshard.training.backend import arithmetic_dtype, to_device


class Gatherer(batch.Gatherer):
    tensor_type = Tensor

    def _device(self, tensor: Tensor) -> torch.device:
        return tensor.device

    def _is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def _needs_gradient(self, embeddings: Tensor) -> bool:
        return embeddings.requires_grad

    def _converted(
        self, embeddings: Tensor, labels: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        labels = to_device(labels, weight.device, torch.int64)
        embeddings = embeddings.detach().resolve_neg().to(arithmetic_dtype(weight.dtype))
        return embeddings.contiguous(), labels.flatten().contiguous()

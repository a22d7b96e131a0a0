"""Paddle's part in gathering the global batch."""

from paddle import Tensor

from pyshard.head import batch
from pyshard.head.forward import accumulate_dtype_of
from pyshard.paddle.tensors import to_device_of


class Gatherer(batch.Gatherer):
    tensor_type = Tensor

    def _device(self, tensor: Tensor) -> str:
        return str(tensor.place)

    def _is_on_host(self, tensor: Tensor) -> bool:
        return not tensor.place.is_gpu_place()

    def _needs_gradient(self, embeddings: Tensor) -> bool:
        return not embeddings.stop_gradient

    def _converted(
        self, embeddings: Tensor, labels: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        labels = to_device_of(labels.detach(), weight).astype("int64")
        embeddings = embeddings.detach().astype(accumulate_dtype_of(weight))
        return embeddings.contiguous(), labels.flatten().contiguous()

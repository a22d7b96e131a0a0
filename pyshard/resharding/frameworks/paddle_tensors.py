"""Paddle tensors, on the host or a GPU. Pinned memory is the host's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pyshard import _C, private_api
from pyshard.resharding.frameworks.base import CPU, HOST, Device, Framework


class Paddle(Framework):
    name = "Paddle"
    module_name = "paddle"

    def _view(self, array: Any, axis: int) -> _C.View:
        if not array.is_dense():
            raise TypeError("it is not a plain dense tensor")
        place = array.place
        if not (place.is_cpu_place() or place.is_gpu_place() or place.is_cuda_pinned_place()):
            raise TypeError(f"it is on {place}, not on the host or a GPU; call .cpu() first")
        # Unlike __dlpack__, this never involves a stream.
        return _C.View.of_dlpack(self.module.utils.dlpack.to_dlpack(array.detach()), axis)

    def device(self, array: Any) -> Device:
        place = array.place
        return Device("cuda", place.gpu_device_id()) if place.is_gpu_place() else CPU

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        with self._on_device_of(like):
            return self.module.empty(list(shape), dtype)

    def dtype(self, name: str) -> Any:
        return getattr(self.module, name)

    def mark_written(self, array: Any) -> None:
        private_api.mark_paddle_tensor_written(array)

    def stream(self, device: int) -> int:
        if device == HOST:
            return 0
        paddle = self.module
        return int(paddle.device.current_stream(paddle.CUDAPlace(device)).stream_base.cuda_stream)

    @contextmanager
    def operating_on(self, array: Any) -> Iterator[None]:
        # Under the caller's mixed precision, operators may round what they only had to copy.
        with self._on_device_of(array), self.module.amp.auto_cast(enable=False):
            yield

    def detach(self, array: Any) -> Any:
        return array.detach()

    def _on_device_of(self, array: Any) -> Any:
        """Paddle's operators run on its current place, wherever their inputs are."""
        paddle, device = self.module, self.device(array)
        place = paddle.CPUPlace() if device == CPU else paddle.CUDAPlace(device.ordinal)
        return private_api.paddle_place_guard(paddle, place)


PADDLE = Paddle()

"""torch tensors, on any device that has memory."""

import sys
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from pyshard import _C
from pyshard.resharding.frameworks.base import CPU, HOST, Device, Framework


class Torch(Framework):
    name = "torch"
    module_name = "torch"

    def _view(self, array: Any, axis: int) -> _C.View:
        # A head's step comes here dozens of times, so the usual tensor meets few checks.
        if type(array) not in _plain_classes():
            _require_plain(array)
        if array.is_conj() or array.is_neg():
            raise TypeError("it is a lazily conjugated or negated view")
        if not (array.is_cpu or array.is_cuda):
            return _view_on_other_device(array, axis)
        try:
            # Unlike __dlpack__, this waits for no stream, and minds neither gradients nor which
            # device is current.
            capsule = sys.modules["torch"].to_dlpack(array)
        except (BufferError, RuntimeError):
            _require_plain(array)  # For a better reason than torch's.
            raise
        return _C.View.of_torch(capsule, array.untyped_storage(), axis)

    def device(self, array: Any) -> Device:
        if array.is_cpu:
            return CPU
        device = array.device
        return Device(device.type, device.index)

    def empty(self, shape: Sequence[int], dtype: Any, like: Any) -> Any:
        return self.module.empty(tuple(shape), dtype=dtype, device=like.device)

    def allocate(
        self, shapes: Sequence[tuple[int, ...]], dtype: Any, like: Any, axis: int
    ) -> tuple[list[Any], list[_C.View]]:
        if not (like.is_cpu or like.is_cuda):
            return super().allocate(shapes, dtype, like, axis)
        torch, device = self.module, like.device
        tensors = [torch.empty(*shape, dtype=dtype, device=device) for shape in shapes]
        if type(tensors[0]) is not torch.Tensor:  # A mode such as FakeTensorMode made it.
            return tensors, [self.view(tensor, axis, "the result") for tensor in tensors]
        # These are new, so `view` would find nothing wrong.
        return tensors, [_C.View.of_dlpack(torch.to_dlpack(tensor), axis) for tensor in tensors]

    def address_space(self, array: Any) -> Hashable:
        if array.is_mps:  # Its "pointer" is a buffer's handle, plus an offset into the buffer.
            return int(array.untyped_storage().data_ptr())
        return self.device(array)

    def dtype(self, name: str) -> Any:
        return getattr(self.module, name)

    def readable(self, array: Any) -> Any:
        if array.is_conj() or array.is_neg():
            return array.resolve_conj().resolve_neg()
        return array

    def mark_written(self, array: Any) -> None:
        if not array.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(array)

    def stream(self, device: int) -> int:
        if device == HOST:
            return 0
        return int(self.module.cuda.current_stream(device).cuda_stream)

    def operating_on(self, array: Any) -> AbstractContextManager[Any]:
        # Only in this mode may both ordinary and inference tensors be written.
        context: AbstractContextManager[Any] = self.module.inference_mode()
        return context

    def detach(self, array: Any) -> Any:
        return array.detach()

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.to(dtype)


@cache
def _plain_classes() -> tuple[type, ...]:
    torch = sys.modules["torch"]
    return torch.Tensor, torch.nn.Parameter


def _require_plain(tensor: Any) -> None:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError("it is not a plain dense tensor")
    if tensor.is_meta:
        raise TypeError("it is on the meta device, which holds no values")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} has no memory of its own")


def _view_on_other_device(tensor: Any, axis: int) -> _C.View:
    """Describe a tensor's layout without DLPack, which knows only some kinds of device."""
    _require_plain(tensor)
    view = _C.View.unreachable(
        address=tensor.data_ptr(),
        shape=tensor.shape,
        strides=[stride * tensor.itemsize for stride in tensor.stride()],
        itemsize=tensor.itemsize,
        axis=axis,
    )
    storage = tensor.untyped_storage()
    low, high = view.extent
    if high > low and high > storage.data_ptr() + storage.nbytes():
        raise ValueError("its storage has been freed or shrunk")
    return view


TORCH = Torch()

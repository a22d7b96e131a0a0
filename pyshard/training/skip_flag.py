"""Skips an optimizer's step on all ranks, without the host having to wait for the decision."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyshard.head import ops, updates
from pyshard.training.backend import TorchBackend, device_and_pinned_zeros
from pyshard.training.communicator import TorchCommunicator

_PLAIN_TYPES = (nn.Parameter, Tensor)
_FUSED_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def stacked(numbers: Sequence[Tensor]) -> Tensor:
    """Stack numbers on the device of the first."""
    device = numbers[0].device
    return torch.stack([each if each.device == device else each.to(device) for each in numbers])


class SkipFlag:
    """One optimizer's flag on one device, which is set when a step is to be skipped."""

    def __init__(self, backend: TorchBackend) -> None:
        self.device = backend.device
        if backend.is_async:
            self._flags, self._mirror = device_and_pinned_zeros(2, self.device)
        else:
            self._flags = torch.zeros(2, dtype=torch.float32, device=self.device)
        # 1 if the latest step is to be skipped, or else 0.
        self.value = self._flags[0]
        self._warned = 0.0

    def decide(
        self,
        backend: TorchBackend,
        finite_checks: Sequence[Tensor],
        found_inf: Tensor | None,
        groups: Iterable[TorchCommunicator],
    ) -> None:
        """Set the flag, collectively. GradScaler's `found_inf` skips with no warning."""
        values = stacked(finite_checks)
        values = values if values.itemsize > 2 else values.float()
        if found_inf is not None:
            found_inf = found_inf.to(self.device, torch.float32)
        backend.run(ops.FlagNonFinite(values=values, found_inf=found_inf, flags=self._flags))
        for comm in groups:
            comm.all_reduce_max(self._flags)

    def read(self) -> bool:
        """Wait for the device, warn of any skipped step, and tell whether the latest is one."""
        is_skipped, count = self._flags.tolist()
        self._warn_of_new(count)
        return bool(is_skipped)

    def poll(self) -> None:
        """Warn of the skipped steps that the host has heard of by now."""
        count = self._mirror.tolist()[1]
        self._mirror.copy_(self._flags, non_blocking=True)
        self._warn_of_new(count)

    def _warn_of_new(self, count: float) -> None:
        if count > self._warned:
            self._warned = count
            updates.warn_of_skipped_step()


def _layout(tensor: Tensor) -> torch.memory_format | None:
    if tensor.is_contiguous():
        return torch.contiguous_format
    return torch.channels_last if tensor.is_contiguous(memory_format=torch.channels_last) else None


def _is_fusable(parameter: Tensor, gradient: Any) -> bool:
    """Whether torch's fused step takes this parameter and gradient, their layouts aside."""
    return (
        type(parameter) in _PLAIN_TYPES
        and type(gradient) is Tensor
        and parameter.is_cuda
        and not gradient.is_sparse
        and (dtype := parameter.dtype) is gradient.dtype
        and dtype in _FUSED_DTYPES
    )


def make_fusable(
    group: dict[str, Any], parameters: list[Tensor], states: Mapping[Tensor, Any]
) -> bool:
    """Whether torch's fused step, which can skip on the device, can take these parameters now.

    Their state is brought into the form which that needs. Missing state is left to a step that
    waits: the fused SGD would keep a momentum of garbage if its first step were skipped.
    """
    is_left_open = group["fused"] is None and group["foreach"] is None
    if not (group["fused"] or (is_left_open and not group["differentiable"])):
        return False  # The user has chosen another of torch's ways to step.
    names, counts_steps = updates.state_names(group), "betas" in group
    for parameter in parameters:
        gradient, state = parameter.grad, states.get(parameter, {})
        if gradient is None or not _is_fusable(parameter, gradient):
            return False
        if (layout := _layout(parameter)) is None or _layout(gradient) is not layout:
            return False
        for name in names:
            if (value := state.get(name)) is None:
                return False
            if _layout(value) is not layout:
                state[name] = value.contiguous(memory_format=layout)
        if counts_steps and not state["step"].is_cuda:
            state["step"] = state["step"].to(parameter.device, torch.float32)
    return True

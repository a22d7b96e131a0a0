"""Helpers for a backbone that FSDP2 has sharded, whose parameters and state are DTensors."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pyshard.training import private_api
from pyshard.training.communicator import TorchCommunicator


def is_dtensor(value: Any) -> bool:
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "placements")


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 has sharded a module, even while it shows whole parameters after a forward."""
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    is_wrapped = any(isinstance(child, wrapper) for child in module.modules())
    return is_wrapped or any(map(is_dtensor, module.parameters()))


def local(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor, in the same memory. Gradients must be off."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def sharding_groups(tensors: Iterable[Any]) -> list[TorchCommunicator]:
    """Return the groups over which any of the tensors is sharded, in one order on all ranks."""
    axes: dict[tuple[Any, int], None] = {}
    for tensor in filter(is_dtensor, tensors):
        for axis, placement in enumerate(tensor.placements):
            if not placement.is_replicate():
                axes[tensor.device_mesh, axis] = None
    return [TorchCommunicator.from_group(mesh.get_group(axis)) for mesh, axis in axes]


def norms(gradients: list[Any], order: float) -> list[Tensor]:
    """Return numbers whose norm is the norm of all these DTensors. A collective call."""
    alike: dict[Any, list[Any]] = {}
    found = []
    for gradient in gradients:
        if any(placement.is_partial() for placement in gradient.placements):
            found.append(torch.linalg.vector_norm(gradient.full_tensor(), order))
        else:
            alike.setdefault((gradient.device_mesh, gradient.placements), []).append(gradient)
    for members in alike.values():
        parts = [part for part in map(local, members) if part.numel()]
        parts = parts or [local(members[0]).new_zeros(1)]
        each = torch.stack([norm.double() for norm in private_api.norms(parts, order)])
        total = torch.linalg.vector_norm(each, order)
        for comm in sharding_groups(members[:1]):
            total = torch.linalg.vector_norm(comm.all_gather(total), order)
        found.append(total.to(torch.promote_types(members[0].dtype, torch.float32)))
    return found


def gathered(state: Any, *, is_wanted: bool) -> Any:
    """Gather a state dict's DTensors to the host of the ranks that want them. A collective call."""
    if is_dtensor(state):
        whole = state.full_tensor()
        return whole.cpu() if is_wanted else None
    if not isinstance(state, dict):
        return state
    result = copy.copy(state)  # With its metadata.
    for key, value in state.items():
        result[key] = gathered(value, is_wanted=is_wanted)
    return result


def like(whole: Any, model: Any) -> Any:
    """Shard `whole`, which every rank has, as `model` is, if that is a DTensor of its shape."""
    if not is_dtensor(model) or not isinstance(whole, Tensor) or whole.shape != model.shape:
        return whole
    from torch.distributed.tensor import DTensor, Replicate

    mesh = model.device_mesh
    replicated = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
    return replicated.redistribute(mesh, model.placements)

"""Keeps DDP from overwriting every rank's shard with rank 0's, and averaging their gradients."""

from typing import TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pyshard.errors import ArgumentError
from pyshard.head.base import BaseHead, class_buffers
from pyshard.head.shard import shard_of
from pyshard.training import private_api

Root = TypeVar("Root", bound=nn.Module)


def exclude_from_ddp(root: Root) -> Root:
    """Make DDP leave the heads inside a module alone, and return the module.

    Args:
        root: The module that DDP is about to wrap.
    """
    if isinstance(root, DistributedDataParallel):
        raise ArgumentError(
            "Call exclude_from_ddp before DDP wraps the module: by now it has overwritten the "
            "shards."
        )
    private_api.hide_from_ddp(root, names_to_hide(root))
    return root


def names_to_hide(root: nn.Module) -> list[str]:
    """Return the names of the centres and class buffers in a module."""
    names = [name for name, x in root.named_parameters(remove_duplicate=False) if shard_of(x)]
    for path, head in root.named_modules(remove_duplicate=False):
        if isinstance(head, BaseHead):
            names += [f"{path}.{name}".lstrip(".") for name in class_buffers(head)]
    return names


def require_excluded(weight: Tensor) -> None:
    """Refuse centres that the DDP which is running this forward pass has overwritten."""
    if any(weight is parameter for parameter in private_api.parameters_of_running_ddp()):
        raise ArgumentError(
            "The head is inside a module that DDP wraps, and DDP has overwritten each rank's "
            "centres with rank 0's. Call pyshard.exclude_from_ddp(module) before wrapping it, or "
            "wrap the backbone alone."
        )


def require_excluded_in_time(weight: Tensor) -> None:
    """Refuse centres that DDP is wrapping now. DDP's own error would give no remedy."""
    if any(weight is parameter for parameter in private_api.parameters_of_new_ddp()):
        raise ArgumentError(
            "DDP would overwrite each rank's centres with rank 0's. Call "
            "pyshard.exclude_from_ddp(module) before wrapping a module with the head in it, or "
            "wrap the backbone alone. Accelerate's prepare and Fabric's setup wrap in DDP too."
        )

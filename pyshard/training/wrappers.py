"""Removes what DDP, torch.compile, Accelerate and Fabric put around a module or an optimizer."""

import sys
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from pyshard import private_api


def without_wrappers(value: Any) -> Any:
    """Return the wrapped object, so that a checkpoint does not depend on the wrappers."""
    if isinstance(value, DataParallel | DistributedDataParallel):
        return without_wrappers(value.module)
    if isinstance(value, nn.Module) and (inner := private_api.compiled_module(value)) is not None:
        return without_wrappers(inner)
    for module, name, attribute in private_api.WRAPPERS:
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return without_wrappers(getattr(value, attribute))
    return value

"""Inspects, runs and freezes torch modules."""

from typing import Any

import torch
from torch import nn

from pyshard.errors import ArgumentError, ArgumentTypeError, ModelError, PyshardError, root_cause
from pyshard.private_api import NNCF_HOOKS
from pyshard.training import private_api
from pyshard.training.head import PartialFC
from pyshard.training.private_api import without_wrappers


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP and torch.compile."""
    require_module(model)
    inner: nn.Module = without_wrappers(model)
    return inner


def heads_in(model: nn.Module) -> list[PartialFC]:
    return [module for module in model.modules() if isinstance(module, PartialFC)]


def require_no_head(model: nn.Module, remedy: str) -> None:
    if heads_in(model):
        raise ArgumentError(
            f"{type(model).__name__} holds a PartialFC, whose centres differ between ranks. "
            + remedy
        )


def is_quantized(model: nn.Module) -> bool:
    return any(name.endswith(NNCF_HOOKS) for name, _ in model.named_modules())


def run_forward(model: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """Run one forward pass on inputs that the user chose, and name them if it fails."""
    try:
        with torch.no_grad():
            return model(*inputs)
    except PyshardError:
        raise
    except Exception as error:
        shapes = [tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in inputs]
        raise ModelError(
            f"{type(model).__name__} fails on an input of shape {', '.join(map(str, shapes))}: "
            f"{root_cause(error)}"
        ) from error


def count_parameters(*modules: nn.Module, local: bool = False) -> int:
    """Count the trainable values in the modules. A shared parameter counts once.

    A sharded head counts with all its classes, or with this rank's if `local`. Ranks do not
    communicate, so one may call this alone.
    """
    for module in modules:
        require_module(module)
    together = nn.ModuleList(modules)
    whole = {id(h.weight): h.num_classes * h.weight.shape[1] for h in heads_in(together)}
    return sum(
        parameter.numel() if local else whole.get(id(parameter), parameter.numel())
        for parameter in together.parameters()
        if parameter.requires_grad
    )


def _hold_statistics(module: nn.Module, _: Any) -> None:
    for layer in module.modules():
        if private_api.keeps_statistics(layer) and layer.training:
            layer.eval()


def freeze(module: nn.Module) -> None:
    """Stop a module's gradients and statistics. It takes hooks, since `train()` undoes `eval()`."""
    module.requires_grad_(False)
    for layer in module.modules():
        # The root's hook covers layers that are swapped in later, as by convert_sync_batchnorm.
        if (layer is module or private_api.keeps_statistics(layer)) and not is_frozen(layer):
            layer.register_forward_pre_hook(_hold_statistics)


def is_frozen(module: nn.Module) -> bool:
    return _hold_statistics in private_api.forward_pre_hooks(module)

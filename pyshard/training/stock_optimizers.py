"""Keeps non-finite values out of a head that one of torch's own optimizers trains.

Those never skip a step, and nothing tells a head which optimizer has it, so this is a hook on
all optimizers. It does nothing to one without a head. The backward pass cannot do it instead:
GradScaler, our optimizers and the user's own checks must still see an overflow.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pyshard.training.optimizers import ShardedOptimizer, guard_state_dict, heads_with_gradient
from pyshard.training.row_gradient import RowGradient, stored
from pyshard.training.shard import shard_of


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@torch.no_grad()
def _clean_heads(optimizer: Optimizer) -> None:
    for weight, _, _ in heads_with_gradient(optimizer):
        gradient = weight.grad
        assert gradient is not None
        values = gradient.expanded() if isinstance(gradient, RowGradient) else stored(gradient)
        values.nan_to_num_(0, 0, 0)


def _guarded(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(optimizer, torch.optim.LBFGS):
        return _guarded_for_lbfgs(optimizer, closure)

    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _clean_heads(optimizer)
        return loss

    return run


def _guarded_for_lbfgs(optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
    """It mixes the loss and all the gradients into each update, so none may be non-finite."""
    losses: list[Any] = []

    def run() -> Any:
        losses.append(closure())
        gradients = [each.grad for each in _parameters(optimizer) if each.grad is not None]
        values = [torch.as_tensor(losses[-1]), *map(stored, gradients)]
        if all(each.isfinite().all() for each in values):
            return losses[-1]
        # With no gradient the step ends, and with no gain in the loss a line search turns back.
        for gradient in gradients:
            gradient.zero_()
        return losses[0]

    return run


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """`args` begins with the optimizer."""
    if isinstance(optimizer, ShardedOptimizer) or not any(map(shard_of, _parameters(optimizer))):
        return None
    guard_state_dict(optimizer)
    _clean_heads(optimizer)
    # A closure makes the gradient only after this hook.
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _guarded(optimizer, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _guarded(optimizer, args[1]), *args[2:]), kwargs
    return None


@cache
def guard_stock_optimizers() -> None:
    """From now on, they get a head's gradient dense, and with only finite values."""
    register_optimizer_step_pre_hook(_before_step)

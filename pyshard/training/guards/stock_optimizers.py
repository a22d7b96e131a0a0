"""Makes torch's own optimizers skip a step in which a head's gradient is not finite.

Nothing tells a head which optimizer has it, so this is a hook on all optimizers, which does nothing
to those without a head. The backward pass cannot do the check instead: GradScaler, our optimizers
and the user's own checks must still see an overflow.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pyshard.errors import ArgumentError
from pyshard.head.shard import shard_of
from pyshard.head.updates import warn_of_skipped_step
from pyshard.training.backend import refuse_capture
from pyshard.training.optimizers import (
    ShardedOptimizer,
    guard_state_dict,
    heads_with_gradient,
    require_own_state,
)
from pyshard.training.row_gradient import RowGradient, stored


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@torch.no_grad()
def _check_heads(optimizer: Optimizer) -> None:
    """Make the heads' gradients dense, or drop all gradients to skip the step. Collective."""
    is_skipped = False
    for weight, shard, _ in heads_with_gradient(optimizer):
        gradient = weight.grad
        assert gradient is not None
        values = gradient.expanded() if isinstance(gradient, RowGradient) else stored(gradient)
        # With GradScaler, a fused optimizer is told of an overflow, and skips the step itself.
        if getattr(optimizer, "found_inf", None) is None:
            refuse_capture("torch's own optimizers must wait for the GPU. Use pyshard.optim's")
            flag = values.sum().isfinite().logical_not().float()
            shard.comm.all_reduce_max(flag)
            is_skipped |= bool(flag)
    if is_skipped:
        warn_of_skipped_step()
        for parameter in _parameters(optimizer):
            parameter.grad = None


def _guarded(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(optimizer, torch.optim.LBFGS):
        return _guarded_for_lbfgs(optimizer, closure)

    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _check_heads(optimizer)
        return loss

    return run


def _guarded_for_lbfgs(optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap LBFGS's closure. LBFGS mixes the loss and all gradients, so all must be finite."""
    losses: list[Any] = []

    def run() -> Any:
        losses.append(closure())
        gradients = [each.grad for each in _parameters(optimizer) if each.grad is not None]
        values = [torch.as_tensor(losses[-1]), *map(stored, gradients)]
        if all(each.isfinite().all() for each in values):
            return losses[-1]
        # With no gradient the step ends, and with no gain in the loss a line search turns back.
        warn_of_skipped_step()
        for gradient in gradients:
            gradient.zero_()
        return losses[0]

    return run


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Guard a step that has a head. `args` begins with the optimizer."""
    if isinstance(optimizer, ShardedOptimizer):
        return None
    if not (shards := list(filter(None, map(shard_of, _parameters(optimizer))))):
        return None
    if isinstance(optimizer, torch.optim.LBFGS) and any(
        each.comm.world_size > 1 for each in shards
    ):
        raise ArgumentError(
            "LBFGS sees only this rank's classes of the head, so each rank would take another "
            "step. Use another optimizer, or one process."
        )
    for shard in shards:
        shard.usage.record_step()
    guard_state_dict(optimizer)
    require_own_state(optimizer)
    # A closure makes the gradient only after this hook.
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _guarded(optimizer, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _guarded(optimizer, args[1]), *args[2:]), kwargs
    _check_heads(optimizer)
    return None


@cache
def guard_stock_optimizers() -> None:
    """Install the hook, once for the process."""
    register_optimizer_step_pre_hook(_before_step)

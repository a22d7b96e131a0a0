"""Keeps non-finite values out of a head that one of torch's own optimizers trains.

Those never skip a step, and nothing tells a head which optimizer has it, so this is a hook on
all optimizers. It does nothing to one without a head. The backward pass cannot do it instead:
GradScaler, our optimizers and the user's own checks must still see an overflow.
"""

from functools import cache
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pyshard.training.optimizers import ShardedOptimizer, heads_with_gradient
from pyshard.training.row_gradient import RowGradient


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if isinstance(optimizer, ShardedOptimizer):
        return
    for weight, _, _ in heads_with_gradient(optimizer):
        if isinstance(weight.grad, RowGradient):
            weight.grad.expanded().nan_to_num_(0, 0, 0)


@cache
def guard_stock_optimizers() -> None:
    """From now on, they get a head's gradient dense, and with only finite values."""
    register_optimizer_step_pre_hook(_before_step)

"""What one of Paddle's optimizers does to one parameter, under torch's names."""

from typing import Any

from paddle import Tensor
from paddle.optimizer import Adam, AdamW, Momentum, Optimizer
from paddle.regularizer import L2Decay

from pyshard.paddle import private_api

Group = dict[str, Any]


def regularizer_of(optimizer: Optimizer, parameter: Tensor) -> Any:
    """Momentum keeps a plain L2 decay elsewhere, and AdamW has none of its own."""
    return getattr(parameter, "regularizer", None) or optimizer.regularization


def settings_of(optimizer: Optimizer, group: Group, parameter: Tensor) -> dict[str, Any]:
    """For another kind than Momentum, Adam or AdamW, only the learning rate."""

    def setting(name: str) -> Any:
        return private_api.paddle_setting(optimizer, group, name)

    multiplier = getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)
    lr = float(optimizer.get_lr()) * float(multiplier)
    regularizer = regularizer_of(optimizer, parameter)
    decay = 0.0
    if isinstance(regularizer, L2Decay):
        decay = private_api.paddle_l2_coefficient(regularizer)
    if isinstance(optimizer, Momentum):
        return {
            "lr": lr,
            "momentum": float(setting("momentum")),
            "dampening": 0,
            "weight_decay": float(setting("regularization_coeff")) if not regularizer else decay,
            "nesterov": bool(setting("use_nesterov")),
            "maximize": False,
        }
    if isinstance(optimizer, AdamW):
        decays, ratio = setting("apply_decay_param_fun"), setting("lr_ratio")
        decay = float(setting("weight_decay")) if not decays or decays(parameter.name) else 0.0
        lr *= ratio(parameter) if ratio else 1
    if isinstance(optimizer, Adam | AdamW):
        return {
            "lr": lr,
            "betas": (float(setting("beta1")), float(setting("beta2"))),
            "eps": float(setting("epsilon")),
            "weight_decay": decay,
            "amsgrad": bool(setting("amsgrad")),
            "maximize": False,
        }
    return {"lr": lr}

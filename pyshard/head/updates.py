"""From an optimizer's settings to one step's pass. They go by torch's names in any framework."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pyshard._C import Rule
from pyshard.errors import ArgumentError, warn
from pyshard.head.keys import key
from pyshard.head.passes import Array, Coefficients, Update
from pyshard.head.shard import Shard

Unsampled = Literal["decay", "frozen"]
Settings = Mapping[str, Any]


class Formula(NamedTuple):
    rule: Rule
    coefficients: Coefficients


def require_known(unsampled: Any) -> None:
    if unsampled not in ("decay", "frozen"):
        raise ArgumentError(f'unsampled must be "decay" or "frozen", got {unsampled!r}.')


def warn_of_skipped_step() -> None:
    warn("A step was skipped, because a gradient was not finite.")


def state_names(settings: Settings) -> list[str]:
    """The per-class tensors that SGD or Adam keeps with these settings."""
    if "betas" not in settings:
        return ["momentum_buffer"] if settings.get("momentum") else []
    if settings.get("amsgrad"):
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]
    return ["exp_avg", "exp_avg_sq"]


def sgd(settings: Settings, *, is_first_step: bool) -> Formula:
    momentum, nesterov = settings["momentum"], settings["nesterov"]
    coefficients = Coefficients(
        lr=float(settings["lr"]),
        gradient_factor=-1 if settings["maximize"] else 1,
        decay=float(settings["weight_decay"]),
        keep_first=momentum,
        take_first=1 if is_first_step else 1 - settings["dampening"],
        gradient_share=1 if nesterov else 0,
        momentum_share=momentum if nesterov else 1,
    )
    return Formula(Rule.MOMENTUM_SGD if momentum else Rule.PLAIN_SGD, coefficients)


def adamw(settings: Settings, *, step: int) -> Formula:
    lr, (first, second) = float(settings["lr"]), map(float, settings["betas"])
    coefficients = Coefficients(
        lr=lr / (1 - first**step),
        gradient_factor=-1 if settings["maximize"] else 1,
        decay=1 - lr * settings["weight_decay"],
        keep_first=first,
        take_first=1 - first,
        keep_second=second,
        take_second=1 - second,
        root_correction=1 / math.sqrt(1 - second**step),
        eps=settings["eps"],
    )
    return Formula(Rule.AMSGRAD if settings["amsgrad"] else Rule.ADAMW, coefficients)


def update(
    formula: Formula,
    shard: Shard[Any],
    *,
    weight: Array,
    state: Sequence[Array],
    gradient: Array,
    index: Array | None,
    factor: Array | None,
    unsampled: Unsampled,
    step: int,
) -> Update:
    """`state` is in the order of `state_names`."""
    return Update(
        rule=formula.rule,
        coefficients=formula.coefficients,
        weight=weight,
        **dict(zip(("first", "second", "peak"), state, strict=False)),
        gradient=gradient,
        index=index,
        factor=None if factor is None else factor.reshape([1]),
        every_row=unsampled == "decay",
        key=key("rounding", shard.seed, step),
        first_class=shard.classes.start,
    )

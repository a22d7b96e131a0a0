"""The fused SGD and AdamW update of the centres. Settings have torch's names in any framework."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pyshard._C import Rule
from pyshard.errors import ArgumentError, warn
from pyshard.head import keys, ops
from pyshard.head.backend import Backend
from pyshard.head.ops import Array, FactoredGradient, accumulate_dtype_of
from pyshard.head.shard import Shard

Unsampled = Literal["decay", "frozen"]
Settings = Mapping[str, Any]


def require_known(unsampled: Any) -> None:
    if unsampled not in ("decay", "frozen"):
        raise ArgumentError(f'unsampled must be "decay" or "frozen", got {unsampled!r}.')


def warn_of_skipped_step() -> None:
    warn("A step was skipped, because its loss or a gradient was not finite.")


def state_names(settings: Settings) -> list[str]:
    """Return the names of the per-class tensors that SGD or Adam keeps with these settings."""
    if "betas" not in settings:
        return ["momentum_buffer"] if settings.get("momentum") else []
    if settings.get("amsgrad"):
        return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]
    return ["exp_avg", "exp_avg_sq"]


def _rounds_stochastically(weight: Array) -> bool:
    return bool(weight.element_size() == 2)


def counts_steps(settings: Settings, weight: Array) -> bool:
    """Whether the update needs a step count. SGD needs one only to vary its rounding."""
    return "betas" in settings or _rounds_stochastically(weight)


def _rule_of(settings: Settings, is_first_step: bool) -> tuple[Rule, dict[str, Any]]:
    """Return the update rule, and the settings that only this rule has."""
    if "betas" in settings:
        betas = float(settings["betas"][0]), float(settings["betas"][1])
        rule = Rule.AMSGRAD if settings["amsgrad"] else Rule.ADAMW
        return rule, {"betas": betas, "eps": float(settings["eps"])}
    return Rule.MOMENTUM_SGD if settings["momentum"] else Rule.PLAIN_SGD, {
        "momentum": float(settings["momentum"]),
        "dampening": 0 if is_first_step else float(settings["dampening"]),
        "nesterov": bool(settings["nesterov"]),
    }


def update(
    backend: Backend,
    settings: Settings,
    shard: Shard[Any],
    *,
    weight: Array,
    state: Sequence[Array],
    step: Array | None,
    gradient: Array | FactoredGradient,
    index: Array | None,
    factor: Array | None,
    unsampled: Unsampled,
    is_first_step: bool = False,
    lr_on_device: Array | None = None,
    skip: Array | None = None,
) -> None:
    """Take one step. `state` follows `state_names`, and `ops.PrepareUpdate` explains the rest."""
    rule, particular = _rule_of(settings, is_first_step)
    coefficients = backend.empty([len(ops.COEFFICIENTS)], accumulate_dtype_of(weight))
    key = backend.empty([1], "int64") if _rounds_stochastically(weight) else None
    backend.run(
        ops.PrepareUpdate(
            rule=rule,
            lr=float(settings["lr"]) if lr_on_device is None else 0,
            weight_decay=float(settings["weight_decay"]),
            maximize=bool(settings["maximize"]),
            **particular,
            lr_on_device=lr_on_device,
            factor=factor,
            skip=skip,
            step=step,
            coefficients=coefficients,
            key_prefix=keys.prefix("rounding", shard.seed),
            key=key,
        )
    )
    factored = gradient if isinstance(gradient, FactoredGradient) else None
    backend.run(
        ops.Update(
            rule=rule,
            coefficients=coefficients,
            weight=weight,
            **dict(
                zip(("first_moment", "second_moment", "max_second_moment"), state, strict=False)
            ),
            gradient=gradient if factored is None else None,
            factored=factored,
            index=index,
            every_row=unsampled == "decay",
            skip=skip,
            key=key,
            first_class=shard.classes.start,
        )
    )

"""torch's SGD and AdamW, with one fused pass for a head and no dense gradient."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pyshard.errors import ArgumentError, UnavailableError, number, warn
from pyshard.training import kernels
from pyshard.training.kernels import Coefficients
from pyshard.training.row_gradient import RowGradient, stored
from pyshard.training.shard import Shard, shard_of

Unsampled = Literal["decay", "frozen"]
Group = dict[str, Any]


def _heads(optimizer: Optimizer) -> Iterator[tuple[Tensor, Shard, Group]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (shard := shard_of(parameter)) and parameter.grad is not None:
                yield parameter, shard, group


def state_names(group: Group) -> list[str]:
    """The per-class tensors that SGD or Adam keeps with these settings."""
    if "betas" in group:
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group.get("amsgrad"))]
    return ["momentum_buffer"] * bool(group.get("momentum"))


def complete_state(state: dict[str, Any], weight: Tensor, group: Group) -> None:
    """Start from zero whatever is not there yet."""
    for name in state_names(group):
        if state.get(name) is None:
            state[name] = kernels.empty_like(weight).zero_()
    # SGD counts steps only to vary its rounding.
    if "betas" in group or weight.dtype == torch.bfloat16:
        state.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))


class _Sharded(Optimizer, ABC):
    _stock: type[Optimizer]

    @abstractmethod
    def _coefficients(self, group: Group, step: int, is_first: bool) -> Coefficients: ...

    def _set_default(self, unsampled: Unsampled) -> None:
        self.defaults["unsampled"] = unsampled
        for group in self.param_groups:
            if group.setdefault("unsampled", unsampled) not in ("decay", "frozen"):
                raise ArgumentError(
                    f'unsampled must be "decay" or "frozen", got {group["unsampled"]!r}.'
                )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but `unsampled` stays as this optimizer was made."""
        modes = [group["unsampled"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, mode in zip(self.param_groups, modes, strict=True):
            group["unsampled"] = mode

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A collective call. If any rank has a non-finite gradient, all of them skip it."""
        with torch.enable_grad():
            loss = closure() if closure else None
        heads = list(_heads(self))
        with torch.no_grad():
            # GradScaler sets these two, for an optimizer that was made with fused=True.
            scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            if self._is_non_finite(heads):
                if overflowed is None:
                    warn("A step was skipped, because a gradient was not finite.")
                return loss
            gradients = [weight.grad for weight, _, _ in heads]
            try:
                for weight, shard, group in heads:
                    self._update(weight, shard, group, scale)
                    weight.grad = None
                # Without its wrapper, which would run the hooks a second time.
                inspect.unwrap(self._stock.step)(self)
            finally:
                for (weight, _, _), gradient in zip(heads, gradients, strict=True):
                    weight.grad = gradient
        return loss

    def _is_non_finite(self, heads: list[tuple[Tensor, Shard, Group]]) -> bool:
        parameters = [
            p for group in self.param_groups for p in group["params"] if p.grad is not None
        ]
        if not parameters:
            return False
        # A sum is the quickest way through a large array, and one call the quickest through many.
        totals = [stored(p.grad).sum() for p in parameters if shard_of(p)]
        if others := [stored(p.grad) for p in parameters if not shard_of(p)]:
            totals += torch._foreach_norm(
                [x.float() if x.dtype == torch.float16 else x for x in others], 1
            )
        is_finite = torch.stack([total.to(totals[0].device) for total in totals]).isfinite().all()
        flag = is_finite.logical_not().float()
        for ranks in dict.fromkeys(shard.ranks for _, shard, _ in heads):
            ranks.share_flag(flag)
        return bool(flag)

    def _update(self, weight: Tensor, shard: Shard, group: Group, scale: Tensor | None) -> None:
        state, names, gradient = self.state[weight], state_names(group), weight.grad
        assert gradient is not None
        is_first = any(state.get(name) is None for name in names)
        complete_state(state, weight, group)
        for name in names:
            if state[name].shape != weight.shape:
                raise ArgumentError(
                    f"The optimizer's {name} has shape {tuple(state[name].shape)}, but this rank's "
                    f"centres have {tuple(weight.shape)}. Was it saved on another world size? "
                    "load_training_state reshards it."
                )
            state[name] = state[name].to(weight).contiguous()
        if "step" in state:
            state["step"] = state["step"].cpu() + 1
        step, every_row = int(state.get("step", 0)), group["unsampled"] == "decay"
        if scale is not None:
            gradient.div_(scale.reshape(()))
        values, index = (
            stored(gradient) if isinstance(gradient, RowGradient) else gradient.to_dense(),
            None,
        )
        if isinstance(gradient, RowGradient) and not (every_row and gradient.rows.is_dense):
            values, index = gradient.rows.sampled(), gradient.rows.index
        kernels.update(
            [weight, *(state[name] for name in names)],
            values,
            index,
            every_row,
            self._coefficients(group, step, is_first),
            kernels.key("rounding", shard.seed, step),
            shard.classes.start,
        )


class SGD(_Sharded, torch.optim.SGD):
    """`torch.optim.SGD`, for heads with or without other parameters.

    With `unsampled="decay"`, rows that were not sampled move as if their gradient were zero, as
    they do in torch. With "frozen" they and their momentum are left alone, which is faster, and
    in effect multiplies weight decay by the sample rate.
    """

    _stock = torch.optim.SGD

    def __init__(
        self, params: Any, *args: Any, unsampled: Unsampled = "decay", **kwargs: Any
    ) -> None:
        torch.optim.SGD.__init__(self, params, *args, **kwargs)
        self._set_default(unsampled)

    def _coefficients(self, group: Group, step: int, is_first: bool) -> Coefficients:
        momentum, nesterov = group["momentum"], group["nesterov"]
        return Coefficients(
            lr=float(group["lr"]),
            sign=-1 if group["maximize"] else 1,
            decay=float(group["weight_decay"]),
            keep_first=momentum,
            take_first=1 if is_first else 1 - group["dampening"],
            gradient_share=1 if nesterov else 0,
            momentum_share=momentum if nesterov else 1,
        )


class AdamW(_Sharded, torch.optim.AdamW):
    """`torch.optim.AdamW`, for heads with or without other parameters. `unsampled` is as in SGD."""

    _stock = torch.optim.AdamW

    def __init__(
        self, params: Any, *args: Any, unsampled: Unsampled = "decay", **kwargs: Any
    ) -> None:
        torch.optim.AdamW.__init__(self, params, *args, **kwargs)
        self._set_default(unsampled)

    def _coefficients(self, group: Group, step: int, is_first: bool) -> Coefficients:
        lr, (first, second) = float(group["lr"]), map(float, group["betas"])
        return Coefficients(
            lr=lr / (1 - first**step),
            sign=-1 if group["maximize"] else 1,
            decay=1 - lr * group["weight_decay"],
            keep_first=first,
            keep_second=second,
            take_first=1 - first,
            take_second=1 - second,
            root_correction=1 / math.sqrt(1 - second**step),
            eps=group["eps"],
        )


@cache
def guard_stock_optimizers() -> None:
    """From now on, other optimizers get a head's gradient dense, and with only finite values."""

    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not isinstance(optimizer, _Sharded):
            for weight, _, _ in _heads(optimizer):
                if isinstance(weight.grad, RowGradient):
                    weight.grad._expanded().nan_to_num_(0, 0, 0)

    register_optimizer_step_pre_hook(hook)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Like torch's, but a collective call whose norm counts every rank's shard of each head."""
    order = (
        math.inf if norm_type in (math.inf, "inf") else number(norm_type, "norm_type", math.ulp(0))
    )
    parameters = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    pairs = [(shard_of(p), stored(p.grad)) for p in parameters if p.grad is not None]
    if not pairs:
        return torch.zeros(())
    others = [values for shard, values in pairs if not shard and values.numel()]
    norms = list(torch._foreach_norm(others, order)) if others else []
    for shard, values in pairs:
        if shard:
            # By rows first: one float32 sum over all of a shard would lose digits.
            by_row = torch.linalg.vector_norm(values, order, dim=1)
            own = torch.linalg.vector_norm(torch.cat([by_row, by_row.new_zeros(1)]), order)
            norms += shard.ranks.gather(own).unbind()
    total: Tensor = torch.linalg.vector_norm(
        torch.stack([x.to(norms[0].device) for x in norms]), order
    )
    if error_if_nonfinite and not total.isfinite():
        raise UnavailableError("The gradients' norm is not finite, so they cannot be clipped.")
    factor = (max_norm / (total + 1e-6)).clamp_max(1)
    for device in {values.device for _, values in pairs}:
        torch._foreach_mul_(
            [values for _, values in pairs if values.device == device], factor.to(device)
        )
    return total

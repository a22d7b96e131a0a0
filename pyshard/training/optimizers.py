"""torch's SGD and AdamW, with one fused pass for a head and no dense gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from pyshard import private_api
from pyshard.errors import ArgumentError, UnavailableError, number
from pyshard.head import updates
from pyshard.head.shard import Holding, Shard
from pyshard.head.updates import Unsampled, require_known, state_names
from pyshard.training import dtensors
from pyshard.training.backend import TorchBackend, arithmetic_dtype, empty_like, written_natively
from pyshard.training.collectives import Ranks
from pyshard.training.ownership import as_shard
from pyshard.training.placement import warn_of_other_saver
from pyshard.training.row_gradient import RowGradient, stored
from pyshard.training.rows import Rows
from pyshard.training.shard import shard_of

Group = dict[str, Any]


def heads_with_gradient(optimizer: Optimizer) -> Iterator[tuple[Tensor, Shard[Ranks], Group]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (shard := shard_of(parameter)) and parameter.grad is not None:
                yield parameter, shard, group


def group_of(optimizer: Optimizer, weight: Tensor) -> Group | None:
    for group in optimizer.param_groups:
        if any(parameter is weight for parameter in group["params"]):
            return group
    return None


_guarded: WeakSet[Optimizer] = WeakSet()


def guard_state_dict(optimizer: Optimizer) -> None:
    """From now on, DCP is refused the per-class tensors of its state dict, as it is the centres."""
    if optimizer not in _guarded:
        _guarded.add(optimizer)
        optimizer.register_state_dict_post_hook(_mark_shards, prepend=True)


def _mark_shards(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for weight, index in zip(group["params"], saved_group["params"], strict=True):
            shard = shard_of(weight)
            if shard is None or shard.ranks.size == 1 or index not in saved["state"]:
                continue
            warn_of_other_saver()
            # The dict that is there is the optimizer's own.
            entry = saved["state"][index] = dict(saved["state"][index])
            for name, value in entry.items():
                if isinstance(value, Tensor) and value.shape == weight.shape:
                    entry[name] = as_shard(value, Holding.of(shard))


def complete_state(state: dict[str, Any], weight: Tensor, group: Group) -> None:
    """Start from zero whatever is not there yet."""
    for name in state_names(group):
        if state.get(name) is None:
            state[name] = empty_like(weight).zero_()
    # SGD counts steps only to vary its rounding.
    if "betas" in group or weight.dtype == torch.bfloat16:
        state.setdefault("step", step_counter(0, weight, group))


def step_counter(step: float, weight: Tensor, group: Group) -> Tensor:
    """Where torch's optimizers keep theirs: the fused and capturable ones need it on the device."""
    is_on_device = group.get("fused") or group.get("capturable")
    return torch.tensor(step, dtype=torch.float32, device=weight.device if is_on_device else "cpu")


def _rows_of(gradient: Tensor, shard: Shard[Ranks]) -> Rows:
    """A head's gradient, whether the head or the user made it. It shares the memory."""
    if isinstance(gradient, RowGradient):
        return gradient.rows
    return Rows(stored(gradient), None, shard.ranks)


class ShardedOptimizer(Optimizer, ABC):
    _stock: type[Optimizer]

    @abstractmethod
    def _formula(self, group: Group, step: int, is_first: bool) -> updates.Formula: ...

    def _set_default(self, unsampled: Unsampled) -> None:
        require_known(unsampled)
        self.defaults["unsampled"] = unsampled
        for group in self.param_groups:
            group.setdefault("unsampled", unsampled)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch's constructor calls this before there is a default.
        if isinstance(param_group, dict):
            require_known((self.defaults | param_group).get("unsampled", "decay"))
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but `unsampled` stays as this optimizer was made."""
        modes = [group["unsampled"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, mode in zip(self.param_groups, modes, strict=True):
            group["unsampled"] = mode
        guard_state_dict(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A collective call. If any rank has a non-finite gradient, all of them skip it."""
        for group in self.param_groups:  # They are plain dicts, which anyone can change.
            require_known(group["unsampled"])
        guard_state_dict(self)
        with torch.enable_grad():
            loss = closure() if closure else None
        heads = list(heads_with_gradient(self))
        with torch.no_grad():
            # GradScaler sets these two, for an optimizer that was made with fused=True.
            scale = getattr(self, "grad_scale", None)
            overflowed = getattr(self, "found_inf", None)
            if self._is_non_finite(heads):
                if overflowed is None:
                    updates.warn_of_skipped_step()
                return loss
            gradients = [weight.grad for weight, _, _ in heads]
            try:
                for weight, shard, group in heads:
                    self._update(weight, shard, group, scale)
                    weight.grad = None
                private_api.step_without_hooks(self._stock, self)  # They have run already.
            finally:
                for (weight, _, _), gradient in zip(heads, gradients, strict=True):
                    weight.grad = gradient
        return loss

    def _is_non_finite(self, heads: list[tuple[Tensor, Shard[Ranks], Group]]) -> bool:
        totals = [_rows_of(w.grad, shard).total() for w, shard, _ in heads if w.grad is not None]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None and not shard_of(p)]
        others = []
        for gradient in gradients:
            values = stored(dtensors.local(gradient))
            others.append(values.float() if values.dtype == torch.float16 else values)
        if others:
            totals += private_api.norms(others, 1)
        if not totals:
            return False
        zero_or_nan = _stacked(totals).mul(0).sum(dtype=torch.float32)
        flag = zero_or_nan.nan_to_num(nan=1)
        groups = [*(shard.ranks for _, shard, _ in heads), *dtensors.split_over(gradients)]
        for ranks in dict.fromkeys(groups):
            ranks.share_flag(flag)
        return bool(flag)

    def _update(
        self, weight: Tensor, shard: Shard[Ranks], group: Group, scale: Tensor | None
    ) -> None:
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
        step = int(state.get("step", 0))
        every_row = group["unsampled"] == "decay"
        if scale is not None:
            _rows_of(gradient, shard).scale(scale.reciprocal())

        rows = _rows_of(gradient.to_dense() if gradient.is_sparse else gradient, shard)
        values, factor = rows.unscaled()
        index = rows.index
        if rows.is_expanded and every_row:
            index = None
        elif rows.is_expanded:
            values = values[index]

        with written_natively(weight) as centres:
            work = updates.update(
                self._formula(group, step, is_first),
                shard,
                weight=centres,
                state=[state[name] for name in names],
                gradient=values.to(arithmetic_dtype(weight.dtype)).contiguous(),
                index=index,
                factor=factor,
                unsampled=group["unsampled"],
                step=step,
            )
            TorchBackend(weight.device).run(work)


class SGD(ShardedOptimizer, torch.optim.SGD):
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

    def _formula(self, group: Group, step: int, is_first: bool) -> updates.Formula:
        return updates.sgd(group, is_first_step=is_first)


class AdamW(ShardedOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, for heads with or without other parameters. `unsampled` is as in SGD."""

    _stock = torch.optim.AdamW

    def __init__(
        self, params: Any, *args: Any, unsampled: Unsampled = "decay", **kwargs: Any
    ) -> None:
        torch.optim.AdamW.__init__(self, params, *args, **kwargs)
        self._set_default(unsampled)

    def _formula(self, group: Group, step: int, is_first: bool) -> updates.Formula:
        return updates.adamw(group, step=step)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Like torch's, but a collective call whose norm counts all shards, of heads and of FSDP2."""
    is_maximum = norm_type in (math.inf, "inf")
    order = math.inf if is_maximum else number(norm_type, "norm_type", math.ulp(0))
    parameters = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    gradients = [(p.grad, shard_of(p)) for p in parameters if p.grad is not None]
    if not gradients:
        return torch.zeros(())
    heads = [_rows_of(gradient, shard) for gradient, shard in gradients if shard]
    split = [gradient for gradient, _ in gradients if dtensors.is_dtensor(gradient)]
    others = [stored(g) for g, shard in gradients if not shard and not dtensors.is_dtensor(g)]

    filled = [values for values in others if values.numel()]
    norms = private_api.norms(filled, order) if filled else []
    norms += dtensors.norms(split, order)
    others += map(dtensors.local, split)
    for rows in heads:
        norms += rows.ranks.gather(rows.norm(order)).unbind()
    total: Tensor = torch.linalg.vector_norm(_stacked(norms), order)
    if error_if_nonfinite and not total.isfinite():
        raise UnavailableError("The gradients' norm is not finite, so they cannot be clipped.")

    factor = (max_norm / (total + 1e-6)).clamp_max(1)
    for rows in heads:
        rows.scale(factor)
    for device in {values.device for values in others}:
        private_api.scale_all([x for x in others if x.device == device], factor.to(device))
    return total


def _stacked(numbers: list[Tensor]) -> Tensor:
    """On the device of the first."""
    return torch.stack([each.to(numbers[0].device) for each in numbers])

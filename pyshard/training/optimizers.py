"""torch's SGD and AdamW, with a fused update for a head that needs no dense gradient."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from pyshard.errors import ArgumentError, UnavailableError, WeightsError, number
from pyshard.head import updates
from pyshard.head.ops import accumulate_dtype_of
from pyshard.head.shard import ClassRange, Shard, shard_of
from pyshard.head.updates import Unsampled, require_known, state_names
from pyshard.training import dtensors, private_api
from pyshard.training.backend import (
    TorchBackend,
    empty_like,
    faults_of,
    refuse_capture,
    written_natively,
)
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.guards.ownership import CLASS_RANGE_KEY, as_shard
from pyshard.training.guards.placement import refuse_other_saver
from pyshard.training.row_gradient import GradientRows, RowGradient, stored
from pyshard.training.skip_flag import SkipFlag, make_fusable, stacked

Group = dict[str, Any]

_MUST_WAIT = (
    "the optimizer must wait for the GPU. Run a few steps before the capture, leave `foreach` and "
    "`fused` unset, and keep all parameters dense and on the GPU"
)


def heads_with_gradient(
    optimizer: Optimizer,
) -> Iterator[tuple[Tensor, Shard[TorchCommunicator], Group]]:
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
    """Mark the per-class tensors of the optimizer's state dicts, so that DCP refuses them."""
    if optimizer not in _guarded:
        _guarded.add(optimizer)
        optimizer.register_state_dict_post_hook(_mark_shards, prepend=True)


def _shards_in(
    optimizer: Optimizer, saved: dict[str, Any]
) -> Iterator[tuple[Tensor, Shard[TorchCommunicator], Any]]:
    """Yield each head's weight, its shard, and its index in a state dict of this optimizer."""
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for weight, index in zip(group["params"], saved_group["params"], strict=False):
            if shard := shard_of(weight):
                yield weight, shard, index


def _mark_shards(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    require_own_state(optimizer)
    for weight, shard, index in _shards_in(optimizer, saved):
        if shard.comm.world_size == 1:
            continue
        refuse_other_saver()
        entry = saved["state"].get(index, {})
        rows = [k for k, v in entry.items() if isinstance(v, Tensor) and v.shape == weight.shape]
        if rows:  # The dict that is there is the optimizer's own, and must not change.
            class_range = ClassRange.of(shard)
            marked = {name: as_shard(entry[name], class_range) for name in rows}
            saved["state"][index] = entry | marked | {CLASS_RANGE_KEY: list(class_range)}


def _require_own_entry(entry: dict[str, Any], shard: Shard[TorchCommunicator]) -> None:
    if CLASS_RANGE_KEY in entry and (found := ClassRange(*entry[CLASS_RANGE_KEY])) != ClassRange.of(
        shard
    ):
        raise WeightsError(
            f"The optimizer's state is for {found}, but the head on rank {shard.comm.rank} holds "
            f"{ClassRange.of(shard)}. Each rank must save and load its own state dict. "
            "pyshard.save_training_state and load_training_state do that, on any world size."
        )


def require_own_state(optimizer: Optimizer) -> None:
    """Check that state which was just loaded is for this rank's classes, and drop that record."""
    for parameter, entry in optimizer.state.items():
        if CLASS_RANGE_KEY in entry and (shard := shard_of(parameter)):
            _require_own_entry(entry, shard)
            del entry[CLASS_RANGE_KEY]


def complete_state(state: dict[str, Any], weight: Tensor, group: Group) -> None:
    """Add zeros for the state that the optimizer does not have yet."""
    for name in state_names(group):
        if state.get(name) is None:
            state[name] = empty_like(weight).zero_()
    if updates.counts_steps(group, weight) and "step" not in state:
        state["step"] = step_counter(0, weight, group)


def step_counter(step: float, weight: Tensor, group: Group) -> Tensor:
    """Make a step count, on the device for our optimizers and torch's fused or capturable ones."""
    is_on_device = group.get("fused") or group.get("capturable") or "unsampled" in group
    return torch.tensor(step, dtype=torch.float32, device=weight.device if is_on_device else "cpu")


def _rows_of(gradient: Tensor, shard: Shard[TorchCommunicator]) -> GradientRows:
    """Return the rows of a head's gradient, in the same memory, even if the user assigned it."""
    if isinstance(gradient, RowGradient):
        return gradient.rows
    return GradientRows(stored(gradient), None, shard.comm)


class _Head(NamedTuple):
    weight: Tensor
    shard: Shard[TorchCommunicator]
    group: Group
    rows: GradientRows


class _OtherParameters(NamedTuple):
    """A group's parameters that have a gradient, and are not a head's centres."""

    group: Group
    parameters: list[Tensor]


class ShardedOptimizer(private_api.TakesFoundInf, Optimizer):
    """Updates the heads, and leaves all other parameters to torch's optimizer `_stock`."""

    _stock: type[Optimizer]
    _skip: SkipFlag | None = None
    # GradScaler sets it for the length of a step.
    found_inf: Tensor | None = None

    def _is_on_gpu(self) -> bool:
        return all(each.is_cuda for group in self.param_groups for each in group["params"][:1])

    @torch.no_grad()
    def _unscale(self, scale: Tensor) -> None:
        heads, others = self._with_gradients()
        values = [stored(dtensors.local(p.grad)) for each in others for p in each.parameters]
        is_fused = all(each.group["fused"] for each in others)
        if not is_fused and any(each.dtype == torch.float16 for each in values):
            raise ArgumentError(
                "Attempting to unscale FP16 gradients, of which the small ones would become 0. "
                "Keep the parameters in float32, and use autocast."
            )
        _scale([head.rows for head in heads], values, scale.reciprocal())

    def _set_default(self, unsampled: Unsampled) -> None:
        require_known(unsampled)
        guard_state_dict(self)
        self.defaults["unsampled"] = unsampled
        for group in self.param_groups:
            group.setdefault("unsampled", unsampled)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch's constructor calls this before there is a default.
        if isinstance(param_group, dict):
            require_known((self.defaults | param_group).get("unsampled", "decay"))
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's state dict, as torch does. `unsampled` keeps its present value."""
        modes = [group["unsampled"] for group in self.param_groups]
        for _, shard, index in _shards_in(self, state_dict):
            _require_own_entry(state_dict["state"].get(index, {}), shard)
        super().load_state_dict(state_dict)
        require_own_state(self)
        for group, mode in zip(self.param_groups, modes, strict=True):
            group["unsampled"] = mode
        guard_state_dict(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a step. A collective call: if any rank's gradient is not finite, all skip it.

        Args:
            closure: As in torch, a function that computes the gradients and returns the loss.
        """
        for group in self.param_groups:  # They are plain dicts, which anyone can change.
            require_known(group["unsampled"])
        guard_state_dict(self)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        heads, others = self._with_gradients()
        if not heads and not others:
            return
        gradients = [parameter.grad for each in others for parameter in each.parameters]
        values = [stored(dtensors.local(gradient)) for gradient in gradients]
        found_inf = self.found_inf
        finite_checks = _finite_checks(heads, values)
        backend = TorchBackend(finite_checks[0].device)
        if self._skip is None or self._skip.device != backend.device:
            self._skip = SkipFlag(backend)
        groups = [*(head.shard.comm for head in heads), *dtensors.sharding_groups(gradients)]
        self._skip.decide(backend, finite_checks, found_inf, dict.fromkeys(groups))

        skip: Tensor | None = self._skip.value
        if not (backend.is_async and self._can_skip_on(backend.device, heads, others)):
            if backend.is_async:
                refuse_capture(_MUST_WAIT)
            if self._skip.read():
                return
            skip = None
        for head in heads:
            self._update(head, backend, skip)
        if others:
            self._step_others(heads, skip)
        if skip is None and backend.is_async:
            self._can_skip_on(backend.device, heads, others)  # The new state is readied for that.
        elif skip is not None and found_inf is None:
            self._skip.poll()

    def _with_gradients(self) -> tuple[list[_Head], list[_OtherParameters]]:
        heads, others = [], []
        for group in self.param_groups:
            parameters = []
            for parameter in group["params"]:
                if (shard := shard_of(parameter)) is not None:
                    shard.usage.record_step()
                if (gradient := parameter.grad) is None:
                    continue
                if shard is None:
                    parameters.append(parameter)
                else:
                    heads.append(_Head(parameter, shard, group, _rows_of(gradient, shard)))
            if parameters:
                others.append(_OtherParameters(group, parameters))
        return heads, others

    def _can_skip_on(
        self, device: torch.device, heads: list[_Head], others: list[_OtherParameters]
    ) -> bool:
        """Whether the host can queue the whole step, and leave it to the device to skip it."""
        for weight, _, group, _ in heads:
            if weight.device != device or self._lacks_state(weight, group):
                return False
        return all(make_fusable(group, parameters, self.state) for group, parameters in others)

    def _lacks_state(self, weight: Tensor, group: Group) -> bool:
        state = self.state.get(weight, {})
        return any(state.get(name) is None for name in state_names(group))

    def _update(self, head: _Head, backend: TorchBackend, skip: Tensor | None) -> None:
        weight, shard, group, rows = head
        if weight.grad is not None and weight.grad.is_sparse:
            rows = _rows_of(weight.grad.to_dense(), shard)
        if weight.device != backend.device:
            backend = TorchBackend(weight.device)
        is_first_step = self._lacks_state(weight, group)
        state = self._state_for_update(weight, group)
        accumulate_dtype = getattr(torch, accumulate_dtype_of(weight))

        gradient, factor = rows.unscaled()
        index = rows.index
        if isinstance(gradient, Tensor):
            if rows.is_expanded and group["unsampled"] == "decay":
                index = None
            elif rows.is_expanded and index is not None:
                gradient = gradient[index.clamp_max(len(gradient) - 1)]
            gradient = gradient.to(accumulate_dtype).contiguous()
        lr = group["lr"]
        is_lr_on_device = isinstance(lr, Tensor) and not lr.is_cpu
        with written_natively(weight) as centres:
            updates.update(
                backend,
                group,
                shard,
                weight=centres,
                state=[state[name] for name in state_names(group)],
                step=state.get("step"),
                gradient=gradient,
                index=index,
                factor=factor,
                unsampled=group["unsampled"],
                is_first_step=is_first_step,
                lr_on_device=lr.to(weight.device, accumulate_dtype) if is_lr_on_device else None,
                skip=skip,
            )

    def _state_for_update(self, weight: Tensor, group: Group) -> dict[str, Any]:
        """Return the head's complete state, in the form that the kernel takes."""
        state: dict[str, Any] = self.state[weight]
        complete_state(state, weight, group)
        for name in state_names(group):
            if state[name].shape != weight.shape:
                raise ArgumentError(
                    f"The optimizer's {name} has shape {tuple(state[name].shape)}, but this rank's "
                    f"centres have {tuple(weight.shape)}. Was it saved on another world size? "
                    "load_training_state reshards it."
                )
            state[name] = state[name].to(weight).contiguous()
        if "step" in state:
            state["step"] = torch.as_tensor(
                state["step"], dtype=torch.float32, device=weight.device
            )
        return state

    def _step_others(self, heads: list[_Head], skip: Tensor | None) -> None:
        """Run torch's step. With `skip` that is the fused step, which takes it as `found_inf`."""
        gradients = [head.weight.grad for head in heads]
        choices = [group["fused"] for group in self.param_groups]
        found_inf = self.found_inf
        try:
            for head in heads:
                head.weight.grad = None
            for group in self.param_groups if skip is not None else ():
                group["fused"] = True
            self.found_inf = skip
            private_api.step_without_hooks(self._stock, self)  # They have run already.
        finally:
            for head, gradient in zip(heads, gradients, strict=True):
                head.weight.grad = gradient
            for group, choice in zip(self.param_groups, choices, strict=True):
                group["fused"] = choice
            self.found_inf = found_inf


def _finite_checks(heads: list[_Head], others: list[Tensor]) -> list[Tensor]:
    """Return numbers that are all finite only if the step is to be taken."""
    found = []
    for head in heads:
        found += head.rows.finite_checks()
        if head.weight.is_cuda and (faults := faults_of(head.shard)) is not None:
            found.append(faults.flag[0])
    if others:
        wide = [values.float() if values.dtype == torch.float16 else values for values in others]
        found += private_api.norms(wide, 1)
    return found


def _scale(heads: list[GradientRows], others: list[Tensor], factor: Tensor) -> None:
    for rows in heads:
        rows.scale(factor)
    for device in {values.device for values in others}:
        private_api.scale_all([x for x in others if x.device == device], factor.to(device))


class SGD(ShardedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with a fused update for heads. It takes all of torch's arguments.

    Args:
        params: Parameters or groups, as in torch. They may mix heads and other modules.
        unsampled: With "decay", classes that were not sampled move as if their gradient were zero,
            as they do in torch. With "frozen", they and their momentum are left alone, which is
            faster, and in effect multiplies weight decay by the sample rate.
    """

    __module__ = "pyshard.optim"
    _stock = torch.optim.SGD

    def __init__(
        self, params: Any, *args: Any, unsampled: Unsampled = "decay", **kwargs: Any
    ) -> None:
        torch.optim.SGD.__init__(self, params, *args, **kwargs)
        self._set_default(unsampled)


class AdamW(ShardedOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, with a fused update for heads. It takes all of torch's arguments.

    Args:
        params: Parameters or groups, as in torch. They may mix heads and other modules.
        unsampled: "decay" or "frozen", as in `SGD`.
    """

    __module__ = "pyshard.optim"
    _stock = torch.optim.AdamW

    def __init__(
        self, params: Any, *args: Any, unsampled: Unsampled = "decay", **kwargs: Any
    ) -> None:
        torch.optim.AdamW.__init__(self, params, *args, **kwargs)
        self._set_default(unsampled)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clip gradients by their norm over all shards, of heads and of FSDP2, and return that norm.

    This is a collective call.

    Args:
        parameters: The parameters whose gradients are scaled in place.
        max_norm: The largest norm to allow.
        norm_type: The order of the norm, which may be `inf`.
        error_if_nonfinite: Raise if the norm is not finite.
        foreach: Has no effect. It is accepted because torch's function takes it.
    """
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
        own = rows.norm(order)
        norms += [own] if rows.comm.is_alone else rows.comm.all_gather(own).unbind()
    total: Tensor = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(stacked(norms), order)
    if error_if_nonfinite and not total.isfinite():
        raise UnavailableError("The gradients' norm is not finite, so they cannot be clipped.")

    # One launch divides a tensor on the host by one on the device, where a number would take two.
    limit = max_norm if isinstance(max_norm, Tensor) else total.new_tensor(max_norm, device="cpu")
    divisor = total + 1e-6
    _scale(heads, others, torch.div(limit, divisor).clamp_max_(1))
    for rows in heads:
        rows.set_finite_check(divisor)
    return total

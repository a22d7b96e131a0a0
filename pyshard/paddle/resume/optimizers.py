"""The state of Paddle's optimizers in torch's form, which is the form that checkpoints hold."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor
from paddle.optimizer import Adam, AdamW, Momentum, Optimizer

from pyshard.checkpoint.contents import StoredHead
from pyshard.checkpoint.io.arrays import Slice
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.optimizer_state import OptimizerState, is_optimizer, step_count, torch_name
from pyshard.head.shard import shard_of
from pyshard.head.updates import state_names
from pyshard.paddle import private_api
from pyshard.paddle.backend import from_numpy
from pyshard.paddle.optimizers import Group, HeadOptimizerState, head_states, settings_of
from pyshard.paddle.resume.codec import CODEC, assign
from pyshard.resume import matching

# These take a head's state from any trainer. Others need one of their own kind.
PORTABLE = Momentum | Adam | AdamW
_TORCH_NAMES = {
    "velocity": "momentum_buffer",
    "moment1": "exp_avg",
    "moment2": "exp_avg_sq",
    "moment2_max": "max_exp_avg_sq",
}
# In place of Adam's count of steps, Paddle keeps each beta to the power of one more than that.
_POWERS = ("beta1_pow_acc", "beta2_pow_acc")
# Beside "state" and "param_groups": the name of Paddle's class, and its rate or its scheduler.
_KIND, _RATE, _SCHEDULER = "kind", "learning_rate", "LR_Scheduler"


class Member(NamedTuple):
    parameter: Tensor
    group: Group
    # If it is a head's weight, in one of our optimizers.
    trained: HeadOptimizerState | None


def members(optimizer: Optimizer) -> list[Member]:
    heads = {id(head.weight.pending.proxy): head for head in head_states(optimizer)}
    result = []
    for group in private_api.paddle_groups(optimizer):
        for parameter in group["params"]:
            head = heads.get(id(parameter))
            result.append(Member(head.weight if head else parameter, group, head))
    return result


def member_of(optimizer: Optimizer, parameter: Tensor) -> Member:
    return next(member for member in members(optimizer) if member.parameter is parameter)


def _kind(optimizer: Optimizer) -> str:
    return next(k.__name__ for k in type(optimizer).__mro__ if k.__module__.startswith("paddle."))


def _settings(optimizer: Optimizer, member: Member) -> dict[str, Any]:
    return settings_of(optimizer, member.group, member.parameter)


def _tensors(optimizer: Optimizer, parameter: Tensor, *, create: bool = False) -> dict[str, Tensor]:
    found = private_api.paddle_accumulators(optimizer, parameter, create=create)
    return {_TORCH_NAMES.get(name, name): tensor for name, tensor in found.items()}


def entry_of(optimizer: Optimizer, member: Member) -> dict[str, Any]:
    if head := member.trained:
        return head.state | ({"step": head.step} if head.step else {})
    entry: dict[str, Any] = _tensors(optimizer, member.parameter)
    if betas := _settings(optimizer, member).get("betas") if entry else None:
        # Once the power has underflowed, the count no longer matters.
        power = max(entry[_POWERS[1]].item(), 1e-45)
        entry["step"] = round(math.log(power, betas[1])) - 1 if betas[1] else 0
    if shard_of(member.parameter):  # They have its rank, but not its rows.
        entry |= {name: entry[name].reshape([]) for name in _POWERS if name in entry}
    return entry


def in_torch_form(optimizer: Optimizer, names: Sequence[str]) -> dict[str, Any]:
    """Return the optimizer's state dict, with equal neighbours grouped. `names` are in order."""
    everyone = list(enumerate(members(optimizer)))
    entries = {index: entry for index, member in everyone if (entry := entry_of(optimizer, member))}
    groups = []
    for settings, run in groupby(everyone, lambda pair: _settings(optimizer, pair[1])):
        own = {i: names[i] or member.parameter.name for i, member in run}
        groups.append(settings | {"params": list(own), "param_names": list(own.values())})
    scheduler = private_api.paddle_scheduler(optimizer)
    rate = {_SCHEDULER: scheduler.state_dict()} if scheduler else {_RATE: optimizer.get_lr()}
    return OptimizerState.of(dict(entries), groups).tree | {_KIND: _kind(optimizer)} | rate


def is_same_kind(optimizer: Optimizer, stored: OptimizerState) -> bool:
    return is_optimizer(stored.tree) and stored.tree.get(_KIND) == _kind(optimizer)


def lacks_scheduler(optimizer: Optimizer, stored: OptimizerState) -> bool:
    """Whether the optimizer has a scheduler, and the stored one had none of that kind."""
    scheduler = private_api.paddle_scheduler(optimizer)
    names = stored.tree.get(_SCHEDULER, {}).keys()
    return scheduler is not None and scheduler.state_dict().keys() != names


def settings_for(optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
    return _settings(optimizer, member_of(optimizer, weight))


def load_shared(
    optimizer: Optimizer, key: str, stored: OptimizerState, pairs: Mapping[int, Any]
) -> None:
    """Load all but the heads' per-class tensors. `pairs` are from `match_parameters`."""
    everyone = members(optimizer)
    for index, member in enumerate(everyone):
        if member.trained is None:
            _load_entry(optimizer, member, stored.entries.get(pairs.get(index), {}))
    if (scheduler := private_api.paddle_scheduler(optimizer)) is None:
        optimizer.set_lr(stored.tree.get(_RATE, optimizer.get_lr()))
    elif not lacks_scheduler(optimizer, stored):
        scheduler.set_state_dict(stored.tree[_SCHEDULER])
    # Paddle has no call that changes the other settings.
    both = [(stored.group_of(old), _settings(optimizer, everyone[i])) for i, old in pairs.items()]
    matching.warn_of_other_optimizer_settings(key, both)


def _load_entry(optimizer: Optimizer, member: Member, entry: Mapping[str, Any]) -> None:
    """Load one parameter's state. Whatever `entry` lacks starts afresh."""
    own = _tensors(optimizer, member.parameter, create=bool(entry))
    _count_steps(optimizer, member, own, step_count(entry.get("step")) or 0)
    for name, tensor in own.items():
        if name in entry:
            assign(entry[name], tensor)
        elif name == "master_weight":
            assign(member.parameter.detach(), tensor)
        elif name in _TORCH_NAMES.values():
            tensor.zero_()


def _count_steps(optimizer: Optimizer, member: Member, own: dict[str, Tensor], step: int) -> None:
    for name, beta in zip(_POWERS, _settings(optimizer, member).get("betas", ()), strict=False):
        if name in own:
            assign(from_numpy(np.array([beta ** (step + 1)])), own[name])


def load_rows(
    optimizer: Optimizer, weight: Tensor, head: StoredHead, rows: range, reader: Reader
) -> None:
    """Load a head's per-class state, after `load_shared`."""
    member, names = member_of(optimizer, weight), head.optimizer_state
    wanted = state_names(_settings(optimizer, member))
    if isinstance(optimizer, PORTABLE):
        names = matching.usable_names(wanted, head)
    step = (head.step or 0) if names or not wanted else 0
    if trained := member.trained:
        trained.state, trained.step = {}, step
        own = dict(zip(wanted, trained.complete_state(wanted), strict=True))
    else:
        if isinstance(optimizer, PORTABLE):
            _load_entry(optimizer, member, {"step": step})
        own = _tensors(optimizer, weight, create=True)
        if "master_weight" in own:
            centres = head.tensors.get("master_weight", head.tensors["weight"])
            CODEC.read_into(Slice(centres, rows), own["master_weight"], reader)
    for name in names:
        CODEC.read_into(Slice(head.tensors[name], rows), own[torch_name(name)], reader)

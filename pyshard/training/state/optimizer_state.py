"""Loads a stored optimizer into a live one, whose groups may be arranged differently."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pyshard.checkpoint.contents import Head
from pyshard.checkpoint.optimizer_state import (
    Group,
    OptimizerState,
    is_optimizer,
    our_name,
    torch_name,
)
from pyshard.checkpoint.streaming.lazy import Slice
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.tensors import read_into
from pyshard.errors import is_or_are, listed, warn
from pyshard.head.updates import state_names
from pyshard.training import dtensors
from pyshard.training.backend import empty_like
from pyshard.training.optimizers import complete_state, group_of, step_counter
from pyshard.training.state.inventory import parameters_of

# These say how a step is computed on this machine, not what it computes.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# torch's optimizers do not record their class, but these settings tell them apart.
_TELLING_SETTINGS = {"dampening", "betas", "amsgrad", "alpha", "lr_decay", "rho", "etas", "d"}
# These take a head's state from any trainer. Others need one of their own kind.
PORTABLE = torch.optim.SGD | torch.optim.Adam | torch.optim.AdamW


def _kind(group: Group) -> set[str]:
    return group.keys() & _TELLING_SETTINGS


def load_shared(
    optimizer: Optimizer,
    stored: OptimizerState,
    heads: Mapping[Any, int | None],
    stored_heads: Collection[int | None],
) -> bool:
    """All but the heads' per-class tensors. False if the optimizer is of another kind.

    `heads` has the stored index for each live head's weight. `stored_heads` are the indices of all
    stored heads, whether or not they are loaded.
    """
    live_groups = OptimizerState(optimizer.state_dict()).groups
    has_groups = is_optimizer(stored.tree) and bool(stored.groups)
    if not has_groups or _kind(stored.groups[0]) != _kind(live_groups[0]):
        warn(
            f"The checkpoint's optimizer is of another kind, so this {type(optimizer).__name__} "
            "starts afresh."
        )
        return False
    parameters = parameters_of(optimizer)
    pairs = _pair_up(parameters, stored, heads, stored_heads)
    groups = []
    for group in live_groups:
        # A group takes the settings that its first parameter had.
        paired = [pairs[index] for index in group["params"] if index in pairs]
        settings = stored.group_of(paired[0]) if paired else {}
        groups.append(group | {k: v for k, v in settings.items() if k not in _LOCAL_SETTINGS})
    entries = {}
    for new, old in pairs.items():
        if entry := stored.entries.get(old):
            entries[new] = {k: dtensors.like(value, parameters[new]) for k, value in entry.items()}
    optimizer.state.clear()  # Before the new state takes memory.
    optimizer.load_state_dict(OptimizerState.of(entries, groups).tree)
    return True


def _pair_up(
    parameters: list[Any],
    stored: OptimizerState,
    heads: Mapping[Any, int | None],
    stored_heads: Collection[int | None],
) -> dict[int, Any]:
    """The stored index for each live one that has one."""
    pairs = {}
    ours = []
    for index, parameter in enumerate(parameters):
        if parameter not in heads:
            ours.append(index)
        elif heads[parameter] is not None:
            pairs[index] = heads[parameter]
    theirs = stored.without(stored_heads).parameters
    others = dict(zip(ours, theirs, strict=False))
    shapes_fit = all(_fits(stored.entries.get(old, {}), parameters[i]) for i, old in others.items())
    if len(ours) == len(theirs) and shapes_fit:
        return pairs | others
    if ours:
        warn(
            f"The optimizer has {len(ours)} parameters besides heads, which do not match the "
            f"{len(theirs)} of the stored one. Their state starts afresh."
        )
    return pairs


def _fits(entry: Mapping[str, Any], parameter: Tensor) -> bool:
    buffers = [entry.get("momentum_buffer"), entry.get("exp_avg")]
    return all(each.shape == parameter.shape for each in buffers if isinstance(each, Tensor))


def load_rows(
    optimizer: Optimizer, weight: Tensor, head: Head, rows: range, reader: Reader
) -> None:
    """A head's per-class state, after `load_shared`."""
    group = group_of(optimizer, weight)
    assert group is not None
    is_portable = isinstance(optimizer, PORTABLE)
    if is_portable:
        names = _usable_names(optimizer, group, head)
        # What it had for these centres is of no use with the loaded ones.
        old = optimizer.state.pop(weight, {})
        kept = {"step": old["step"]} if "step" in old else {}
        del old
    else:
        names = head.optimizer_state
        kept = optimizer.state.get(weight, {})
    if not names:
        return

    state = optimizer.state[weight] = kept
    for name in names:
        stored = Slice(head.tensors[name], rows)
        state[torch_name(name)] = read_into(stored, empty_like(weight), reader)
    if head.step is not None:
        state["step"] = step_counter(head.step, weight, group)
    if is_portable:
        complete_state(state, weight, group)


def _usable_names(optimizer: Optimizer, group: Group, head: Head) -> list[str]:
    wanted = [our_name(name) for name in state_names(group)]
    if unused := [name for name in head.optimizer_state if name not in wanted]:
        warn(
            f"This {type(optimizer).__name__} has no use for the head's {listed(unused)}, which "
            f"{is_or_are(unused)} left out."
        )
    if missing := [name for name in wanted if name not in head.optimizer_state]:
        warn(f"The checkpoint has no {listed(missing)} for the head, so that starts from zero.")
    return [name for name in head.optimizer_state if name in wanted]

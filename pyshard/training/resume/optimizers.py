"""Loads a stored optimizer into a live one, whose groups may be arranged differently."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pyshard.checkpoint.contents import StoredHead
from pyshard.checkpoint.io.arrays import Slice
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.torch_tensors import read_into
from pyshard.checkpoint.optimizer_state import Group, OptimizerState, is_optimizer, torch_name
from pyshard.head.updates import state_names
from pyshard.resume.matching import usable_names
from pyshard.training import dtensors
from pyshard.training.backend import empty_like
from pyshard.training.optimizers import complete_state, group_of, step_counter
from pyshard.training.resume.state import parameters_of

# These say how a step is computed on this machine, not what it computes.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# torch's optimizers do not record their class, but these settings tell them apart.
_TELLING_SETTINGS = {"dampening", "betas", "amsgrad", "alpha", "lr_decay", "rho", "etas", "d"}
PORTABLE = torch.optim.SGD | torch.optim.Adam | torch.optim.AdamW


def _kind(group: Group) -> set[str]:
    return group.keys() & _TELLING_SETTINGS


def is_same_kind(optimizer: Optimizer, stored: OptimizerState) -> bool:
    has_groups = is_optimizer(stored.tree) and bool(stored.groups)
    return has_groups and _kind(stored.groups[0]) == _kind(optimizer.param_groups[0])


def load_shared(optimizer: Optimizer, stored: OptimizerState, pairs: Mapping[int, Any]) -> None:
    """Load all but the heads' per-class tensors. `pairs` are from `match_parameters`."""
    live_groups = OptimizerState(optimizer.state_dict()).groups
    parameters = parameters_of(optimizer)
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


def load_rows(
    optimizer: Optimizer, weight: Tensor, head: StoredHead, rows: range, reader: Reader
) -> None:
    """Load a head's per-class state, after `load_shared`."""
    group = group_of(optimizer, weight)
    assert group is not None
    is_portable = isinstance(optimizer, PORTABLE)
    if is_portable:
        names = usable_names(state_names(group), head)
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

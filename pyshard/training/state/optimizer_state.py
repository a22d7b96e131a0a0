"""Loads a stored optimizer into a live one, whose groups may be arranged differently."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pyshard.checkpoint.contents import Head
from pyshard.checkpoint.streaming.lazy import Slice
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.tensors import read_into
from pyshard.checkpoint.torch_state import our_name, torch_name
from pyshard.errors import listed, warn
from pyshard.training.backend import empty_like
from pyshard.training.optimizers import complete_state, state_names, step_counter
from pyshard.training.state.inventory import parameters_of

# These say how a step is computed on this machine, not what it computes.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# These take a head's state from any trainer. Others need one of their own kind.
PORTABLE = torch.optim.SGD | torch.optim.Adam | torch.optim.AdamW


def _kind(group: Mapping[str, Any]) -> set[str]:
    """torch's optimizers do not record their class, but their settings tell them apart."""
    return group.keys() & {"dampening", "betas", "amsgrad", "alpha", "lr_decay", "rho", "etas", "d"}


def _pairing(
    optimizer: Optimizer, stored: Any, heads: Mapping[Any, int | None], others: set[Any]
) -> dict[int, Any]:
    """The stored index for each live one."""
    live = parameters_of(optimizer)
    pairs = {i: heads[p] for i, p in enumerate(live) if heads.get(p) is not None}
    ours = [i for i, parameter in enumerate(live) if parameter not in heads]
    theirs = [i for group in stored["param_groups"] for i in group["params"] if i not in others]
    shapes_fit = all(
        value.shape == live[new].shape
        for new, old in zip(ours, theirs, strict=False)
        for name, value in stored["state"].get(old, {}).items()
        if name in ("momentum_buffer", "exp_avg") and isinstance(value, Tensor)
    )
    if len(ours) == len(theirs) and shapes_fit:
        return pairs | dict(zip(ours, theirs, strict=True))
    if ours:
        warn(
            f"The optimizer has {len(ours)} parameters besides heads, which do not match the "
            f"{len(theirs)} of the stored one. Their state starts afresh."
        )
    return pairs


def load_shared(
    optimizer: Optimizer, stored: Any, heads: Mapping[Any, int | None], others: set[Any]
) -> bool:
    """All but the heads' per-class tensors. False if the optimizer is of another kind.

    `heads` has each live head's stored index, and `others` are those of all stored heads.
    """
    live = optimizer.state_dict()
    if _kind(stored["param_groups"][0]) != _kind(live["param_groups"][0]):
        warn(
            f"The stored optimizer is not of the kind of this {type(optimizer).__name__}, which "
            "starts afresh."
        )
        return False
    pairs = _pairing(optimizer, stored, heads, others)
    groups = []
    for group in live["param_groups"]:
        first = next((pairs[i] for i in group["params"] if i in pairs), None)
        old: Any = next((old for old in stored["param_groups"] if first in old["params"]), {})
        groups.append(group | {k: v for k, v in old.items() if k not in _LOCAL_SETTINGS})
    state = {new: stored["state"][old] for new, old in pairs.items() if stored["state"].get(old)}
    del live  # With it goes the old state, before the new takes memory.
    optimizer.state.clear()
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    return True


def load_rows(
    optimizer: Optimizer, weight: Tensor, head: Head, rows: range, reader: Reader
) -> None:
    group = next(group for group in optimizer.param_groups if weight in set(group["params"]))
    names = head.optimizer_state
    if is_known := isinstance(optimizer, PORTABLE):
        wanted = [our_name(name) for name in state_names(group)]
        if unused := [name for name in names if name not in wanted]:
            warn(
                f"This {type(optimizer).__name__} has no use for the head's {listed(unused)}, "
                "which is left out."
            )
        if missing := [name for name in wanted if name not in names]:
            warn(f"The checkpoint has no {listed(missing)} for the head, so that starts from zero.")
        names = [name for name in names if name in wanted]
    if names or is_known:
        state = {
            k: v for k, v in optimizer.state.pop(weight, {}).items() if not is_known or k == "step"
        }
    if names:
        for name in names:
            state[torch_name(name)] = read_into(
                Slice(head.tensors[name], rows), empty_like(weight), reader
            )
        if head.step is not None:
            state["step"] = step_counter(head.step, weight, group)
        if is_known:
            complete_state(state, weight, group)
        optimizer.state[weight] = state

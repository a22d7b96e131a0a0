"""torch's model and optimizer state dicts, as inert trees."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pyshard.checkpoint.contents import Contents, Head
from pyshard.checkpoint.streaming.lazy import InMemory, LazyArray
from pyshard.errors import warn

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_SETTINGS = ("lr", "momentum", "dampening", "nesterov", "weight_decay", "betas", "eps")
_COMMON = {"maximize": False, "foreach": None, "differentiable": False, "fused": None}
# arcface_torch's own configurations.
_SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 5e-4, "nesterov": False}
_ADAMW = {"lr": 0.001, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
_ADAMW_FLAGS = {"amsgrad": False, "capturable": False, "decoupled_weight_decay": True}


def our_name(torch_name: str) -> str:
    return "momentum" if torch_name == "momentum_buffer" else torch_name


def torch_name(name: str) -> str:
    return "momentum_buffer" if name == "momentum" else name


def is_per_class(value: Any) -> bool:
    return isinstance(value, LazyArray) and len(value.shape) == 2


def step_count(value: Any) -> int | None:
    """`step` is an int in torch 1.11 and in PLSC, and a tensor in later torch."""
    if isinstance(value, LazyArray) and value.nbytes == value.dtype.itemsize:
        value = value.load().item()
    return int(value) if type(value) in (int, float) else None


def plain_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that mean the same in every framework."""
    settings = {key: group.get(key) for key in _SETTINGS}
    return {k: v for k, v in settings.items() if type(v) in (bool, int, float, tuple, list)}


def parameter_names(model: Any) -> list[str]:
    """In the order of `parameters()`, for a model whose only buffers are BatchNorm's."""
    names = model if isinstance(model, dict) else ()
    return [name for name in names if isinstance(name, str) and not name.endswith(_BUFFERS)]


def without(optimizer: Any, parameters: Collection[Any]) -> dict[str, Any]:
    """The optimizer, renumbered, without these parameters or the groups that held only them."""
    state: dict[int, Any] = {}
    groups, count = [], 0
    for group in optimizer["param_groups"]:
        kept = [index for index in group["params"] if index not in parameters]
        if kept or not group["params"]:
            known = optimizer["state"]
            state |= {new: known[old] for new, old in enumerate(kept, count) if old in known}
            groups.append({**group, "params": list(range(count, count := count + len(kept)))})
    return {**optimizer, "state": state, "param_groups": groups}


def head_group(optimizer: Any, head: Head) -> dict[str, Any]:
    """The head's group in the optimizer, or one made up from what is known."""
    groups = optimizer["param_groups"] if optimizer else []
    for group in groups:
        if head.parameter in group["params"]:
            return dict(group)
    is_adam = "exp_avg" in head.tensors or "betas" in head.settings
    if groups and (not head.optimizer_state or ("betas" in groups[0]) == is_adam):
        own = {k: v for k, v in head.settings.items() if k in groups[0]}
        return {**groups[0], **own}
    defaults = _ADAMW if is_adam else _SGD
    if guessed := {k: defaults[k] for k in ("lr", "weight_decay") if k not in head.settings}:
        warn(
            f"The source does not record its optimizer's settings, so the output has {guessed}. "
            "Loading it replaces the trainer's own: set them again afterwards if they differ."
        )
    group = defaults | {k: v for k, v in head.settings.items() if k in defaults}
    return group | _COMMON | (_ADAMW_FLAGS if is_adam else {}) | {"initial_lr": group["lr"]}


def rebuilt_optimizer(contents: Contents) -> dict[str, Any]:
    """The backbone's groups, then one for each head. The heads' per-class state is not in it."""
    old = contents.role("optimizer")
    groups = [head_group(old, head) for head in contents.heads.values()]
    if old:
        optimizer = without(old, [head.parameter for head in contents.heads.values()])
    else:
        optimizer = {"state": {}, "param_groups": []}
    if not optimizer["param_groups"]:
        count = len(parameter_names(contents.role("model")))
        optimizer["param_groups"] = [{**groups[0], "params": list(range(count))}]
    first = sum(len(group["params"]) for group in optimizer["param_groups"])
    for index, (head, group) in enumerate(zip(contents.heads.values(), groups, strict=True), first):
        optimizer["param_groups"].append({**group, "params": [index]})
        if head.optimizer_state:
            entry = dict(old["state"].get(head.parameter, {})) if old else {}
            if "exp_avg" in head.tensors and step_count(entry.get("step")) != (head.step or 0):
                entry["step"] = InMemory(np.array(head.step or 0, np.float32))
            optimizer["state"][index] = entry
    return optimizer

"""The backbone and the optimizer that a torch trainer expects, from any source's."""

from typing import Any

import numpy as np

from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.contents import Contents, Head
from pyshard.checkpoint.optimizer_state import (
    Entry,
    Group,
    OptimizerState,
    is_optimizer,
    step_count,
)
from pyshard.checkpoint.streaming.lazy import InMemory, LazyArray
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.errors import CheckpointError, warn

_REMEDY = "To carry the head alone, pass a template (--template)."
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_COMMON = {"maximize": False, "foreach": None, "differentiable": False, "fused": None}
# arcface_torch's own configurations.
_SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 5e-4, "nesterov": False}
_ADAMW = {"lr": 0.001, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
_ADAMW_FLAGS = {"amsgrad": False, "capturable": False, "decoupled_weight_decay": True}


def parameter_names(model: Any) -> list[str]:
    """In the order of `parameters()`, for a model whose only buffers are BatchNorm's."""
    names = model if isinstance(model, dict) else ()
    return [name for name in names if isinstance(name, str) and not name.endswith(_BUFFERS)]


def shapes_of(model: Any) -> set[tuple[int, ...]]:
    values = model.values() if isinstance(model, dict) else ()
    return {value.shape for value in values if isinstance(value, LazyArray)}


def write_foreign_backbone(contents: Contents, sink: Sink, name: str) -> None:
    """A trainer's own backbone file is a companion, and is copied as it is."""
    if contents.leftovers is None and contents.role("model"):
        sink.save(name, contents.role("model"), torch_file.save)


def backbone_optimizer(contents: Contents) -> OptimizerState:
    """Without the heads. It has no groups if the checkpoint has no optimizer."""
    heads = [head.parameter for head in contents.heads.values()]
    return stored_optimizer(contents).without(heads).renumbered()


def optimizer_with_heads_last(contents: Contents) -> OptimizerState:
    """The backbone's groups, then one for each head. The heads' per-class state is not in it."""
    stored = stored_optimizer(contents)
    head_groups = [_head_group(stored, head) for head in contents.heads.values()]
    optimizer = backbone_optimizer(contents)
    if not optimizer.groups:
        count = len(parameter_names(contents.role("model")))
        optimizer = optimizer.with_group(head_groups[0], range(count))
    for head, group in zip(contents.heads.values(), head_groups, strict=True):
        index = len(optimizer.parameters)
        optimizer = optimizer.with_group(group, [index])
        if head.optimizer_state:
            optimizer = optimizer.with_entry(
                index, entry_with_step(stored.entries.get(head.parameter, {}), head)
            )
    return optimizer


def stored_backbone(contents: Contents) -> dict[Any, Any]:
    model = contents.role("model") or {}
    if not isinstance(model, dict):
        raise CheckpointError(f"The source's backbone is not a state dict. {_REMEDY}")
    return model


def stored_optimizer(contents: Contents) -> OptimizerState:
    tree = contents.role("optimizer")
    if not tree:
        return OptimizerState.of({}, [])
    if not is_optimizer(tree):
        raise CheckpointError(f"The source's optimizer state is not in torch's form. {_REMEDY}")
    return OptimizerState(tree)


def entry_with_step(stored: Entry, head: Head) -> Entry:
    """The head's entry in an optimizer, with the count of updates that its state has had."""
    entry = dict(stored)
    step = head.step or 0
    if "exp_avg" in head.tensors and step_count(entry.get("step")) != step:
        entry["step"] = InMemory(np.array(step, np.float32))
    return entry


def _head_group(stored: OptimizerState, head: Head) -> Group:
    """The head's group in the optimizer, or one made up from what is known."""
    if group := stored.group_of(head.parameter):
        return group
    is_adam = "exp_avg" in head.tensors or "betas" in head.settings
    if stored.groups:
        backbone = stored.groups[0]
        is_same_kind = ("betas" in backbone) == is_adam
        if is_same_kind or not head.optimizer_state:
            return _overridden(backbone, head.settings)
    return new_group(head.settings, is_adam=is_adam)


def new_group(settings: dict[str, Any], *, is_adam: bool) -> Group:
    """With everything that torch's optimizers and schedulers read from one."""
    defaults = _ADAMW if is_adam else _SGD
    guessed = {name: defaults[name] for name in ("lr", "weight_decay") if name not in settings}
    if guessed:
        warn(
            f"The source does not record its optimizer's settings, so the output has {guessed}. "
            "Loading it replaces the trainer's own: set them again afterwards if they differ."
        )
    group = _overridden(defaults, settings) | _COMMON
    if is_adam:
        group |= _ADAMW_FLAGS
    return group | {"initial_lr": group["lr"]}


def _overridden(group: Group, settings: dict[str, Any]) -> Group:
    return {name: settings.get(name, value) for name, value in group.items()}

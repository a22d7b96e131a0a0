"""Reads and writes a run as a torch trainer stores it: as state dicts of model and optimizer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyshard.checkpoint.backbones.networks import LAST_SCALE
from pyshard.checkpoint.contents import Contents, StoredHead
from pyshard.checkpoint.io.arrays import InMemory, LazyArray
from pyshard.checkpoint.io.containers import torch_file
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.io.tree import StateDict
from pyshard.checkpoint.optimizer_state import (
    Entry,
    Group,
    OptimizerState,
    is_optimizer,
    our_name,
    plain_settings,
    step_count,
    torch_name,
)
from pyshard.checkpoint.run import ADAM_MOMENTS, AFRESH, ONE_GROUP, Polynomial, Run, Tensors
from pyshard.errors import CheckpointError, warn

_REMEDY = "To carry the head alone, pass a template (--template)."
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_COMMON = {"maximize": False, "foreach": None, "differentiable": False, "fused": None}
# arcface_torch's own configurations.
_SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 5e-4, "nesterov": False}
_ADAMW = {"lr": 0.001, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
_ADAMW_FLAGS = {"amsgrad": False, "capturable": False, "decoupled_weight_decay": True}

_MASTER = "master_weight"
# Adam's count of steps, and what Paddle keeps in its place.
_COUNTS = ("step", "beta1_pow_acc", "beta2_pow_acc")


def parameter_names(model: Any) -> list[str]:
    """Return the names of `parameters()`, for a model whose only buffers are BatchNorm's."""
    names = model if isinstance(model, dict) else ()
    return [name for name in names if isinstance(name, str) and not name.endswith(_BUFFERS)]


def shapes_of(model: Any) -> set[tuple[int, ...]]:
    values = model.values() if isinstance(model, dict) else ()
    return {value.shape for value in values if isinstance(value, LazyArray)}


def write_foreign_backbone(contents: Contents, sink: Sink, name: str) -> None:
    """Write another trainer's backbone. The format's own is a sidecar, and is copied."""
    if contents.format_extras is None and contents.role("model"):
        sink.save(name, contents.role("model"), torch_file.save)


def backbone_optimizer(contents: Contents) -> OptimizerState:
    """Return the optimizer without the heads. It has no groups if none is stored."""
    heads = [head.parameter for head in contents.heads.values()]
    return stored_optimizer(contents).without(heads).renumbered()


def optimizer_with_heads_last(contents: Contents) -> OptimizerState:
    """Return the backbone's groups, then one for each head, without per-class state."""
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


def entry_with_step(stored: Entry, head: StoredHead) -> Entry:
    """Return the head's optimizer entry, with the count of updates that its state has had."""
    entry = dict(stored)
    step = head.step or 0
    if "exp_avg" in head.tensors and step_count(entry.get("step")) != step:
        entry["step"] = InMemory(np.array(step, np.float32))
    return entry


def _head_group(stored: OptimizerState, head: StoredHead) -> Group:
    """Return the head's group in the optimizer, or build one from what is known."""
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
    """Build a group with every setting that torch's optimizers and schedulers read."""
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


def _arrays(entry: Entry) -> Tensors:
    """Return the tensors of an optimizer entry that have the parameter's shape."""
    return {
        our_name(name): value
        for name, value in entry.items()
        if isinstance(value, LazyArray) and name not in _COUNTS
    }


def _entries_by_name(optimizer: OptimizerState, weights: Tensors) -> dict[str, Entry] | None:
    """Name torch's entries by position, or return None if the shapes contradict that order."""
    # Paddle counts BatchNorm's statistics as parameters.
    names = parameter_names(weights)
    learnt = [name for name in names if not name.endswith(("._mean", "._variance"))]
    trained = [name for name in learnt if not name.endswith(LAST_SCALE)]
    entries = [optimizer.entries.get(parameter, {}) for parameter in optimizer.parameters]
    for order in (names, learnt, trained):
        if len(order) != len(entries):
            continue
        paired = dict(zip(order, entries, strict=True))
        shapes = {(name, each.shape) for name in paired for each in _arrays(paired[name]).values()}
        if all(shape == weights[name].shape for name, shape in shapes):
            return paired
    return None


def _with_optimizer(run: Run, optimizer: OptimizerState) -> Run:
    first, *others = optimizer.groups
    run = replace(run, settings=plain_settings(first))
    lost = []
    if any(plain_settings(group) != run.settings for group in others):
        lost.append(ONE_GROUP)
    if run.is_adam and run.settings.get("weight_decay") and not _is_decoupled(first):
        lost.append("Adam becomes AdamW, whose weight decay is decoupled.")

    entries = _entries_by_name(optimizer, run.weights)
    if entries is None:
        lost.append(f"The optimizer's state is not in the order of the backbone. {AFRESH}")
        return replace(run, lost=lost)
    weights, moments = dict(run.weights), {}
    for name, entry in entries.items():
        arrays = _arrays(entry)
        weights[name] = arrays.pop(_MASTER, weights[name])
        if arrays:
            moments[name] = arrays
    run = replace(run, weights=weights)
    if any(set(each) not in ({"momentum"}, set(ADAM_MOMENTS)) for each in moments.values()):
        lost.append(f"The backbone's optimizer state is neither SGD's nor Adam's. {AFRESH}")
        return replace(run, lost=lost)
    steps = (step_count(entries[name].get("step")) for name in moments)
    return replace(run, moments=moments, adam_step=next(steps, None), lost=lost)


def _is_decoupled(group: Group) -> bool:
    """Whether it is AdamW's. Before torch 2.6 groups do not say, and the trainers use AdamW."""
    return group.get("decoupled_weight_decay") is not False


def _schedule(state: dict[str, Any]) -> Polynomial | None:
    """Read torch's PolynomialLR, or arcface_torch's PolynomialLRWarmup or PolyScheduler."""
    peaks = state.get("base_lrs")
    peak = peaks[0] if isinstance(peaks, list) and peaks else None
    warmup = state.get("warmup_iters", state.get("warmup_steps", 0))
    total = state.get("total_iters", state.get("max_steps"))
    return Polynomial.checked(peak, warmup, total, state.get("power"))


def _with_schedule(run: Run, state: dict[str, Any]) -> Run:
    schedule, step = _schedule(state), step_count(state.get("last_epoch"))
    if schedule is None or step is None:
        return run
    # One that is stepped once an epoch would end at once in a trainer that counts steps.
    if run.steps and step == run.epochs != run.steps:
        return run
    # These schedulers multiply the optimizer's rate, wherever that came from.
    rate, expected = run.rate, schedule.rate(step)
    if rate and expected and step > schedule.warmup and not math.isclose(rate, expected):
        schedule = schedule._replace(peak=schedule.peak * rate / expected)
    return replace(run, schedule=schedule, schedule_step=step)


def read_run(contents: Contents, weights: Tensors) -> Run:
    counters = contents.counters()
    run = Run(
        weights=weights,
        settings=next(iter(contents.heads.values())).settings,
        epochs=counters.get("epoch"),
        steps=counters.get("global_step"),
    )
    tree = contents.role("optimizer")
    if is_optimizer(tree):
        if (optimizer := backbone_optimizer(contents)).groups:
            run = _with_optimizer(run, optimizer)
    elif tree:
        run = replace(run, lost=[f"The optimizer's state is not in torch's form. {AFRESH}"])
    scheduler = contents.role("scheduler")
    if not isinstance(scheduler, dict):
        return run
    if run.steps is None:
        run = replace(run, schedule_step=step_count(scheduler.get("last_epoch")))
    return _with_schedule(run, scheduler)


def _group(run: Run, with_defaults: bool) -> Group:
    # torch tells its optimizers apart by these.
    if run.is_adam:
        group = {"betas": (0.9, 0.999), "amsgrad": False} | run.settings
    else:
        group = {"dampening": 0, "nesterov": False} | run.settings
    if with_defaults:
        group = new_group(group, is_adam=run.is_adam)
    if run.schedule is not None:
        group["initial_lr"] = run.schedule.peak
    return group


def _entry(moments: Tensors, step: int | None) -> Entry:
    entry: Entry = {torch_name(name): array for name, array in moments.items()}
    if "exp_avg" in entry:
        entry["step"] = InMemory(np.array(step or 0, np.float32))
    return entry


def _scheduler(run: Run, groups: Sequence[Group]) -> dict[str, Any]:
    """Build the state of PolynomialLRWarmup, which keeps its own values for absent keys."""
    state: dict[str, Any] = {"last_epoch": run.position, "_step_count": run.position + 1}
    if all("lr" in group for group in groups):
        state["_last_lr"] = [group["lr"] for group in groups]
    if run.schedule is not None:
        state["base_lrs"] = [group["initial_lr"] for group in groups]
        state["warmup_iters"] = run.schedule.warmup
        state["total_iters"] = run.schedule.total
        state["power"] = run.schedule.power
    return state


def as_contents(
    run: Run,
    heads: Mapping[str, StoredHead],
    *,
    parameters: Sequence[str] | None = None,
    with_defaults: bool = True,
) -> Contents:
    """Lay a run out as torch would: one group for the backbone, then one for each head.

    Args:
        parameters: The backbone's, in the optimizer's order. By default all, in the model's.
        with_defaults: Whether settings that are not known get a usual value, or are left out.
    """
    if parameters is None:
        parameters = parameter_names(run.weights)
    entries = {}
    for index, name in enumerate(parameters):
        if name in run.moments:
            entries[index] = _entry(run.moments[name], run.adam_step)
    group = _group(run, with_defaults)
    optimizer = OptimizerState.of(entries, []).with_group(group, range(len(parameters)))

    placed = {}
    for index, (name, head) in enumerate(heads.items(), len(parameters)):
        own = _group(run.for_head(head.settings), with_defaults=False)
        optimizer = optimizer.with_group(group | own, [index])
        placed[name] = replace(head, parameter=index, settings=plain_settings(group | own))
    state = {
        "model": StateDict(run.weights),
        "optimizer": optimizer.tree,
        "scheduler": _scheduler(run, optimizer.groups),
        "epoch": run.epochs,
        "global_step": run.steps,
    }
    state = {role: value for role, value in state.items() if value is not None}
    return Contents(heads=placed, framework="torch", state=state)

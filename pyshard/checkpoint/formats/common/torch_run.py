"""A run, from a torch optimizer's and scheduler's state dicts, and back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyshard.checkpoint.contents import Contents, Head
from pyshard.checkpoint.formats.common import torch_state
from pyshard.checkpoint.inert.tree import StateDict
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
from pyshard.checkpoint.streaming.lazy import InMemory, LazyArray

# iresnet's, which an optimizer may or may not have been given.
_FROZEN = "features.weight"
_MASTER = "master_weight"
# Adam's count of steps, and what Paddle keeps in its place.
_COUNTS = ("step", "beta1_pow_acc", "beta2_pow_acc")


def _arrays(entry: Entry) -> Tensors:
    """Those of the parameter's shape."""
    return {
        our_name(name): value
        for name, value in entry.items()
        if isinstance(value, LazyArray) and name not in _COUNTS
    }


def _entries_by_name(optimizer: OptimizerState, weights: Tensors) -> dict[str, Entry] | None:
    """torch goes by position. None unless the shapes bear out the model's order."""
    # Paddle counts BatchNorm's statistics as parameters.
    names = torch_state.parameter_names(weights)
    learnt = [name for name in names if not name.endswith(("._mean", "._variance"))]
    trained = [name for name in learnt if not name.endswith(_FROZEN)]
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
    """Before torch 2.6 the groups do not say, and the trainers use AdamW."""
    return group.get("decoupled_weight_decay") is not False


def _schedule(state: dict[str, Any]) -> Polynomial | None:
    """torch's PolynomialLR, and arcface_torch's PolynomialLRWarmup and earlier PolyScheduler."""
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


def read(contents: Contents, weights: Tensors) -> Run:
    counters = contents.counters()
    run = Run(
        weights=weights,
        settings=next(iter(contents.heads.values())).settings,
        epochs=counters.get("epoch"),
        steps=counters.get("global_step"),
    )
    tree = contents.role("optimizer")
    if is_optimizer(tree):
        if (optimizer := torch_state.backbone_optimizer(contents)).groups:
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
        group = torch_state.new_group(group, is_adam=run.is_adam)
    if run.schedule is not None:
        group["initial_lr"] = run.schedule.peak
    return group


def _entry(moments: Tensors, step: int | None) -> Entry:
    entry: Entry = {torch_name(name): array for name, array in moments.items()}
    if "exp_avg" in entry:
        entry["step"] = InMemory(np.array(step or 0, np.float32))
    return entry


def _scheduler(run: Run, groups: Sequence[Group]) -> dict[str, Any]:
    """That of arcface_torch's PolynomialLRWarmup, which keeps its own values for what is absent."""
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
    heads: Mapping[str, Head],
    *,
    parameters: Sequence[str] | None = None,
    with_defaults: bool = True,
) -> Contents:
    """As a torch trainer would have saved it: the backbone's group, and then one for each head.

    Args:
        parameters: The backbone's, in the optimizer's order. By default all, in the model's.
        with_defaults: Whether settings that are not known get a usual value, or are left out.
    """
    if parameters is None:
        parameters = torch_state.parameter_names(run.weights)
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

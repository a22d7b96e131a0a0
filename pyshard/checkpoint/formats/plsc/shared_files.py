"""Reads a run from the trees of PLSC's shared files, and builds those trees from a run."""

from dataclasses import replace
from typing import Any

from pyshard.checkpoint.formats.plsc import fused, rank_files, schedules
from pyshard.checkpoint.io.containers.paddle_file import NAME_TABLE, dynamic, unwrap
from pyshard.checkpoint.optimizer_state import Entry, Group, OptimizerState, step_count
from pyshard.checkpoint.run import ADAM_MOMENTS, AFRESH, ONE_GROUP, Run, Tensors

_MASTER = rank_files.PLSC_NAMES["master_weight"]
_MOMENTUM = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
_ADAMW = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_FLAGS = {"use_master_param": True, "lr_func": None, "exp_avg_force_fp32": False}


def _entries_by_key(params: dict[str, Any], optimizer: OptimizerState) -> dict[str, Entry] | None:
    """Return each weight's optimizer entry, or None if the fused buffers cannot be split."""
    if not fused.buffers(optimizer):
        table = params.get(NAME_TABLE, {})
        variables = {key: name for key, name in table.items() if type(name) is str}
        return {key: optimizer.entries.get(name, {}) for key, name in variables.items()}
    parameters = rank_files.parameters(params)
    entries = fused.split(optimizer, list(parameters.values()))
    return None if entries is None else dict(zip(parameters, entries, strict=True))


def _moments(entry: Entry) -> Tensors:
    arrays = {name: array for name, value in entry.items() if (array := unwrap(value))}
    if "exp_avg_sq" in arrays:
        return {name: arrays[name] for name in ADAM_MOMENTS if name in arrays}
    return {"momentum": arrays["exp_avg"]} if "exp_avg" in arrays else {}


def _with_entries(run: Run, entries: dict[str, Entry]) -> Run:
    weights, moments, step = dict(run.weights), {}, None
    for key, weight in run.weights.items():
        entry = entries.get(key, {})
        if (master := unwrap(entry.get(_MASTER))) and master.shape == weight.shape:
            weights[key] = master
        if found := _moments(entry):
            moments[key] = found
            step = step_count(entry.get("step"))
    run = replace(run, weights=weights, moments=moments, adam_step=step)
    for key, found in moments.items():
        fits = all(array.shape == weights[key].shape for array in found.values())
        if not fits or set(found) != set(run.moment_names):
            problem = f"The optimizer's state for {key} is neither Momentum's nor AdamW's."
            return replace(run, moments={}, lost=[*run.lost, f"{problem} All is left out."])
    return run


def read_run(
    weights: Tensors, params: dict[str, Any], optimizer: OptimizerState, counters: Any
) -> Run:
    counters = counters if isinstance(counters, dict) else {}
    run = Run(
        weights=weights,
        epochs=step_count(counters.get("epoch")),
        steps=step_count(counters.get("global_step")),
    )
    if not optimizer.groups:
        return run
    first, *others = optimizer.groups
    run = replace(
        run,
        settings=rank_files.settings_of(first),
        clip_norm=schedules.clip_norm(first.get("grad_clip")),
    )
    if schedule := schedules.polynomial(first.get("lr")):
        step = step_count(schedules.attributes(first["lr"]).get("last_epoch"))
        run = replace(run, schedule=schedule, schedule_step=step)
    lost = []
    if any(rank_files.settings_of(group) != run.settings for group in others):
        lost.append(ONE_GROUP)
    entries = _entries_by_key(params, optimizer) if optimizer.entries else {}
    if entries is None:
        lost.append(f"The files do not show how the optimizer's state is fused. {AFRESH}")
    return _with_entries(replace(run, lost=lost), entries or {})


def default_group(settings: dict[str, Any], is_adam: bool) -> Group:
    defaults = _ADAMW if is_adam else _MOMENTUM
    group = {name: settings.get(name, value) for name, value in defaults.items()}
    return group | _FLAGS | {"grad_clip": None}


def group(run: Run) -> Group:
    """Build the backbone's group, with every setting, since it replaces the trainer's own."""
    result = default_group(run.settings, run.is_adam)
    if run.schedule is not None:
        result["lr"] = schedules.scheduler(run.schedule, run.position)
    return result | {"grad_clip": schedules.clipping(run.clip_norm)}


def params(run: Run) -> dict[str, Any]:
    return {**run.weights, NAME_TABLE: run.variables}


def optimizer(run: Run) -> OptimizerState:
    """Build the optimizer in its fused form, the only one that PLSC loads on a GPU."""
    parameters = rank_files.parameters(params(run))
    entries: dict[str, Entry] = {}
    for name in run.moment_names:
        values = [run.moments.get(key, {}).get(name) for key in parameters]
        stored = rank_files.PLSC_NAMES.get(name, name)
        for buffer, vector in fused.join(list(parameters.values()), values).items():
            entry = entries.setdefault(buffer, {"step": run.adam_step or 0} if run.is_adam else {})
            entry[stored] = dynamic(f"{buffer}_{stored}", vector)
    return OptimizerState.of(entries, []).with_group(group(run), entries)


def counters(run: Run) -> dict[str, Any]:
    return {"epoch": run.epochs or 0, "metric": 0.0, "global_step": run.steps or 0}

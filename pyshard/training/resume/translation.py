"""Fits a run from Paddle, or with an IR net, to a live backbone with arcface_torch's names."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from pyshard.checkpoint.backbones import families, select, translation
from pyshard.checkpoint.backbones.matching import plain_names
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.backbones.recognition import Recognition
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.formats.common import torch_run
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.opening import CheckpointReader
from pyshard.checkpoint.operations import translate
from pyshard.checkpoint.run import Run
from pyshard.head.shard import shard_of
from pyshard.resume.snapshot import ResumeRecord
from pyshard.training.resume import modules
from pyshard.training.resume.state import TorchState, parameters_of


def _model_prefix(run: Run, training: TorchState) -> str | None:
    """Return the network's prefix in the live backbone, or None unless it fits exactly."""
    wanted = modules.shapes(training.state_of(training.roles["model"]))
    part = select.find_weights(wanted, Part(run.weights), "the run")
    return None if part is None or part.prefix else part.model_prefix


def _parameter_names(training: TorchState, prefix: str) -> list[str]:
    """Name the live optimizer's parameters but the heads', with "" outside the network."""
    if not training.roles["optimizer"]:
        return []
    parameters = dict(training.modules[training.roles["model"]].named_parameters())
    names = {}
    for key, name in plain_names(parameters).items():
        names[id(parameters[key])] = name.removeprefix(prefix)
    everyone = parameters_of(training.optimizers[training.roles["optimizer"]])
    return [names.get(id(each), "") for each in everyone if not shard_of(each)]


def _scheduler_state(
    live: Any, run: Run, stored: dict[str, Any], losses: list[str]
) -> dict[str, Any] | None:
    """Return the live scheduler's state at the run's step, or None if it is made of others."""
    state = live.state_dict()
    if "base_lrs" not in state:
        return None
    # The stored lists have the backbone's group first, and a head's last.
    groups = live.optimizer.param_groups
    places = [-1 if group["params"] and shard_of(group["params"][0]) else 0 for group in groups]
    stored = dict(stored)
    for name in stored.keys() & {"base_lrs", "_last_lr"}:
        stored[name] = [stored[name][place] for place in places]

    if run.schedule and {"total_iters", "power"} <= state.keys():
        # torch's PolynomialLR has no warm-up, and is the same once that is over.
        is_same = "warmup_iters" in state or run.position >= run.schedule.warmup
        if is_same:
            return {name: stored.get(name, value) for name, value in state.items()}
    losses.append(
        f"The run's learning-rate schedule is not a {type(live).__name__}'s. This one keeps its "
        f"own settings, and goes on from step {run.position:,}."
    )
    position = stored.keys() & {"last_epoch", "_step_count", "_last_lr"}
    return {**state, **{name: stored[name] for name in position}}


def _within_our_save(saved: Contents, run: Contents, training: TorchState) -> Contents:
    """Keep the plain values, seeds and random streams of a run that `pyshard.paddle` saved."""
    record = saved.record(ResumeRecord)
    assert saved.format_extras is not None
    assert record is not None
    paddles = training.modules | training.optimizers | training.schedulers
    state = {key: value for key, value in saved.state.items() if key not in paddles}
    state[saved.key_of("model") or "model"] = state[training.roles["model"]] = run.state["model"]
    state |= dict.fromkeys(training.optimizers, run.state["optimizer"])
    if "scheduler" in run.state:
        state[training.roles["scheduler"]] = run.state["scheduler"]
    else:
        state.pop(saved.key_of("scheduler"), None)
    indices = {
        name: head.parameter for name, head in run.heads.items() if head.parameter is not None
    }
    record = replace(record, head_indices=dict.fromkeys(training.optimizers, indices), names={})
    format_extras = replace(saved.format_extras, record=record)
    return replace(run, state=state, roles=saved.roles, format_extras=format_extras)


def is_needed(source: Contents, key: str | None) -> bool:
    """Whether this is a Paddle run, or another trainer's IR net. `key` asks for it as stored."""
    if source.framework == "paddle":
        return True
    if source.origin == PYSHARD.origin or key is not None:
        return False
    with suppress(translate.UntranslatableError):
        return translate.backbone_of(source).found.family is families.IR
    return False


def _training_losses(run: Run, found: Recognition, training: TorchState) -> list[str]:
    losses: list[str] = []
    if training.optimizers:
        translate.warn_of_training(found, families.TORCH_IRESNET)
        losses += run.lost
        if not run.moments and not run.lost:
            losses.append(
                "The source has no optimizer state for the backbone, so that starts from zero."
            )
    lacking = tuple(f".{key}" for key in found.lacking if ".downsample." in key)
    parameters = training.modules[training.roles["model"]].named_parameters()
    if any(each.requires_grad and f".{name}".endswith(lacking) for name, each in parameters):
        losses.append(
            "The source is an IR net, whose first shortcut only subsamples. The backbone has "
            "layers there, so it trains as another network. load_backbone gives them frozen."
        )
    return losses


def for_torch(source: CheckpointReader, training: TorchState) -> tuple[CheckpointReader, list[str]]:
    """Translate a run for the live backbone, and describe the state that is lost.

    Raises:
        NotCarriedError: If the stored network is unknown, or the live one is another.
    """
    backbone = translate.backbone_of(source.contents)
    found = backbone.found
    run = translate.read_as_torch(source.contents, backbone)
    run = translation.without_frozen_moments(run, found.network)
    prefix = _model_prefix(run, training)
    if prefix is None:
        raise translate.UntranslatableError(
            f"Its backbone is {found.network.name} with embedding size "
            f"{found.network.embedding_size}, which load_backbone would build."
        )
    losses = _training_losses(run, found, training)
    names = _parameter_names(training, prefix)
    contents = torch_run.as_contents(run, source.heads, parameters=names, with_defaults=False)

    state = dict(contents.state)
    state["model"] = {prefix + name: array for name, array in run.weights.items()}
    stored = state.pop("scheduler")
    live = training.schedulers.get(training.roles["scheduler"])
    if source.contents.framework == "torch":
        state["scheduler"] = source.contents.role("scheduler")
    elif live is not None and (scheduler := _scheduler_state(live, run, stored, losses)):
        state["scheduler"] = scheduler
    contents = replace(contents, state=state)
    if source.contents.origin == PYSHARD.origin:
        contents = _within_our_save(source.contents, contents, training)
    return CheckpointReader(replace(source.result, contents=contents), ReadOptions()), losses

"""Carries the backbone, its optimizer state and the counters to a trainer with other classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pyshard.checkpoint import formats
from pyshard.checkpoint.backbones import families, parts, select, translation
from pyshard.checkpoint.backbones.family import Family
from pyshard.checkpoint.backbones.networks import IResNet
from pyshard.checkpoint.backbones.recognition import Found, recognise
from pyshard.checkpoint.backbones.select import KNOWN
from pyshard.checkpoint.contents import Contents, Head
from pyshard.checkpoint.formats.common import torch_run
from pyshard.checkpoint.formats.common.format import WritableFormat
from pyshard.checkpoint.operations import transfer_notes
from pyshard.checkpoint.run import Run
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.errors import ambiguous, listed, require_allowed, warn

_LAST_SCALE = "features.weight"
_SHORTCUT = (
    "The IR nets and iresnet differ in training: an IR net's first shortcut only subsamples, and "
    "iresnet's has a convolution and a BatchNorm."
)


class _Trainer(NamedTuple):
    # The classes that it has.
    families: tuple[Family, ...]
    # What the names of the backbone's tensors begin with.
    prefix: str = ""


_TRAINERS = {
    "arcface-torch": _Trainer(families.OWN_NAMES),
    "arcface-torch-2021": _Trainer(families.OWN_NAMES),
    "arcface-torch-2022": _Trainer(families.OWN_NAMES),
    "dcp": _Trainer(families.OWN_NAMES),
    "cvlface": _Trainer((families.TORCH_IRESNET, families.IR), "net."),
    "tface": _Trainer((families.IR,)),
    "plsc": _Trainer((families.PLSC_IRESNET, families.PLSC_MBF)),
    "plsc-2.3": _Trainer((families.PLSC_23,)),
    "plsc-2.2": _Trainer((families.PLSC_22, families.MOBILEFACENET_128)),
    "plsc-2.2-static": _Trainer((families.PLSC_22_STATIC, families.PLSC_22_STATIC_NCHW)),
    "arcface-paddle": _Trainer(
        (families.ARCFACE_PADDLE, families.ARCFACE_PADDLE_STATIC, families.MOBILEFACENET_128)
    ),
}


class NotCarriedError(Exception):
    """Its message says why, as sentences."""


class Backbone(NamedTuple):
    """The network in a run's usual place."""

    found: Found
    weights: dict[str, LazyArray]


def backbone_of(source: Contents) -> Backbone:
    part = select.usual_place(source)
    if not source.role("model") or not parts.is_state_dict(part.state):
        raise NotCarriedError("The source holds no backbone.")
    candidates = recognise(part.state)
    if len(candidates) > 1:
        raise NotCarriedError("The source's backbone holds several networks.")
    if not candidates or candidates[0].misfits:
        hint = f" {candidates[0].why_not()}" if candidates else ""
        raise NotCarriedError(f"pyshard knows {KNOWN}, and this backbone is none of them.{hint}")
    weights = {key: value for key, value in part.state.items() if isinstance(value, LazyArray)}
    return Backbone(candidates[0], weights)


def require_backbone_role(source: Contents) -> None:
    """Of a training state with several modules, none of them called "model" or "backbone"."""
    modules = [key for key, value in source.state.items() if parts.is_state_dict(value)]
    if source.key_of("model") == "" and len(modules) > 1:
        problem = f"The source does not say which of these is its backbone: {listed(modules)}."
        raise ambiguous(problem, "backbone")


def torch_form(source: Contents, backbone: Backbone) -> Run:
    """With arcface_torch's names and shapes, in the stored dtypes."""
    run = formats.run_of(source, backbone.weights)
    return translation.to_torch(run, backbone.found)


def needs_translation(source: Contents, target: WritableFormat) -> bool:
    """For a source whose files the target could keep: whether its trainer has other classes."""
    # The format's name stands for PLSC 2.2 too, whose files cannot be told from its own.
    if target.name == "arcface-paddle" or target.framework != "paddle":
        return False
    try:
        found = backbone_of(source).found
    except NotCarriedError:
        return False
    return target.name in _TRAINERS and found.family not in _TRAINERS[target.name].families


def _obstacle(found: Found, family: Family) -> str:
    """Why `family` is not the same function in training. Empty if it is."""
    network = found.network
    if not isinstance(network, family.network) or network.name not in (
        family.builds or [network.name]
    ):
        return f"It has no class for {network.name}."
    if family.slopes == "shared":
        return f"{family.title} has one PReLU slope for each layer, not for each channel."
    if family.optional:
        return _SHORTCUT
    return ""


def _family_for(found: Found, target: WritableFormat) -> Family:
    if found.lacks_shortcut:
        raise NotCarriedError(f"{_SHORTCUT} load_backbone gives an iresnet with those frozen.")
    if target.name not in _TRAINERS:
        raise NotCarriedError(f"pyshard writes no backbone in the {target.name} format.")
    own = _TRAINERS[target.name].families
    for family in own:
        if not _obstacle(found, family):
            return family
    nearest = next((each for each in own if isinstance(found.network, each.network)), own[0])
    reason = (
        f"The {target.name} format cannot take {found.family.title}. {_obstacle(found, nearest)}"
    )
    others = []
    for name, trainer in _TRAINERS.items():
        if any(not _obstacle(found, family) for family in trainer.families):
            others.append(name)
    raise NotCarriedError(f"{reason} These formats can: {listed(others, len(others))}.")


def for_torch(run: Run, found: Found) -> Run:
    """arcface_torch's iresnet does not train its last scale, and keeps no state for it."""
    if not isinstance(found.network, IResNet):
        return run
    moments = {name: each for name, each in run.moments.items() if name != _LAST_SCALE}
    return replace(run, moments=moments)


def _prefixed(run: Run, prefix: str) -> Run:
    weights = {prefix + name: array for name, array in run.weights.items()}
    moments = {prefix + name: each for name, each in run.moments.items()}
    return replace(run, weights=weights, moments=moments)


def _for_paddle(run: Run, family: Family, target: WritableFormat, strict: bool) -> Run:
    """Without what the target's optimizer and network have no place for."""
    if family.resets_last_scale and not np.allclose(run.weights[_LAST_SCALE].load(), 1, atol=0.01):
        loss = (
            "The last BatchNorm has a trained scale, which PLSC resets to 1 as soon as it trains. "
            "The plsc-2.3 and arcface-torch formats keep it."
        )
        require_allowed([loss], strict)
    if run.settings.get("nesterov") or run.settings.get("dampening"):
        warn(f"The {target.name} format has no Nesterov momentum or dampening, so those are lost.")
    if run.is_adam and "exp_avg" not in (target.tensors or ()):
        loss = (
            f"The {target.name} format is for SGD with momentum. The backbone's AdamW state is "
            "left out, and its momentum starts from zero."
        )
        require_allowed([loss], strict)
        return replace(run, moments={}, settings={"lr": run.rate} if run.rate else {})
    return run


def _with_state_of_its_kind(head: Head, run: Run, target: WritableFormat, strict: bool) -> Head:
    """Paddle's trainers have one optimizer for both. What they cannot store is reported later."""
    unusable = [name for name in head.optimizer_state if name not in run.moment_names]
    unusable = [name for name in unusable if name in (target.tensors or ())]
    if not unusable:
        return head
    loss = (
        f"The head and the backbone have different optimizers, and {target.name} takes one. The "
        f"head's {listed(unusable)} is left out."
    )
    require_allowed([loss], strict)
    tensors = {name: array for name, array in head.tensors.items() if name not in unusable}
    return replace(head, tensors=tensors, settings={})


def translated(
    source: Contents, heads: Mapping[str, Head], target: WritableFormat, strict: bool
) -> Contents:
    """The run as the target's trainer has it, with these heads.

    Raises:
        NotCarriedError: If the network is unknown, or would not be the same function there.
    """
    backbone = backbone_of(source)
    found = backbone.found
    family = _family_for(found, target)
    run = torch_form(source, backbone)
    transfer_notes.warn_of_leavings(source, found, backbone.weights, target)
    has_optimizer = target.roles is None or "optimizer" in target.roles
    if target.framework == "paddle" or has_optimizer:
        require_allowed(run.lost, strict)
        if not run.moments and not run.lost:
            warn("The source has no optimizer state for the backbone, so that starts from zero.")
    transfer_notes.warn_of_training(found, family)
    transfer_notes.warn_of_counters(run)
    if target.framework == "torch":
        if target.roles is None or "scheduler" in target.roles:
            transfer_notes.report_schedule(run, target, strict)
        run = _prefixed(for_torch(run, found), _TRAINERS[target.name].prefix)
        run = translation.in_float32(run)
        return torch_run.as_contents(run, heads, with_defaults=has_optimizer)

    run = _for_paddle(run, family, target, strict)
    transfer_notes.report_schedule(run, target, strict)
    run = translation.in_float32(translation.from_torch(run, found.network, family))
    heads = {k: _with_state_of_its_kind(head, run, target, strict) for k, head in heads.items()}
    return Contents(heads=heads, framework=target.framework, run=run)


def warn_of_other_class(source: Contents, target: WritableFormat) -> None:
    """Between torch trainers the backbone is kept as it is, since forks have any classes."""
    try:
        found = backbone_of(source).found
    except NotCarriedError:
        return
    trainer = _TRAINERS.get(target.name)
    if trainer is None or target.roles is None:
        return
    kept = "The backbone is kept as it is"
    if found.family not in trainer.families:
        reason = f" {_SHORTCUT}" if isinstance(found.network, IResNet) else ""
        warn(
            f"{kept}: {found.family.title}. The trainer that loads the {target.name} format needs "
            f"that class to resume.{reason}"
        )
    elif found.prefix != trainer.prefix:
        own, wanted = (
            repr(prefix) if prefix else "none" for prefix in (found.prefix, trainer.prefix)
        )
        warn(f"{kept}. The prefix of its names is {own}, and in the {target.name} format {wanted}.")

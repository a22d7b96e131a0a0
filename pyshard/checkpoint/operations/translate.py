"""Moves a whole run to a trainer with other network classes, and reports what changes."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pyshard.checkpoint import formats
from pyshard.checkpoint.backbones import families, parts, select, translation
from pyshard.checkpoint.backbones.families import Family
from pyshard.checkpoint.backbones.matching import is_batch_counter
from pyshard.checkpoint.backbones.networks import IResNet
from pyshard.checkpoint.backbones.recognition import Recognition, recognise
from pyshard.checkpoint.backbones.select import KNOWN
from pyshard.checkpoint.contents import Contents, StoredHead
from pyshard.checkpoint.formats.common.format import WritableFormat
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.run import Run
from pyshard.errors import ambiguous, listed, require_allowed, warn

_SHORTCUT = (
    "The IR nets and iresnet differ in training: an IR net's first shortcut only subsamples, and "
    "iresnet's has a convolution and a BatchNorm."
)

# What `save_training_state` adds, which its user has never heard of by name.
ENTRY_LABELS = {"_rng": "the random streams", "draw": "the position of its class sampling"}
_ROLES = ("model", "optimizer", "scheduler", "epoch", "global_step")


class UntranslatableError(Exception):
    """The backbone cannot move to the target. The message says why, in sentences."""


class StoredBackbone(NamedTuple):
    """A run's recognised backbone, and its weights as they are stored."""

    found: Recognition
    weights: dict[str, LazyArray]


def backbone_of(source: Contents) -> StoredBackbone:
    part = select.default_part(source)
    if not source.role("model") or not parts.is_state_dict(part.state):
        raise UntranslatableError("The source holds no backbone.")
    candidates = recognise(part.state)
    if len(candidates) > 1:
        raise UntranslatableError("The source's backbone holds several networks.")
    if not candidates or candidates[0].misfits:
        hint = f" {candidates[0].why_not()}" if candidates else ""
        raise UntranslatableError(
            f"pyshard knows {KNOWN}, and this backbone is none of them.{hint}"
        )
    weights = {key: value for key, value in part.state.items() if isinstance(value, LazyArray)}
    return StoredBackbone(candidates[0], weights)


def require_backbone_role(source: Contents) -> None:
    """Ask which module is the backbone, if none of several is "model" or "backbone"."""
    modules = [key for key, value in source.state.items() if parts.is_state_dict(value)]
    if source.key_of("model") == "" and len(modules) > 1:
        problem = f"The source does not say which of these is its backbone: {listed(modules)}."
        raise ambiguous(problem, "backbone")


def read_as_torch(source: Contents, backbone: StoredBackbone) -> Run:
    """Return the run with arcface_torch's names and shapes, in the stored dtypes."""
    run = formats.read_run(source, backbone.weights)
    return translation.to_torch(run, backbone.found)


def needs_translation(source: Contents, target: WritableFormat) -> bool:
    """Whether the target's trainer has the source's kind of files, but other classes."""
    # The format's name stands for PLSC 2.2 too, whose files cannot be told from its own.
    if target.name == "arcface-paddle" or target.framework != "paddle":
        return False
    try:
        found = backbone_of(source).found
    except UntranslatableError:
        return False
    return bool(target.families) and found.family not in target.families


def _obstacle(found: Recognition, family: Family) -> str:
    """Say why `family` would train another function than the source, or return ""."""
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


def _family_for(found: Recognition, target: WritableFormat) -> Family:
    if found.lacks_shortcut:
        raise UntranslatableError(f"{_SHORTCUT} load_backbone gives an iresnet with those frozen.")
    own = target.families
    if not own:
        raise UntranslatableError(f"pyshard writes no backbone in the {target.name} format.")
    for family in own:
        if not _obstacle(found, family):
            return family
    nearest = next((each for each in own if isinstance(found.network, each.network)), own[0])
    reason = (
        f"The {target.name} format cannot take {found.family.title}. {_obstacle(found, nearest)}"
    )
    others = []
    for name, format in formats.everything().items():
        classes = format.families if isinstance(format, WritableFormat) else ()
        if any(not _obstacle(found, family) for family in classes):
            others.append(name)
    raise UntranslatableError(f"{reason} These formats can: {listed(others, len(others))}.")


def translate(
    source: Contents, heads: Mapping[str, StoredHead], target: WritableFormat, strict: bool
) -> Contents:
    """Return the run as the target's trainer has it, with these heads.

    Raises:
        NotCarriedError: If the network is unknown, or would not be the same function there.
    """
    backbone = backbone_of(source)
    found = backbone.found
    family = _family_for(found, target)
    run = read_as_torch(source, backbone)
    _warn_of_left_out(source, found, backbone.weights, target)
    if target.framework == "paddle" or target.has_role("optimizer"):
        require_allowed(run.lost, strict)
        if not run.moments and not run.lost:
            warn("The source has no optimizer state for the backbone, so that starts from zero.")
    warn_of_training(found, family)
    _warn_of_counters(run)
    return target.write_run(run, dict(heads), found.network, family, strict)


def warn_of_other_class(source: Contents, target: WritableFormat) -> None:
    """Warn if a torch trainer lacks the class of a backbone that is kept as it is."""
    try:
        found = backbone_of(source).found
    except UntranslatableError:
        return
    if not target.families or target.roles is None:
        return
    kept = "The backbone is kept as it is"
    if found.family not in target.families:
        reason = f" {_SHORTCUT}" if isinstance(found.network, IResNet) else ""
        warn(
            f"{kept}: {found.family.title}. The trainer that loads the {target.name} format needs "
            f"that class to resume.{reason}"
        )
    elif found.prefix != target.backbone_prefix:
        own, wanted = (
            repr(prefix) if prefix else "none" for prefix in (found.prefix, target.backbone_prefix)
        )
        warn(f"{kept}. The prefix of its names is {own}, and in the {target.name} format {wanted}.")


def _warn_of_left_out(
    source: Contents, found: Recognition, weights: Iterable[str], target: WritableFormat
) -> None:
    """Name what lies beside the network, in the run's state or in its model."""
    carried = {source.key_of(role) for role in _ROLES}
    lost = [ENTRY_LABELS.get(key, key) for key in source.state if key not in carried]
    own = set(found.keys.values())
    for key in weights:
        if key not in own and not is_batch_counter(key) and not found.family.is_copy(key):
            lost.append(key)
    if lost:
        warn(
            f"The {target.name} format has no place for these, which are left out: {listed(lost)}."
        )


def warn_of_training(found: Recognition, family: Family) -> None:
    """Warn of how the network's training changes when it goes on in `family`."""
    if found.family.slopes == "shared":
        warn(
            f"{found.family.title} has one PReLU slope for each layer, which is repeated for each "
            "channel. The embeddings are the same, and the slopes train apart from here on."
        )
    is_trained = found.family in families.PADDLE_FAMILIES and not found.family.resets_last_scale
    if isinstance(found.network, IResNet) and is_trained and family is families.TORCH_IRESNET:
        warn("The last BatchNorm's scale keeps its trained values, which iresnet does not train.")


def _warn_of_counters(run: Run) -> None:
    counts = {"epoch": run.epochs, "step": run.steps}
    if missing := [name for name, count in counts.items() if count is None]:
        warn(f"The source does not record its {' or '.join(missing)}, so the count starts from 0.")

"""Tells the user what changes about training when a run moves to another trainer."""

from collections.abc import Iterable

from pyshard.checkpoint.backbones import families
from pyshard.checkpoint.backbones.family import Family
from pyshard.checkpoint.backbones.matching import is_batch_counter
from pyshard.checkpoint.backbones.networks import IResNet
from pyshard.checkpoint.backbones.recognition import Found
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.formats.common.format import WritableFormat
from pyshard.checkpoint.run import Run
from pyshard.errors import listed, require_allowed, warn

# What `save_training_state` adds, which its user has never heard of by name.
OURS = {"_rng": "the random streams", "draw": "the count of samples drawn"}
_ROLES = ("model", "optimizer", "scheduler", "epoch", "global_step")


def warn_of_leavings(
    source: Contents, found: Found, weights: Iterable[str], target: WritableFormat
) -> None:
    """What lies beside the network, in the run's state or in its model."""
    carried = {source.key_of(role) for role in _ROLES}
    lost = [OURS.get(key, key) for key in source.state if key not in carried]
    own = set(found.keys.values())
    for key in weights:
        if key not in own and not is_batch_counter(key) and not found.family.is_copy(key):
            lost.append(key)
    if lost:
        warn(
            f"The {target.name} format has no place for these, which are left out: {listed(lost)}."
        )


def warn_of_training(found: Found, family: Family) -> None:
    """For a network that goes on in `family`."""
    if found.family.slopes == "shared":
        warn(
            f"{found.family.title} has one PReLU slope for each layer, which is repeated for each "
            "channel. The embeddings are the same, and the slopes train apart from here on."
        )
    is_trained = found.family in families.PADDLE_FAMILIES and not found.family.resets_last_scale
    if isinstance(found.network, IResNet) and is_trained and family is families.TORCH_IRESNET:
        warn("The last BatchNorm's scale keeps its trained values, which iresnet does not train.")


def warn_of_counters(run: Run) -> None:
    counts = {"epoch": run.epochs, "step": run.steps}
    if missing := [name for name, count in counts.items() if count is None]:
        warn(f"The source does not record its {' or '.join(missing)}, so the count starts from 0.")


def report_schedule(run: Run, target: WritableFormat, strict: bool) -> None:
    rate = "its rate" if run.rate is None else f"the rate {run.rate:g}"
    if target.origin == "arcface-paddle":
        warn(
            "The learning-rate schedule does not carry over. The trainer follows the one in its "
            f"configuration from step {run.steps or 0:,}, where the source had {rate}."
        )
    elif run.schedule is not None:
        warn(
            f"The learning-rate schedule carries over: {run.schedule}, now at step "
            f"{run.position:,}. It replaces the one in the trainer's configuration."
        )
    elif target.framework == "torch":
        warn(
            "The source records no polynomial learning-rate schedule, so none carries over. "
            f"The trainer's own goes on from step {run.position:,}, at {rate}."
        )
    else:
        loss = (
            "The source records no polynomial learning-rate schedule, so none carries over. PLSC "
            f"takes its schedule from the checkpoint, so a resumed run stays at {rate} for good. "
            "PLSC follows its own configuration if it loads the output as pretrained_model."
        )
        require_allowed([loss], strict)

"""Where a run begins: at its own last step, from another trainer's run, or from some weights."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import pyshard
from pyshard.models import load_checkpoint
from pyshard.trainer.model import Model
from pyshard.trainer.recipe import Recipe, TrainingError

# `pyshard evaluate` and `pyshard export` find the network under this key.
RECIPE = "pyshard.recipe"


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Give a loader's error the command's remedy, in place of the one for Python's callers."""
    try:
        yield
    except TrainingError:
        raise
    except pyshard.PyshardError as error:
        reason = re.sub(r" To [^.]* strict=False\.$", "", str(error))
        raise TrainingError(f"{problem}. {reason} {remedy}.") from None


def describe_changes(saved: Mapping[str, Any], recipe: Recipe) -> list[str]:
    """Name the keys that differ from a saved run's, and refuse those that cannot change."""
    old, new = saved.get(RECIPE, {}), asdict(recipe)
    changed = [key for key in new if old.get(key, new[key]) != new[key]]
    changes = {key: f"{key} was {old[key]} and is now {new[key]}" for key in changed}
    fixed = ["backbone", "seed"]
    if old and old["batch_size"] * old["accumulate"] != recipe.step_size:
        fixed += ["batch_size", "accumulate"]  # The schedule counts steps of that many images.
    if refused := [changes[key] for key in fixed if key in changes]:
        raise TrainingError(
            f"The output folder holds a run with another recipe: {'; '.join(refused)}. Restore "
            "that, or start a run in a new folder, with --init for these weights."
        )
    return list(changes.values())


def take_over(
    source: str, model: Model, sampler: pyshard.ElasticBatchSampler, recipe: Recipe
) -> int:
    """Load another run with its optimizer, and return how many steps it has taken."""
    state = model.weights | {"optimizer": model.optimizer}
    with explained("--resume has failed", "For the weights alone, use --init"):
        values = pyshard.load_training_state(pyshard.find_checkpoint(source), state) or {}
    if RECIPE in values:
        step = values["global_step"] * values[RECIPE]["batch_size"] * values[RECIPE]["accumulate"]
        step //= recipe.step_size
    elif "global_step" in values:  # Other trainers count each batch of an accumulated step.
        step = values["global_step"] // recipe.accumulate
    elif "epoch" in values:
        step = values["epoch"] * len(sampler)
    else:
        raise TrainingError(
            "The run to resume records no step or epoch. Use --init for its weights."
        )
    epoch, batches = divmod(step, len(sampler))
    position = {"epoch": epoch, "offset": batches * recipe.step_size}
    sampler.load_state_dict(sampler.state_dict() | position)
    return int(step)


def _stored_head(source: str) -> pyshard.Checkpoint | None:
    """Open the source's head, or return None if the source is a backbone alone."""
    try:
        return pyshard.open_checkpoint(source)
    except pyshard.PyshardError as error:
        if getattr(error, "option", None) == "key":  # No tensor is known to be the centres.
            return None
        raise TrainingError(f"{error} For the backbone alone, name the backbone's file.") from None


def initialise(source: str, model: Model) -> str:
    """Load the backbone, and the centres if they are for as many classes. Return which it was."""
    source, head = pyshard.find_checkpoint(source, best=True), model.head
    with explained("--init has failed", "It needs the weights of the recipe's backbone"):
        load_checkpoint(model.backbone, source)
    if (stored := _stored_head(source)) is None:
        return "The backbone has the weights of --init, and the head is new."
    if (stored.num_classes, stored.sub_centres) != (head.num_classes, head.sub_centres):
        return (
            f"The backbone has the weights of --init. The head is new, since --init has "
            f"{stored.num_classes:,} x {stored.sub_centres} centres, and this run "
            f"{head.num_classes:,} x {head.sub_centres}. `pyshard remap` can keep known people's."
        )
    rows = head.partition.range(head.rank)
    stored.read("weight", rows.start, rows.stop, out=head.weight.detach())
    return "The backbone and the centres have the weights of --init."

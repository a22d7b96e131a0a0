"""Saving training in three steps: capture, write and commit."""

from collections.abc import Mapping
from typing import Any

from pyshard.checkpoint.operations.snapshot import commit, write
from pyshard.storage.paths import PathLike, locate
from pyshard.training.state.capture import capture
from pyshard.training.state.inventory import Inventory


def save_training_state(path: PathLike, state: Mapping[str, Any], *, group: Any = None) -> None:
    """Write a checkpoint that any world size can load, replacing the last one atomically.

    A collective call. `state` names heads, objects with a `state_dict`, and plain values. Each
    rank writes its own classes and random state; all else is taken from rank 0.
    """
    inventory = Inventory(state, group)
    ranks = inventory.ranks
    destination = ranks.each(lambda: locate(path, "path"))
    snapshot = capture(inventory)
    with write(snapshot, destination, ranks) as written:
        commit(snapshot, written, ranks)

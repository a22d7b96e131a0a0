"""Saves Paddle's objects. `head.state.capture` does the work."""

from collections.abc import Mapping
from typing import Any

from pyshard.head.state.capture import save
from pyshard.paddle.state.inventory import PaddleInventory
from pyshard.storage.paths import PathLike


def save_training_state(path: PathLike, state: Mapping[str, Any], *, group: Any = None) -> None:
    """Write a checkpoint that any world size can load, replacing the last one atomically.

    A collective call. `state` names heads, objects with a `state_dict`, and plain values. Each
    rank writes its own classes and random state; all else is taken from rank 0.
    """
    save(path, PaddleInventory(state, group))

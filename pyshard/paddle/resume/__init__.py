"""Saves Paddle's training state, and loads it on any world size. `pyshard.resume` does the work."""

from collections.abc import Mapping
from typing import Any

from pyshard.checkpoint.opening import Source
from pyshard.communicator import Communicator
from pyshard.paddle.communicator import PaddleCommunicator
from pyshard.paddle.resume.background import background_communicator
from pyshard.paddle.resume.plan import PaddleLoadPlan
from pyshard.paddle.resume.state import PaddleState
from pyshard.resume.checkpointer import BaseCheckpointer
from pyshard.resume.loading import load
from pyshard.resume.plan import LoadOptions
from pyshard.resume.saving import save
from pyshard.storage.paths import PathLike


def save_training_state(path: PathLike, state: Mapping[str, Any], *, group: Any = None) -> None:
    """Write a checkpoint that any world size can load, replacing the last one atomically.

    A collective call. `state` names heads, objects with a `state_dict`, and plain values. Each
    rank writes its own classes and random state; all else is taken from rank 0.
    """
    save(path, PaddleState(state, group))


def load_training_state(
    path: Source,
    state: Mapping[str, Any],
    *,
    missing_ok: bool = False,
    momentum_scale: float | None = None,
    group: Any = None,
    key: str | None = None,
    strict: bool = True,
) -> dict[str, Any] | None:
    """Restore the objects in `state` in place, and return the stored plain values.

    A collective call, with the arguments of `pyshard.load_training_state`. The heads and their
    optimizer state come from any trainer's checkpoint.
    """
    training, options = PaddleState(state, group), LoadOptions(momentum_scale, key, strict)
    return load(path, training, PaddleLoadPlan, options, missing_ok=missing_ok)


class Checkpointer(BaseCheckpointer):
    """Saves a Paddle run in the background, into a folder for each step.

    It has the arguments, methods and guarantees of `pyshard.Checkpointer`. Use it in a `with`
    statement, and make its calls on every rank.
    """

    _state_type = PaddleState
    _plan_type = PaddleLoadPlan

    def _connect(self, group: Any) -> tuple[Communicator, Communicator]:
        self._given = PaddleCommunicator.from_group(group)
        return self._given, background_communicator(self._given)

    def _require_same_processes(self) -> None:
        self._given.require_current("Checkpointer")

"""Saves torch's training state, and loads it on any world size. `pyshard.resume` does the work."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from pyshard.checkpoint.opening import Source
from pyshard.resume.checkpointer import BaseCheckpointer
from pyshard.resume.loading import load
from pyshard.resume.plan import LoadOptions
from pyshard.resume.saving import save
from pyshard.storage.paths import PathLike
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.guards.placement import require_same_processes
from pyshard.training.resume.pinned_memory import PinnedHostMemory
from pyshard.training.resume.plan import TorchLoadPlan
from pyshard.training.resume.state import TorchState

# How long a rank waits for the slowest upload. A rank that dies is noticed at once.
_PATIENCE = timedelta(hours=6)


def save_training_state(path: PathLike, state: Mapping[str, Any], *, group: Any = None) -> None:
    """Write a checkpoint that any world size can load, replacing the last one atomically.

    A collective call. `state` names heads, objects with a `state_dict`, and plain values. Each
    rank writes its own classes and random state; all else is taken from rank 0.
    """
    save(path, TorchState(state, group))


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

    A collective call. From another trainer's checkpoint, the backbone goes to the module called
    "backbone" or "model", or to the only one, and the values are `epoch` and `global_step`.

    Args:
        path: In any format that pyshard reads, or opened with `open_checkpoint`.
        missing_ok: Return None if `path` holds no checkpoint, and no other file of tensors.
        momentum_scale: As in `convert`.
        key: The part of the checkpoint for the backbone, as in `models.load_checkpoint`.
        strict: False lets what the checkpoint has no state for start afresh, with a warning.
    """
    training, options = TorchState(state, group), LoadOptions(momentum_scale, key, strict)
    return load(path, training, TorchLoadPlan, options, missing_ok=missing_ok)


class Checkpointer(BaseCheckpointer):
    """Saves a run in the background, into a folder for each step. Use it in a `with` statement.

    Making it and calling its methods are collective, over process groups of its own. If a save
    fails, the next call raises on every rank. While it is open, SIGTERM does not end the process,
    but makes `should_stop` true.

    A folder belongs to one run, and has one writer at a time. A job may save there only if the
    folder has no steps, or if the job has loaded the last. Any number of jobs may load.

    Args:
        path: A folder that all ranks share, or a URL. It is checked now that they can write there.
        keep: How many steps to keep. An old one goes only once a newer one is whole.
        group: The heads' process group.
    """

    _state_type = TorchState
    _plan_type = TorchLoadPlan
    _memory_type = PinnedHostMemory

    def _connect(self, group: Any) -> tuple[TorchCommunicator, TorchCommunicator]:
        self._given = TorchCommunicator.from_group(group)
        return self._given.new_host_group(_PATIENCE), self._given.new_host_group(_PATIENCE)

    def _require_same_processes(self) -> None:
        require_same_processes(self._given, "Checkpointer")

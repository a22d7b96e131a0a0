"""Finds the one save that all ranks restore."""

from collections.abc import Callable
from typing import Any

from pyshard.checkpoint import detection
from pyshard.checkpoint.consistency import KeepOpen, read_consistently
from pyshard.checkpoint.opening import Checkpoint, CheckpointReader, Source, open_with_class_count
from pyshard.errors import AmbiguousError, ArgumentError, ChangedError, CheckpointError
from pyshard.head.base import class_buffers
from pyshard.resume import steps
from pyshard.resume.plan import AnyState, LoadOptions, LoadPlan
from pyshard.resume.state import TrainingState
from pyshard.storage.paths import locate


def load(
    path: Source,
    training: AnyState,
    make_plan: Callable[[CheckpointReader, AnyState, LoadOptions], LoadPlan[AnyState]],
    options: LoadOptions,
    *,
    missing_ok: bool = False,
) -> dict[str, Any] | None:
    """Load a run on all ranks. Return its plain values, or None if it may be missing and is."""
    comm = training.comm
    training.require_no_stray_shards()

    def prepare(hold: KeepOpen) -> LoadPlan[AnyState] | None:
        if (source := _open(path, training, missing_ok, options)) is None:
            return None
        hold(source.files)
        return make_plan(source, training, options)

    def attempt(hold: KeepOpen) -> dict[str, Any] | None:
        nonlocal missing_ok
        plan = comm.run_locally(lambda: prepare(hold))
        _require_one_save(comm.all_gather_objects(None if plan is None else plan.identity))
        if plan is None:
            return None
        missing_ok = False  # If this fails part of the way, the run cannot start afresh.
        return comm.run_locally(plan.apply)

    return read_consistently([path], attempt, lambda flag: any(comm.all_gather_objects(flag)))


def _open(
    path: Source, training: TrainingState, missing_ok: bool, options: LoadOptions
) -> CheckpointReader | None:
    training.check()
    if options.key is not None and not training.roles["model"]:
        raise ArgumentError(
            "key chooses the backbone's weights, but state has no backbone. Of several modules, "
            'call that one "backbone".'
        )
    first = next(iter(training.heads.values()))
    if missing_ok and _is_absent(path):
        return None
    try:
        return open_with_class_count(
            path, first.num_classes, class_buffers(first), first.sub_centres
        )
    except AmbiguousError as error:
        remedy = "Give it to open_checkpoint, and load what that returns."
        if missing_ok:
            remedy += " To start afresh, name a folder that holds no tensors."
        error.args = (f"{error} {remedy}",)
        raise


def _is_absent(source: Source) -> bool:
    if isinstance(source, Checkpoint | list | tuple):
        return False
    location = locate(source, "path")
    if not detection.is_absent(location):
        return False
    if saved := steps.committed(location):
        raise CheckpointError(
            f"{location} holds a Checkpointer's steps. Load them with Checkpointer.load, or name "
            f"one, such as {steps.folder_of(location, saved[-1])}."
        )
    return True


def _require_one_save(identities: list[str | None]) -> None:
    for rank, found in enumerate(identities):
        if found == identities[0]:
            continue
        if None in (found, identities[0]):
            has, lacks = (0, rank) if found is None else (rank, 0)
            problem = f"Rank {has} finds a checkpoint, but rank {lacks} does not."
        else:
            problem = f"Ranks 0 and {rank} find different saves."
        raise ChangedError(f"{problem} They must share the folder, or have copies of one save.")

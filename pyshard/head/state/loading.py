"""Finds the one save that all ranks restore."""

from collections.abc import Callable
from typing import Any

from pyshard.checkpoint import detection
from pyshard.checkpoint.consistency import KeepOpen, read_consistently
from pyshard.checkpoint.opening import Checkpoint, CheckpointReader, Source, open_with_class_count
from pyshard.checkpoint.operations import steps
from pyshard.errors import AmbiguousError, ArgumentError, ChangedError, CheckpointError
from pyshard.head.base import class_buffers
from pyshard.head.state.inventory import Inventory
from pyshard.head.state.restoration import AnyInventory, Options, Restoration
from pyshard.storage.paths import locate


def load(
    path: Source,
    inventory: AnyInventory,
    restoration: Callable[[CheckpointReader, AnyInventory, Options], Restoration[AnyInventory]],
    options: Options,
    *,
    missing_ok: bool,
) -> dict[str, Any] | None:
    """A collective call. Returns the plain values, or None if it may be missing and is."""
    ranks = inventory.ranks
    inventory.require_no_stray_shards()

    def prepare(hold: KeepOpen) -> Restoration[AnyInventory] | None:
        if (source := _open(path, inventory, missing_ok, options)) is None:
            return None
        hold(source.files)
        return restoration(source, inventory, options)

    def attempt(hold: KeepOpen) -> dict[str, Any] | None:
        nonlocal missing_ok
        plan = ranks.run_locally(lambda: prepare(hold))
        _require_one_save(ranks.all_gather_objects(None if plan is None else plan.identity))
        if plan is None:
            return None
        missing_ok = False  # If this fails part of the way, the run cannot start afresh.
        return ranks.run_locally(plan.apply)

    return read_consistently([path], attempt, lambda flag: any(ranks.all_gather_objects(flag)))


def _open(
    path: Source, inventory: Inventory, missing_ok: bool, options: Options
) -> CheckpointReader | None:
    inventory.check()
    if options.key is not None and not inventory.roles["model"]:
        raise ArgumentError(
            "key chooses the backbone's weights, but state has no backbone. Of several modules, "
            'call that one "backbone".'
        )
    first = next(iter(inventory.heads.values()))
    if missing_ok and _is_absent(path):
        return None
    try:
        return open_with_class_count(path, first.num_classes, class_buffers(first))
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

"""A run's folder, with a checkpoint in it for each step that is kept."""

from collections.abc import Collection
from contextlib import suppress

from pyshard.checkpoint import detection
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.native import MANIFEST, PYSHARD
from pyshard.checkpoint.operations.publish import stage_checkpoint
from pyshard.errors import ExistsError, NotFoundError
from pyshard.storage.store import Location


def folder_of(root: Location, step: int) -> Location:
    return root / f"step-{step:09}"


def begun(root: Location) -> list[int]:
    """Ascending. Some may have been killed while they were being written or removed."""
    try:
        names = root.store.destinations(root.path)
    except NotFoundError:
        return []
    return sorted(int(found[1]) for name in names if (found := detection.STEP.fullmatch(name)))


def committed(root: Location) -> list[int]:
    return [step for step in begun(root) if _has_manifest(root, step)]


def _has_manifest(root: Location, step: int) -> bool:
    return (folder_of(root, step) / MANIFEST).exists()


def prune(
    root: Location, saved: int, keep: int, damaged: Collection[int], seen: Collection[int] = ()
) -> set[int]:
    """Once `saved` is whole. Damaged steps do not count as kept, and later ones are not ours.

    Returns the steps that were committed, which the next call takes as `seen`.
    """
    others = [step for step in begun(root) if step != saved]
    # Before a step goes to make room, each kept one must be seen to have its manifest still.
    if damaged or len(others) >= keep:
        seen = ()
    is_committed = {step: step in seen or _has_manifest(root, step) for step in others}
    whole = [step for step in others if is_committed[step] and step not in damaged]
    kept = [*(step for step in whole if step < saved), saved][-keep:]
    for step in others:
        if is_committed[step]:
            is_unwanted = step < kept[0]
        else:
            is_unwanted = step < saved or detection.is_absent(folder_of(root, step))
        if is_unwanted:
            with suppress(ExistsError):  # It holds something else too, or another job is in it.
                remove(folder_of(root, step))
    return {saved, *(step for step in whole if step >= kept[0])}


def remove(folder: Location) -> None:
    """A checkpoint of ours, whole or not. Any other file stays, and the folder with it."""
    with stage_checkpoint(folder, PYSHARD, overwrite=True, is_shared=True):
        pass  # Staging clears what a killed save has left.
    if folder.exists():
        names = PYSHARD.detect(Folder(folder)).get("", [])
        # Without its manifest, what a kill leaves of it is no longer counted as a step.
        for name in sorted(names, key=lambda name: name != MANIFEST):
            (folder / name).remove()
        folder.remove_if_empty()

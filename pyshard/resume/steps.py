"""A run's folder, with a checkpoint in it for each step that is kept."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from pyshard.checkpoint import detection
from pyshard.checkpoint.formats import pyshard_format
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.pyshard_format import MANIFEST, PYSHARD
from pyshard.checkpoint.operations.output import stage_checkpoint
from pyshard.errors import ArgumentError, CheckpointError, ExistsError, NotFoundError, listed
from pyshard.storage.paths import PathLike, locate
from pyshard.storage.store import Location

_BEST = "best"


def folder_of(root: Location, step: int) -> Location:
    return root / f"step-{step:09}"


def begun(root: Location) -> list[int]:
    """Return the steps that have a folder, including those that a kill left unfinished."""
    try:
        names = root.store.destinations(root.path)
    except NotFoundError:
        return []
    return sorted(int(found[1]) for name in names if (found := detection.STEP.fullmatch(name)))


def committed(root: Location) -> list[int]:
    return [step for step in begun(root) if _has_manifest(root, step)]


def find_checkpoint(path: PathLike, *, best: bool = False) -> str:
    """Return the path of the newest step in a run's folder, or any other path as it is.

    Args:
        path: A folder that `pyshard train` or a `Checkpointer` has written, or a checkpoint.
        best: Prefer the step that `pyshard train` has kept for its score, if there is one.
    """
    root, text = locate(path, "path"), os.fsdecode(path)
    if not root.is_folder() or not (saved := committed(root)):
        return text
    if detection.list_checkpoints(Folder(root)):  # Opening it asks which of the two is meant.
        return text
    name = _BEST if best and (root / _BEST / MANIFEST).exists() else folder_of(root, saved[-1]).name
    return f"{text.rstrip('/')}/{name}"


def _has_manifest(root: Location, step: int) -> bool:
    return (folder_of(root, step) / MANIFEST).exists()


def present(root: Location) -> list[int]:
    """Return the steps that are whole or damaged, but not those whose saving was cut short."""
    return [step for step in begun(root) if _has_files(folder_of(root, step))]


def _has_files(folder: Location) -> bool:
    with suppress(NotFoundError):  # The run's writer may be removing it.
        return folder.is_folder() and bool(detection.list_checkpoints(Folder(folder)))
    return False


def require_one_run(root: Location, steps: Iterable[int]) -> dict[int, pyshard_format.RunRecord]:
    """Return the steps' records, and refuse several runs. A step with none may be of any."""
    records, runs = {}, defaultdict(list)
    for step in steps:
        if record := pyshard_format.read_run_record(folder_of(root, step)):
            records[step] = record
            runs[record.id].append(step)
    if len(runs) > 1:
        raise CheckpointError(
            f"{root} holds the steps of {len(runs)} runs: "
            f"{'; '.join(map(listed, runs.values()))}. Give each run a folder of its own."
        )
    return records


def _is_link(root: Location, step: int) -> bool:
    return folder_of(root, step).resolved() != folder_of(root, step)


class RunWriter:
    """The one job that adds steps to a run's folder. It removes only that run's.

    Args:
        root: With its links resolved.
        parent: The step that the job has loaded, if any.
        damaged: The later steps that it has passed over.
        rewind: Whether to remove the run's other later steps, which are otherwise refused.
    """

    def __init__(
        self, root: Location, parent: int | None, damaged: Collection[int], *, rewind: bool
    ) -> None:
        self._root, self._parent, self._damaged = root, parent, set(damaged)
        self._known = set(present(root))
        if parent is None and self._known:
            raise ExistsError(
                f"{root} holds the steps {listed(sorted(self._known))} of a run that this job has "
                "not loaded. Call load to go on with that run, or give this one another folder."
            )
        recorded = require_one_run(root, sorted(self._known))
        self._run = (
            next((each.id for each in recorded.values()), None) or pyshard_format.new_token()
        )
        self._rewound_to = next((x.rewound_to for x in reversed(recorded.values())), None)
        self._damaged |= {step for step in self._known if not _has_manifest(root, step)}
        # A step that records nothing is the run's if another step, or this job, went on from it.
        own = {parent, *self._damaged, *recorded, *(each.parent for each in recorded.values())}
        self._own = {step for step in self._known if step in own and not _is_link(root, step)}

        later = {step for step in self._known if step > (parent or 0)} - self._damaged
        # A job that is requeued would ask to rewind again, and lose all that it has done since.
        may_rewind = later <= self._own and self._rewound_to != parent
        if later and not (rewind and may_rewind):
            option = "load with rewind=True to have them removed"
            raise ExistsError(
                f"This job goes on from step {parent}, but {root} has later steps, which a restart "
                f"would load: {listed(sorted(later))}. Move them away, or "
                f"{option if may_rewind else 'load the last one'}."
            )
        if later:
            self._rewound_to = parent
        for step in sorted(later):
            self._remove(step)

    def begin(self, step: int) -> dict[str, Any]:
        """Refuse a step that may not be written, or return what its manifest records."""
        root = self._root
        if self._parent is not None and step < self._parent:
            raise ArgumentError(
                f"Step {step} comes before step {self._parent}, which a restart would load. Go on "
                "counting from there, or give this run another folder."
            )
        unknown = [
            each for each in begun(root) if each not in self._known and each >= (self._parent or 0)
        ]
        if strangers := [each for each in unknown if _has_manifest(root, each)]:
            raise ExistsError(
                f"Another job has saved the steps {listed(strangers)} in {root}. Give each job a "
                "folder of its own."
            )
        if step in self._known and step not in self._own:
            raise ExistsError(f"{folder_of(root, step)} is a link, and is not written through.")
        # Even a save that fails may have been committed.
        self._known.add(step)
        self._own.add(step)
        # A step that is saved again keeps its own parent.
        record = (
            pyshard_format.read_run_record(folder_of(root, step)) if step == self._parent else None
        )
        parent = record.parent if record else self._parent
        return pyshard_format.RunRecord(self._run, parent, self._rewound_to)._asdict()

    def finish(self, saved: int, keep: int) -> None:
        """Once `saved` is whole, remove the run's older steps, and what killed jobs have left."""
        root, self._parent = self._root, saved
        self._damaged.discard(saved)
        whole = sorted(step for step in self._own - self._damaged if step <= saved)
        if len(whole) > keep:  # Before a step goes, each kept one must be seen to be there still.
            whole = [step for step in whole if _has_manifest(root, step)]
        first_kept = whole[-keep:][0]
        for step in begun(root):
            if step in self._own:
                is_unwanted = step < first_kept
            else:
                is_leftover = not _has_manifest(root, step) and not _is_link(root, step)
                folder = folder_of(root, step)
                is_unwanted = is_leftover and (step < saved or not _has_files(folder))
            if is_unwanted:
                with suppress(ExistsError):  # It holds something else too, or another job is in it.
                    self._remove(step)

    def _remove(self, step: int) -> None:
        remove(folder_of(self._root, step))
        for steps in (self._known, self._own, self._damaged):
            steps.discard(step)


def remove(folder: Location) -> None:
    """Remove a step's checkpoint, whole or not. Any other file stays, and the folder with it."""
    with stage_checkpoint(folder, PYSHARD, overwrite=True, is_shared=True):
        pass  # Staging clears what a killed save has left.
    if folder.exists():
        names = PYSHARD.detect(Folder(folder)).get("", [])
        # Without its manifest, what a kill leaves of it is no longer counted as a step.
        for name in sorted(names, key=lambda name: name != MANIFEST):
            (folder / name).remove()
        folder.remove_if_empty()

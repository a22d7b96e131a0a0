"""Saving in the background, keeping the last few steps, and stopping when the scheduler says so."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import compress
from typing import Any

import torch
from typing_extensions import Self

from pyshard.checkpoint.operations import steps
from pyshard.checkpoint.operations.snapshot import Snapshot, commit, rehearse, write
from pyshard.errors import (
    ArgumentError,
    BadFileError,
    ChangedError,
    ExistsError,
    NotFoundError,
    PyshardError,
    integer,
    listed,
    warn,
)
from pyshard.head.state.capture import capture
from pyshard.storage.lock import FolderLock
from pyshard.storage.paths import PathLike, locate
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.guards.placement import require_same_processes
from pyshard.training.preemption import HeldSignal
from pyshard.training.state.background import BackgroundSave
from pyshard.training.state.host_copy import HostMemory
from pyshard.training.state.inventory import TorchInventory
from pyshard.training.state.loading import load_training_state

# How long a rank waits for the slowest upload. A rank that dies is noticed at once.
_PATIENCE = timedelta(hours=6)
_CALLS = ("save", "load", "should_stop")

_Values = dict[str, Any] | None


class Checkpointer:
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

    def __init__(self, path: PathLike, *, keep: int = 3, group: Any = None) -> None:
        self._keep = integer(keep, "keep", 1)
        self._given_ranks = TorchCommunicator.from_group(group)
        self._ranks = self._given_ranks.new_host_group(_PATIENCE)
        self._background_ranks = self._given_ranks.new_host_group(_PATIENCE)
        try:
            self._root = self._ranks.run_locally(lambda: locate(path, "path").resolved())
            self._check_writing()
        except PyshardError:
            self._leave_groups()
            raise
        # The step that was loaded, the later ones that were damaged, and `load`'s argument.
        self._parent: int | None = None
        self._damaged: set[int] = set()
        self._rewinds = False
        # Whether this job has shown that it trains, by saving or asking to stop, since it loaded.
        self._is_writing = False
        # Only rank 0 has these.
        self._writer: steps.Writer | None = None
        self._lock = FolderLock(self._root)
        weakref.finalize(self, self._lock.release)
        self._memory: HostMemory | None = HostMemory()
        self._running: BackgroundSave | None = None
        self._signal = HeldSignal()
        weakref.finalize(self, self._signal.let_through)

    def _check_writing(self) -> None:
        folder = self._root / "write-check"
        with suppress(ExistsError):  # Another job, such as one that evaluates, is checking it now.
            rehearse(folder, self._ranks)
        self._ranks.run_on_rank0(folder.remove_if_empty)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        """Waits for the last save."""
        if self._memory is None:
            return
        self._memory.stop_pinning()
        is_raising = True
        try:
            self.wait()
            is_raising = kind is not None
        finally:
            self._signal.is_answered |= is_raising  # Dying of it now would hide the error.
            if self._running is None:  # Or Ctrl-C has ended the wait, and the save goes on.
                self._leave_groups()
                self._lock.release()
            self._memory = None
            self._signal.release()

    def _leave_groups(self) -> None:
        for ranks in (self._ranks, self._background_ranks):
            ranks.destroy()

    def _require_open(self) -> HostMemory:
        if self._memory is None:
            raise ArgumentError("This Checkpointer's `with` block has ended. Make a new one.")
        require_same_processes(self._given_ranks, "Checkpointer")
        return self._memory

    def _meet(self, call: str) -> tuple[bool, bool]:
        """Begins each call. Returns whether any rank has had SIGTERM, and whether any is deaf."""
        has_failed = self._running is not None and self._running.has_failed
        own = [self._signal.has_come, not self._signal.can_hear, has_failed]
        own += [name == call for name in _CALLS]
        flags = torch.tensor(own, dtype=torch.float32, device="cpu")
        self._ranks.all_reduce_max(flags)
        has_come, is_deaf, has_failed, *are_called = map(bool, flags.tolist())
        if len(calls := list(compress(_CALLS, are_called))) > 1:
            raise ArgumentError(
                f"Some ranks call the Checkpointer's {calls[0]}, and others its {calls[1]}. Every "
                "rank must make each call: all of them hold classes."
            )
        if has_failed:
            self.wait()
        return has_come, is_deaf

    def _claim_folder(self) -> None:
        """Become the folder's one writer. A job that only loads never does."""

        def claim() -> None:
            self._lock.acquire()
            try:
                self._writer = steps.Writer(
                    self._root, self._parent, self._damaged, rewind=self._rewinds
                )
            except PyshardError:
                self._lock.release()
                raise

        if not self._is_writing:
            self._ranks.run_on_rank0(claim)
            self._is_writing = True

    @property
    def steps(self) -> list[int]:
        """Those that are saved, ascending. It waits for a running save, and asks no other rank."""
        if self._running is not None:
            self._running.join()
        return steps.committed(self._root)

    def wait(self) -> None:
        """Until the last save is durable."""
        if (running := self._running) is not None:
            running.join()
            self._running = None
            running.report()

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """As `save_training_state`, but it returns once the state is copied.

        If the last save is still running, it waits for that first.
        """
        memory = self._require_open()
        self._meet("save")
        self.wait()
        number = self._agreed(step)
        self._claim_folder()
        inventory = self._ranks.run_locally(lambda: TorchInventory(state, self._ranks.group))
        snapshot = capture(inventory)
        snapshot = self._ranks.run_locally(lambda: memory.copy(snapshot, inventory.device))
        self._running = BackgroundSave(partial(self._write, number, snapshot))
        memory.pin_after(self._running.join)

    def _agreed(self, step: Any) -> int:
        numbers = self._ranks.run_on_all_ranks(lambda: integer(step, "step", 0))
        if len(set(numbers)) > 1:
            raise ArgumentError(f"All ranks must pass one step, but they pass {listed(numbers)}.")
        return numbers[0]

    def _write(self, step: int, snapshot: Snapshot) -> None:
        ranks, writer = self._background_ranks, self._writer
        outcome = f"Step {step} was not saved."
        try:
            run = ranks.run_locally(lambda: writer.begin(step) if writer else None)
            with write(snapshot, steps.folder_of(self._root, step), ranks) as written:
                commit(snapshot, written, ranks, run)
            outcome = f"Step {step} was saved, but older ones were not removed."
            ranks.run_locally(lambda: writer.finish(step, self._keep) if writer else None)
        except PyshardError as error:
            error.args = (f"{outcome} {error}",)
            raise
        except Exception as error:  # As gloo's, when a rank has died.
            raise PyshardError(f"{outcome} {type(error).__name__}: {error}") from error

    def load(
        self,
        state: Mapping[str, Any],
        step: int | None = None,
        *,
        rewind: bool = False,
        strict: bool = True,
    ) -> dict[str, Any] | None:
        """As `load_training_state`, from that step, or else from the newest whole one.

        Returns None if nothing has been saved. With no step there yet, it loads a checkpoint that
        lies in the folder itself, such as one of `save_training_state`.

        Args:
            rewind: Remove the run's later steps once training goes on. While they are there, a job
                that has loaded an earlier step cannot save. It is refused for the step that the run
                was last rewound to, so that a requeued job does not undo its own work.
        """
        self._require_open()
        self._meet("load")
        self.wait()
        number = None if step is None else self._agreed(step)
        load = partial(load_training_state, state=state, group=self._ranks.group, strict=strict)
        while True:
            committed = self._ranks.run_on_rank0(lambda: steps.committed(self._root))
            try:
                values, self._parent, self._damaged = self._load(load, number, committed)
            except (BadFileError, ChangedError, NotFoundError):
                if not self._has_moved_on(committed):
                    raise
            else:
                self._rewinds, self._is_writing = rewind, False
                return values

    def _has_moved_on(self, committed: list[int]) -> bool:
        """Whether the run's writer has saved again, and so may have removed what was being read."""
        return self._ranks.run_on_rank0(lambda: steps.committed(self._root)) != committed

    def _load(
        self, load: Callable[..., _Values], step: int | None, committed: list[int]
    ) -> tuple[_Values, int | None, set[int]]:
        """The plain values, the step that they are from, and the later steps that are damaged."""
        root = self._root
        present = self._ranks.run_on_rank0(lambda: steps.present(root))
        if step not in (None, *present):
            others = f" It has: {listed(present)}." if present else ""
            raise NotFoundError(f"{root} has no step {step}.{others}")
        if not present:
            if committed:
                raise ChangedError(f"The steps in {root} were removed while they were being read.")
            return load(root, missing_ok=True), None, set()
        if step is None:
            self._ranks.run_on_rank0(lambda: steps.require_one_run(root, present))
        *newer, oldest = reversed(present) if step is None else [step]
        for index, number in enumerate(newer):
            try:
                return load(steps.folder_of(root, number)), number, set(newer[:index])
            except BadFileError as error:
                if self._has_moved_on(committed):
                    raise
                warn(f"Step {number} is damaged, so an earlier one is loaded over it. {error}")
        return load(steps.folder_of(root, oldest)), oldest, set(newer)

    def should_stop(self) -> bool:
        """Whether SIGTERM has reached any rank. Call it once a step: all get the same answer."""
        self._require_open()
        has_come, is_deaf = self._meet("should_stop")
        if is_deaf:
            raise ArgumentError(
                "Only Python's main thread can catch SIGTERM, but this Checkpointer was made on "
                "another. Make it on the main thread, or do without should_stop."
            )
        self._claim_folder()  # So that a job which could not save is told at its first step.
        self._signal.is_answered = has_come
        return has_come

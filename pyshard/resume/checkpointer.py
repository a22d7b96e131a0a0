"""Saves in the background, keeps the last few steps, and stops when the scheduler says so."""

import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import compress
from typing import Any, ClassVar

from typing_extensions import Self

from pyshard import private_api
from pyshard.communicator import Communicator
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
from pyshard.resume import loading, steps
from pyshard.resume.host_copy import HostMemory
from pyshard.resume.plan import LoadOptions, LoadPlan
from pyshard.resume.preemption import HeldSignal
from pyshard.resume.saving import commit, rehearse, write
from pyshard.resume.snapshot import Snapshot, capture
from pyshard.resume.state import TrainingState
from pyshard.storage.lock import FolderLock
from pyshard.storage.paths import PathLike, locate

_unreported: set["_BackgroundSave"] = set()

_CALLS = ("save", "load", "should_stop")

_Values = dict[str, Any] | None


class _BackgroundSave:
    """A save on a thread of its own, whose failure is kept until someone asks."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, args=[work], name="pyshard-save")
        _finish_all_at_exit()
        _unreported.add(self)
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error
        else:
            _unreported.discard(self)

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def join(self) -> None:
        self._thread.join()

    def report(self) -> None:
        """Wait for the save, and raise its error."""
        self.join()
        _unreported.discard(self)
        if self._error is not None:
            raise self._error

    def finish_at_exit(self) -> None:
        if self._process != os.getpid():  # A forked worker's copy.
            return
        try:
            self.report()
        except Exception as error:
            logger = logging.getLogger("pyshard")
            logger.error("%s", error, exc_info=not isinstance(error, PyshardError))


def _finish_all() -> None:
    for save in list(_unreported):
        save.finish_at_exit()


@cache
def _finish_all_at_exit() -> None:
    """Finish the saves of a script that ends without waiting, while threads still take work."""
    private_api.before_thread_pools_close(_finish_all)


class BaseCheckpointer(ABC):
    """The logic of a Checkpointer. A subclass adds its framework's groups, state and memory."""

    _state_type: ClassVar[type[TrainingState]]
    _plan_type: ClassVar[type[LoadPlan[Any]]]
    _memory_type: ClassVar[type[HostMemory]] = HostMemory

    def __init__(self, path: PathLike, *, keep: int = 3, group: Any = None) -> None:
        self._keep = integer(keep, "keep", 1)
        self._comm, self._background_comm = self._connect(group)
        try:
            self._root = self._comm.run_locally(lambda: locate(path, "path").resolved())
            self._check_writing()
        except PyshardError:
            self._leave_groups()
            raise
        # The step that was loaded, the later ones that were damaged, and `load`'s argument.
        self._parent: int | None = None
        self._damaged: set[int] = set()
        self._rewinds = False
        # Of each head in the step that was last loaded or saved.
        self._sub_centres: dict[str, int] = {}
        # Whether this job has shown that it trains, by saving or asking to stop, since it loaded.
        self._is_writing = False
        # Only rank 0 has these.
        self._writer: steps.RunWriter | None = None
        self._lock = FolderLock(self._root)
        weakref.finalize(self, self._lock.release)
        self._memory: HostMemory | None = self._memory_type()
        self._running: _BackgroundSave | None = None
        self._signal = HeldSignal()
        weakref.finalize(self, self._signal.let_through)

    @abstractmethod
    def _connect(self, group: Any) -> tuple[Communicator, Communicator]:
        """Return a communicator for the caller's thread, and one for the thread that saves."""

    @abstractmethod
    def _require_same_processes(self) -> None:
        """Raise if the default process group is no longer the one that this was made for."""

    def _check_writing(self) -> None:
        folder = self._root / "write-check"
        with suppress(ExistsError):  # Another job, such as one that evaluates, is checking it now.
            rehearse(folder, self._comm)
        self._comm.run_on_rank0(folder.remove_if_empty)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        """Wait for the last save."""
        if self._memory is None:
            return
        self._memory.stop_preparing()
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
        for comm in (self._comm, self._background_comm):
            comm.destroy()

    def _require_open(self) -> HostMemory:
        if self._memory is None:
            raise ArgumentError("This Checkpointer's `with` block has ended. Make a new one.")
        self._require_same_processes()
        return self._memory

    def _meet(self, call: str) -> tuple[bool, bool]:
        """Begin a collective call. Return whether any rank has had SIGTERM, or cannot hear it."""
        has_failed = self._running is not None and self._running.has_failed
        own = [self._signal.has_come, not self._signal.can_hear, has_failed]
        own += [name == call for name in _CALLS]
        flags = self._comm.all_gather_integers(list(map(int, own)))
        has_come, is_deaf, has_failed, *are_called = map(any, zip(*flags, strict=True))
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
                self._writer = steps.RunWriter(
                    self._root, self._parent, self._damaged, rewind=self._rewinds
                )
            except PyshardError:
                self._lock.release()
                raise

        if not self._is_writing:
            self._comm.run_on_rank0(claim)
            self._is_writing = True

    @property
    def steps(self) -> list[int]:
        """The saved steps, ascending. This waits for a running save, and is not collective."""
        if self._running is not None:
            self._running.join()
        return steps.committed(self._root)

    def wait(self) -> None:
        """Wait until the last save is durable, and raise its error if it has failed."""
        if (running := self._running) is not None:
            running.join()
            self._running = None
            running.report()

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Copy `state` to host memory, and write it as `step` in the background.

        `state` is as for `save_training_state`. If the last save is still running, this waits for
        it first.
        """
        memory = self._require_open()
        self._meet("save")
        self.wait()
        number = self._agreed(step)
        self._claim_folder()
        training = self._comm.run_locally(lambda: self._state_type(state, self._comm.group))
        self._comm.run_locally(lambda: self._require_same_stage(training))
        snapshot = capture(training)
        snapshot = self._comm.run_locally(lambda: memory.copy(snapshot, training.device))
        self._running = _BackgroundSave(partial(self._write, number, snapshot))
        memory.prepare_after(self._running.join)

    def _require_same_stage(self, training: TrainingState) -> None:
        for name, head in training.heads.items():
            earlier = self._sub_centres.setdefault(name, head.sub_centres)
            if earlier != head.sub_centres:
                raise ArgumentError(
                    f"The steps in {self._root} have sub_centres={earlier}, and saving this head "
                    "there would in time remove them all. Give the new stage its own folder."
                )

    def _agreed(self, step: Any) -> int:
        numbers = self._comm.run_on_all_ranks(lambda: integer(step, "step", 0))
        if len(set(numbers)) > 1:
            raise ArgumentError(f"All ranks must pass one step, but they pass {listed(numbers)}.")
        return numbers[0]

    def _write(self, step: int, snapshot: Snapshot) -> None:
        comm, writer = self._background_comm, self._writer
        outcome = f"Step {step} was not saved."
        try:
            run = comm.run_locally(lambda: writer.begin(step) if writer else None)
            with write(snapshot, steps.folder_of(self._root, step), comm) as written:
                commit(snapshot, written, comm, run)
            outcome = f"Step {step} was saved, but older steps may not have been removed."
            comm.run_locally(lambda: writer.finish(step, self._keep) if writer else None)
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
        """Load `step`, or else the newest whole step, as `load_training_state` would.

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
        training = self._state_type(state, self._comm.group)
        options = LoadOptions(momentum_scale=None, key=None, strict=strict)
        load = partial(loading.load, training=training, make_plan=self._plan_type, options=options)
        while True:
            committed = self._comm.run_on_rank0(lambda: steps.committed(self._root))
            try:
                values, self._parent, self._damaged = self._load(load, number, committed)
            except (BadFileError, ChangedError, NotFoundError):
                if not self._has_moved_on(committed):
                    raise
            else:
                self._rewinds, self._is_writing = rewind, False
                if values is not None:
                    self._sub_centres = {k: v.sub_centres for k, v in training.heads.items()}
                return values

    def _has_moved_on(self, committed: list[int]) -> bool:
        """Whether the run's writer has saved again, and so may have removed what was being read."""
        return self._comm.run_on_rank0(lambda: steps.committed(self._root)) != committed

    def _load(
        self, load: Callable[..., _Values], step: int | None, committed: list[int]
    ) -> tuple[_Values, int | None, set[int]]:
        """Return the plain values, their step, and the later steps that are damaged."""
        root = self._root
        present = self._comm.run_on_rank0(lambda: steps.present(root))
        if step not in (None, *present):
            others = f" It has: {listed(present)}." if present else ""
            raise NotFoundError(f"{root} has no step {step}.{others}")
        if not present:
            if committed:
                raise ChangedError(f"The steps in {root} were removed while they were being read.")
            return load(root, missing_ok=True), None, set()
        if step is None:
            self._comm.run_on_rank0(lambda: steps.require_one_run(root, present))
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

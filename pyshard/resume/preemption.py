"""Holds SIGTERM back, so that a job that is being pre-empted can save first."""

# multiprocessing has no public way to take part in starting or stopping a process.
# ruff: noqa: SLF001

import inspect
import os
import signal
import threading
from collections.abc import Callable
from functools import cache, partial, partialmethod
from multiprocessing import connection, forkserver, parent_process
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

# How long a worker has to exit once its loader has told it to.
_STOP_SECONDS = 5
# Where the function that a DataLoader's workers run is defined. Each takes an `init_fn`.
_WORKER_MODULES = ("torch.utils.data._utils.worker", "paddle.io.dataloader.worker")

_holding: set["HeldSignal"] = set()
_thread = threading.local()
_worker_server = forkserver.ForkServer()


class HeldSignal:
    """Holds SIGTERM back, if made on the main thread. An earlier handler still runs."""

    def __init__(self) -> None:
        self.has_come = False
        # Whether the program has been told, and so ends by itself.
        self.is_answered = False
        self.can_hear = threading.current_thread() is threading.main_thread()
        self._previous: Any = None
        if self.can_hear:
            _install_hooks()
            _holding.add(self)
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.has_come = self in _holding
        if callable(self._previous):
            self._previous(number, frame)
        elif not self.has_come and self._previous == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    def let_through(self) -> None:
        """Stop holding the signal from now on. Any thread may call this."""
        _holding.discard(self)

    def release(self) -> None:
        """Restore the earlier handler, and deliver a signal that the program never asked about."""
        if self not in _holding:
            return
        self.let_through()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
        if self.has_come and not self.is_answered and self._previous == signal.SIG_DFL:
            os.kill(os.getpid(), signal.SIGTERM)


@cache
def _install_hooks() -> None:
    """Take part in starting child processes, which inherit the starting thread's signal mask."""
    # Python forgets a signal that reaches its handler just after a fork. A blocked one waits.
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_child)
    BaseProcess.start = partialmethod(_start, BaseProcess.start)  # type: ignore[assignment]
    forkserver.connect_to_new_process = partial(_connect, forkserver.connect_to_new_process)


def _block() -> None:
    _thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _thread.mask)


def _reset_child() -> None:
    """Give a forked child the handler that it would have had if nothing were held."""
    _holding.clear()
    while isinstance(held := getattr(signal.getsignal(signal.SIGTERM), "__self__", 0), HeldSignal):
        signal.signal(signal.SIGTERM, held._previous)
    _unblock()


def _start(process: Any, start: Callable[[Any], None]) -> None:
    """Start a DataLoader's worker so that it survives SIGTERM, and any other process as usual.

    Slurm and torchrun signal the workers too, and a dead one ends the training.
    """
    target: Any = getattr(process, "_target", None)
    if not _holding or getattr(target, "__module__", None) not in _WORKER_MODULES:
        return start(process)
    stop = connection.Pipe(duplex=False)
    call = inspect.signature(target).bind(*process._args)
    call.arguments["init_fn"] = partial(_init_worker, stop[0], call.arguments["init_fn"])
    process._args = call.args
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    process._popen.terminate = partial(_stop_worker, stop, process.pid, process.sentinel)


def _connect(connect: Callable[[Any], Any], fds: Any) -> Any:
    """Give workers a fork server of their own, since all its children inherit its signal mask."""
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        return connect(fds)
    preload = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    _worker_server.set_forkserver_preload(preload)
    return _worker_server.connect_to_new_process(fds)


def _init_worker(stop: Connection, init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Hold the signal in place of torch's handler. The worker's own children then hear it."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    HeldSignal()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    threading.Thread(target=_exit_with_loader, args=[stop], daemon=True).start()
    if init_fn is not None:
        init_fn(worker_id)


def _exit_with_loader(stop: Connection) -> None:
    """End a worker when its loader stops it, or when the loader's process is gone."""
    parent: Any = parent_process()
    connection.wait([stop, parent.sentinel])
    os._exit(0)  # torch reports any other end of a worker as an error.


def _stop_worker(stop: tuple[Connection, Connection], pid: int, sentinel: int) -> None:
    """Stand in for `terminate`, whose SIGTERM a worker could not tell from the scheduler's."""
    stop[1].send_bytes(b"")  # This process keeps both ends, so the pipe is never broken.
    if not connection.wait([sentinel], _STOP_SECONDS):  # It is stuck, and holds the GIL.
        os.kill(pid, signal.SIGKILL)

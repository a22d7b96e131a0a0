"""Holds SIGTERM back, so that a job that is being pre-empted can save first."""

import os
import signal
import threading
from functools import cache
from types import FrameType
from typing import Any

from pyshard import private_api

_holding: set["HeldSignal"] = set()


class HeldSignal:
    """A handler that was there before still runs. Only the main thread can hold a signal."""

    def __init__(self) -> None:
        self.has_come = False
        # Whether the program has been told, and so ends by itself.
        self.is_answered = False
        self.can_hear = threading.current_thread() is threading.main_thread()
        self._process = os.getpid()
        self._previous: Any = None
        if self.can_hear:
            _shield_loader_workers()
            _holding.add(self)
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_held = self in _holding and os.getpid() == self._process
        self.has_come = is_held
        if callable(self._previous):
            self._previous(number, frame)
        elif not is_held and self._previous == signal.SIG_DFL:
            _die()

    def let_through(self) -> None:
        """From now on. Any thread may call this."""
        _holding.discard(self)

    def release(self) -> None:
        """A signal that the program never asked about takes its course now."""
        if self not in _holding:
            return
        self.let_through()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
        if self.has_come and not self.is_answered and self._previous == signal.SIG_DFL:
            os.kill(os.getpid(), signal.SIGTERM)


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


@cache
def _shield_loader_workers() -> None:
    """Slurm and torchrun signal a DataLoader's workers too, and a dead one ends the training."""
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    if _holding and private_api.is_starting_loader_worker():
        # The worker is about to install a handler of its own. A blocked signal never reaches that.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_heed_only, args=[os.getppid()], daemon=True).start()


def _heed_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)  # As torch's workers do when their loader stops them.

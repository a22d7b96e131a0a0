"""A save on a thread of its own, whose failure is kept until someone asks."""

import logging
import os
import threading
from collections.abc import Callable
from functools import cache

from pyshard import private_api
from pyshard.errors import PyshardError

_unreported: set["BackgroundSave"] = set()


class BackgroundSave:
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
        """Wait for it, and raise its error."""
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
    """A script may end without waiting. Once Python is exiting, a save's threads take no work."""
    private_api.before_thread_pools_close(_finish_all)

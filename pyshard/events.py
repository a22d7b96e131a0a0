"""Run events: `logging` records that say what a long job did. They never go to a network."""

import logging
import platform
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyshard

LOGGER = logging.getLogger("pyshard.events")
_LIBRARIES = ("numpy", "torch", "nncf", "openvino", "onnx", "onnxruntime")


def versions() -> dict[str, str]:
    """Return the versions of Python, of pyshard, and of the libraries that are loaded."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    own = {"pyshard": pyshard.__version__, "python": platform.python_version()}
    return own | {name: str(version) for name, version in loaded.items() if version}


class Job:
    def __init__(self, name: str) -> None:
        self._identity = {"job": name, "run": uuid.uuid4().hex[:12]}
        self._start = time.perf_counter()

    def emit(self, event: str, **fields: Any) -> None:
        """Log an event. `fields` must hold no paths, since people share these records."""
        seconds = round(time.perf_counter() - self._start, 4)
        record = {"event": event, **self._identity, "time": time.time(), "seconds": seconds}
        record |= fields
        with suppress(Exception):  # A failing sink must not fail the job.
            LOGGER.info("%s %s: %s", self._identity["job"], event, fields, extra={"event": record})


@contextmanager
def job(name: str, **options: Any) -> Iterator[Job]:
    events = Job(name)
    events.emit("start", versions=versions(), options=options)
    try:
        yield events
    except BaseException as error:
        # Only the type, since messages name files.
        events.emit("end", outcome="failure", error=type(error).__name__)
        raise
    events.emit("end", outcome="success")

"""Reads one whole save, although a running trainer may replace it at any moment.

Files are held open, which keeps them readable on a local disk even once they are deleted. Where
that is not enough, as on NFS or when a trainer writes over its files, the work starts again.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.opening import Checkpoint, CheckpointReader, CheckpointSource, Source
from pyshard.errors import ChangedError, CheckpointError, PyshardError, StorageError
from pyshard.storage.paths import locate

Result = TypeVar("Result")
# Keeps these files readable until the work is over.
KeepOpen = Callable[[Sequence[SourceFile]], None]

_ATTEMPTS = 12
# Each pause is this much longer than the last, so that all of them last some seconds.
_PAUSE_SECONDS = 0.05
# Well within the usual limit of 1,024 descriptors, even for two checkpoints.
_MAX_HELD_FILES = 300
_SAMPLE_BYTES = 4096


def read_consistently(
    sources: Sequence[Source | None],
    work: Callable[[KeepOpen], Result],
    on_any_rank: Callable[[bool], bool] = bool,
) -> Result:
    """Run `work`, which opens the sources, and run it again if they change meanwhile.

    For collective work, whose errors are the same on all ranks, `on_any_rank` shares a flag.
    """
    previous = None
    for attempt in range(_ATTEMPTS):
        before = [_file_versions(source) for source in sources]
        try:
            with ExitStack() as stack:
                return work(lambda files: hold_open(files, stack))
        except (CheckpointError, StorageError) as error:
            is_changed = isinstance(error, ChangedError)
            # A folder also changes when only its log does, but then the error stays the same.
            may_be_changed = str(error) != previous and before != [
                _file_versions(s) for s in sources
            ]
            can_reopen = not all(isinstance(source, Checkpoint | None) for source in sources)
            if not on_any_rank(can_reopen and (is_changed or may_be_changed)):
                raise
            if attempt == _ATTEMPTS - 1:
                if is_changed:
                    raise
                raise ChangedError(
                    f"The checkpoint was saved again during each of {_ATTEMPTS} attempts to read "
                    f"it. Read a copy, or wait for the trainer. The last attempt ended: {error}"
                ) from error
            previous = str(error)
        for source in sources:
            if isinstance(source, CheckpointSource):
                source.forget()
        time.sleep(attempt * _PAUSE_SECONDS)
    raise AssertionError("The last attempt returns or raises.")


def hold_open(files: Sequence[SourceFile], stack: ExitStack) -> None:
    if len(files) <= _MAX_HELD_FILES:
        for file in files:
            stack.enter_context(file.held())


def _file_versions(source: Source | None) -> object:
    """Return the versions of the files in a source's folder, or None if they are unknown."""
    if source is None or isinstance(source, Checkpoint | list | tuple):
        return None
    try:
        location = locate(source.path if isinstance(source, CheckpointSource) else source, "path")
        return location.store.versions(location.path)
    except PyshardError:
        return None  # Opening it will say why.


def fingerprint(source: CheckpointReader) -> str:
    """Return a digest that is the same for two copies of one save, and differs between saves."""
    digest = hashlib.blake2b()
    digest.update(repr(sorted((file.name, file.size) for file in source.files)).encode())
    tensors = [head.tensors["weight"] for head in source.contents.heads.values()]
    for payload in tree.payloads(tensors):
        if payload.crcs:
            digest.update(repr(payload.crcs).encode())
        else:
            digest.update(payload.file.read(payload.offset, min(payload.size, _SAMPLE_BYTES)))
    # A frozen head is the same in every save.
    checksums = sorted(payload.crcs for payload in tree.payloads(source.contents.state))
    digest.update(repr(checksums).encode())
    return digest.hexdigest()

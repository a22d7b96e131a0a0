"""Output for storage that can neither rename nor lock, such as a bucket.

The files have unique names, and go straight into the destination. Nothing refers to them until the
manifest is replaced. Meanwhile a marker says that they are no damaged checkpoint. A job that finds
another's marker cannot tell whether that job is alive, so it takes over: it removes the marker,
without which the other will not commit. If the other's commit is already on its way, the service
decides: the manifest is replaced only if it is still the one that the job saw when it began.
"""

import io
import secrets
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import NotFoundError, PyshardError, StorageError, warn
from pyshard.storage.output import Draft, NewFile, Replacement, Staging
from pyshard.storage.store import Location, Status

Append = Callable[[memoryview], object]

_MARKER = ".pyshard-writer-"


def has_marker(names: Collection[str]) -> bool:
    return any(name.startswith(_MARKER) for name in names)


def without_leftovers(names: Collection[str], replacement: Replacement) -> set[str]:
    """Return a folder's names without those that a job writing in place may have left."""
    if not has_marker(names):
        return set(names)
    return {name for name in names if not name.startswith(_MARKER) and not replacement.owns(name)}


class SequentialFile(NewFile):
    """A file that is only appended to. A range that comes early waits in memory."""

    def __init__(self, append: Append) -> None:
        self.size = 0
        self._append = append
        self._early: dict[int, bytes] = {}
        self._lock = threading.Lock()

    def write_spans(
        self, offsets: Sequence[int] | NDArray[np.int64], data: NDArray[np.uint8]
    ) -> None:
        if data.size == 0:
            return
        with self._lock:
            for offset, span in zip(offsets, data.reshape(len(offsets), -1), strict=True):
                assert offset >= self.size, "What has been appended cannot be changed."
                if offset == self.size:
                    self._write(span.data)
                else:
                    self._early[int(offset)] = span.tobytes()
            while self.size in self._early:
                self._write(memoryview(self._early.pop(self.size)))

    def _write(self, data: memoryview) -> None:
        self._append(data)
        self.size += len(data)

    def start_writeback(self, offset: int, length: int) -> None:
        """Do nothing, since the range has been passed on already."""

    def finish(self) -> None:
        assert not self._early, "The file has a hole."


class InPlaceWriter(ABC):
    """The operations that a store must provide to be written in place."""

    @abstractmethod
    def make_folder(self, folder: PurePath) -> None: ...

    @abstractmethod
    def appending(self, path: PurePath) -> AbstractContextManager[Append]:
        """Create a file, which is durable when the block ends."""

    @abstractmethod
    def replace(self, path: PurePath, data: bytes, spare: PurePath, seen: Status | None) -> bool:
        """Write a file whole or not at all. `spare` is a name that may be used on the way.

        Returns False if the storage has refused because the file is no longer as it was `seen`.
        """

    @abstractmethod
    def scratch(self, folder: Path) -> Draft:
        """Return a draft in a folder on this machine."""

    def unfinished_uploads(self, folder: PurePath) -> dict[str, str]:
        """Return the file name of each upload that takes up room, though no listing shows it."""
        return {}

    def abort_upload(self, path: PurePath, upload: str) -> None:  # noqa: B027
        """Discard one of `unfinished_uploads`."""


class _InPlaceDraft(Draft):
    def __init__(self, folder: Location, manifest_name: str | None, writer: InPlaceWriter) -> None:
        # It is held back until the commit.
        self.manifest = io.BytesIO()
        self.sizes: dict[str, int] = {}
        self.cleanup = ExitStack()
        self._folder = folder
        self._manifest_name = manifest_name
        self._writer = writer

    @contextmanager
    def create(self, name: str) -> Iterator[NewFile]:
        is_manifest = name == self._manifest_name
        target: AbstractContextManager[Append] = nullcontext(self.manifest.write)
        if not is_manifest:
            target = self._writer.appending(self._folder.path / name)
        with target as append:
            file = SequentialFile(append)
            yield file
            file.finish()
        if not is_manifest:
            self.sizes[name] = file.size

    def sync_file(self, name: str) -> None:
        """Do nothing, since closing the file has made it durable."""

    def sync_listing(self) -> None:
        """Do nothing, since replacing the manifest makes the names durable."""

    def scratch(self) -> Draft:
        folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pyshard-"))
        return self._writer.scratch(Path(folder))

    def location(self, name: str) -> Location:
        return self._folder / name


class InPlaceStaging(Staging):
    def __init__(
        self, destination: Location, replacement: Replacement, writer: InPlaceWriter
    ) -> None:
        assert replacement.manifest is not None
        self.destination = destination
        self.name = replacement.manifest
        self._replacement = replacement
        self._writer = writer
        self._marker = _MARKER + secrets.token_hex(8)
        self._draft = _InPlaceDraft(destination, self.name, writer)
        # The files of the new checkpoint, once that is in place.
        self._committed: set[str] | None = None
        self._is_in_doubt = False
        self._has_lost = False

    def _files(self) -> list[str]:
        try:
            return self.destination.files()
        except NotFoundError:
            return []

    def _survey(self) -> list[str]:
        """Return the names that the output will replace, or refuse the destination."""
        if not self.destination.exists():
            return []
        if not self.destination.is_folder():
            self._refuse_as_no_folder()
        names = [*self.destination.files(), *self.destination.folders()]
        if not without_leftovers(names, self._replacement):
            return []
        self._require_overwrite(self._replacement.overwrite)
        obsolete = self._replacement.find_obsolete(self.destination)
        self._require_no_clashes({self.name} & set(names) - set(obsolete))
        return obsolete

    def check(self) -> None:
        self._obsolete = self._survey()

    def __enter__(self) -> Draft:
        self._seen = (self.destination / self.name).find()
        self.check()
        names = self._files()
        self._found_leftovers = has_marker(names)
        # Files that look like ours, but that no job of ours left here, are the user's.
        self._kept = without_leftovers(names, self._replacement) - set(self._obsolete)
        self._writer.make_folder(self.destination.path)
        self._mark(self._marker)
        self._remove(name for name in names if name.startswith(_MARKER))
        return self._draft

    def _mark(self, name: str) -> None:
        with self._writer.appending(self.destination.path / name) as append:
            append(memoryview(b"pyshard is writing here, or was killed while it did.\n"))

    def invite(self, token: str) -> None:
        self._mark(_MARKER + token)

    def find_draft(self, token: str) -> Draft | None:
        return self._draft if (self.destination / (_MARKER + token)).exists() else None

    def size_of(self, name: str) -> int | None:
        status = (self.destination / name).find()
        return status.size if status else None

    def _is_still_ours(self) -> bool:
        return (self.destination / self._marker).exists()

    def commit(self, others: Mapping[str, int] | None = None) -> None:
        sizes = self._draft.sizes
        sizes.update(others or {})
        self._require_not_taken_over(self._is_still_ours())
        self._require_whole(sizes)
        self._require_not_taken_over(self._is_still_ours())
        # A request that fails may still have been carried out, or may be yet.
        self._is_in_doubt = True
        folder, manifest = self.destination.path, self._draft.manifest.getvalue()
        spare = folder / f"{self._marker}-manifest"
        self._has_lost = not self._writer.replace(folder / self.name, manifest, spare, self._seen)
        self._is_in_doubt = False
        self._require_not_taken_over(not self._has_lost)
        self._committed = {*sizes, self.name}

    def __exit__(self, kind: object, /, *_: object) -> None:
        self._draft.cleanup.close()
        if self._is_in_doubt:
            return
        try:
            self._tidy(has_failed=kind is not None)
        except PyshardError as error:
            if kind is None:
                warn(f"{error} Files that are no longer needed may be left in {self.destination}.")

    def _tidy(self, *, has_failed: bool) -> None:
        names = self._files()
        # The job that we took over may yet commit. Our marker stays, for the next job to clear up.
        has_yielded = self._has_lost or (has_failed and self._found_leftovers)
        # Asked after the listing, which so has no later job's files.
        if has_yielded or not self._is_still_ours():
            if self._committed is None:
                self._remove(self._draft.sizes)
            return
        unwanted = {name for name in names if self._replacement.owns(name)} - self._kept
        if self._committed is not None:
            unwanted = (unwanted | set(self._obsolete)) - self._committed
        else:
            unwanted -= set(self._obsolete)
            if unwanted and self.name in names:  # The job that we took over may just have made it.
                unwanted -= set(self._replacement.find_obsolete(self.destination))
        self._remove(sorted(unwanted))
        try:
            if has_failed or self._found_leftovers:
                self._abort_uploads()
        except StorageError as error:  # It takes rights of its own, which many users lack.
            if not has_failed:
                warn(f"{error} A killed job may have left parts of files there.")
        markers = {name for name in names if name.startswith(_MARKER)} - {self._marker}
        self._remove([*markers, self._marker])
        if self._committed is None and not self._replacement.is_shared:
            self.destination.remove_if_empty()

    def _abort_uploads(self) -> None:
        for upload, name in self._writer.unfinished_uploads(self.destination.path).items():
            if self._replacement.owns(name):
                self._writer.abort_upload(self.destination.path / name, upload)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.destination / name).remove()

"""How a store takes output: it appears whole or not at all, and replaces only what it may."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import ExistsError, StorageError, listed

if TYPE_CHECKING:
    from pyshard.storage.store import Location

# A network file system may take a moment to show another machine's new file.
_PATIENCE_SECONDS = 3
_POLL_SECONDS = 0.05


class NewFile(ABC):
    """A file that is being written. Several threads may write different ranges at once."""

    @abstractmethod
    def write_spans(
        self, offsets: Sequence[int] | NDArray[np.int64], data: NDArray[np.uint8]
    ) -> None:
        """Write equal parts of the data at these offsets."""

    @abstractmethod
    def start_writeback(self, offset: int, length: int) -> None:
        """Hint that this range is final, and can go to the disk."""

    def write(self, offset: int, data: bytes) -> None:
        self.write_spans([offset], np.frombuffer(data, np.uint8))


class Draft(ABC):
    """Files that no reader takes for output before the commit."""

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[NewFile]: ...

    @abstractmethod
    def sync_file(self, name: str) -> None:
        """Wait until the file would survive a crash. That makes it part of the commit."""

    @abstractmethod
    def sync_listing(self) -> None:
        """Wait until the files' names would survive a crash."""

    @abstractmethod
    def scratch(self) -> "Draft":
        """Return room for files that are never committed, and go when the staging ends."""

    @abstractmethod
    def location(self, name: str) -> "Location":
        """Return where a file that was created can be read back."""

    def write_file(self, name: str, data: bytes) -> None:
        """Create a whole file, and make it part of the commit."""
        with self.create(name) as file:
            file.write(0, data)
        self.sync_file(name)


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """What a folder of output may do to a destination that exists."""

    overwrite: bool
    # The names that the output replaces in a folder that is not empty. It raises to refuse.
    find_obsolete: Callable[["Location"], list[str]]
    # The file whose replacement is the commit, if the output's other files have unique names.
    manifest: str | None = None
    # The pattern of those names.
    unique_names: str | None = None
    # Whether the folder is in use for other things, such as logs, and so should stay in place.
    is_shared: bool = False

    def owns(self, name: str) -> bool:
        """Whether a name is one of the unique names, of this output or of an earlier one."""
        return self.unique_names is not None and re.fullmatch(self.unique_names, name) is not None


class Staging(ABC):
    """Output on its way to `destination`. Enter it, fill the draft, sync that, and commit."""

    destination: "Location"
    # What a single file must be called in the draft.
    name: str

    @abstractmethod
    def check(self) -> None:
        """Clear what a killed job left, and refuse a destination that is in the way."""

    @abstractmethod
    def __enter__(self) -> Draft:
        """Check the destination, keep other writers out, and return the draft."""

    @abstractmethod
    def __exit__(self, kind: object, /, *_: object) -> None:
        """Discard whatever was not committed."""

    @abstractmethod
    def commit(self, others: Mapping[str, int] | None = None) -> None:
        """Commit the files that were synced through this draft, and the `others` of its guests.

        Each is first seen to have its size. No listing is trusted, since one can be stale.
        """

    @abstractmethod
    def invite(self, token: str) -> None:
        """Let the processes that know the token write into the draft."""

    @abstractmethod
    def find_draft(self, token: str) -> Draft | None:
        """Return what `join` does, without waiting."""

    @abstractmethod
    def size_of(self, name: str) -> int | None:
        """Ask the storage for the size of a file in the draft. Return None if it is not there."""

    def join(self, token: str) -> Draft | None:
        """Return the draft of the process that gave the token, or None if it writes elsewhere."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (draft := self.find_draft(token)) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return draft

    def _require_whole(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while (found := self.size_of(name)) != size:
                if time.monotonic() > deadline:
                    seen = "is not there" if found is None else f"has {found}"
                    raise StorageError(
                        f"Cannot write {self.destination}: {name} was written with {size} bytes, "
                        f"but {seen} as this machine sees it. What was saved there before is "
                        "untouched."
                    )
                time.sleep(_POLL_SECONDS)

    def _require_overwrite(self, overwrite: bool) -> None:
        if not overwrite:
            raise ExistsError(
                f"{self.destination} exists. Pass overwrite (--overwrite) to replace it."
            )

    def _require_no_clashes(self, names: Collection[str]) -> None:
        if names:
            raise ExistsError(
                f"{self.destination} has files of its own in the way: {listed(sorted(names))}."
            )

    def _require_not_taken_over(self, is_still_ours: bool) -> None:
        if not is_still_ours:
            raise ExistsError(
                f"Another job has begun to write {self.destination}, so this one's output is "
                "dropped. Give each job a destination of its own."
            )

    def _refuse_as_no_folder(self) -> NoReturn:
        raise ExistsError(f"{self.destination} exists, and is not a folder.")

"""How a store takes output: it appears whole or not at all, and replaces only what it may."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from pyshard.storage.store import Location


class NewFile(ABC):
    """Several threads may write different ranges of it at once."""

    @abstractmethod
    def write_spans(
        self, offsets: Sequence[int] | NDArray[np.int64], data: NDArray[np.uint8]
    ) -> None:
        """Write equal parts of the data at these offsets."""

    @abstractmethod
    def start_writeback(self, offset: int, length: int) -> None:
        """A hint that this range is final."""

    def write(self, offset: int, data: bytes) -> None:
        self.write_spans([offset], np.frombuffer(data, np.uint8))


class Draft(ABC):
    """A private folder, whose files no reader sees before the commit."""

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[NewFile]: ...

    @abstractmethod
    def sync_file(self, name: str) -> None:
        """Wait until the file would survive a crash. That makes it part of the commit."""

    @abstractmethod
    def sync_listing(self) -> None:
        """Likewise for the names of the files."""

    @abstractmethod
    def scratch(self) -> "Draft":
        """Room for files that are never committed, and go when the staging ends."""

    @abstractmethod
    def location(self, name: str) -> "Location":
        """Where a file that was created can be read back."""


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """What a folder of output may do to a destination that exists."""

    overwrite: bool
    # The names that the output replaces in a folder that is not empty. It raises to refuse.
    find_obsolete: Callable[["Location"], list[str]]
    # The file whose replacement is the commit, if the output's other files have unique names.
    manifest: str | None = None
    # Whether the folder is in use for other things, such as logs, and so should stay in place.
    is_shared: bool = False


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
        """Checks, and keeps other writers out."""

    @abstractmethod
    def __exit__(self, *_: object) -> None:
        """Discards whatever was not committed."""

    @abstractmethod
    def commit(self, others: Mapping[str, int] | None = None) -> None:
        """The files synced through our draft, and `others`, which were by those who joined it.

        Each is first seen to have its size. No listing is trusted, since one can be stale.
        """

    @abstractmethod
    def invite(self, token: str) -> None:
        """Let the processes that know the token write into the draft."""

    @abstractmethod
    def join(self, token: str) -> Draft | None:
        """The draft of the process that invited us. None if it writes somewhere else."""

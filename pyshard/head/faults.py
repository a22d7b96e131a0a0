"""What only the device finds out about a batch: see `ops.CrossEntropy`."""

from typing import Protocol

from pyshard.errors import OutOfRangeError
from pyshard.head.ops import Array


class FaultFlag(Protocol):
    """A head's flag on its device. While that is set, no step changes anything."""

    flag: Array
    cause: Array

    def publish(self) -> None:
        """Have the device tell the host of the flag, once it gets to this point."""

    def is_seen(self) -> bool:
        """Whether the host has been told by now that it is set. This does not wait."""

    def report(self, num_classes: int) -> None:
        """Wait for the device, clear the flag, and raise if this rank caused it."""


def wrong_label(label: int, num_classes: int, holder: str) -> OutOfRangeError:
    return OutOfRangeError(
        f"Labels must be from 0 to {num_classes - 1}, but {holder} {label}. Is num_classes right? "
        "To leave samples out, set ignore_index."
    )

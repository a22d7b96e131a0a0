"""What the ranks tell each other of their batches, and the checks of it on the host.

A packet is a vector of int64: a header, the labels, and then the bytes of the embeddings. Sizes
vary, yet one collective will do: every rank sends as many rows as the largest batch lately had,
and sends again only if that proves too few.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard.errors import OutOfRangeError, warn

# The size in the header of a rank whose batch was refused.
REFUSED = -1
# The label in a packet's unused rows.
NO_LABEL = -1
# What `ignore_index` becomes, since it may be a class's number. No one would give it by mistake.
IGNORED = -(2**62)


class Header(NamedTuple):
    size: int
    needs_gradient: int
    fingerprint: int  # A hash of the settings that all ranks must share.
    # A hash of the centres if they were just loaded from a state dict, or else 0.
    unverified: int
    # If any rank has weights or wants details, all take part.
    has_weights: int = 0
    wants_details: int = 0


HEADER_LENGTH = len(Header._fields)


def next_capacity(capacity: int, sizes: Sequence[int]) -> int:
    """The rows to send from now on. All ranks come to the same number."""
    largest = max(sizes)
    return capacity if largest <= capacity <= 2 * largest else largest


def warn_of_equal_shards(headers: Sequence[Header]) -> None:
    first_with: dict[int, int] = {}
    for rank, header in enumerate(headers):
        if header.unverified and first_with.setdefault(header.unverified, rank) != rank:
            warn(
                f"Ranks {first_with[header.unverified]} and {rank} have loaded the same centres, "
                "though they hold different classes. If one rank's state dict was loaded on all, "
                "the other ranks' centres are lost. Save and load a state dict for each rank, or "
                "use pyshard.save_training_state and load_training_state."
            )
            return


def without_padding(labels: NDArray[np.int64], sizes: Sequence[int]) -> NDArray[np.int64]:
    """`labels` has a row for each rank, whose first `sizes[rank]` entries count."""
    return np.concatenate([row[:size] for row, size in zip(labels, sizes, strict=True)])


def require_valid_labels(labels: NDArray[np.int64], sizes: Sequence[int], num_classes: int) -> None:
    """`labels` is as in `without_padding`."""
    is_used = np.arange(labels.shape[1]) < np.array(sizes)[:, None]
    is_wrong = is_used & (labels != IGNORED) & ((labels < 0) | (labels >= num_classes))
    if is_wrong.any():
        rank, place = np.argwhere(is_wrong)[0]
        raise OutOfRangeError(
            f"Labels must be from 0 to {num_classes - 1}, but rank {rank} has "
            f"{labels[rank, place]}. Is num_classes right? To leave samples out, set ignore_index."
        )

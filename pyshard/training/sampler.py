"""Batches that are the same on any world size, and resume where training stopped."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from pyshard.errors import ArgumentError, integer
from pyshard.head.keys import key
from pyshard.partition import Partition
from pyshard.training.collectives import Ranks


def _calling_loader() -> dict[str, Any] | None:
    """The attributes of the DataLoader iterator that is asking for a batch, if one is.

    A DataLoader tells its sampler nothing, but counts what it has handed on. Keeping the iterator
    itself would keep its workers alive.
    """
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_name != "_next_index":
        frame = frame.f_back
    loader = frame and frame.f_locals.get("self")
    return vars(loader) if isinstance(loader, _BaseDataLoaderIter) else None


class ElasticBatchSampler(Sampler[list[int]]):
    """Pass it to a DataLoader as `batch_sampler`. Each pass is one shuffled epoch, or its rest.

    A batch counts as trained once the DataLoader has handed it over, whatever the workers have
    prefetched. If something of yours prefetches beyond the DataLoader, call `advance`.

    Args:
        drop_last: Leave out each epoch's last, smaller batch, which could leave ranks with none.
    """

    def __init__(
        self,
        num_samples: int,
        global_batch_size: int,
        *,
        seed: int = 0,
        drop_last: bool = True,
        group: Any = None,
    ) -> None:
        self.num_samples = integer(num_samples, "num_samples", 1)
        self.global_batch_size = integer(global_batch_size, "global_batch_size", 1)
        self.seed, self.drop_last, self._ranks = integer(seed, "seed"), drop_last, Ranks.of(group)
        if len(self) == 0:
            raise ArgumentError(
                f"{num_samples} samples do not fill one batch of {global_batch_size}."
            )
        self._is_told = self._is_resuming = self._is_pinned = False
        self._move_to(0, 0)

    def _move_to(self, epoch: int, offset: int) -> None:
        # Where the current pass began, in samples, and the counts of batches since then.
        self._epoch, self._start, self._yielded, self._advanced = epoch, offset, 0, 0
        self._loader: dict[str, Any] | None = None

    def _offsets(self, start: int) -> range:
        size = self.global_batch_size
        return range(start, self.num_samples - (size - 1) * self.drop_last, size)

    @property
    def _offset(self) -> int:
        handed = (
            self._yielded
            if self._loader is None
            else min(self._yielded, self._loader["_num_yielded"])
        )
        return self._start + (self._advanced if self._is_told else handed) * self.global_batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch to train on."""
        return self._epoch + (not self._offsets(self._offset))

    def set_epoch(self, epoch: int) -> None:
        """Optional: epochs follow each other anyway. Just after a resume, it keeps the position."""
        if not (self._is_resuming and epoch == self._epoch):
            self._move_to(integer(epoch, "epoch", 0), 0)
        self._is_pinned = True

    def advance(self) -> None:
        """Count one batch as trained. After the first call, only these calls count."""
        self._is_told = True
        self._advanced += 1

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return len(self._offsets(0))

    def __iter__(self) -> Iterator[list[int]]:
        self._move_to(self._epoch, self._offset)  # A reused loader is about to reset its count.
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        epoch = self._epoch if self._is_pinned else self.epoch
        self._move_to(epoch, self._offset if epoch == self._epoch else 0)
        self._loader, self._is_pinned, self._is_resuming = _calling_loader(), False, False
        # Unlike NumPy's newer generators, this one gives the same order in every release.
        order = np.random.RandomState(divmod(key("order", self.seed, epoch), 2**32)).permutation(
            self.num_samples
        )
        for offset in self._offsets(self._start):
            batch = order[offset : offset + self.global_batch_size]
            self._yielded += 1
            yield batch[
                Partition.balanced(len(batch), self._ranks.size).range(self._ranks.rank)
            ].tolist()

    def state_dict(self) -> dict[str, int]:
        return {
            "epoch": self._epoch,
            "offset": self._offset,
            "num_samples": self.num_samples,
            "seed": self.seed,
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The position is in samples, so the global batch size may differ from the saved run's."""
        if state["num_samples"] != self.num_samples:
            raise ArgumentError(
                f"The sampler was saved with {state['num_samples']} samples, and now has "
                f"{self.num_samples}. To start on other data, leave it out of the state to load."
            )
        self._move_to(state["epoch"], state["offset"])
        self.seed, self._is_resuming, self._is_pinned = state["seed"], True, False

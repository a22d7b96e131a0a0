"""Batches that are the same on any world size, and resume where training stopped."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from pyshard import private_api
from pyshard.errors import ArgumentError, integer, warn
from pyshard.head.keys import key
from pyshard.partition import Partition
from pyshard.training.collectives import Ranks
from pyshard.training.placement import require_same_processes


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
        self.seed = integer(seed, "seed")
        self.drop_last = drop_last
        self._ranks = Ranks.of(group)
        if len(self) == 0:
            raise ArgumentError(
                f"{num_samples} samples do not fill one batch of {global_batch_size}."
            )
        # Whether `advance` has been called, a state loaded, or `set_epoch` called for this pass.
        self._is_told = False
        self._is_resuming = False
        self._is_pinned = False
        self._move_to(0, 0)

    def _move_to(self, epoch: int, offset: int) -> None:
        self._epoch = epoch
        # Where the current pass began, in samples, and the counts of batches since then.
        self._start = offset
        self._yielded = 0
        self._advanced = 0
        # A DataLoader tells its sampler nothing, but counts what it has handed on.
        self._loader: private_api.LoaderProgress | None = None

    def _offsets(self, start: int) -> range:
        """Of the epoch's batches from `start` on."""
        size = self.global_batch_size
        stop = self.num_samples - size + 1 if self.drop_last else self.num_samples
        return range(start, stop, size)

    @property
    def _offset(self) -> int:
        """Of the next batch to train on."""
        if self._is_told:
            trained = self._advanced
        elif self._loader is None:
            trained = self._yielded
        else:
            trained = min(self._yielded, self._loader.delivered)
        return self._start + trained * self.global_batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch to train on."""
        return self._epoch if self._offsets(self._offset) else self._epoch + 1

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

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no DataLoader, and starts at the first batch that this one's has not given."""
        state = vars(self) | {"_loader": None}
        if self._loader is not None:
            state["_yielded"] = min(self._yielded, self._loader.delivered)
        return state

    def __iter__(self) -> Iterator[list[int]]:
        require_same_processes(self._ranks, "sampler")
        if private_api.is_called_by_accelerates_loader():
            self._object_to_accelerate()
        self._move_to(self._epoch, self._offset)  # A reused loader is about to reset its count.
        return self._batches()

    def _object_to_accelerate(self) -> None:
        remedy = "Leave the DataLoader out of accelerator.prepare, and move each batch yourself."
        if not self._ranks.is_alone:
            raise ArgumentError(
                "ElasticBatchSampler gives each rank its own samples, and Accelerate would divide "
                f"them among the ranks again, and so drop most of each epoch. {remedy}"
            )
        warn(
            "Accelerate's loader reads ahead and counts epochs from 0, so ElasticBatchSampler "
            f"would resume at the wrong place. {remedy}"
        )

    def _batches(self) -> Iterator[list[int]]:
        epoch = self._epoch if self._is_pinned else self.epoch
        self._move_to(epoch, self._offset if epoch == self._epoch else 0)
        self._loader = private_api.calling_loader()
        self._is_pinned = False
        self._is_resuming = False
        # Unlike NumPy's newer generators, this one gives the same order in every release.
        random = np.random.RandomState(divmod(key("order", self.seed, epoch), 2**32))
        # The order of `permutation`, in half the memory.
        order = np.arange(self.num_samples, dtype=np.min_scalar_type(self.num_samples))
        random.shuffle(order)
        for offset in self._offsets(self._start):
            batch = order[offset : offset + self.global_batch_size]
            own = Partition.balanced(len(batch), self._ranks.size).range(self._ranks.rank)
            self._yielded += 1
            yield batch[own].tolist()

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
        self.seed = state["seed"]
        self._is_resuming = True
        self._is_pinned = False

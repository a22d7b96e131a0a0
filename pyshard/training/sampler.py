"""A batch sampler that gives the same batches on any world size, and resumes mid-epoch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Sampler

from pyshard import old_pickles
from pyshard.errors import ArgumentError, integer
from pyshard.head.keys import key
from pyshard.partition import Partition
from pyshard.training import private_api
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.guards.placement import require_same_processes


class _Position(NamedTuple):
    epoch: int
    # In samples.
    offset: int


class ElasticBatchSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler` that splits each shuffled global batch among the ranks.

    Each pass is one epoch, or after a resume the rest of one. A batch counts as trained once the
    DataLoader has handed it over, whatever the workers have prefetched. If you prefetch beyond the
    DataLoader, call `advance` after each batch.

    Args:
        num_samples: The length of the dataset.
        global_batch_size: The samples in one step, over all ranks.
        seed: Decides the order of every epoch. All ranks must pass the same seed.
        drop_last: Leave out each epoch's last, smaller batch, which could leave ranks with none.
        group: The process group that shares each batch, by default all processes.
        prefetches_across_epochs: Whether your prefetcher still gives the batches that it holds when
            the next epoch begins. It is needed only if `advance` has not counted them by then.
    """

    __module__ = "pyshard"

    def __init__(
        self,
        num_samples: int,
        global_batch_size: int,
        *,
        seed: int = 0,
        drop_last: bool = True,
        group: Any = None,
        prefetches_across_epochs: bool | None = None,
    ) -> None:
        self.num_samples = integer(num_samples, "num_samples", 1)
        self.global_batch_size = integer(global_batch_size, "global_batch_size", 1)
        self.seed = integer(seed, "seed")
        self.drop_last = drop_last
        self._carries_over = prefetches_across_epochs
        self._comm = TorchCommunicator.from_group(group)
        if len(self) == 0:
            raise ArgumentError(
                f"{num_samples} samples do not fill one batch of {global_batch_size}."
            )
        # Whether `advance` has been called, a state loaded, or `set_epoch` called for this pass.
        self._is_told = False
        self._is_resuming = False
        self._is_pinned = False
        self._move_to(_Position(0, 0))

    def _move_to(self, position: _Position) -> None:
        self._start_pass_at(position)
        # How far `advance` has counted. A prefetcher can be an epoch ahead of that.
        self._advanced = position

    def _start_pass_at(self, position: _Position) -> None:
        self._start = position
        self._yielded = 0
        # A DataLoader tells its sampler nothing, but counts what it has handed on.
        self._loader: private_api.LoaderProgress | None = None

    def _offsets(self, start: int) -> range:
        """Return the offsets of the epoch's batches from `start` on."""
        size = self.global_batch_size
        stop = self.num_samples - size + 1 if self.drop_last else self.num_samples
        return range(start, stop, size)

    def _next_batch(self, position: _Position) -> _Position:
        """Return `position`, or the next epoch's start if `position` is an epoch's end."""
        return position if self._offsets(position.offset) else _Position(position.epoch + 1, 0)

    @property
    def _handed_over(self) -> _Position:
        count = min(self._yielded, self._loader.delivered) if self._loader else self._yielded
        return self._start._replace(offset=self._start.offset + count * self.global_batch_size)

    @property
    def _trained(self) -> _Position:
        return self._advanced if self._is_told else self._handed_over

    def _goes_on_to_next_epoch(self) -> bool:
        """Whether the last pass was handed over whole, and none of it has been dropped since."""
        handed_over = self._handed_over
        if self._offsets(handed_over.offset):
            return False
        if not self._is_told or self._advanced >= handed_over:
            return True
        if self._carries_over is None:
            raise ArgumentError(
                "A new epoch begins, but advance has not counted all of the last one's batches. If "
                "your prefetcher still gives those, build the sampler with "
                "prefetches_across_epochs=True. If it has dropped them, pass False."
            )
        return self._carries_over

    @property
    def epoch(self) -> int:
        """The epoch of the next batch to train on."""
        return self._next_batch(self._trained).epoch

    def set_epoch(self, epoch: int) -> None:
        """Start an epoch. The call is optional, since epochs follow each other anyway.

        Args:
            epoch: Counted from 0. Just after a resume, the resumed epoch keeps its position.
        """
        start, handed_over = _Position(integer(epoch, "epoch", 0), 0), self._handed_over
        if epoch == handed_over.epoch + 1 and self._goes_on_to_next_epoch():
            self._start_pass_at(start)
        elif not (self._is_resuming and epoch == handed_over.epoch):
            self._move_to(start)
        self._is_pinned = True

    def advance(self) -> None:
        """Count one batch as trained. After the first call, only these calls count."""
        self._is_told = True
        epoch, offset = self._next_batch(self._advanced)
        self._advanced = _Position(epoch, offset + self.global_batch_size)

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch."""
        return len(self._offsets(0))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no DataLoader, and starts at the first batch not yet handed over."""
        # Plain tuples, so that a pickle names none of our private classes.
        return vars(self) | {
            "_comm": self._comm.to_pickle(),
            "_start": tuple(self._handed_over),
            "_advanced": tuple(self._advanced),
            "_yielded": 0,
            "_loader": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_pickles.upgrade_sampler(state)
        vars(self).update(state)
        self._comm = TorchCommunicator.from_pickle(state["_comm"])
        self._start, self._advanced = _Position(*state["_start"]), _Position(*state["_advanced"])

    def __iter__(self) -> Iterator[list[int]]:
        require_same_processes(self._comm, "sampler")
        if private_api.is_called_by_accelerates_loader():
            raise ArgumentError(
                "Accelerate's loader would divide each rank's samples among the ranks again, and "
                "it reads ahead, so ElasticBatchSampler could not resume. Leave the DataLoader out "
                "of accelerator.prepare, and move each batch yourself."
            )
        handed_over = self._handed_over  # A reused loader is about to reset its count.
        if handed_over == self._start or self._goes_on_to_next_epoch():
            self._start_pass_at(handed_over)
        else:  # What a prefetcher had taken has not been trained on.
            self._move_to(self._trained)
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        self._start_pass_at(self._start if self._is_pinned else self._next_batch(self._start))
        epoch = self._start.epoch
        self._loader = private_api.calling_loader()
        if self._loader is not None and not self._loader.is_in_order:
            raise ArgumentError(
                "A DataLoader with in_order=False does not say which batches it has handed over, "
                "so ElasticBatchSampler could not resume. Leave in_order out."
            )
        self._is_pinned = False
        self._is_resuming = False
        # Unlike NumPy's newer generators, this one gives the same order in every release.
        random = np.random.RandomState(divmod(key("order", self.seed, epoch), 2**32))
        # The order of `permutation`, in half the memory.
        order = np.arange(self.num_samples, dtype=np.min_scalar_type(self.num_samples))
        random.shuffle(order)
        for offset in self._offsets(self._start.offset):
            batch = order[offset : offset + self.global_batch_size]
            own = Partition.balanced(len(batch), self._comm.world_size).range(self._comm.rank)
            self._yielded += 1
            yield batch[own].tolist()

    def state_dict(self) -> dict[str, int]:
        """Return the position of the next batch to train on, which is the same on all ranks."""
        return {**self._trained._asdict(), "num_samples": self.num_samples, "seed": self.seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Resume from a `state_dict`, with any world size and global batch size."""
        if state["num_samples"] != self.num_samples:
            raise ArgumentError(
                f"The sampler was saved with {state['num_samples']} samples, and now has "
                f"{self.num_samples}. To start on other data, leave it out of the state to load."
            )
        self._move_to(_Position(state["epoch"], state["offset"]))
        self.seed = state["seed"]
        self._is_resuming = True
        self._is_pinned = False

"""The processes of a run: those that torchrun has started, or this one alone."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pyshard import Partition
from pyshard.trainer.recipe import TrainingError

# One rank may be slow to open its data, while the others wait.
_PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    # A group for messages between the hosts, which never wait for a GPU.
    hosts: Any = None

    @staticmethod
    def of_process_group(device: torch.device) -> "Ranks":
        hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
        return Ranks(device, dist.get_rank(), dist.get_world_size(), hosts)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value. A collective call."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.hosts)
        return values

    def any(self, flag: bool) -> bool:
        """Whether the flag is true on any rank. A collective call."""
        flags = torch.tensor([flag], dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, self.hosts)
        return bool(flags)

    def share(self, count: int) -> slice:
        """Return this rank's part of so many items, as `ElasticBatchSampler` divides a batch."""
        own = Partition.balanced(count, self.size).range(self.rank)
        return slice(own.start, own.stop)


def _own_device(name: str | None) -> torch.device:
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    number = int(os.environ.get("LOCAL_RANK", "0"))
    if name not in (None, "cuda") or number >= torch.cuda.device_count():
        raise TrainingError(
            f"--device must be cpu, or cuda with a GPU for each rank. Local rank {number} sees "
            f"{torch.cuda.device_count()} GPUs."
        )
    torch.cuda.set_device(number)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", number)


@contextmanager
def _machine_errors() -> Iterator[None]:
    """Tell the failures of a machine or of another rank from bugs, which keep their traceback."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        raise TrainingError(
            f"{error} Halve batch_size and double accumulate, or set checkpoint_activations."
        ) from error
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            problem = f"Another rank has stopped, or cannot be reached: {error}"
        elif str(error).startswith("DataLoader worker"):
            problem = f"{error} If memory or /dev/shm is short, lower workers."
        else:
            raise
        raise TrainingError(f"{problem} Run the command again to resume.") from error


@contextmanager
def connect(device_name: str | None) -> Iterator[Ranks]:
    """Join torchrun's other processes, if it has started this one."""
    device = _own_device(device_name)
    with _machine_errors():
        if "RANK" in os.environ:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            yield Ranks.of_process_group(device)
            gc.collect()  # If DDP outlives the group, gloo can deadlock as it shuts down.
            dist.destroy_process_group()
        elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
            # Each would train alone, and all would write to one folder.
            raise TrainingError("srun has started several tasks. Start one torchrun on each node.")
        else:
            yield Ranks(device)

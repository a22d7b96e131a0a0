"""Reports a bad batch from a GPU without a wait, through pinned memory that the host polls."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyshard.errors import UnavailableError
from pyshard.head import ops
from pyshard.head.backend import wrong_label
from pyshard.head.shard import Shard


def refuse_capture(problem: str) -> None:
    """Raise if a CUDA graph is being captured, since it could not replay the caller's work."""
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        raise UnavailableError(f"A CUDA graph cannot capture this step, since {problem}.")


def device_and_pinned_zeros(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Allocate zeros on a GPU, and pinned zeros to which the GPU can copy them asynchronously."""
    refuse_capture("it is the first. Run a few steps before the capture")
    with torch.inference_mode(False):
        return (
            torch.zeros(size, dtype=torch.float32, device=device),
            torch.zeros(size, dtype=torch.float32, device="cpu", pin_memory=True),
        )


class TorchFaultFlag:
    """A `pyshard.head.backend.FaultFlag` on one GPU."""

    def __init__(self, device: torch.device) -> None:
        self.flag, self._mirror = device_and_pinned_zeros(1, device)
        with torch.inference_mode(False):
            self.cause = torch.zeros(2, dtype=torch.int64, device=device)

    def publish(self) -> None:
        self._mirror.copy_(self.flag, non_blocking=True)

    def is_seen(self) -> bool:
        return self._mirror.item() != 0

    def report(self, num_classes: int) -> None:
        kind, label = self.cause.tolist()
        self.cause.zero_()
        self._mirror.copy_(self.flag.zero_())
        if kind == ops.LABEL_FAULT:
            raise wrong_label(label, num_classes, "an earlier batch on the GPU had")
        if kind == ops.CAPACITY_FAULT:
            raise UnavailableError(
                "An earlier step drew more classes than it had room for, which happens once in "
                "10 ** 15 steps. No step has changed anything since. Go on with another seed."
            )


# Keyed by shard, which a head and its weight both know, so that no copy or pickle takes a flag.
_faults: Any = WeakIdKeyDictionary()


def faults_of(shard: Shard[Any]) -> TorchFaultFlag | None:
    """Return the shard's flag, or None if the head has not run on a GPU."""
    found: TorchFaultFlag | None = _faults.get(shard)
    return found


def faults_on(device: torch.device, shard: Shard[Any]) -> TorchFaultFlag:
    """Return the shard's flag, after making it on `device` or moving it there."""
    found = faults_of(shard)
    if found is None or found.flag.device != device:
        earlier, found = found, TorchFaultFlag(device)
        if earlier is not None:
            found.flag.copy_(earlier.flag)
            found.cause.copy_(earlier.cause)
        _faults[shard] = found
    return found

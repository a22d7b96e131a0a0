"""Reads a checkpoint's centres as unit vectors, a range of classes at a time."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyshard.checkpoint.opening import Checkpoint
from pyshard.errors import CheckpointError, UnavailableError

# Classes in one read, which bounds the memory that their other sub-centres take.
_STEP = 1 << 14


@dataclass(frozen=True)
class Centres:
    checkpoint: Checkpoint
    device: torch.device
    # Each class's dominant sub-centre, once the data has shown it.
    dominant: NDArray[np.int64] | None = field(default=None, repr=False)

    def _empty(self, *shape: int) -> Tensor:
        try:
            return torch.empty(shape, device=self.device)
        except RuntimeError as error:
            raise UnavailableError(
                f"The centres of {shape[0]:,} classes do not fit on {self.device}. Start more "
                "ranks with torchrun, so that each holds fewer."
            ) from error

    def read_all(self, classes: range) -> Tensor:
        """Return `[classes, sub-centres, size]`."""
        stored = self.checkpoint
        units = self._empty(len(classes), stored.sub_centres, stored.embedding_size)
        stored.read("weight", classes.start, classes.stop, out=units.flatten(1))
        lengths = torch.linalg.vector_norm(units, dim=2, keepdim=True)
        if not lengths.isfinite().all():
            raise CheckpointError(
                f"{stored.path} has centres that are not finite. Audit an earlier step."
            )
        return units.div_(lengths.clamp_min_(torch.finfo().tiny))

    def read(self, classes: range) -> Tensor:
        """Return `[classes, size]`: each class's only centre, or its dominant one."""
        if self.dominant is None:
            return self.read_all(classes).squeeze(1)
        units = self._empty(len(classes), self.checkpoint.embedding_size)
        for start in range(0, len(classes), _STEP):
            part = classes[start : start + _STEP]
            chosen = torch.from_numpy(self.dominant[part.start : part.stop]).to(self.device)
            rows = torch.arange(len(part), device=self.device)
            units[start : start + _STEP] = self.read_all(part)[rows, chosen]
        return units


def tile_side(device: torch.device) -> int:
    """The rows and columns of one matrix product: enough for full speed, in 16 MB or 256 MB."""
    return 2048 if device.type == "cpu" else 8192

"""Drop-in replacements for insightface's classes. In `train_v2.py`, change the two imports."""

from typing import Any

import torch
from torch import Tensor

from pyshard.errors import warn
from pyshard.head.batch import holds_every_label
from pyshard.training.guards import ownership
from pyshard.training.head import PartialFC
from pyshard.training.margins.base import CombinedMargin, Margin

__all__ = ["CombinedMarginLoss", "PartialFC_V2"]


class CombinedMarginLoss(CombinedMargin):
    """insightface's margin, cos(m1 * angle + m2) - m3, with its straight-through gradient.

    Args:
        s: Multiplies every cosine to give a logit.
        m1: Multiplies the angle. As in insightface, it is ignored if `m3` is set.
        m2: Is added to the angle, in radians. It too is ignored if `m3` is set.
        m3: Is subtracted from the cosine.
        interclass_filtering_threshold: As `filter_threshold` in `pyshard.Margin`.
    """

    def __init__(
        self, s: float, m1: float, m2: float, m3: float, interclass_filtering_threshold: float = 0
    ) -> None:
        if m3 > 0 and (m1, m2) != (1, 0):
            warn(
                "As in insightface, m1 and m2 are ignored when m3 is set. pyshard.CombinedMargin "
                "applies all three."
            )
            m1, m2 = 1, 0
        super().__init__(
            s, m1, m2, m3, filter_threshold=interclass_filtering_threshold, straight_through=True
        )


def _as_integers(labels: Tensor, num_classes: int) -> Tensor:
    """Cast labels to int64, but leave floats that may be rounded for the head to refuse."""
    integers = labels.long()
    if not labels.is_floating_point():
        return integers
    is_exact = holds_every_label(labels.dtype, num_classes) and bool((integers == labels).all())
    return integers if is_exact else labels


class PartialFC_V2(PartialFC):
    """`pyshard.PartialFC` with insightface's signature and state dict, `{"weight": [n, D]}`.

    Unlike insightface's, its loss is not capped at 69.08.

    Args:
        margin_loss: A `CombinedMarginLoss`, or any other `pyshard.Margin`.
        embedding_size: The length of an embedding.
        num_classes: The number of classes over all ranks.
        sample_rate: The share of the negative classes that a training step uses.
        fp16: On a GPU, compute the matrix products in float16.
    """

    _version = 2

    def __init__(
        self,
        margin_loss: Margin,
        embedding_size: int,
        num_classes: int,
        sample_rate: float = 1.0,
        fp16: bool = False,
    ) -> None:
        seed = torch.initial_seed()  # The trainer's `setup_seed` decides the centres, as before.
        super().__init__(
            embedding_size, num_classes, margin=margin_loss, sample_rate=sample_rate, seed=seed
        )
        self.fp16 = fp16
        self.world_size = self.partition.world_size
        self.class_start = self.partition.range(self.rank).start
        self.num_local = len(self.weight)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        local_embeddings: Tensor,
        local_labels: Tensor,
        *,
        weights: Tensor | None = None,
        details: bool = False,
    ) -> Any:
        if isinstance(local_labels, Tensor):
            local_labels = _as_integers(local_labels.reshape(-1), self.num_classes)
        is_half = self.fp16 and self.weight.is_cuda
        with torch.autocast(self.weight.device.type, torch.float16, enabled=is_half):
            return super().forward(local_embeddings, local_labels, weights=weights, details=details)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}draw"]
        destination.pop(prefix + ownership.CLASS_RANGE_KEY, None)

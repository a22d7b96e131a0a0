"""The head, its optimizers and its checkpoints for Paddle 3. None of it needs torch."""

from pyshard.paddle.head import PartialFC
from pyshard.paddle.margins import (
    AdaFace,
    ArcFace,
    CombinedMargin,
    CosFace,
    CurricularFace,
    Margin,
    MVSoftmax,
)
from pyshard.paddle.optimizers import AdamW, Momentum
from pyshard.paddle.resume import Checkpointer, load_training_state, save_training_state

__all__ = [
    "AdaFace",
    "AdamW",
    "ArcFace",
    "Checkpointer",
    "CombinedMargin",
    "CosFace",
    "CurricularFace",
    "MVSoftmax",
    "Margin",
    "Momentum",
    "PartialFC",
    "load_training_state",
    "save_training_state",
]

"""Optimizers and clipping that know a sharded head."""

from pyshard.training.optimizers import SGD, AdamW, clip_grad_norm_

__all__ = ["SGD", "AdamW", "clip_grad_norm_"]

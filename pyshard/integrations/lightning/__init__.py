"""PartialFC in Lightning's Trainer."""

from pyshard.integrations.lightning.strategy import PartialFCStrategy

__all__ = ["PartialFCStrategy"]

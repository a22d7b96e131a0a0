"""The margins as torch modules. A new one is a file here, and a line in pyshard/__init__.pyi."""

# Pickles of release 0.1 look for these five here. A new margin need not be listed.
from pyshard.training.margins.adaface import AdaFace
from pyshard.training.margins.base import ArcFace, CombinedMargin, CosFace, Margin

__all__ = ["AdaFace", "ArcFace", "CombinedMargin", "CosFace", "Margin"]

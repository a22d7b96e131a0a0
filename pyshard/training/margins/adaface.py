"""AdaFace, whose margin depends on the embedding's norm."""

from pyshard.head import margins
from pyshard.training.margins.base import WithStatistics


class AdaFace(margins.AdaFace, WithStatistics):
    """A margin that follows image quality, as the embedding's norm shows it (Kim et al., 2022).

    `scale` and `filter_threshold` are those of `Margin`.

    Args:
        margin: The margin of a sample whose norm is average.
        h: A sample's quality is `h` times its norm's standard score, clipped to [-1, 1].
        momentum: The weight of each global batch in the running statistics of the norm.
    """

    __module__ = "pyshard"

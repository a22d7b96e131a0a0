"""CurricularFace and MV-Softmax, which also change the cosines with other classes."""

from pyshard.head import hard_negatives
from pyshard.training.margins.base import Margin, WithStatistics


class CurricularFace(hard_negatives.CurricularFace, WithStatistics):
    """ArcFace with hard negatives that weigh more as training goes on (Huang et al., 2020).

    A cosine c with another class that is above cos(angle + margin) counts as c * (t + c). The
    buffer `t` starts at 0. Each training forward pass first makes it 0.99 t + 0.01 m, where m is
    the global batch's mean cosine with its own classes.

    Args:
        scale: Multiplies every cosine to give a logit.
        margin: Is added to the angle, in radians. Where the sum would pass pi, the target is
            cos(angle) - margin * sin(margin).
    """

    __module__ = "pyshard"


class MVSoftmax(hard_negatives.MVSoftmax, Margin):
    """A margin that gives more weight to the classes a sample is taken for (Wang et al., 2020).

    A cosine c with another class that is above the sample's own, with its margin, counts as
    (t + 1) * c + t.

    Args:
        scale: Multiplies every cosine to give a logit.
        margin: Is subtracted from the cosine, or with `angular` added to the angle, in radians.
        t: How much more a hard negative weighs.
        angular: Use ArcFace's kind of margin (MV-Arc-Softmax), and not CosFace's (MV-AM-Softmax).
        easy_margin: A sample whose cosine is not above 0 gets no margin in its target, as in the
            authors' code. The margin still decides which of its negatives are hard.
    """

    __module__ = "pyshard"

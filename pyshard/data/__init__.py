"""insightface's training sets and verification files, with no MXNet and no framework."""

from pyshard.data.dataset import RecordDataset
from pyshard.data.pairs import read_pairs
from pyshard.data.scores import score_pairs

__all__ = ["RecordDataset", "read_pairs", "score_pairs"]

"""insightface's training sets and verification files, with no MXNet and no framework."""

from pyshard.data.dataset import RecordDataset
from pyshard.data.images import decode_image
from pyshard.data.pairs import read_pairs
from pyshard.data.scores import score_pairs
from pyshard.data.writer import RecordWriter

__all__ = ["RecordDataset", "RecordWriter", "decode_image", "read_pairs", "score_pairs"]

"""insightface's training sets and verification files, and scores of embeddings. No framework."""

from pyshard.data.dataset import RecordDataset
from pyshard.data.images import decode_image
from pyshard.data.pairs import read_pairs
from pyshard.data.scoring.identification import score_identification
from pyshard.data.scoring.pairs import score_pairs
from pyshard.data.scoring.templates import compare_templates, pool_templates
from pyshard.data.scoring.verification import score_verification
from pyshard.data.writer import RecordWriter

__all__ = [
    "RecordDataset",
    "RecordWriter",
    "compare_templates",
    "decode_image",
    "pool_templates",
    "read_pairs",
    "score_identification",
    "score_pairs",
    "score_verification",
]

"""A PyshardWarning fails a test, unless the test checks it or lists it here by `allow`."""

import pytest

# What a checkpoint cannot give.
SAMPLED_STATE = "covers only the last sampled rows"
STATE_OF_RANK_0 = "optimizer state for rank 0 only"
OTHER_TENSORS = "other tensors are left out"
ONLY_READ = "format is only read"

# What another world size changes.
RANKS_DIFFER = "Ranks differ in"
SCHEDULE = "learning-rate schedule counts steps"
DIVIDED_GRADIENT = "divides the head's gradient by the world size"
FUSED_STATE = "PLSC fuses the head's optimizer state"

# What another format lacks or changes.
HEAD_ALONE = "holds the head alone"
LACKING = "lacks what the source does not hold"
GUESSED_SETTINGS = "does not record its optimizer's settings"
NO_PLACE = "has no place for"
BUFFERS = "head's buffers are left out"
TEMPLATE = "are the template's"
OTHER_SCHEDULE = "learning-rate schedule(, so none carries| carries| does not carry)"
REPEATED_SLOPES = "which is repeated for each channel"
LAST_SCALE = "The last BatchNorm"
OTHER_CONVENTION = "The source stores its momentum"
KEPT_WIDE = "in float16 most of it would become zero"

PLAIN_OPERATORS = "plain operators do pyshard's work"
ANY = ""


def allow(*notices):
    filters = [f"ignore:.*{notice}:pyshard.errors.PyshardWarning" for notice in notices]
    return pytest.mark.filterwarnings(*filters)

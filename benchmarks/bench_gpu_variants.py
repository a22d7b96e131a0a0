"""The times of bench_variants.py, on a GPU."""

import pytest

from benchmarks.bench_variants import (  # noqa: F401
    test_hard_negatives_over_arcface,
    test_hard_negatives_over_plain_torch,
    test_three_sub_centres_over_three_times_the_classes,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return "cuda"

"""A warning that many ranks have is given once, and one that few have is not lost."""

import warnings

import pytest
import torch.distributed as dist

from pyshard import PartialFC, PyshardWarning, load_training_state, open_checkpoint
from pyshard.errors import warn
from tests.ranks import run_ranks


def given(path):
    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("always")
        load_training_state(path, {"head": PartialFC(8, 103)})
        open_checkpoint(path)
        if dist.get_rank() > 0:
            warn("Not on rank 0.")
        warn(f"Only on rank {dist.get_rank()}.")
    with pytest.raises(PyshardWarning, match="sampled rows"):  # An error again, on every rank.
        open_checkpoint(path)
    return [str(each.message)[:20] for each in record]


def test_each_warning_is_given_by_one_rank(cases):
    first, second, third = run_ranks(3, given, cases["torch_v1_sgd_sampled"].path)
    assert first == ["The head's optimizer", "The head's optimizer", "Only on rank 0."]
    assert sorted(second + third) == ["Not on rank 0.", "Only on rank 1.", "Only on rank 2."]

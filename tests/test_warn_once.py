"""A warning that many ranks have is given once, and one that few have is not lost."""

import warnings

import pytest
import torch.distributed as dist

from pyshard import PartialFC, PyshardWarning, load_training_state, save_training_state
from pyshard.errors import warn
from tests.ranks import run_ranks


def given(path):
    def load():
        load_training_state(path, {"head": PartialFC(8, 103, sample_rate=0.5)})

    save_training_state(path, {"head": PartialFC(8, 103)})
    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("always")
        load()
        load()
        if dist.get_rank() > 0:
            warn("Not on rank 0.")
        warn(f"Only on rank {dist.get_rank()}.")
    with pytest.raises(PyshardWarning, match="On all"):  # An error again, on every rank.
        warn("On all ranks.")
    return [str(each.message)[:15] for each in record]


def test_each_warning_is_given_by_one_rank(tmp_path):
    first, second, third = run_ranks(3, given, tmp_path)
    assert first == ["The head 'head'", "The head 'head'", "Only on rank 0."]
    assert sorted(second + third) == ["Not on rank 0.", "Only on rank 1.", "Only on rank 2."]

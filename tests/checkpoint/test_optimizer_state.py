import copy

import numpy as np

from pyshard.checkpoint.io.arrays import zeros
from pyshard.checkpoint.optimizer_state import OptimizerState

ROWS = zeros((5, 2), np.float32)


def optimizer():
    """The head is parameter 1, between two of the backbone's."""
    return OptimizerState.of(
        {0: {"step": 3}, 1: {"step": 4, "exp_avg": ROWS}, 2: {"step": 5}},
        [{"lr": 0.1, "params": [0]}, {"lr": 0.2, "params": [1]}, {"lr": 0.3, "params": [2]}],
    )


def test_a_head_is_taken_out_and_put_back_without_changing_the_original():
    whole = optimizer()
    before = copy.copy(whole.entries[1])
    rest, head = whole.take_head(1)
    assert (head.per_class, head.step, head.settings) == ({"exp_avg": ROWS}, 4, {"lr": 0.2})
    assert rest.entries[1] == {"step": 4}
    assert whole.entries[1] == before
    assert rest.put_head(1, head.per_class) == whole


def test_state_follows_its_parameter_when_the_others_are_renumbered():
    assert optimizer().without([1]).renumbered() == OptimizerState.of(
        {0: {"step": 3}, 1: {"step": 5}}, [{"lr": 0.1, "params": [0]}, {"lr": 0.3, "params": [1]}]
    )


def test_a_parameter_that_the_optimizer_lacks_has_nothing_to_take():
    rest, head = optimizer().take_head(None)
    assert (rest, head.per_class, head.step, head.settings) == (optimizer(), {}, None, {})

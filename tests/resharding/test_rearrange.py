import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyshard import rearrange_weight


def named(whole, sizes, pattern="dist@fc@rank@{:05d}.w_0"):
    shards = np.split(whole, np.cumsum(sizes)[:-1], axis=-1)
    return {pattern.format(rank): shard for rank, shard in enumerate(shards)}


@given(st.lists(st.integers(1, 20), min_size=1, max_size=12), st.integers(1, 12), st.randoms())
def test_every_variable_follows_the_ceil_rule_whatever_the_sizes_and_order(sizes, world, random):
    classes = sum(sizes)
    variables = {
        "dist@fc@rank@{:05d}.w_0": np.arange(3.0 * classes).reshape(3, classes),
        "dist@fc@rank@{:05d}.w.w_0_velocity@0": -np.arange(3.0 * classes).reshape(3, classes),
        "dist@fc@rank@{:05d}.b_0": np.arange(classes, dtype=np.float16),
    }
    items = [item for key, x in variables.items() for item in named(x, sizes, key).items()]
    random.shuffle(items)
    weights = dict(items)
    width = -(-classes // world)
    if world == len(sizes):
        assert rearrange_weight(weights, world, world) is weights
    elif width * (world - 1) >= classes:
        with pytest.raises(ValueError, match=f"cannot split {classes} classes over {world}"):
            rearrange_weight(weights, len(sizes), world)
    else:
        result = rearrange_weight(weights, len(sizes), world)
        assert len(result) == 3 * world
        for key, whole in variables.items():
            for name, expected in named(whole, [width] * world, key).items():
                np.testing.assert_array_equal(result[name], expected, strict=True)


def test_an_empty_dict_is_returned_itself():
    empty = {}
    assert rearrange_weight(empty, 8, 6) is empty


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (named(np.ones(8), [4, 4]), "00002.w_0 is missing"),
        (named(np.ones(8), [2, 2, 2, 2]), "00003.w_0' is beyond the 3 ranks"),
        ({"fc_0.w_0": np.ones(8)}, "no five-digit rank"),
        (named(np.ones(9), [3] * 3) | {"dist@fc@rank@00001.w_0": np.ones((2, 3))}, "00001.w_0 has"),
    ],
)
def test_a_bad_entry_is_named(weights, message):
    with pytest.raises(ValueError, match=message):
        rearrange_weight(weights, 3, 2)

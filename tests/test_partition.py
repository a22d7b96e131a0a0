import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyshard import Partition, PyshardError
from pyshard.partition import plan

sizes = st.lists(st.integers(0, 12), min_size=1, max_size=9)


@given(sizes, st.data())
def test_every_class_lands_exactly_once_and_in_order(old, data):
    source = Partition.from_sizes(old)
    cuts = sorted(data.draw(st.lists(st.integers(0, source.num_classes), max_size=9)))
    edges = [0, *cuts, source.num_classes]
    target = Partition.from_sizes(edges[i + 1] - edges[i] for i in range(len(edges) - 1))
    shards = [[] for _ in target.sizes]
    runs = plan(source, target)
    for run in runs:
        assert run.start < run.stop <= old[run.source]
        assert run.offset == len(shards[run.target])
        shards[run.target] += source.range(run.source)[run.start : run.stop]
    assert shards == [list(target.range(rank)) for rank in range(target.world_size)]
    assert len(runs) < source.world_size + target.world_size


@given(sizes)
def test_the_owner_of_a_class_has_it_in_its_range(sizes):
    partition = Partition.from_sizes(sizes)
    for class_id in range(partition.num_classes):
        assert class_id in partition.range(partition.owner(class_id))


@given(st.integers(0, 2**40), st.integers(1, 70))
def test_the_rules_match_the_trainers_formulas(classes, world):
    balanced, ceil = Partition.balanced(classes, world), Partition.ceil(classes, world)
    assert balanced.num_classes == ceil.num_classes == classes
    for rank in range(world):
        assert balanced.range(rank).start == rank * (classes // world) + min(rank, classes % world)
        assert ceil.range(rank).start == min(rank * -(-classes // world), classes)


def test_a_partition_is_a_value():
    partition = Partition.ceil(101, 4)
    assert partition.sizes == (26, 26, 26, 23)
    assert partition != Partition.balanced(101, 4)
    assert {partition} == {Partition.from_sizes([26, 26, 26, 23])}
    assert pickle.loads(pickle.dumps(partition)) == eval(repr(partition)) == partition


@pytest.mark.parametrize(
    ("call", "builtin"),
    [
        (lambda: Partition.balanced(10, 0), ValueError),
        (lambda: Partition.balanced(10, 2**62), ValueError),
        (lambda: Partition.ceil(-1, 2), ValueError),
        (lambda: Partition.ceil(10.0, 2), TypeError),
        (lambda: Partition.ceil(10, True), TypeError),
        (lambda: Partition.from_sizes([]), ValueError),
        (lambda: Partition.from_sizes([3, -1]), ValueError),
        (lambda: Partition.balanced(10, 2).range(-1), IndexError),
        (lambda: Partition.balanced(10, 2).owner(10), IndexError),
    ],
)
def test_bad_arguments_are_refused(call, builtin):
    with pytest.raises(builtin) as caught:
        call()
    assert isinstance(caught.value, PyshardError)

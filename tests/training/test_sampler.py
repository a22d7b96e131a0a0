import inspect
import itertools
import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

from pyshard import ElasticBatchSampler
from pyshard.head.keys import key
from pyshard.training.communicator import TorchCommunicator
from tests.checkpoint.cases import DATA
from tests.ranks import CONTEXT

# By now this process has Paddle's, JAX's and OpenVINO's threads, and must not fork.
SAFELY = {"multiprocessing_context": CONTEXT}


def on_rank(rank, world_size, *args, **options):
    sampler = ElasticBatchSampler(*args, **options)
    sampler._comm = TorchCommunicator(rank, world_size)
    return sampler


@pytest.mark.parametrize("drop_last", [True, False])
def test_global_batches_do_not_depend_on_the_world_size(drop_last):
    whole = list(ElasticBatchSampler(10_000, 4096, drop_last=drop_last))
    ranks = [list(on_rank(rank, 24, 10_000, 4096, drop_last=drop_last)) for rank in range(24)]
    assert [list(itertools.chain(*parts)) for parts in zip(*ranks, strict=True)] == whole
    assert {len(rank[0]) for rank in ranks} == {170, 171}
    assert len(set(itertools.chain(*whole))) == (8192 if drop_last else 10_000)


def test_epochs_follow_each_other_and_can_be_chosen():
    sampler = ElasticBatchSampler(20, 5)
    first, second = list(sampler), list(sampler)
    assert first != second != list(ElasticBatchSampler(20, 5, seed=1)) != first
    assert (sampler.epoch, len(sampler)) == (2, 4)
    for _ in range(2):
        sampler.set_epoch(1)
        assert list(sampler) == second


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
)
@pytest.mark.parametrize("trained", [2, 6, 7])
def test_it_resumes_at_the_first_batch_that_was_not_trained_on(workers, trained):
    def batches(sampler):
        loader = DataLoader(range(30), batch_sampler=sampler, **(workers and workers | SAFELY))
        for epoch in range(sampler.state_dict()["epoch"], 2):
            sampler.set_epoch(epoch)
            yield from (batch.tolist() for batch in loader)

    unbroken, sampler, resumed = (ElasticBatchSampler(30, 5) for _ in range(3))
    before = list(itertools.islice(batches(sampler), trained))
    resumed.load_state_dict(sampler.state_dict())
    assert before + list(batches(resumed)) == list(unbroken) + list(unbroken)


def test_epochs_follow_each_other_with_persistent_workers():
    sampler, plain = ElasticBatchSampler(8, 2), ElasticBatchSampler(8, 2)
    loader = DataLoader(
        range(8), batch_sampler=sampler, num_workers=1, persistent_workers=True, **SAFELY
    )
    for epoch in range(3):
        assert (sampler.epoch, [batch.tolist() for batch in loader]) == (epoch, list(plain))


def test_advance_overrides_the_count_for_a_prefetcher_of_ones_own():
    sampler, resumed = ElasticBatchSampler(30, 5), ElasticBatchSampler(30, 10)
    prefetched = list(sampler)
    sampler.advance(), sampler.advance()
    resumed.load_state_dict(sampler.state_dict())
    assert next(iter(resumed)) == prefetched[2] + prefetched[3]
    with pytest.raises(ValueError, match="30 samples, and now has 31"):
        ElasticBatchSampler(31, 5).load_state_dict(sampler.state_dict())


@pytest.mark.parametrize("count", [255, 256, 70_000])
def test_a_seed_keeps_its_order_whatever_type_holds_it(count):
    random = np.random.RandomState(divmod(key("order", 3, 0), 2**32))
    (batch,) = ElasticBatchSampler(count, count, seed=3)
    assert batch == random.permutation(count).tolist()


def behind_a_prefetcher(steps, state=None, sets_epoch=False, is_declared=True):
    sampler = ElasticBatchSampler(20, 4, prefetches_across_epochs=is_declared or None)
    if state:
        sampler.load_state_dict(state)
    loader = DataLoader(range(20), batch_sampler=sampler)

    def stream():
        for epoch in itertools.count(sampler.epoch):
            if sets_epoch:
                sampler.set_epoch(epoch)
            yield from loader

    batches, trained = stream(), []
    queue = list(itertools.islice(batches, 2))
    for _ in range(steps):
        queue.append(next(batches))
        trained.append(queue.pop(0).tolist())
        sampler.advance()
    return trained, sampler.state_dict()


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_advance_keeps_the_place_behind_a_prefetcher_that_crosses_epochs(sets_epoch):
    plain = ElasticBatchSampler(20, 4)
    expected = [batch for _ in range(4) for batch in plain]
    for stop in range(1, 17):
        first, state = behind_a_prefetcher(stop, sets_epoch=sets_epoch)
        assert first + behind_a_prefetcher(17 - stop, state, sets_epoch)[0] == expected[:17]


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_batches_that_a_prefetcher_may_still_hold_are_asked_about(sets_epoch):
    with pytest.raises(ValueError, match="prefetches_across_epochs=True"):
        behind_a_prefetcher(8, sets_epoch=sets_epoch, is_declared=False)


def test_batches_that_a_prefetcher_has_dropped_come_again():
    sampler = ElasticBatchSampler(20, 4, prefetches_across_epochs=False)
    batches = list(sampler)
    for _ in range(3):
        sampler.advance()
    assert list(sampler) == batches[3:]


@pytest.mark.skipif("in_order" not in inspect.signature(DataLoader).parameters, reason="torch 2.6")
def test_a_loader_that_hands_over_out_of_order_is_refused():
    options = {"num_workers": 1, "in_order": False} | SAFELY
    loader = DataLoader(range(20), batch_sampler=ElasticBatchSampler(20, 4), **options)
    with pytest.raises(ValueError, match="in_order=False"):
        next(iter(loader))


def test_a_sampler_that_a_release_pickled_goes_on_where_it_was():
    with open(DATA / "pyshard-v1" / "steps" / "sampler.pickle", "rb") as file:
        sampler = pickle.load(file)
    assert list(sampler) == list(ElasticBatchSampler(40, 4))[2:]

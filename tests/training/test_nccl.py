"""Ranks with a GPU each, over NCCL. On one card, one rank makes the calls that it would skip.

No rank calls `set_device` unless its test does, and rank 0 has the last GPU: whatever falls back
on the current device then goes wrong. Starting ranks is slow, so each test checks several things.
"""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import pyshard
from pyshard import AdaFace, PartialFC, Partition, PyshardError, optim, redistribute
from pyshard.errors import UnavailableError
from pyshard.models import ModuleConfig, create_module, quantize, save_modules
from pyshard.training.communicator import Message, TorchCommunicator
from tests import standin
from tests.ranks import run_ranks
from tests.training.reference import batch

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]

MIXED = "cpu:gloo,cuda:nccl"
# None leaves the choice to torch.
BACKENDS = ["nccl", MIXED, None]
WIDTH, CLASSES, BATCH = 64, 1001, 11


def world_size():
    return min(torch.cuda.device_count(), 4)


def own_gpu():
    return torch.device("cuda", world_size() - 1 - dist.get_rank())


def without_shortcuts(function, *args):
    with mock.patch.object(TorchCommunicator, "is_alone", False):
        return function(*args)


def run_on_gpus(function, *args, backend="nccl"):
    return run_ranks(world_size(), without_shortcuts, function, *args, backend=backend)


def rows_of(whole, partition, rank):
    rows = partition.range(rank) if rank < partition.world_size else range(0)
    return whole[rows.start : rows.stop]


def make_each_call(place):
    gpu = own_gpu()
    device = gpu if place == "gpu" else torch.device("cpu")
    ranks = TorchCommunicator.from_group().on_device(gpu)
    rank, size = ranks.rank, ranks.world_size
    with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as call:
        assert ranks.run_on_all_ranks(lambda: rank) == list(range(size))
    call.assert_called_once()

    gathered = ranks.all_gather(torch.full([6], rank, device=device)[::2])
    summed = ranks._reduce_scatter_equal(torch.arange(size, device=device).float()[:, None] + 1)
    flag = torch.tensor(float(rank == size - 1), device=device)
    ranks.all_reduce_max(flag)
    # NCCL has no int16.
    sent = torch.full([3, 2], rank, dtype=torch.int16, device=device).T
    received = torch.empty(2, 3, dtype=torch.int16, device=device)
    ranks.connect().exchange(
        [Message((rank + 1) % size, sent)], [Message((rank - 1) % size, received)]
    )
    assert gathered.device == summed.device == device
    assert torch.cuda.current_device() == 0
    return gathered.tolist(), summed.item(), flag.item(), received.tolist()


@pytest.mark.parametrize("backend", ["nccl", MIXED])
@pytest.mark.parametrize("place", ["gpu", "host"])
def test_each_call_goes_through_the_gpu_that_the_ranks_are_bound_to(backend, place):
    size = world_size()
    gathered = [[rank] * 3 for rank in range(size)]
    assert run_on_gpus(make_each_call, place, backend=backend) == [
        (gathered, size * (rank + 1), 1, [[(rank - 1) % size] * 3] * 2) for rank in range(size)
    ]


def test_a_binding_is_copied_but_not_compared():
    ranks, gpu = TorchCommunicator(1, 2), torch.device("cuda", 1)
    bound = ranks.on_device(gpu)
    assert len({ranks, bound}) == 1
    assert ranks.device is None
    assert copy.deepcopy(bound).device == pickle.loads(pickle.dumps(bound)).device == gpu


def new_state(device):
    head = PartialFC(WIDTH, CLASSES, sample_rate=0.2, margin=AdaFace()).to(device)
    optimizer = optim.SGD([head.weight], 1e-3, momentum=0.9)
    return {"head": head, "optimizer": optimizer}


def train(state, steps):
    """Each step's loss and norm, and the gradient of this rank's embeddings."""
    head, optimizer = state["head"], state["optimizer"]
    size = head.partition.world_size
    own = Partition.balanced(BATCH, size).range(head.rank)
    history = []
    for step in steps:
        x, labels = batch(BATCH, WIDTH, CLASSES, step, device=head.weight.device)
        loss = head(x[own.start : own.stop], labels[own.start : own.stop])
        loss.backward()
        norm = optim.clip_grad_norm_([head.weight], 50)
        assert norm > 50
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), norm.item(), x.grad[own.start : own.stop].cpu() / size))
    return history


def assert_same_training(results, steps):
    """As one process on the CPU does in these steps, when it starts from step 0."""
    state = new_state("cpu")
    expected = train(state, range(steps.stop))[steps.start :]
    histories, shards = zip(*results, strict=True)
    for (loss, norm, gradient), *by_rank in zip(expected, *histories, strict=True):
        losses, norms, gradients = zip(*by_rank, strict=True)
        assert losses == pytest.approx([loss] * len(results), rel=1e-4)
        assert norms == pytest.approx([norm] * len(results), rel=1e-4)
        assert_close(torch.cat(gradients), gradient, rtol=1e-3, atol=1e-5)
    assert_close(torch.cat(shards), state["head"].weight.detach(), rtol=1e-4, atol=1e-6)


def train_and_save(folder):
    state = new_state(own_gpu())
    history = train(state, range(2))
    pyshard.save_training_state(folder, state)
    return history, state["head"].weight.detach().cpu()


def resume(folder):
    state = new_state(own_gpu())
    pyshard.load_training_state(folder, state)
    return train(state, range(2, 4)), state["head"].weight.detach().cpu()


@pytest.mark.parametrize("backend", BACKENDS)
def test_ranks_train_save_and_resume_as_one_process_does_on_the_cpu(tmp_path, backend):
    assert_same_training(run_on_gpus(train_and_save, tmp_path, backend=backend), range(2))
    assert_same_training(run_on_gpus(resume, tmp_path, backend=backend), range(2, 4))


def train_on_the_host():
    torch.cuda.set_device(own_gpu())
    state = new_state("cpu")
    return train(state, range(2)), state["head"].weight.detach()


def test_a_head_on_the_cpu_trains_over_nccl():
    assert_same_training(run_on_gpus(train_on_the_host), range(2))


def send_host_data_with_no_gpu_chosen():
    with pytest.raises(UnavailableError) as caught:
        train(new_state("cpu"), range(1))
    return str(caught.value)


@pytest.mark.two_gpus
def test_host_data_with_no_gpu_to_carry_it_is_refused_with_the_remedy():
    for message in run_ranks(2, send_host_data_with_no_gpu_chosen, backend="nccl"):
        assert "torch.cuda.set_device" in message
        assert MIXED in message


@pytest.mark.two_gpus
@pytest.mark.parametrize("holder", ["head", "model"])
def test_the_saved_generator_is_that_of_the_gpu_in_use(tmp_path, holder):
    def seed(index, value):
        with torch.cuda.device(index):
            torch.cuda.manual_seed(value)
        return torch.cuda.get_rng_state(index)

    state = {"model": nn.Linear(2, 2), "head": PartialFC(8, 9)}
    state[holder].to("cuda:1")
    saved = seed(1, 11)
    pyshard.save_training_state(tmp_path, state)
    seed(1, 12)
    untouched = seed(0, 13)
    pyshard.load_training_state(tmp_path, state)
    assert torch.equal(torch.cuda.get_rng_state(1), saved)
    assert torch.equal(torch.cuda.get_rng_state(0), untouched)


def move_every_way(device, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    partitions = [
        Partition.balanced(101, size),
        Partition([101]),
        Partition([*[1] * (size - 1), 102 - size]),
        Partition([*[0] * (size - 1), 101]),
    ]
    whole = torch.arange(303).view(3, 101).T.short()
    with mock.patch("pyshard.training.redistribute._BUFFER_BYTES", 200):
        for source in partitions:
            local = rows_of(whole, source, rank).to(device)
            for target in partitions:
                moved = redistribute(local, source, target, group=group)
                assert moved.device == local.device
                assert torch.equal(moved.cpu(), rows_of(whole, target, rank))


def redistribute_from_each_place():
    # On the GPU first, so that these are the group's first calls to NCCL.
    move_every_way(own_gpu())
    move_every_way("cpu")
    move_every_way(own_gpu() if dist.get_rank() else "cpu")
    whole = Partition([1])
    is_last = dist.get_rank() == dist.get_world_size() - 1
    local = rows_of(torch.zeros(1, 2, device=own_gpu()), whole, dist.get_rank())
    with pytest.raises(PyshardError) as caught:
        redistribute(None if is_last else local, whole, whole)
    return str(caught.value)


@pytest.mark.parametrize("backend", [*BACKENDS, "cpu:gloo,cuda:gloo", "cpu:gloo"])
def test_redistribute_takes_shards_on_a_gpu_or_the_host_with_any_backend(backend):
    for message in run_on_gpus(redistribute_from_each_place, backend=backend):
        assert message.startswith(f"On rank {world_size() - 1}: local must be a tensor")


def redistribute_between_two_of_three():
    """Rank 0 stays out, so the group's ranks are not the world's."""
    group = dist.new_group([1, 2], backend=MIXED)
    if dist.get_rank() == 0:
        return None
    gpu = torch.device("cuda", dist.get_rank(group))
    local = torch.full([1, 2], dist.get_rank(), device=gpu)
    return redistribute(local, Partition([1, 1]), Partition([0, 2]), group=group).tolist()


@pytest.mark.two_gpus
def test_redistribute_follows_a_subgroups_own_backend_and_ranks():
    assert run_ranks(3, redistribute_between_two_of_three) == [None, [], [[1, 1], [2, 2]]]


def gather_in_a_group_that_knows_its_gpu():
    group = dist.new_group(device_id=own_gpu())
    return TorchCommunicator.from_group(group).all_gather_objects(dist.get_rank())


def test_host_data_goes_through_the_gpu_that_torch_was_given():
    everyone = list(range(world_size()))
    assert run_on_gpus(gather_in_a_group_that_knows_its_gpu) == [everyone] * world_size()


def redistribute_with_no_way_to_send():
    local = torch.zeros(1, 2, device=own_gpu())
    with pytest.raises(UnavailableError) as caught:
        redistribute(local, Partition([1, 1]), Partition([2]))
    return str(caught.value)


@pytest.mark.two_gpus
def test_redistribute_refuses_gloo_without_the_host():
    for message in run_ranks(2, redistribute_with_no_way_to_send, backend="cuda:gloo"):
        assert 'backend="gloo"' in message


def save_a_module(path):
    module = create_module(ModuleConfig("torch.nn.Linear", save_path=path), 2, 3).to(own_gpu())
    save_modules()
    return module.weight.detach().cpu()


def test_a_module_is_saved_through_its_own_gpu(tmp_path):
    weights = run_on_gpus(save_a_module, tmp_path / "net.npz")
    with np.load(tmp_path / "net.npz") as saved:
        np.testing.assert_array_equal(saved["weight"], weights[0])


def quantize_a_bare_sequential():
    """That is refused before NNCF is needed."""
    with pytest.raises(ValueError, match="cannot quantize a bare") as caught:
        quantize(nn.Sequential(nn.Linear(2, 3)).to(own_gpu()), [])
    return str(caught.value)


def test_quantize_talks_through_the_models_gpu():
    for message in run_on_gpus(quantize_a_bare_sequential):
        assert message.startswith("On rank 0: ")


def break_each_rule():
    gpu, peer = own_gpu(), 1 - dist.get_rank()
    values = torch.zeros(4, device=gpu)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(values.cpu())
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(values[::2])
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_gather_object([None, None], 1)
    with pytest.raises(RuntimeError, match="first call"):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, values, peer)])
    with standin.launches() as launches:
        dist.all_reduce(values)
        dist.all_gather_single(values.new_empty(8), values)
        dist.reduce_scatter_single(values.new_empty(2), values)
        with torch.cuda.device(gpu):
            call = dist.isend if peer else dist.irecv
            dist.batch_isend_irecv([dist.P2POp(call, values, peer)])
    with torch.cuda.device(1 - gpu.index):
        with pytest.raises(RuntimeError, match="would hang"):
            dist.all_gather_object([None, None], 1)
        with pytest.raises(RuntimeError, match="is current"):
            dist.batch_isend_irecv([dist.P2POp(dist.isend, values, peer)])
    return {launch.waits for launch in launches}


@pytest.mark.standin
def test_the_stand_in_enforces_nccls_rules_and_never_waits():
    assert run_ranks(2, break_each_rule, backend="nccl") == [{False}, {False}]


@pytest.mark.two_gpus
def test_a_head_from_a_load_path_leaves_its_gpus_generator_alone(tmp_path):
    torch.cuda.manual_seed_all(1)
    pyshard.save_training_state(tmp_path, {"head": PartialFC(8, 9, device="cuda:1")})
    torch.cuda.manual_seed_all(2)
    before = torch.cuda.get_rng_state(1)
    create_module(ModuleConfig("partial_fc", load_path=tmp_path), 8, 9, device="cuda:1")
    assert torch.equal(torch.cuda.get_rng_state(1), before)


def save_in_the_background(path):
    gpu = own_gpu()
    head = PartialFC(WIDTH, CLASSES, device=gpu)
    state = {"head": head, "optimizer": optim.SGD(head.parameters(), lr=0.1, momentum=0.9)}
    x, labels = torch.ones(BATCH, WIDTH, device=gpu), torch.arange(BATCH, device=gpu)
    head(x, labels).backward()
    state["optimizer"].step()
    with pyshard.Checkpointer(path) as checkpointer:
        checkpointer.save(1, state)
        saved = head.weight.detach().clone()
        head(x, labels).backward()
        state["optimizer"].step()
        assert not checkpointer.should_stop()
        assert not torch.equal(head.weight, saved)
        checkpointer.load(state)
    assert torch.equal(head.weight, saved)


def test_a_checkpointer_works_beside_nccl(tmp_path):
    run_on_gpus(save_in_the_background, tmp_path)

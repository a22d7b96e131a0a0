"""Sharded against unsharded, in real processes, with uneven shards and batches."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from pyshard import (
    AdaFace,
    PartialFC,
    Partition,
    PyshardError,
    exclude_from_ddp,
    optim,
    redistribute,
)
from tests.ranks import run_ranks, warns_once
from tests.training.reference import batch

SIZES = [(4, 4, 4), (5, 0, 2), (1, 20, 3), (0, 0, 0), (0, 0, 2), (3, 3, 2)]


class Model(nn.Module):
    def __init__(self, classes, rate, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Linear(6, 9, dtype=torch.float64)
        self.head = PartialFC(
            9, classes, margin=AdaFace(momentum=0.5), sample_rate=rate, dtype=dtype
        )

    def forward(self, x, labels):
        return self.head(self.backbone(x), labels)


def train(classes, rate, dtype):
    model, losses = Model(classes, rate, dtype), []
    wrapped = DistributedDataParallel(exclude_from_ddp(model)) if dist.is_initialized() else model
    optimizer = optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.01)
    for step, sizes in enumerate(SIZES):
        x, labels = batch(sum(sizes), 6, classes, step, torch.float64)
        own = Partition(sizes).range(dist.get_rank()) if dist.is_initialized() else range(len(x))
        (loss := wrapped(x[own], labels[own])).backward()
        losses.append(torch.stack([loss.detach(), optim.clip_grad_norm_(model.parameters(), 30)]))
        optimizer.step()
        optimizer.zero_grad()
    return (
        torch.stack(losses),
        model.backbone.weight.detach(),
        model.head.margin.batch_std,
        model.head.weight.detach(),
    )


@pytest.mark.parametrize(("classes", "rate"), [(101, 1), (101, 0.2), (101, 0), (2, 0.5)])
def test_three_ranks_train_as_one_process_does(classes, rate):
    *expected, weight = train(classes, rate, torch.float64)
    results = run_ranks(3, train, classes, rate, torch.float64)
    for *shared, _ in results:
        assert_close(shared, expected)
    assert_close(torch.cat([result[-1] for result in results]), weight)


def round_stochastically():
    head = PartialFC(9, 101, dtype=torch.bfloat16)
    optimizer = optim.AdamW([head.weight], 1e-5)
    for _ in range(5):
        head.weight.grad = head.weight.detach() * 3
        optimizer.step()
    return head.weight.detach()


def test_stochastic_rounding_does_not_depend_on_the_world_size():
    assert torch.equal(torch.cat(run_ranks(3, round_stochastically)), round_stochastically())


def make_mistakes():
    head, messages = PartialFC(8, 30, sample_rate=0.5), []
    x, labels = batch(4, 8, 30)
    for mistake in [
        (x, labels + 30),
        (x, labels - 30),
        (x, labels.float()),
        (x[:, :7], labels),
        (x, labels[:3]),
        (None, None),
    ]:
        with pytest.raises(PyshardError) as caught:
            head(*mistake if dist.get_rank() == 1 else (x, labels))
        messages.append(f"{type(caught.value).__name__}: {caught.value}")
    with pytest.raises(PyshardError, match=r"20 x 8 .* and 21 x 8"):
        PartialFC(8, 20 + dist.get_rank())(x, labels % 20)
    for classes in (30, 31):
        with pytest.raises(PyshardError, match="exclude_from_ddp"):
            DistributedDataParallel(Model(classes, 1, torch.float64))
    model = Model(30, 1, torch.float64)
    model.head = PartialFC(8, 30, group=dist.new_subgroups(1)[0])
    with pytest.raises(PyshardError, match="exclude_from_ddp"):
        DistributedDataParallel(model)(x[:, :6].double(), labels)
    return messages, head.draw, head(x, labels).item()


def test_one_ranks_mistake_raises_the_same_error_on_all_and_training_goes_on():
    first, second = run_ranks(2, make_mistakes)
    assert first == second
    causes = [
        "On rank 1: Labels must be from 0 to 29",
        "the batch has -",
        "integers",
        "(batch, 8)",
        "shape (4,)",
        "tensor",
    ]
    assert [
        cause for cause, message in zip(causes, first[0], strict=True) if cause not in message
    ] == []
    assert first[1] == 0


def overflow(kind, where):
    head, scaler = (
        PartialFC(8, 30, sample_rate=0.5),
        torch.amp.GradScaler("cpu", 4, enabled=where != "unscaled"),
    )
    optimizer, moved = kind([head.weight], lr=0.1, momentum=0.9), []
    for step in range(3):
        before, is_odd = head.weight.detach().clone(), (step, dist.get_rank()) == (1, 1)
        with torch.autocast("cpu", torch.float16):
            loss = head(*batch(4, 8, 30, step))
        scaler.scale(loss * (math.inf if is_odd and where == "loss" else 1)).backward()
        if is_odd:
            head.weight.grad[0, 0] = math.inf
        # GradScaler skips in silence, and then the optimizer is not even asked.
        is_told = (step, where) == (1, "unscaled")
        with warns_once("step was skipped") if is_told else nullcontext():
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(not torch.equal(head.weight, before))
    return moved, scaler.get_scale()


@pytest.mark.parametrize(
    ("kind", "where", "scale"),
    [(optim.SGD, "loss", 2), (torch.optim.SGD, "gradient", 2), (optim.SGD, "unscaled", 1)],
)
def test_an_overflow_on_one_rank_makes_all_skip_and_keep_one_scale(kind, where, scale):
    assert run_ranks(2, overflow, kind, where) == [([True, False, True], scale)] * 2


def in_a_subgroup():
    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        head = PartialFC(8, 31, group=group)
        x, labels = batch(6, 8, 31)
        # A rank with nothing to learn from must still take part in the backward pass.
        loss = head(x, labels) if head.rank else head(torch.empty(0, 8), torch.empty(0))
        loss.backward()
        return (
            loss.item(),
            x.grad,
            redistribute(head.weight, head.partition, Partition([31]), group=group),
        )
    return None


def test_any_group_will_do():
    (loss, _, whole), _, (_, gradient, nothing) = run_ranks(3, in_a_subgroup)
    head, (x, labels) = PartialFC(8, 31), batch(6, 8, 31)
    (expected := head(x, labels)).backward()
    assert_close(
        (loss, gradient, whole, len(nothing)),
        (expected.item(), 2 * x.grad, head.weight, 0),
        rtol=1e-5,
        atol=1e-5,
    )


def count_collectives():
    head = PartialFC(8, 30, sample_rate=0.5)
    optimizer = optim.SGD([head.weight], 0.1)
    for _ in range(2):
        with torch.profiler.profile() as profile:
            head(*batch(4, 8, 30)).backward()
            optimizer.step()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def test_a_step_takes_four_collectives_and_one_between_the_hosts():
    assert run_ranks(2, count_collectives) == [5, 5]


def move_shards():
    import pyshard.training.redistribute as module

    module._BUFFER_BYTES, rank = 200, dist.get_rank()
    partitions = [
        Partition.balanced(101, 3),
        Partition([0, 100, 1]),
        Partition.ceil(101, 2),
        Partition([1, 1, 99]),
    ]
    numbers = torch.arange(303)
    for whole in (
        numbers.view(3, 101).t().bfloat16(),
        numbers.short().view(101, 3, 1),
        numbers[:101] % 3 == 0,
    ):
        shards = {
            p: whole[
                slice(*(p.range(rank).start, p.range(rank).stop) if rank < p.world_size else (0, 0))
            ]
            for p in partitions
        }
        for source in partitions:
            for target in partitions:
                assert torch.equal(redistribute(shards[source], source, target), shards[target])
    with pytest.raises(PyshardError) as caught:
        redistribute(torch.zeros(34), partitions[0], partitions[1])
    return str(caught.value)


def test_redistribute_moves_any_partition_to_any_other():
    assert (
        run_ranks(3, move_shards)
        == ["On rank 2: local has 34 classes, but source gives this rank 33."] * 3
    )

"""What ordinary training loops do: closures, activation checkpointing, copies and float labels."""

import copy
import io
import math
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from pyshard import (
    AdaFace,
    ElasticBatchSampler,
    PartialFC,
    PyshardError,
    PyshardWarning,
    compat,
    optim,
)
from pyshard.training import recompute
from tests.notices import allow
from tests.ranks import run_ranks
from tests.training.reference import batch

OPTIMIZERS = [
    partial(torch.optim.SGD, momentum=0.9),
    torch.optim.AdamW,
    partial(torch.optim.LBFGS, max_iter=3),
    partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
    optim.SGD,
    optim.AdamW,
]


@allow("step was skipped")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("bad_call", [0, 1])
@pytest.mark.parametrize("fault", ["embedding", "loss"])
def test_a_closure_cannot_bring_nan_into_the_centres(kind, bad_call, fault):
    head, shift = PartialFC(8, 50, sample_rate=0.3), nn.Parameter(torch.zeros(8))
    is_mixing = getattr(kind, "func", None) is torch.optim.LBFGS
    optimizer = kind([head.weight, shift] if is_mixing else [head.weight], lr=0.01)
    before, losses = head.weight.detach().clone(), []

    def closure():
        optimizer.zero_grad()
        x, labels = batch(4, 8, 50)
        factor = math.inf if len(losses) == bad_call else 1
        if fault == "loss":
            losses.append(head(x + shift, labels) * factor)
        else:
            losses.append(head(x * factor + shift, labels))
        losses[-1].backward()
        return losses[-1]

    optimizer.step(closure)
    optimizer.step(closure=closure)
    calls = len(losses)
    assert optimizer.step(closure) is losses[calls]
    assert not losses[bad_call].isfinite()
    assert head.weight.isfinite().all()
    assert not torch.equal(head.weight, before)


def test_a_dense_gradient_cannot_bring_nan_into_the_centres():
    head = PartialFC(8, 50)
    head.weight.grad = torch.full_like(head.weight, math.nan)
    with pytest.warns(PyshardWarning, match="skipped"):
        torch.optim.SGD([head.weight], lr=0.1, weight_decay=0.1).step()
    assert torch.equal(head.weight, PartialFC(8, 50).weight)


def once(wrap, head, x, y, labels):
    return wrap(head)(x, labels)


def two_views(wrap, head, x, y, labels):
    return wrap(head)(x, labels) + 2 * head(x, labels) + 3 * wrap(head)(y, labels)


def twice_in_one_call(wrap, head, x, y, labels):
    return wrap(lambda x, y: head(x, labels) + 2 * head(y, labels).square())(x, y)


def nested(wrap, head, x, y, labels):
    return wrap(lambda x, y: head(y, labels) * wrap(head)(x.sin(), labels))(x, y)


def train(loss_of, reentrant):
    def wrap(function):
        if reentrant is None:
            return function
        return partial(checkpoint, function, use_reentrant=reentrant)

    head = PartialFC(8, 200, margin=AdaFace(momentum=0.5), sample_rate=0.2, dtype=torch.float64)
    rank, results = dist.get_rank() if dist.is_initialized() else 0, []
    for step in range(2):
        x, labels = batch(4 + rank, 8, 200, step, torch.float64)
        y, _ = batch(4 + rank, 8, 200, 9, torch.float64)
        loss = loss_of(wrap, head, x, y, labels)
        loss.backward(retain_graph=True)
        loss.backward()
        results.append((loss.detach(), x.grad, y.grad, head.weight.grad.dense().clone()))
    return results, head.draw, dict(head.margin.state_dict())


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("loss_of", [once, two_views, twice_in_one_call, nested])
def test_activation_checkpointing_changes_nothing(loss_of, reentrant):
    assert_close(train(loss_of, reentrant), train(loss_of, None))


def train_each_way():
    for reentrant in (True, False):
        assert_close(train(two_views, reentrant), train(two_views, None))


def test_activation_checkpointing_changes_nothing_on_two_ranks():
    run_ranks(2, train_each_way)


@pytest.mark.parametrize("reentrant", [True, False])
def test_what_is_kept_for_a_checkpoint_goes_with_its_graph(reentrant):
    before = set(recompute._passes)
    loss = checkpoint(PartialFC(8, 50), *batch(4, 8, 50), use_reentrant=reentrant)
    assert len(set(recompute._passes) - before) == 1
    loss.backward()
    del loss
    assert set(recompute._passes) <= before


def test_another_librarys_checkpointing_is_refused_where_it_would_differ():
    def call_in_backward(head):
        x, labels = batch(4, 8, 50)
        x.register_hook(lambda gradient: gradient * head(x, labels))
        head(x, labels).backward()
        return head.draw

    assert call_in_backward(PartialFC(8, 50)) == 1
    for options in ({"sample_rate": 0.5}, {"margin": AdaFace()}):
        with pytest.raises(PyshardError, match="checkpoint the backbone alone"):
            call_in_backward(PartialFC(8, 50, **options))


def insightfaces(classes):
    return compat.PartialFC_V2(compat.CombinedMarginLoss(64, 1, 0.5, 0), 2, classes)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 2049), (torch.bfloat16, 257)])
def test_compat_takes_float_labels_only_if_they_are_exact(dtype, most):
    x, labels = torch.randn(2, 2), torch.tensor([most - 2, most - 1])
    head = insightfaces(most)
    assert head(x, labels.to(dtype)) == head(x, labels.float()) == head(x, labels)
    with pytest.raises(PyshardError, match=f"cannot tell {most + 1} classes apart"):
        insightfaces(most + 1)(x, labels.to(dtype))
    for wrong in (1.5, math.nan, math.inf):
        with pytest.raises(PyshardError, match="must be integers"):
            head(x, torch.tensor([1, wrong], dtype=dtype))


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_a_misspelt_unsampled_is_refused_wherever_it_is_set(kind):
    head = PartialFC(8, 50, sample_rate=0.3)
    refused = partial(pytest.raises, PyshardError, match="\"frozen\", got 'Decay'")
    with refused():
        kind([{"params": [head.weight], "unsampled": "Decay"}])
    with refused():
        kind([{"params": [head.weight], "unsampled": "decay"}], unsampled="Decay")
    optimizer = kind([nn.Parameter(torch.ones(1))], unsampled="frozen")
    with refused():
        optimizer.add_param_group({"params": [head.weight], "unsampled": "Decay"})
    optimizer.add_param_group({"params": [head.weight]})
    assert [group["unsampled"] for group in optimizer.param_groups] == ["frozen"] * 2

    optimizer.param_groups[1]["unsampled"] = "Decay"
    head(*batch(4, 8, 50)).backward()
    with refused():
        optimizer.step()
    assert torch.equal(head.weight, PartialFC(8, 50).weight)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_copy_of_a_sampler_in_use_goes_on_from_the_same_batch(workers):
    sampler, expected = ElasticBatchSampler(20, 4), list(ElasticBatchSampler(20, 4))
    batches = iter(DataLoader(range(20), batch_sampler=sampler, num_workers=workers))
    next(batches)
    for clone in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        assert list(clone) == expected[1:]
    assert [each.tolist() for each in batches] == expected[1:]


def test_saved_parameters_load_with_weights_only():
    head = PartialFC(8, 50)
    torch.save(dict(head.named_parameters()), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(loaded["weight"], head.weight)
    assert vars(loaded["weight"]) == {}

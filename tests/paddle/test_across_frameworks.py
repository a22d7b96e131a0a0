"""A run goes from Paddle on three ranks to torch on two, and the other way."""

import numpy as np
import paddle
import pytest
import torch

import pyshard
import pyshard.paddle
from pyshard import PyshardWarning
from tests import ranks as torch_ranks
from tests.checkpoint.cases import said
from tests.paddle import in_paddle, in_torch, runs
from tests.paddle.ranks import run_ranks
from tests.paddle.support import assert_close


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """By where the last five steps ran and by the optimizer, each rank's losses and weights."""
    folder = tmp_path_factory.mktemp("runs")
    torch_ranks.run_ranks(2, in_torch.begin, folder)
    in_paddles = run_ranks(3, in_paddle.begin_and_resume, folder)
    return {"paddle": in_paddles, "torch": torch_ranks.run_ranks(2, in_torch.resume, folder)}


@pytest.mark.parametrize("kind", runs.OPTIONS)
@pytest.mark.parametrize("framework", ["paddle", "torch"])
def test_five_steps_in_each_framework_are_ten_in_either(resumed, framework, kind):
    losses, weights = zip(*(each[kind] for each in resumed[framework]), strict=True)
    centres = np.concatenate(weights)
    state, other = runs.head_alone(kind), in_torch.head_alone(kind)
    for expected in (runs.train(state, range(10)), in_torch.train(other, range(10))):
        np.testing.assert_allclose(losses[0], expected[5:], rtol=1e-5)
    assert_close(centres, state["head"].weight)
    assert_close(centres, other["head"].weight.detach().numpy())


def torch_state():
    net, head = torch.nn.Linear(9, 9), pyshard.PartialFC(9, 101, sample_rate=0.3)
    model = torch.nn.ModuleDict({"net": net, "head": head})
    optimizer = pyshard.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def test_torch_names_what_it_does_not_take_from_paddle(tmp_path):
    saved, state = runs.whole("Momentum"), torch_state()
    runs.train(saved, range(3))
    pyshard.paddle.save_training_state(tmp_path, saved | {"step": 3})
    before = state["model"].net.weight.clone()
    with pytest.warns(PyshardWarning) as record:
        assert pyshard.load_training_state(tmp_path, state, strict=False) == {"step": 3}
    assert "head alone is loaded, and not 'model', 'optimizer', 'scheduler'" in said(record)
    assert "lr was 0.0095" in said(record)
    assert torch.equal(state["model"].net.weight, before)
    assert_close(state["model"].head.weight.detach().numpy(), runs.weights(saved)["centres"], 0)


def test_paddle_names_what_it_does_not_take_from_torch(tmp_path):
    saved, state = torch_state(), runs.whole("Momentum")
    in_torch.train({"head": saved["model"].head, "optimizer": saved["optimizer"]}, range(1))
    values = {"size": torch.Size([2]), "best": torch.ones(2)}
    pyshard.save_training_state(tmp_path, saved | values)
    before = runs.weights(state)["backbone"]
    with pytest.warns(PyshardWarning) as record:
        loaded = pyshard.paddle.load_training_state(tmp_path, state, strict=False)
    assert "head alone is loaded, and not 'model', 'optimizer', 'scheduler'" in said(record)
    assert (loaded["size"], loaded["best"].tolist()) == ((2,), [1, 1])
    np.testing.assert_equal(runs.weights(state)["backbone"], before)


def test_a_backbone_that_is_asked_for_by_key_is_refused_if_its_layout_is_unknown(tmp_path):
    pyshard.save_training_state(tmp_path, {"model": torch_state()["model"]})
    with pytest.raises(pyshard.PyshardError, match="which way these lie"):
        pyshard.paddle.load_training_state(tmp_path, {"model": runs.Model()}, key="model")


def test_each_framework_refuses_the_others_head(tmp_path):
    with pytest.raises(pyshard.PyshardError, match=r"pyshard\.paddle\.save_training_state"):
        pyshard.save_training_state(tmp_path, runs.head_alone("Momentum"))
    with pytest.raises(pyshard.PyshardError, match=r"pyshard\.save_training_state"):
        pyshard.paddle.save_training_state(tmp_path, in_torch.head_alone("Momentum"))


@pytest.mark.parametrize("ignored", [0, 4, 12])
def test_both_heads_have_the_same_outputs(ignored):
    options = {"sample_rate": 0.5, "label_smoothing": 0.2, "ignore_index": 3}
    ours, theirs = pyshard.paddle.PartialFC(9, 101, **options), pyshard.PartialFC(9, 101, **options)
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(12, 9)).astype(np.float32), random.random(12)
    labels = np.where(np.arange(12) < ignored, 3, random.integers(4, 101, 12))
    results = []
    for head, to_tensor in ((ours, paddle.to_tensor), (theirs, torch.tensor)):
        embeddings = to_tensor(x)
        embeddings.requires_grad_(True)
        found = head(embeddings, to_tensor(labels), weights=to_tensor(weights), details=True)
        found.loss.backward()
        tensors = [*found, *head.topk(embeddings, 5), embeddings.grad, head.weight.grad + 0]
        results.append([each.detach().numpy() for each in tensors])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)

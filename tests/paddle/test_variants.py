"""AdaFace, sub-centres and the margins that weigh hard negatives, as in torch."""

import numpy as np
import paddle
import pytest
import torch

import pyshard
import pyshard.paddle
from pyshard import PyshardError
from pyshard.paddle import AdaFace, CurricularFace, Momentum, PartialFC
from tests.paddle.data import CLASSES, WIDTH, arrays
from tests.paddle.support import assert_close, batch, next_sample
from tests.training.variants import VARIANTS, distance, near_their_centres


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_the_loss_and_both_gradients_are_the_formulas(name, has_hook):
    head = VARIANTS[name].head(pyshard.paddle, WIDTH, CLASSES, sample_rate=0.6)
    if has_hook:
        head.margin.register_forward_post_hook(lambda *_: None)
    inputs, labels = (each.numpy() for each in near_their_centres(head.weight.numpy(), WIDTH))
    x, weights = paddle.to_tensor(inputs, stop_gradient=False), np.linspace(0, 2, len(labels))
    classes = next_sample(head, paddle.to_tensor(labels))
    loss = head(x, paddle.to_tensor(labels), weights=paddle.to_tensor(weights))
    loss.backward()
    *expected, t = VARIANTS[name].expected(
        inputs, head.weight.numpy(), labels, classes=classes, weights=weights
    )
    found = loss.numpy(), x.grad.numpy(), head.weight.grad.numpy()
    assert max(map(distance, found, expected)) < 1e-4
    if isinstance(head.margin, CurricularFace):
        assert head.margin.t.item() == pytest.approx(t, abs=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("has_hook", [False, True])
def test_adaface_follows_torchs(has_hook, dtype):
    head = PartialFC(WIDTH, CLASSES, margin=AdaFace(momentum=0.9), dtype=dtype)
    theirs = pyshard.PartialFC(WIDTH, CLASSES, margin=pyshard.AdaFace(momentum=0.9))
    if has_hook:
        head.margin.register_forward_post_hook(lambda *_: None)
    for step in range(3):
        x, labels = batch(step)
        their_x = torch.tensor(x.numpy(), requires_grad=True)
        loss, their_loss = head(x, labels), theirs(their_x, torch.tensor(labels.numpy()))
        loss.backward()
        their_loss.backward()
        assert_close(loss, their_loss.item())
        assert_close(x.grad, their_x.grad.numpy(), 1e-4)
    assert_close(head.margin.batch_std, theirs.margin.batch_std.numpy())


@pytest.mark.parametrize("margin", ["AdaFace", "CurricularFace"])
def test_a_run_goes_on_in_torch_and_back(tmp_path, margin):
    def state_in(package, optimizer):
        head = package.PartialFC(
            WIDTH, CLASSES, margin=getattr(package, margin)(), sub_centres=3, sample_rate=0.5
        )
        return {"head": head, "optimizer": optimizer(head.parameters())}

    def in_paddle():
        return state_in(pyshard.paddle, lambda parameters: Momentum(1e-4, 0.9, parameters))

    def step(state, number, as_tensor):
        loss = state["head"](*map(as_tensor, arrays(number, 12, WIDTH, CLASSES)))
        loss.backward()
        state["optimizer"].step()
        state["head"].weight.grad = None
        return loss.item()

    whole, first, third = in_paddle(), in_paddle(), in_paddle()
    second = state_in(pyshard, lambda parameters: pyshard.optim.SGD(parameters, 1e-4, 0.9))
    losses = [step(first, 0, paddle.to_tensor)]
    pyshard.paddle.save_training_state(tmp_path / "first", first)
    pyshard.load_training_state(tmp_path / "first", second)
    losses.append(step(second, 1, torch.tensor))
    pyshard.save_training_state(tmp_path / "second", second)
    pyshard.paddle.load_training_state(tmp_path / "second", third)
    losses += [step(third, number, paddle.to_tensor) for number in (2, 3)]
    assert losses == pytest.approx([step(whole, n, paddle.to_tensor) for n in range(4)], rel=1e-5)
    for ours, expected in zip(third["head"].buffers(), whole["head"].buffers(), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_goes_on_from_the_dominant_sub_centres(dtype):
    head = PartialFC(WIDTH, CLASSES, sub_centres=3, dtype=dtype, margin=CurricularFace())
    Momentum(0.1, 0.9, head.parameters())
    labels = np.arange(CLASSES)
    centres = head.weight.astype("float32").numpy().reshape(CLASSES, 3, WIDTH)[labels, labels % 3]
    single = head.with_dominant_sub_centres([(paddle.to_tensor(centres), paddle.to_tensor(labels))])
    np.testing.assert_equal(single.weight.astype("float32").numpy(), centres)
    optimizer = Momentum(0.1, 0.9, single.parameters())
    single(*batch()).backward()
    optimizer.step()
    assert (single.weight.astype("float32").numpy() != centres).any()
    assert head.margin.t.item() == 0 != single.margin.t.item()


@pytest.mark.parametrize("kind", [Momentum, paddle.optimizer.Momentum])
def test_the_old_optimizer_is_refused_in_the_second_stage(kind):
    head = PartialFC(WIDTH, 2, sub_centres=3)
    old = kind(0.1, 0.9, head.parameters())
    single = head.with_dominant_sub_centres([batch(classes=2)])
    single(*batch(classes=2)).backward()
    old.step()
    single(*batch(classes=2)).backward()
    with pytest.raises(PyshardError, match="Build a new optimizer"):
        old.step()


def test_a_state_dict_goes_only_into_a_head_with_as_many_sub_centres():
    heads = {k: PartialFC(24 // k, 10, sub_centres=k, seed=k) for k in (1, 2, 3)}
    for saved, loading in ((1, 2), (2, 1), (2, 3)):
        with pytest.raises(PyshardError, match=f"sub_centres={saved}.*sub_centres={loading}"):
            heads[loading].set_state_dict(heads[saved].state_dict())
    head = PartialFC(8, 10, sub_centres=3)
    head.set_state_dict(heads[3].state_dict())
    assert_close(head.weight, heads[3].weight, 0)


def test_a_margin_that_was_cast_to_16_bits_is_refused():
    head = PartialFC(WIDTH, CLASSES, margin=CurricularFace())
    head.margin.to(dtype="bfloat16")
    with pytest.raises(PyshardError, match="pass dtype to PartialFC"):
        head(*batch())

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import lr
from paddle.regularizer import L1Decay, L2Decay

import pyshard.paddle
from pyshard import PyshardError, PyshardWarning
from pyshard.paddle import AdamW, Momentum, PartialFC
from pyshard.paddle.centres import PaddleGradientRows
from tests.paddle.data import CLASSES, WIDTH
from tests.paddle.support import (
    assert_close,
    backbone,
    batch,
    loss_scaler,
    next_sample,
    parameter_like,
    plain_loss,
    scaled,
)


def flat(net, weight):
    return [*net.parameters(), weight]


def grouped(**settings):
    return lambda net, weight: [{"params": [weight], **settings}, {"params": net.parameters()}]


# The class, its parameters, and its other arguments.
RECIPES = {
    "momentum": ("Momentum", flat, {"weight_decay": 0.05}),
    "no momentum": ("Momentum", flat, {"momentum": 0.0, "weight_decay": L2Decay(0.05)}),
    "nesterov": ("Momentum", flat, {"use_nesterov": True, "use_multi_tensor": True}),
    "groups": ("Momentum", grouped(learning_rate=0.3, momentum=0.5), {"weight_decay": 0.05}),
    "group's decay": ("Momentum", grouped(weight_decay=0.2), {"weight_decay": 0.05}),
    "global norm": ("Momentum", flat, {"grad_clip": nn.ClipGradByGlobalNorm(5)}),
    "group's norm": ("Momentum", grouped(grad_clip=nn.ClipGradByGlobalNorm(5)), {}),
    "norm": ("Momentum", flat, {"grad_clip": nn.ClipGradByNorm(5)}),
    "value": ("Momentum", flat, {"grad_clip": nn.ClipGradByValue(0.5)}),
    "adamw": ("AdamW", flat, {"epsilon": 0.01, "weight_decay": 0.3}),
    "amsgrad": ("AdamW", grouped(beta2=0.5, weight_decay=0.5), {"epsilon": 0.01, "amsgrad": True}),
    "no decay": ("AdamW", flat, {"epsilon": 0.01, "apply_decay_param_fun": lambda _: False}),
}


class Run:
    """Ours, or with `like` the dense formula under Paddle's own optimizer."""

    def __init__(self, recipe="momentum", like=None, **extras):
        kind, parameters, options = RECIPES[recipe]
        self.net = backbone()
        self.head = like.head if like else PartialFC(WIDTH, CLASSES, sample_rate=0.3)
        self.weight = parameter_like(self.head.weight) if like else self.head.weight
        self.scheduler = lr.ExponentialDecay(0.002, 0.7)
        self.optimizer = getattr(paddle.optimizer if like else pyshard.paddle, kind)(
            self.scheduler, parameters=parameters(self.net, self.weight), **options, **extras
        )

    def loss(self, step):
        inputs, labels = batch(step)
        if self.weight is self.head.weight:
            return self.head(self.net(inputs), labels)
        classes = next_sample(self.head, labels)
        return plain_loss(self.net(inputs), self.weight, labels, classes=classes)

    def step(self):
        self.optimizer.step()
        self.optimizer.clear_grad()
        self.scheduler.step()

    def assert_like(self, other, tolerance=1e-5):
        assert_close(self.weight, other.weight, tolerance)
        assert_close(self.net.weight, other.net.weight, tolerance)
        assert_close(self.net.bias, other.net.bias, 10 * tolerance)


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.delattr(PaddleGradientRows, "dense")


@pytest.mark.parametrize("recipe", RECIPES)
def test_steps_are_those_of_paddles_optimizer_on_the_formula(never_dense, recipe):
    ours = Run(recipe)
    dense = Run(recipe, like=ours)
    for step in range(3):
        for run in (dense, ours):
            run.loss(step).backward()
            run.step()
    ours.assert_like(dense)


@pytest.mark.parametrize("has_penalty", [False, True])
def test_gradients_add_up_over_batches_and_terms(has_penalty):
    ours = Run("global norm")
    dense = Run("global norm", like=ours)
    for step in range(6):
        for run in (dense, ours):
            loss = run.loss(step)
            (loss + 30 * (run.weight**2).sum() if has_penalty else loss).backward()
            if step % 3 == 2:
                run.step()
    ours.assert_like(dense)


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("recipe", ["momentum", "adamw"])
def test_frozen_rows_stay_as_they_are(recipe, is_read):
    run = Run(recipe, unsampled="frozen")
    for step in range(3):
        before, classes = run.weight.numpy(), next_sample(run.head, batch(step)[1])
        run.loss(step).backward()
        if is_read:
            assert run.weight.grad.shape == [CLASSES, WIDTH]
        run.step()
        assert np.flatnonzero((run.weight.numpy() != before).any(1)).tolist() == classes.tolist()


@pytest.mark.parametrize(
    "clear",
    [
        lambda run: run.optimizer.clear_gradients(),
        lambda run: run.head.clear_gradients(),
        lambda run: run.weight.clear_grad(),
    ],
)
def test_every_way_to_clear_the_gradient_does(clear):
    run = Run()
    before = run.weight.numpy()
    run.loss(0).backward()
    clear(run)
    run.step()
    np.testing.assert_equal(run.weight.numpy(), before)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_paddles_clipping_functions_reach_the_head_in_one_process(clip):
    ours = Run()
    dense = Run(like=ours)
    for run in (dense, ours):
        run.loss(0).backward()
        clip(flat(run.net, run.weight), 0.5)
        run.step()
    ours.assert_like(dense)


def test_paddle_grad_leaves_no_gradient_behind():
    run, (embeddings, labels) = Run(), batch()
    for wanted in ([embeddings], [embeddings, run.weight], [run.weight]):
        classes = next_sample(run.head, labels)
        found = paddle.grad(run.head(embeddings, labels), wanted)
        expected = paddle.grad(plain_loss(embeddings, run.weight, labels, classes=classes), wanted)
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
        assert run.weight.grad is None


def unscale_and_read(scaler, run, loss):
    scaler.unscale_(run.optimizer)
    assert run.weight.grad.abs().max() < 1000
    scaler.step(run.optimizer)
    scaler.update()


WAYS_TO_STEP = {
    "step": lambda scaler, run, loss: (scaler.step(run.optimizer), scaler.update()),
    "minimize": lambda scaler, run, loss: scaler.minimize(run.optimizer, loss),
    "unscale": unscale_and_read,
}


@pytest.mark.parametrize("way", WAYS_TO_STEP)
@pytest.mark.parametrize("recipe", ["global norm", "groups", "adamw"])
def test_a_loss_scale_changes_nothing(recipe, way):
    plain, run, scaler = Run(recipe), Run(recipe), loss_scaler(2.0**16)
    for step in range(2):
        # The second step has a dense term too.
        plain_sum, own_sum = (
            each.loss(step) + 30 * (each.weight**2).sum() if step else each.loss(step)
            for each in (plain, run)
        )
        plain_sum.backward()
        plain.optimizer.step()
        loss = scaled(scaler, own_sum)
        loss.backward()
        WAYS_TO_STEP[way](scaler, run, loss)
        for each in (plain, run):
            each.optimizer.clear_grad()
    run.assert_like(plain)


def test_an_overflow_in_the_head_alone_skips_the_step_and_lowers_the_scale():
    run, scaler = Run(), loss_scaler()
    embeddings, labels = batch()
    scaled(scaler, run.net(embeddings).sum()).backward()
    scaled(scaler, run.head(embeddings.detach(), labels) * np.inf).backward()
    scaler.step(run.optimizer)
    scaler.update()
    run.assert_like(Run(), 0)
    assert scaler.state_dict()["scale"] == 512

    run.optimizer.clear_grad()
    scaled(scaler, run.loss(0)).backward()
    scaler.step(run.optimizer)
    assert 0 < np.abs(run.weight.numpy() - Run().weight.numpy()).max() < np.inf


def test_without_a_scaler_a_skipped_step_is_warned_of():
    run = Run()
    (run.loss(0) + np.inf * run.net.bias.sum()).backward()
    with pytest.warns(PyshardWarning, match="step was skipped"):
        run.step()
    run.assert_like(Run(), 0)


@pytest.mark.parametrize("is_minimized", [False, True])
def test_paddles_own_optimizers_train_the_head_densely(is_minimized):
    ours, net, head = Run(), backbone(), PartialFC(WIDTH, CLASSES, sample_rate=0.3)
    stock = paddle.optimizer.Momentum(0.002, 0.9, flat(net, head.weight), weight_decay=0.05)
    for step in range(2):
        inputs, labels = batch(step)
        losses = ours.loss(step), head(net(inputs), labels)
        for optimizer, loss in zip((ours.optimizer, stock), losses, strict=True):
            loss.backward()
            optimizer.minimize(loss) if is_minimized else optimizer.step()
            optimizer.clear_grad()
    assert_close(head.weight, ours.weight)


def test_a_head_in_both_kinds_of_optimizer_is_refused():
    run = Run()
    run.loss(0).backward()
    with pytest.raises(PyshardError, match="only one of them"):
        paddle.optimizer.SGD(0.1, run.head.parameters()).step()


def test_bfloat16_centres_follow_float32():
    heads = [PartialFC(64, CLASSES, dtype=dtype) for dtype in ("bfloat16", "float32")]
    start = heads[1].weight.numpy()
    for head in heads:
        optimizer = Momentum(1e-4, 0.9, head.parameters())
        for step in range(3):
            head(*batch(step, width=64)).backward()
            if step == 1:  # Reading it takes the dense path.
                assert_close(head.weight.grad, head.weight.grad.clone(), 0)
            optimizer.step()
            optimizer.clear_grad()
    assert heads[0].weight.dtype == paddle.bfloat16
    assert_close(*(head.weight.astype("float32").numpy() - start for head in heads), 0.1)


@pytest.mark.parametrize("recipe", ["momentum", "amsgrad"])
def test_a_state_dict_goes_through_paddles_files(tmp_path, recipe):
    runs = []
    for _ in range(2):
        with paddle.utils.unique_name.guard():
            runs.append(run := Run(recipe))
            run.loss(0).backward()
            run.step()
    first, second = runs
    first.loss(1).backward()
    first.step()
    for part in ("net", "head", "optimizer"):
        paddle.save(getattr(first, part).state_dict(), str(tmp_path / part))
        getattr(second, part).set_state_dict(paddle.load(str(tmp_path / part)))
    for run in runs:
        run.loss(2).backward()
        run.step()
    second.assert_like(first, 0)
    with pytest.raises(PyshardError, match="no state for the head"):
        second.optimizer.set_state_dict(Run(recipe, like=first).optimizer.state_dict())


class Unknown(nn.clip.ClipGradBase):
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: Momentum(parameters=[w], unsampled="lazy"), "unsampled must be"),
        (lambda w: AdamW(parameters=[{"params": [w], "unsampled": 1}]), "unsampled must be"),
        (lambda w: Momentum(parameters=[w], weight_decay=L1Decay(0.1)), "cannot apply L1Decay"),
        (lambda w: Momentum(parameters=[w], grad_clip=Unknown()), "Unknown cannot be applied"),
        (lambda w: Momentum(parameters=[w, w]), "twice"),
        (lambda w: Momentum(parameters=[w]).minimize(w, no_grad_set={w}), "stop_gradient"),
        (lambda w: Momentum(parameters=[w], rescale_grad=0.5), "ignores rescale_grad"),
    ],
)
def test_what_the_head_would_not_get_is_refused_or_named(build, message):
    with pytest.raises((PyshardError, PyshardWarning), match=message):
        build(PartialFC(WIDTH, CLASSES).weight)


@pytest.mark.parametrize("kind", [Momentum, paddle.optimizer.Momentum])
def test_a_step_after_backward_on_the_detached_losses_raises(kind):
    head = PartialFC(WIDTH, CLASSES)
    optimizer = kind(0.1, parameters=head.parameters())
    head(*batch(), details=True).losses.mean().backward()
    with pytest.raises(PyshardError, match="only `loss` has one"):
        optimizer.step()
    before = head.weight.numpy()
    head(*batch(), details=True).loss.backward()
    head(*batch(), details=True)
    optimizer.step()
    assert (head.weight.numpy() != before).any()

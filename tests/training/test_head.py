import copy
import math
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pyshard import (
    AdaFace,
    ArcFace,
    CombinedMargin,
    CosFace,
    Margin,
    PartialFC,
    PyshardError,
    compat,
    optim,
)
from pyshard.head import tiles
from tests.conftest import GPU
from tests.training.reference import batch, plain_loss, sampled_classes

PLACES = ["cpu", GPU]
MARGINS = {
    "arcface": (ArcFace(), {}),
    "cosface": (CosFace(30, 0.35), {"scale": 30, "m2": 0, "m3": 0.35}),
    "combined": (
        CombinedMargin(200, 0.9, 0.3, 0.2),
        {"scale": 200, "m1": 0.9, "m2": 0.3, "m3": 0.2},
    ),
    "filtered": (ArcFace(filter_threshold=0.3), {"threshold": 0.3}),
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", tiles.ALIGNMENT)


def gradients(loss, *inputs):
    return loss.detach(), *(g.to_dense() + 0 for g in torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("margin", MARGINS)
@pytest.mark.parametrize("rate", [1, 0.5, 0])
@pytest.mark.parametrize("budget", [0, 20_000, 1 << 30])
def test_loss_and_gradients_are_the_true_ones(place, margin, rate, budget):
    margin, formula = MARGINS[margin]
    head = PartialFC(
        37,
        257,
        margin=margin,
        sample_rate=rate,
        dtype=torch.float64,
        device=place,
        logit_budget=budget,
    )
    x, labels = batch(23, 37, 257, dtype=torch.float64, device=place)
    labels[:3] = 256  # Repeated, and alone in its tile.
    (3 * (loss := head(x, labels))).backward()
    classes = None if rate == 1 else sampled_classes(head)
    expected = gradients(
        3 * plain_loss(x, head.weight, labels, classes=classes, **formula), x, head.weight
    )
    assert_close((3 * loss, x.grad, head.weight.grad + 0), expected, rtol=1e-9, atol=1e-11)
    if rate == 0:
        assert torch.equal(classes, labels.unique())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_is_no_worse_than_plain_torchs(place, dtype):
    head = PartialFC(128, 3000, device=place, logit_budget=200_000)
    x, labels = batch(64, 128, 3000, device=place)
    wide = [t.detach().double().requires_grad_() for t in (x, head.weight)]
    exact = gradients(plain_loss(*wide, labels) * 64, *wide)
    with torch.autocast(place, dtype, enabled=dtype != torch.float32):
        losses = head(x, labels), plain_loss(x, head.weight, labels)
    ours, torchs = (gradients(loss * 64, x, head.weight) for loss in losses)
    for a, b, truth in zip(ours[1:], torchs[1:], exact[1:], strict=True):
        assert (a - truth).norm() <= 1.5 * (b - truth).norm()


def test_the_own_cosines_are_about_as_exact_as_plain_torchs(device):
    """The scale magnifies their error 64 times. A sum in one accumulator has five times torch's."""
    head = PartialFC(512, 9, device=device)
    x, labels = batch(100, 512, 9, device=device)
    x, centres = (
        each.detach().cpu() for each in (x + 75 * head.weight[labels], head.weight[labels])
    )
    ours = head(x.to(device), labels, details=True).cosines.cpu()
    torchs, exact = (
        torch.cosine_similarity(x.to(dtype), centres.to(dtype))
        for dtype in (x.dtype, torch.float64)
    )
    assert (ours - exact).norm() <= 2.5 * (torchs - exact).norm()


@pytest.mark.parametrize(
    "margin", [ArcFace(), CombinedMargin(), AdaFace(), ArcFace(straight_through=True)]
)
def test_gradients_are_finite_at_the_poles_and_the_loss_has_no_cap(margin):
    head = PartialFC(4, 3, margin=margin)
    head.weight.data = torch.eye(4)[:3] * torch.tensor([[1.0], [1], [0]])
    x = torch.tensor([[2.0, 0, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 0]], requires_grad=True)
    assert all(
        g.isfinite().all() for g in gradients(head(x, torch.tensor([0, 0, 2])), x, head.weight)
    )
    assert head(torch.tensor([[0.0, 1, 0, 0]]), torch.tensor([0])) > 70


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("is_16_bit", [False, True])
def test_a_second_backward_pass_gives_the_same_gradients(place, is_16_bit):
    head = PartialFC(8, 300, sample_rate=0.5, device=place, logit_budget=1500)
    with torch.autocast(place, torch.bfloat16, enabled=is_16_bit):
        loss = head(*batch(5, 8, 300, device=place))
    loss.backward(retain_graph=True)
    first = head.weight.grad.mul_(3) + 0
    loss.backward()
    assert_close(head.weight.grad + 0, 4 / 3 * first)


def test_a_gradients_memory_is_reused_only_once_nobody_holds_it():
    head, addresses = PartialFC(512, 5000, sample_rate=0.5), []
    for step in range(4):
        head.zero_grad()
        head(*batch(2, 512, 5000, step)).backward()
        addresses.append(head.weight.grad.rows.values.data_ptr())
        if step == 1:
            held, clone = head.weight.grad.rows.values[:9], head.weight.grad.rows.values[:9].clone()
    assert addresses[0] == addresses[1] != addresses[2] == addresses[3]
    assert torch.equal(held, clone)


def test_a_harder_sample_never_has_a_smaller_loss():
    cosines = torch.linspace(-1, 1, 1001, dtype=torch.float64)
    assert (ArcFace()(cosines, cosines).diff() > 0).all()


def test_adaface_follows_its_paper_and_keeps_its_statistics():
    head = PartialFC(16, 40, margin=AdaFace(momentum=0.5), dtype=torch.float64)
    x, labels = batch(9, 16, 40, dtype=torch.float64)
    loss, norms = head(x, labels), x.detach().norm(dim=1)
    mean, std = (20 + norms.mean()) / 2, (100 + norms.std()) / 2
    quality = (0.333 * (norms - mean) / (std + 1e-3)).clamp(-1, 1)
    expected = plain_loss(x, head.weight, labels, m2=-0.4 * quality, m3=0.4 * (1 + quality))
    assert_close(gradients(loss, x), gradients(expected, x), rtol=1e-5, atol=1e-7)
    head(x * math.inf, labels)
    head.eval()(x, labels)
    assert_close(head.state_dict()["margin.batch_mean"].item(), mean.item(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "margin",
    [
        Margin(20),
        CosFace(),
        ArcFace(margin=2.5),
        ArcFace(margin=2.5, straight_through=True),
        CombinedMargin(8, 4, -0.3, 0.2),
        AdaFace(momentum=0.5),
        AdaFace(margin=3, h=9).eval(),
    ],
    ids=str,
)
def test_a_native_margin_is_the_one_that_autograd_runs_for_a_hook(place, margin):
    outcomes, seen = [], []
    for is_hooked in (False, True):
        options = {"label_smoothing": 0.1, "ignore_index": 7, "dtype": torch.float64}
        head = PartialFC(3, 30, margin=copy.deepcopy(margin), device=place, **options)
        if is_hooked:
            head.margin.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
        x, labels = batch(40, 3, 30, dtype=torch.float64, device=place)
        labels[:2] = 7
        found = head(x, labels, weights=torch.linspace(0, 1, 40), details=True)
        outcomes.append([gradients(found.loss, x, head.weight), found[1:], head.state_dict()])
    assert_close(*outcomes, rtol=1e-6, atol=1e-6)
    assert seen == [(labels != 7).sum()]


def test_a_built_in_margin_follows_its_numbers_and_can_learn_them():
    head, (x, labels) = PartialFC(8, 30), batch(5, 8, 30)
    head(x, labels)
    head.margin.m2 = 0.1
    assert_close(head(x, labels), plain_loss(x, head.weight, labels, m2=0.1))
    head.margin.m2 = m2 = torch.nn.Parameter(torch.tensor(0.2))
    expected = gradients(plain_loss(x, head.weight, labels, m2=m2), m2)
    assert_close(gradients(head(x, labels), m2), expected)


def test_a_subclass_that_overrides_the_call_is_called():
    class Wider(CosFace):
        def __call__(self, cosines, norms):
            return super().__call__(cosines, norms) - 0.1

    head, (x, labels) = PartialFC(8, 30, margin=Wider()), batch(5, 8, 30)
    assert_close(head(x, labels), plain_loss(x, head.weight, labels, m2=0, m3=0.5))


def test_a_margin_that_returns_something_else_is_refused():
    class Mean(Margin):
        def forward(self, cosines, norms):
            return cosines.mean()

    with pytest.raises(PyshardError, match=r"one cosine for each sample, \(5,\), got \(\)"):
        PartialFC(8, 30, margin=Mean())(*batch(5, 8, 30))


def test_a_users_margin_can_have_parameters_and_use_the_norms():
    class Learned(Margin):
        def __init__(self):
            super().__init__(scale=8)
            self.slope = torch.nn.Parameter(torch.tensor(0.05, dtype=torch.float64))

        def forward(self, cosines, norms):
            return cosines - self.slope * norms

    head = PartialFC(5, 7, margin=Learned(), dtype=torch.float64)
    x, labels = batch(4, 5, 7, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x, *_: head(x, labels), (x, *head.parameters()))


@pytest.mark.parametrize("place", PLACES)
def test_the_sample_follows_the_rate_the_seed_and_the_draw(place):
    def samples(seed, device=place):
        head = PartialFC(32, 20_000, sample_rate=0.1, seed=seed, device=device)
        x, labels = batch(8, 32, 20_000, device=device)
        for _ in range(2):
            head.zero_grad()
            head(x, labels).backward()
            yield {*sampled_classes(head).tolist()}, head.weight.detach().cpu()
        assert_close(head.eval()(x, labels), plain_loss(x, head.weight, labels))
        assert head.draw == 2

    (first, centres), (second, _) = samples(0)
    assert 1850 < len(first) < 2150
    assert 150 < len(first & second) < 270
    assert_close((centres.mean().item(), centres.std().item()), (0.0, 0.01), atol=1.5e-4, rtol=0)
    again, other = next(samples(0, "cpu")), next(samples(1))
    assert again[0] == first != other[0]
    assert torch.equal(again[1], centres)
    assert not torch.equal(other[1], centres)


@pytest.mark.parametrize("place", PLACES)
def test_the_random_streams_never_change(place):
    head = PartialFC(2, 40, sample_rate=0.2, seed=7, device=place)
    head(torch.ones(1, 2, device=place), torch.tensor([0])).backward()
    assert sampled_classes(head).tolist() == [0, 4, 6, 8, 14, 21, 32, 34]
    assert head.weight[0].tolist() == [-0.027175089344382286, -0.007805276196449995]


@pytest.mark.parametrize("size", [0, 1])
def test_a_batch_with_no_negative_has_no_loss(size):
    head = PartialFC(8, 100, sample_rate=0)
    x, labels = batch(size, 8, 100)
    assert not any(g.any() for g in gradients(head(x, labels), x, head.weight))


@pytest.mark.parametrize("name", ["arcface", "cosface", "cosface_filtered"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
def test_compat_reproduces_insightface(name, kind):
    file = np.load(Path(__file__).parents[1] / "data" / "head" / f"{name}.npz")
    data = {key: torch.tensor(value) for key, value in file.items()}
    margin = compat.CombinedMarginLoss(data["scale"], *data["margins"], data["filter_threshold"])
    head = compat.PartialFC_V2(margin, *data["initial_weight"].shape[::-1])
    head.load_state_dict({"weight": data["initial_weight"]})
    optimizer = kind(head.parameters(), lr=1, momentum=0.9, weight_decay=5e-4)
    for step, lr in enumerate(data["lr"].tolist()):
        optimizer.param_groups[0]["lr"] = lr
        x = data["embeddings"][step].requires_grad_()
        (loss := head(x, data["labels"][step, :, None])).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_close(loss, data["loss"][step].float(), rtol=1e-5, atol=1e-5)
        assert_close(x.grad, data["embedding_grad"][step], rtol=1e-5, atol=1e-5)
    assert_close(dict(head.state_dict()), {"weight": data["final_weight"]}, rtol=1e-5, atol=1e-5)
    momentum = optimizer.state[head.weight]["momentum_buffer"]
    assert (momentum - data["final_momentum"]).norm() < 1e-5 * momentum.norm()


def test_it_works_under_compile_and_after_copying():
    head, layer = PartialFC(8, 50, sample_rate=0.5), torch.nn.Linear(8, 8)
    x, labels = batch(6, 8, 50)
    clones = [copy.deepcopy(head), pickle.loads(pickle.dumps(head))]
    compiled = torch.compile(lambda x: head(layer(x), labels), backend="aot_eager")
    expected = gradients(compiled(x), x, head.weight)
    for clone in clones:
        assert clone.weight.pyshard == head.weight.pyshard
        assert_close(gradients(clone(layer(x), labels), x, clone.weight), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_rate": 1.5}, "sample_rate must be a finite number from 0 to 1"),
        ({"num_classes": 0}, "num_classes must be at least 1"),
        ({"dtype": torch.float16}, "use autocast"),
        ({"seed": 2**256}, "at most 256 bits"),
        ({"margin": "arcface"}, "must be a pyshard.Margin"),
    ],
)
def test_wrong_settings_are_refused(options, message):
    with pytest.raises(PyshardError, match=message):
        PartialFC(**{"embedding_size": 4, "num_classes": 9} | options)


def test_a_launchers_world_size_without_a_group_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for package in ("lightning.pytorch", "pytorch_lightning"):  # With them, it is raised later.
        monkeypatch.delitem(sys.modules, package, raising=False)
    with pytest.raises(RuntimeError, match="init_process_group"):
        PartialFC(4, 9)


def test_a_head_that_a_release_pickled_whole_goes_on_training():
    path = Path(__file__).parents[1] / "data" / "head" / "pickled-0.1.0.pt"
    head = torch.load(path, weights_only=False)
    loss = head(torch.arange(8.0).view(2, 4), torch.tensor([0, 5]))
    assert (head.draw, loss.item()) == (2, pytest.approx(50.088139))


@pytest.mark.parametrize("place", PLACES)
def test_strided_centres_embeddings_and_labels_give_the_same_step(place):
    results = []
    for is_strided in (False, True):
        head = PartialFC(12, 150, sample_rate=0.5, device=place)
        x, labels = batch(9, 12, 150, device=place)
        if is_strided:
            head.weight.data = head.weight.data.T.contiguous().T
            head.reset_parameters()
            x = x.detach().T.contiguous().T.requires_grad_()
            labels = labels.repeat_interleave(2)[::2]
        head(x, labels).backward()
        optim.SGD([head.weight], 0.1, momentum=0.9).step()
        results.append((x.grad, head.weight.detach()))
    assert_close(*results, rtol=0, atol=0)


def test_changing_the_centres_before_the_backward_pass_is_an_error():
    head = PartialFC(8, 50, sample_rate=0.5)
    loss = head(*batch(4, 8, 50))
    head.reset_parameters()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("place", PLACES)
def test_many_nearly_equal_centres_do_not_overflow_float16(place, monkeypatch):
    monkeypatch.undo()
    head = PartialFC(8, 70_000, device=place)
    head.weight.data[:, 0] = 100
    x, labels = batch(2, 8, 70_000, device=place)
    with torch.autocast(place, torch.float16):
        loss = head(x, labels)
    expected = gradients(plain_loss(x, head.weight, labels), x)
    assert_close(gradients(loss, x), expected, rtol=0.02, atol=0.02)

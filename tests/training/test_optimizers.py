import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyshard import PartialFC, PyshardError, PyshardWarning, dcp_state_dict, optim
from pyshard.training.row_gradient import GradientRows, RowGradient
from tests.conftest import GPU
from tests.training.reference import batch, sampled_classes

RULES = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "dampening": 0.3}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("AdamW", {"weight_decay": 0.1}),
    ("AdamW", {"amsgrad": True, "betas": (0.5, 0.6), "maximize": True}),
]


def give_gradient(head, step, share=0.3):
    """A gradient for some rows, the same on any device. Returns its dense form."""
    generator = torch.Generator().manual_seed(step)
    index = (torch.rand(len(head.weight), generator=generator) < share).nonzero()[:, 0]
    values = torch.randn(len(index), head.embedding_size, generator=generator)
    rows = GradientRows(
        values.to(head.weight.device, torch.promote_types(head.weight.dtype, torch.float32)),
        None if share == 1 else index.to(head.weight.device),
        head._shard.comm,
    )
    head.weight.grad = RowGradient(rows, head.weight)
    return head.weight.grad + 0


@pytest.mark.parametrize(("name", "options"), RULES)
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 37), (torch.float32, 260), (torch.float64, 130)]
)
def test_the_default_gives_what_torchs_dense_optimizer_gives(device, name, options, dtype, width):
    head = PartialFC(width, 251, dtype=dtype, device=device)
    clone = nn.Parameter(head.weight.detach().clone())
    optimizers = [
        getattr(optim, name)([head.weight], 0.05, **options),
        getattr(torch.optim, name)([clone], 0.05, **options),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.8) for o in optimizers]
    for step, share in enumerate([0.3, 0, 1, 0.01, 0.9]):
        clone.grad = give_gradient(head, step, share)
        for each in optimizers + schedulers:
            each.step()
    assert_close(head.weight, clone)
    assert_close(optimizers[0].state[head.weight], optimizers[1].state[clone], check_device=False)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_frozen_moves_the_sampled_rows_alone(device, name, options):
    heads = [PartialFC(64, 300, device=device) for _ in range(2)]
    before, results = heads[0].weight.detach().clone(), []
    for head, mode in zip(heads, ["decay", "frozen"], strict=True):
        optimizer = getattr(optim, name)([head.weight], 0.05, unsampled=mode, **options)
        for _ in range(2):
            is_sampled = give_gradient(head, 0).any(1, keepdim=True)
            head.weight.grad.view(-1)  # Looking at the gradient changes nothing.
            optimizer.step()
        results.append(head.weight.detach())
    assert_close(results[1], torch.where(is_sampled, results[0], before))


@pytest.mark.parametrize("width", [64, 33])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_bfloat16_adds_up_steps_that_plain_rounding_would_lose(device, name, width):
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        head = PartialFC(width, 200, dtype=dtype, device=device)
        nn.init.ones_(head.weight)
        options = {"momentum": 0.5} if name == "SGD" else {}
        optimizer = getattr(optim, name)([head.weight], 2e-4, **options)
        for _ in range(60):
            head.weight.grad = torch.ones_like(head.weight)
            optimizer.step()
        results.append(1 - head.weight.detach().float())
    assert {v.dtype for v in optimizer.state[head.weight].values() if v.ndim} == {torch.bfloat16}
    assert_close(results[1].mean(), results[0].mean(), rtol=0.02, atol=0)
    assert results[1].mean(0).std() < 1e-3 > results[1].mean(1).std() / 2  # No row or column leans.


def train(kind, place, dense, set_to_none=True, **options):
    """With accumulation, a loss scale and clipping."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(16, 16), PartialFC(16, 400, sample_rate=0.1)]).to(place)
    optimizer, scaler = (
        kind(model.parameters(), lr=0.01, weight_decay=0.1, **options),
        torch.amp.GradScaler(place),
    )
    for step in range(3):
        total = 0
        for part in range(3):
            x, labels = batch(8, 16, 400, 3 * step + part, device=place)
            scaler.scale(model[1](model[0](x), labels)).backward()
            if dense:
                total, model[1].weight.grad = total + model[1].weight.grad, None
        if dense:
            model[1].weight.grad = total
        if not options.get("fused"):
            scaler.unscale_(optimizer)
            (nn.utils if kind.__module__.startswith("torch") else optim).clip_grad_norm_(
                model.parameters(), 5
            )
        if not dense:
            assert 80 < len(sampled_classes(model[1])) < 160
            assert not model[1].weight.grad.rows.is_expanded
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none)
    return list(model.parameters())


@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize(
    "options", [{}, {"foreach": True}, {"fused": True}, {"set_to_none": False}]
)
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, torch.optim.SGD, torch.optim.AdamW])
def test_the_whole_loop_matches_one_with_dense_gradients(place, kind, options):
    options = options | ({"momentum": 0.9} if kind.__name__ == "SGD" else {})
    expected = train(getattr(torch.optim, kind.__name__), place, True, **options)
    assert_close(train(kind, place, False, **options), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
@pytest.mark.parametrize("rate", [0.3, 1])
def test_a_non_finite_batch_never_poisons_the_centres(kind, rate, recwarn):
    head = PartialFC(8, 50, sample_rate=rate)
    optimizer, before = kind(head.parameters(), weight_decay=0.1), head.weight.detach().clone()
    x, labels = batch(4, 8, 50)
    (loss := head(x * torch.tensor([[1], [math.inf], [1], [1]]), labels)).backward()
    optim.clip_grad_norm_(head.parameters(), 1)
    optimizer.step()
    assert loss.isnan()
    assert torch.equal(head.weight, before)
    assert any(w.category is PyshardWarning for w in recwarn)


@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize("look_at", [None, "unscaled", "clipped"])
def test_factors_that_wait_for_the_update_are_applied_once(place, look_at):
    heads = [PartialFC(16, 200, sample_rate=0.3, device=place) for _ in range(2)]
    x, labels = batch(8, 16, 200, device=place)
    heads[0](x, labels).backward()
    dense = heads[0].weight.grad + 0
    expected = {"unscaled": dense, "clipped": dense * 2 / dense.norm()}

    head, scaler = heads[1], torch.amp.GradScaler(place, 512)
    optimizer, before = optim.SGD([head.weight], 1), head.weight.detach().clone()
    scaler.scale(head(x, labels)).backward()
    scaler.unscale_(optimizer)
    if look_at == "unscaled":
        assert_close(head.weight.grad + 0, expected[look_at])
    assert_close(optim.clip_grad_norm_([head.weight], 2), dense.norm())
    if look_at == "clipped":
        assert_close(head.weight.grad + 0, expected[look_at])
    scaler.step(optimizer)
    assert_close(before - head.weight, expected["clipped"])
    assert_close(head.weight.grad + 0, expected["clipped"])


@pytest.mark.parametrize("width", [512, 8, 37, 1028])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("change", [None, torch.neg, torch.fliplr, lambda weight: weight * 1.01])
def test_a_16_bit_gradient_is_that_of_the_forward_pass_whatever_happens_to_the_centres(
    device, width, smoothing, change
):
    """The update projects the product itself, from centres that `data` can change unseen."""
    read, updated = (
        PartialFC(width, 40, sample_rate=0.5, label_smoothing=smoothing, device=device)
        for _ in range(2)
    )
    for head in (read, updated):
        with torch.autocast(head.weight.device.type, torch.bfloat16):
            head(*batch(3, width, 40, device=device)).backward()
    with torch.inference_mode():
        expected = read.weight.grad + 0
    read.weight.grad.mul_(2)
    if change:
        updated.weight.data.copy_(change(updated.weight.data))
    optimizer = optim.SGD([updated.weight], 1e-3, momentum=0.5)
    optimizer.step()
    assert_close(optimizer.state[updated.weight]["momentum_buffer"], expected, rtol=1e-6, atol=1e-6)
    assert_close(updated.weight.grad + 0, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda head: head.weight.grad.mul_(math.inf),
        lambda head: head.weight.grad.data[3].fill_(math.nan),
        lambda head: head.weight.grad.add_(math.nan),
        lambda head: head(torch.full([1, 8], math.inf), torch.tensor([0])).backward(),
        lambda head: optim.clip_grad_norm_([head.weight], math.nan),
    ],
)
def test_a_gradient_that_is_spoilt_after_its_backward_pass_is_still_noticed(spoil):
    head = PartialFC(8, 50, sample_rate=0.3)
    optimizer, before = optim.SGD([head.weight], 0.1), head.weight.detach().clone()
    head(*batch(4, 8, 50)).backward()
    spoil(head)
    with pytest.warns(PyshardWarning, match="skipped"):
        optimizer.step()
    assert torch.equal(head.weight, before)


@pytest.mark.gpu
def test_dcp_state_dict_leaves_a_fused_optimizer_able_to_step():
    head = PartialFC(8, 50, device="cuda")
    optimizer = torch.optim.AdamW([head.weight], fused=True)
    state = dcp_state_dict(head, optimizer)
    head(*batch(4, 8, 50, device="cuda")).backward()
    optimizer.step()
    assert (state["step"].device, state["step"].item()) == (head.weight.device, 1)


def test_the_gradient_behaves_as_a_dense_tensor():
    head = PartialFC(8, 50, sample_rate=0.2)
    head(*batch(4, 8, 50)).backward()
    gradient, dense = head.weight.grad, head.weight.grad + 0
    assert type(dense) is torch.Tensor
    assert torch.equal(dense.any(1).nonzero()[:, 0], sampled_classes(head))
    for read in (
        lambda g: g.norm(),
        lambda g: g.norm(dim=1),
        lambda g: torch.tensor(g.numpy()),
        lambda g: pickle.loads(pickle.dumps(g)),
        lambda g: copy.deepcopy(g).mul_(2) + 0,
        lambda g: (g + g.clone()).double(),
    ):
        assert_close(read(gradient), read(dense))
    assert not gradient.rows.is_expanded
    for g in (gradient, dense):
        g.data[1, 2] = 7
        g.clamp_(max=5).add_(g.clone(), alpha=2)
    assert_close(gradient + 0, dense)


def test_state_moves_between_ours_and_torchs_and_hooks_run_once():
    head, calls = PartialFC(8, 50), []
    stock, ours = torch.optim.AdamW([head.weight]), optim.AdamW([head.weight], unsampled="frozen")
    give_gradient(head, 0)
    stock.step()
    ours.load_state_dict(stock.state_dict())
    ours.register_step_post_hook(lambda *_: calls.append(1))
    assert ours.step(lambda: 5) == 5
    assert (ours.state[head.weight]["step"], ours.param_groups[0]["unsampled"], calls) == (
        2,
        "frozen",
        [1],
    )


def test_state_from_another_world_size_and_an_unknown_mode_are_refused():
    head = PartialFC(8, 50)
    optimizer = optim.SGD([head.weight], momentum=0.9)
    optimizer.state[head.weight]["momentum_buffer"] = torch.zeros(25, 8)
    give_gradient(head, 0)
    with pytest.raises(PyshardError, match=r"\(25, 8\).*\(50, 8\)"):
        optimizer.step()
    with pytest.raises(ValueError, match="unsampled must be"):
        optim.SGD([head.weight], unsampled="freeze")

"""On a GPU the host never waits in a step, and what only the device knows is still acted on."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import pyshard
from pyshard import AdaFace, Margin, PartialFC, PyshardError, PyshardWarning, optim
from pyshard.head import sampling
from pyshard.training.backend import TorchFaultFlag
from tests import standin
from tests.ranks import run_ranks
from tests.training.reference import batch, sampled_classes

pytestmark = pytest.mark.gpu

WIDTH, CLASSES = 16, 300
OPTIMIZERS = {
    "sgd": lambda parameters, **more: optim.SGD(parameters, momentum=0.9, dampening=0.5, **more),
    "adamw": lambda parameters, **more: optim.AdamW(parameters, eps=1e-3, **more),
}


@contextmanager
def never_waiting():
    if standin.IS_ACTIVE:
        with standin.launches() as launches:
            yield
        assert launches
        assert [each.name for each in launches if each.waits] == []
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Run:
    """A backbone and a head, with a loss scale and clipping if they are asked for."""

    def __init__(self, kind="sgd", *, scaled=False, clips=True, device="cuda", settings=(), **head):
        torch.manual_seed(0)
        self.device, self.clips = torch.device(device), clips
        self.backbone = nn.Linear(WIDTH, WIDTH).to(device)
        self.head = PartialFC(WIDTH, CLASSES, sample_rate=0.1, device=device, **head)
        self.parameters = [*self.backbone.parameters(), *self.head.parameters()]
        self.optimizer = OPTIMIZERS[kind](self.parameters, **{"lr": 1e-3} | dict(settings))
        self.scaler = torch.amp.GradScaler(self.device.type, 8, enabled=scaled)

    def batch(self, seed=0, size=6):
        x, labels = batch(size, WIDTH, CLASSES, seed, device=self.device)
        return x.detach(), labels

    def step(self, *batches, **options):
        self.optimizer.zero_grad()
        for x, labels in batches:
            found = self.head(self.backbone(x), labels, **options)
            loss = getattr(found, "loss", found)
            self.scaler.scale(loss).backward()
        if self.clips:
            self.scaler.unscale_(self.optimizer)
            optim.clip_grad_norm_(self.parameters, 5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    def state(self):
        """All that a step changes, but for the count of draws."""
        state = [self.optimizer.state[each] for each in self.parameters]
        everything = [self.parameters, state, dict(self.head.margin.state_dict())]
        return tree_map(lambda tensor: tensor.detach().clone(), everything)


class Quadratic(Margin):
    def forward(self, cosines, norms):
        return cosines - 0.2 * (1 - cosines) ** 2


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_never_waits_and_is_the_step_of_the_cpu(kind, scaled, clips):
    run, expected = (Run(kind, scaled=scaled, clips=clips, device=each) for each in ("cuda", "cpu"))
    batches = [run.batch(seed, size=4 + seed) for seed in range(3)]
    run.step(batches[0])
    with never_waiting():
        run.step(batches[1])
        run.step(batches[2])
    for seed in range(3):
        expected.step(expected.batch(seed, size=4 + seed))
    assert_close(run.state(), expected.state(), rtol=1e-3, atol=1e-4, check_device=False)
    assert [group["fused"] for group in run.optimizer.param_groups] == [None]


@pytest.mark.parametrize(
    "head",
    [
        {"margin": AdaFace(), "ignore_index": 0, "label_smoothing": 0.1},
        {"margin": Quadratic()},
        {"dtype": torch.bfloat16, "logit_budget": 0},
    ],
)
def test_nor_does_it_with_accumulation_autocast_details_and_weights(head):
    run = Run(**head)
    batches, weights = [run.batch(seed) for seed in range(3)], torch.ones(6, device="cuda")
    run.step(batches[0])
    with never_waiting(), torch.autocast("cuda", torch.bfloat16):
        run.step(*batches, details=True, weights=weights)


def test_nor_with_activation_checkpointing_or_torchs_clipping():
    run = Run(margin=AdaFace())
    x, labels = run.batch()
    run.step((x, labels))
    run.optimizer.zero_grad()
    with never_waiting():
        checkpoint(run.head, run.backbone(x), labels, use_reentrant=False).backward()
        nn.utils.clip_grad_norm_(run.parameters, 5)
        run.optimizer.step()
    assert run.head.draw == 2


def test_nor_with_channels_last_and_state_that_was_loaded_in_another_layout():
    weight = nn.Parameter(torch.ones(2, 3, 2, 2, device="cuda"))
    optimizer = optim.AdamW([weight])
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    weight.grad = torch.ones_like(weight)
    with never_waiting():
        optimizer.step()
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()


def step_on_ranks(scaled):
    rank = dist.get_rank()
    run = Run(scaled=scaled, device=f"cuda:{rank}", margin=AdaFace())
    batches = [run.batch(step, size) for step, size in enumerate([4, 9 * rank, 2 + rank, 30])]
    weights = torch.ones(30, device=run.device) if rank else None
    run.step(batches[0])
    with never_waiting():
        run.step(batches[1])
        run.step(batches[2])
        return run.step(batches[3], weights=weights)


def steps_on_ranks():
    return [step_on_ranks(scaled).item() for scaled in (False, True)]


@pytest.mark.nccl
@pytest.mark.two_gpus
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_nor_on_two_ranks_whose_batches_keep_changing(backend):
    first, second = run_ranks(2, steps_on_ranks, backend=backend)
    assert first == second == pytest.approx([first[0]] * 2, rel=1e-4)


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_that_is_not_finite_changes_nothing(kind, settings, scaled, bad_step, recwarn):
    run, expected = (
        Run(kind, scaled=scaled, settings=settings, margin=AdaFace(), dtype=torch.bfloat16)
        for _ in range(2)
    )
    for step in range(4):
        x, labels = run.batch(step)
        if step == bad_step:
            assert run.step((x * math.inf, labels)).isnan()
            expected.head.margin.eval()
            expected.head(x, labels)  # For its draw.
            expected.head.margin.train()
        else:
            run.step((x, labels))
            expected.step((x, labels))
    assert_close(run.state(), expected.state(), rtol=0, atol=0)
    assert run.scaler.get_scale() == (4 if scaled else 1)
    warnings = [str(each.message) for each in recwarn if each.category is PyshardWarning]
    assert ["step was skipped" in each for each in warnings] == [True] * (not scaled)


def test_what_the_scaler_has_found_stops_the_step_even_if_it_is_clipped_away():
    run = Run(scaled=True)
    run.step(run.batch())
    before = run.state()
    run.backbone.bias.grad[0] = math.inf
    run.scaler.unscale_(run.optimizer)
    nn.utils.clip_grad_value_(run.parameters, 1)
    run.scaler.step(run.optimizer)
    assert_close(run.state(), before, rtol=0, atol=0)


def test_a_hook_sees_unscaled_gradients_and_float16_ones_are_refused():
    norms = []
    for scaled in (False, True):
        run = Run(scaled=scaled, clips=False)
        run.optimizer.register_step_pre_hook(
            lambda *_, run=run: norms.append(optim.clip_grad_norm_(run.parameters, 5))
        )
        run.step(run.batch())
    assert_close(*norms)
    run.optimizer.add_param_group({"params": nn.Parameter(run.backbone.bias.detach().half())})
    (half,) = run.optimizer.param_groups[1]["params"]
    half.grad = torch.ones_like(half)
    with pytest.raises(ValueError, match="unscale FP16"):
        run.scaler.step(run.optimizer)


def test_accelerate_still_hears_that_a_step_was_skipped():
    accelerate = pytest.importorskip("accelerate.optimizer")
    run = Run(scaled=True)
    wrapper = SimpleNamespace(_accelerate_step_called=False)
    run.step(run.batch())
    run.optimizer.step = accelerate.patch_optimizer_step(wrapper, run.optimizer.step)
    x, labels = run.batch()
    run.step((x * math.inf, labels))
    assert not wrapper._accelerate_step_called


def test_the_count_of_draws_follows_the_centres_and_loads_in_place():
    head = PartialFC(WIDTH, CLASSES, device="cuda")
    head(*batch(2, WIDTH, CLASSES, device="cuda"))
    head.state_dict()["draw"].add_(4)
    assert (head.cpu()._draw.device.type, head.draw) == ("cpu", 5)


@pytest.mark.hardware
def test_pinned_labels_may_be_overwritten_once_the_call_returns():
    run = Run()
    x, labels = run.batch()
    expected, pinned = run.head.eval()(x, labels), labels.cpu().pin_memory()
    torch.cuda._sleep(10**9)
    loss = run.head(x, pinned)
    pinned.zero_()
    assert loss == expected


def test_a_wrong_label_is_raised_after_a_load_and_a_move_too(tmp_path):
    run = Run()
    x, labels = run.batch()
    pyshard.save_training_state(tmp_path, {"head": run.head})
    assert run.head(x, labels - CLASSES, details=True).losses.isnan().all()
    pyshard.load_training_state(tmp_path, {"head": run.head})
    head = run.head.cpu()
    with pytest.raises(PyshardError, match="an earlier batch on the GPU"):
        head(x.cpu(), labels.cpu())
    head(x.cpu(), labels.cpu()).backward()
    optim.SGD([head.weight], 0.1).step()
    assert not torch.equal(head.weight, PartialFC(WIDTH, CLASSES).weight)


@pytest.mark.parametrize("label", [CLASSES, -1])
@pytest.mark.parametrize("margin", [AdaFace, Quadratic])
@pytest.mark.parametrize("lag", [0, 2])
def test_a_wrong_label_stops_every_update_until_it_is_raised(monkeypatch, lag, margin, label):
    """`lag` is how many steps the host is ahead of the GPU."""
    run, expected = (Run("adamw", scaled=True, margin=margin()) for _ in range(2))
    for each in (run, expected):
        each.step(run.batch())
    x, labels = run.batch(1)
    labels[2] = label
    assert run.step((x, labels)).isnan()
    with monkeypatch.context() as patch:
        patch.setattr(TorchFaultFlag, "is_seen", lambda _: False)
        for _ in range(lag):
            assert run.step(run.batch(2)).isnan()
    with pytest.raises(IndexError, match=f"0 to 299, but an earlier batch on the GPU had {label}."):
        run.step(run.batch(2))
    for each in (run, expected):
        each.step(run.batch(3))
    assert_close(run.state(), expected.state(), rtol=0, atol=0)


def test_a_wrong_label_gives_torchs_optimizers_nothing_to_learn_and_stops_a_save(tmp_path):
    run = Run()
    x, labels = run.batch()
    run.head(run.backbone(x), labels + CLASSES).backward()
    assert nn.utils.clip_grad_norm_(run.parameters, 5) == 0
    with pytest.raises(PyshardError, match="Labels must be from 0 to 299"):
        pyshard.save_training_state(tmp_path / "run", {"head": run.head})
    assert not (tmp_path / "run").exists()
    with pytest.raises(PyshardError, match="the batch has -1"):
        run.head(x, torch.full([6], -1))
    assert run.head.draw == 0
    assert run.head(x, labels).isfinite()


def hear_late(run, message):
    """Only rank 0's host has heard of the fault by the next call."""
    is_seen = TorchFaultFlag.is_seen
    TorchFaultFlag.is_seen = lambda faults: dist.get_rank() == 0 and is_seen(faults)
    with pytest.raises(PyshardError, match=message) as caught:
        run.step(run.batch())
    TorchFaultFlag.is_seen = is_seen
    return str(caught.value)


def have_faults_on_rank_1():
    is_odd = dist.get_rank() == 1
    run = Run(scaled=True, device=f"cuda:{dist.get_rank()}")
    run.step(run.batch())
    before, (x, labels) = run.state(), run.batch()
    assert run.step((x, labels * 0 + 300 if is_odd else labels)).isnan()
    messages = [hear_late(run, "On rank 1: Labels .* had 300")]

    capacity = sampling.capacity
    sampling.capacity = lambda *sizes: 3 if is_odd else capacity(*sizes)
    assert run.step((x, labels)).isnan()
    sampling.capacity = capacity
    messages.append(hear_late(run, "On rank 1: An earlier step drew more classes"))
    assert_close(run.state(), before, rtol=0, atol=0)
    return messages, run.step((x, labels)).item()


@pytest.mark.nccl
@pytest.mark.two_gpus
def test_one_ranks_fault_stops_all_and_raises_the_same_error_on_all():
    first, second = run_ranks(2, have_faults_on_rank_1, backend="nccl")
    assert first == second
    assert math.isfinite(first[1])


@pytest.mark.parametrize("rate", [1e-4, 0.1, 0.9])
@pytest.mark.parametrize("classes", [100, 10_000, 10**7])
def test_a_sample_outgrows_its_capacity_less_than_once_in_10_to_the_15_steps(classes, rate):
    room = sampling.capacity(classes, rate, 0)
    counts = torch.arange(room, min(classes, room + 10**5), dtype=torch.float64) + 1
    binomial = torch.distributions.Binomial(classes, torch.tensor(rate, dtype=torch.float64))
    assert room == classes or binomial.log_prob(counts).exp().sum() < 1e-15
    assert room <= classes * rate * 1.02 + 400


@pytest.mark.parametrize(
    ("kind", "settings", "head"),
    [("sgd", {}, {"dtype": torch.bfloat16}), ("adamw", {"capturable": True}, {})],
)
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.profiler  # The sanitizer runs without the allocator that a capture needs.
def test_each_replay_of_a_cuda_graph_is_a_new_step(kind, settings, head, scaled):
    rates = [torch.tensor(1e-3, device="cuda") for _ in range(2)]
    run, expected = (
        Run(kind, scaled=scaled, settings=settings | {"lr": lr}, margin=AdaFace(), **head)
        for lr in rates
    )
    x, labels = run.batch()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run.step((x, labels))
    torch.cuda.current_stream().wait_stream(side)
    expected.step((x, labels))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = run.step((x, labels))

    samples = set()
    for step in range(1, 4):
        x.copy_(run.batch(step)[0])
        for lr in rates:
            lr.mul_(0.5)
        graph.replay()
        assert_close(loss, expected.step((x, labels)))
        samples.add(tuple(sampled_classes(run.head).tolist()))
    assert (len(samples), run.head.draw) == (3, 4)
    assert_close(run.state(), expected.state())


@pytest.mark.standin
def test_a_step_that_a_graph_could_not_replay_is_refused_with_the_remedy():
    run = Run(settings={"foreach": True})
    inputs = run.batch()
    for remedy in ("Run a few steps before the capture", "leave `foreach` and `fused` unset"):
        with pytest.raises(PyshardError, match=remedy), torch.cuda.graph(torch.cuda.CUDAGraph()):
            run.step(inputs)
        run.step(inputs)

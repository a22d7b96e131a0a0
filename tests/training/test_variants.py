"""Sub-centres, and the margins that weigh hard negatives."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pyshard
from pyshard import (
    AdaFace,
    CurricularFace,
    Margin,
    MVSoftmax,
    PartialFC,
    PyshardError,
    PyshardWarning,
    optim,
)
from pyshard.head import tiles
from tests.ranks import run_ranks
from tests.training.reference import batch, sampled_classes
from tests.training.variants import VARIANTS, class_cosines, distance, near_their_centres

WIDTH, CLASSES = 24, 151


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", tiles.ALIGNMENT)


def errors_of(variant, head, *, weights=None, autocast=None, t=0.0):
    """Return how far the loss and both gradients are from the formula's."""
    device = head.weight.device
    x, labels = near_their_centres(head.weight, WIDTH)
    x = x.to(device, torch.promote_types(head.weight.dtype, x.dtype)).requires_grad_()
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        loss = head(x, labels, weights=weights)
    loss.backward()
    classes = sampled_classes(head) if head.sample_rate < 1 else None
    *expected, t = variant.expected(x, head.weight, labels, classes=classes, weights=weights, t=t)
    if isinstance(head.margin, CurricularFace):
        assert head.margin.t.item() == pytest.approx(t, abs=1e-6)
    return list(map(distance, (loss, x.grad, head.weight.grad.dense()), expected))


@pytest.mark.parametrize(("rate", "budget"), [(1, 1 << 30), (0.6, 0)])
@pytest.mark.parametrize("name", VARIANTS)
def test_the_loss_and_both_gradients_are_the_formulas(device, name, rate, budget):
    options = {"sample_rate": rate, "logit_budget": budget, "device": device}
    head = VARIANTS[name].head(pyshard, WIDTH, CLASSES, **options)
    if "curricular" in name:
        head.margin.t.fill_(0.4)
    weights = torch.linspace(0, 2, 24) if rate < 1 else None
    assert max(errors_of(VARIANTS[name], head, weights=weights, t=0.4)) < 1e-4


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_in_float64_natively_and_under_autograd(name, has_hook):
    head = VARIANTS[name].head(pyshard, WIDTH, CLASSES).double()
    if has_hook:
        head.margin.register_forward_hook(lambda *_: None)
    assert max(errors_of(VARIANTS[name], head)) < 1e-10


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float16, 0.05), (torch.bfloat16, 0.2)], ids=str
)
@pytest.mark.parametrize("name", ["arcface-3", "curricular-2", "mv-am"])
def test_16_bit_products_are_near_the_formulas(device, name, dtype, limit):
    head = VARIANTS[name].head(pyshard, WIDTH, CLASSES, sample_rate=0.6, device=device)
    assert max(errors_of(VARIANTS[name], head, autocast=dtype)) < limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("unsampled", ["decay", "frozen"])
def test_the_update_reads_a_factored_gradient_as_its_rows(device, unsampled, dtype):
    weights = []
    for is_expanded in (False, True):
        head = PartialFC(WIDTH, CLASSES, sub_centres=3, sample_rate=0.5, dtype=dtype, device=device)
        optimizer = optim.SGD([head.weight], 1e-4, momentum=0.9, unsampled=unsampled)
        with torch.autocast(head.weight.device.type, torch.float16):
            head(*batch(9, WIDTH, CLASSES, device=device)).backward()
        if is_expanded:
            assert head.weight.grad.rows.values.shape[1] == 3 * WIDTH
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        assert not head.weight.grad.dense().any()
        weights.append(head.weight.detach().cpu())
    assert_close(*weights)


def test_a_tile_may_hold_more_classes_than_a_thread_takes_at_once(device, monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", 32_768)
    head = VARIANTS["arcface-3"].head(pyshard, WIDTH, 1100, device=device)
    assert max(errors_of(VARIANTS["arcface-3"], head)) < 1e-4


def test_hard_negatives_that_fill_a_tile_do_not_overflow_float16(monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", 32_768)
    head = PartialFC(2, 40_000, margin=MVSoftmax(t=9))
    head.weight.data[:] = torch.tensor([1.0, 0])
    x = torch.tensor([[1.0, 1.0]], requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        head(x, torch.tensor([0])).backward()
    assert x.grad.isfinite().all()


def test_details_and_topk_take_each_classs_nearest_sub_centre(device):
    head = PartialFC(WIDTH, CLASSES, sub_centres=3, device=device)
    x, labels = near_their_centres(head.weight, WIDTH)
    cosines = class_cosines(x, head.weight.detach().cpu())
    found = head(x.to(device), labels, details=True)
    assert_close(found.cosines.cpu(), cosines.gather(1, labels[:, None])[:, 0])
    assert torch.equal(found.predictions.cpu(), cosines.argmax(1))
    for k in (5, CLASSES):
        nearest = head.topk(x.to(device), k)
        assert_close(nearest.cosines.cpu(), cosines.topk(k).values)
        assert_close(cosines.gather(1, nearest.classes.cpu()), cosines.topk(k).values)

    head.sample_rate = 0.3
    found = head(x.to(device), labels, details=True)
    found.loss.backward()
    sampled = sampled_classes(head).cpu()
    assert torch.equal(found.predictions.cpu(), sampled[cosines[:, sampled].argmax(1)])


@pytest.mark.parametrize("position", range(3))
def test_a_sub_centre_that_is_not_finite_is_not_hidden_by_the_others(device, position):
    head = PartialFC(4, 9, sub_centres=3, device=device)
    head.weight.data[5, 4 * position] = torch.nan
    for label in (0, 5):
        assert head(torch.ones(1, 4, device=device), torch.tensor([label])).isnan()


def test_t_ignores_evaluation_ignored_samples_and_skipped_steps(device):
    head = PartialFC(WIDTH, CLASSES, margin=CurricularFace(), ignore_index=-1, device=device)
    x, labels = batch(8, WIDTH, CLASSES, device=device)
    labels[:3] = -1
    assert head.margin.t == 0
    cosines = head(x, labels, details=True).cosines
    assert_close(head.margin.t, 0.01 * cosines[3:].mean(0, keepdim=True))

    before, broken = head.margin.t.clone(), x.detach().clone()
    broken[5, 0] = torch.inf
    assert head(broken, labels).isnan()
    head(x, torch.full_like(labels, -1))
    head(x[:0], labels[:0])
    head.topk(x, 1)
    head.eval()(x, labels)
    assert head.margin.t == before


@pytest.mark.gpu
def test_a_wrong_label_on_the_gpu_leaves_t_alone():
    head = PartialFC(WIDTH, CLASSES, margin=CurricularFace(), device="cuda")
    x, labels = batch(8, WIDTH, CLASSES, device="cuda")
    assert head(x, labels + CLASSES // 2).isnan()
    assert head.margin.t == 0


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_each_backward_pass_uses_the_t_of_its_forward_pass(use_reentrant):
    """The logits are computed again, by then with a later `t` in the buffer."""
    results = []
    for is_checkpointed in (False, True):
        budget = 0 if is_checkpointed else 1 << 30
        head = PartialFC(WIDTH, CLASSES, margin=CurricularFace(), logit_budget=budget)
        head.margin.t.fill_(0.9)
        x, labels = batch(8, WIDTH, CLASSES)
        loss = head(x, labels)
        if is_checkpointed:
            loss = loss + checkpoint(head, x, labels, use_reentrant=use_reentrant)
        else:
            loss = loss + head(x, labels)
        loss.backward()
        results.append((x.grad, head.weight.grad.dense(), head.margin.t))
    assert_close(*results)


@pytest.mark.parametrize("margin", [AdaFace, CurricularFace])
def test_casting_a_head_to_bfloat16_keeps_the_margins_statistics_wide(margin):
    head = PartialFC(WIDTH, CLASSES, margin=margin()).bfloat16()
    assert {buffer.dtype for buffer in head.buffers()} == {torch.float32}
    for buffer in head.buffers():
        buffer.data = buffer.data.bfloat16()
    with pytest.raises(PyshardError, match="round its updates"):
        head(*batch(4, WIDTH, CLASSES))


class Wrapper(Margin):
    def __init__(self):
        super().__init__()
        self.inner = nn.ModuleList([CurricularFace()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sub_centres": 2, "label_smoothing": 0.1}, "label_smoothing and sub_centres"),
        ({"margin": CurricularFace(), "label_smoothing": 0.1}, "and CurricularFace"),
        ({"margin": MVSoftmax(), "label_smoothing": 0.1}, "and MVSoftmax"),
        ({"margin": Wrapper()}, "Subclass CurricularFace"),
        ({"sub_centres": 0}, "at least 1"),
        ({"sub_centres": 513}, "at most 512"),
        ({"sub_centres": 2.0}, "an integer"),
    ],
)
def test_what_cannot_work_raises_when_the_head_is_built(options, message):
    with pytest.raises(PyshardError, match=message):
        PartialFC(WIDTH, CLASSES, **options)


def test_settings_that_are_assigned_later_are_checked_too():
    head = PartialFC(WIDTH, CLASSES, margin=MVSoftmax(), sub_centres=2)
    with pytest.raises(PyshardError, match=rf"\(batch, {WIDTH}\)"):
        head(*batch(4, 2 * WIDTH, CLASSES))
    with pytest.raises(PyshardError, match=r"t\.fill_\(0\.3\)"):
        CurricularFace().t = 0.3
    head.margin.filter_threshold = 0.4
    with pytest.raises(PyshardError, match="filter_threshold"):
        head(*batch(4, WIDTH, CLASSES))
    head.margin.filter_threshold, head.sub_centres = 0, 1
    with pytest.raises(PyshardError, match="with_dominant_sub_centres"):
        head(*batch(4, WIDTH, CLASSES))


def test_a_state_dict_goes_only_into_a_head_with_as_many_sub_centres():
    heads = {k: PartialFC(24 // k, 10, sub_centres=k, seed=k) for k in (1, 2, 3)}
    for saved, loading in ((1, 2), (2, 1), (2, 3)):
        with pytest.raises(PyshardError, match=f"sub_centres={saved}.*sub_centres={loading}"):
            heads[loading].load_state_dict(heads[saved].state_dict(), strict=False)
    stacked = {"weight": heads[3].weight.detach().view(30, 8)}
    for state in (heads[3].state_dict(), stacked):
        head = PartialFC(8, 10, sub_centres=3)
        head.load_state_dict(state)
        assert torch.equal(head.weight, heads[3].weight)


@pytest.mark.parametrize("name", ["curricular-2", "mv-arc"])
def test_a_pickled_head_goes_on(name):
    head, inputs = VARIANTS[name].head(pyshard, WIDTH, CLASSES), batch(4, WIDTH, CLASSES)
    head(*inputs)
    assert pickle.loads(pickle.dumps(head))(*inputs) == head(*inputs)


def ballots(weight):
    """Class c votes twice for sub-centre c % 3 and once for the next. Class 4 is a tie."""
    centres = weight.view(len(weight), 3, -1)
    votes = [(c, (c + step) % 3) for c in range(len(weight)) for step in (1, 0, 0)] + [(4, 2)]
    labels, chosen = torch.tensor(votes).T
    return 5 * normalize(centres[labels, chosen]), labels


def dominant(weight):
    classes = torch.arange(len(weight))
    return weight.view(len(weight), 3, -1)[classes, classes % 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_training_goes_on_from_the_dominant_sub_centres(device, dtype):
    options = {"margin": CurricularFace(), "sample_rate": 0.5, "dtype": dtype, "device": device}
    head = PartialFC(WIDTH, 20, sub_centres=3, **options)
    head.register_class_buffer("seen", torch.arange(20, device=device))
    head(*batch(4, WIDTH, 20, device=device)).backward()
    before = copy.deepcopy(head.state_dict())
    x, labels = ballots(head.weight.detach().cpu().float())
    with torch.inference_mode():
        single = head.with_dominant_sub_centres(
            zip(x.to(device).split(7), labels.split(7), strict=True)
        )

    assert_close(head.state_dict(), before, rtol=0, atol=0)
    del before["sub_centres"]
    before["weight"] = dominant(before["weight"].cpu())
    assert_close(single.state_dict(), before, rtol=0, atol=0, check_device=False)
    assert (single.sub_centres, single.sample_rate) == (1, 0.5)
    single(*batch(4, WIDTH, 20, device=device)).backward()
    optim.SGD(single.parameters(), 0.1).step()
    assert not torch.equal(single.weight.cpu(), before["weight"])
    assert head.margin.t.item() == before["margin.t"].item() != single.margin.t.item()


@pytest.mark.parametrize("kind", [optim.SGD, torch.optim.SGD])
def test_the_second_stage_needs_an_optimizer_and_a_folder_of_its_own(tmp_path, kind):
    head = PartialFC(WIDTH, 20, sub_centres=3).eval()
    old, votes = kind(head.parameters(), 0.1), [ballots(head.weight.detach())]

    def run(model, *optimizers):
        for _ in range(3):
            model(*batch(4, WIDTH, 20)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    single = head.with_dominant_sub_centres(votes)
    assert single.training
    run(head, old)
    run(single, old, kind(single.parameters(), 0.1))
    with pytest.raises(PyshardError, match="Build a new optimizer"):
        run(head.with_dominant_sub_centres(votes), old)

    for resumes in (False, True):
        with pyshard.Checkpointer(tmp_path, keep=1) as checkpointer:
            if resumes:
                checkpointer.load({"head": head})
            else:
                checkpointer.save(1, {"head": head})
            with pytest.raises(PyshardError, match="its own folder"):
                checkpointer.save(2, {"head": single})
            assert checkpointer.steps == [1]


def test_votes_that_cannot_be_right_are_refused(device):
    head = PartialFC(WIDTH, 20, sub_centres=3, device=device)
    x, labels = (each.to(device) for each in ballots(head.weight.detach().cpu()))
    for batches, message in [
        ([], "no sample"),
        ((x, labels), "pairs"),
        ([(x, labels + 1)], "from 0 to 19"),
        ([(x / 0, labels)], "not finite"),
    ]:
        with pytest.raises(PyshardError, match=message):
            head.with_dominant_sub_centres(batches)
    with pytest.warns(PyshardWarning, match="2 of the 20 classes, such as class 0"):
        head.with_dominant_sub_centres([(x[6:], labels[6:])])


def train(name, steps, *, load=None, save=None, classes=CLASSES):
    """Rank 0 of several has no samples."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    head = VARIANTS[name].head(pyshard, WIDTH, classes, sample_rate=0.5)
    optimizer = optim.SGD(head.parameters(), 1e-4, momentum=0.9)
    state, losses = {"head": head, "optimizer": optimizer}, []
    if load:
        pyshard.load_training_state(load, state)
    for step in steps:
        inputs = batch(12, WIDTH, classes, seed=step)
        if size > 1:
            inputs = [x.tensor_split(size - 1)[rank - 1] if rank else x[:0] for x in inputs]
        loss = head(*inputs)
        loss.backward()
        optim.clip_grad_norm_(head.parameters(), 500)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if save:
        pyshard.save_training_state(save, state)
    return losses


RESUMED = ["arcface-3", "curricular-2", "mv-am", "mv-arc"]


def first_half(folder):
    losses = {name: train(name, range(3), save=folder / name) for name in RESUMED}
    losses["fewer classes than ranks"] = train("curricular-2", range(2), classes=2)

    centres = []
    for classes in (20, 2):
        head, rank = PartialFC(WIDTH, classes, sub_centres=3), dist.get_rank()
        x, labels = ballots(whole_weight(20))
        x, labels = x[labels < classes], labels[labels < classes]
        batches = list(zip(x.split(5), labels.split(5), strict=True))
        own = [batches[:1], [], batches[1:]][rank]
        centres.append(head.with_dominant_sub_centres(own).weight.detach())

    head = PartialFC(WIDTH, CLASSES, margin=MVSoftmax() if rank else None)
    with pytest.raises(PyshardError, match="must be the same"):
        head(*batch(2, WIDTH, CLASSES))
    return losses, centres


def whole_weight(classes):
    alone = dist.new_subgroups(1)[0] if dist.is_initialized() else None
    return PartialFC(WIDTH, classes, sub_centres=3, group=alone).weight.detach()


def second_half(folder):
    return {name: train(name, range(3, 6), load=folder / name) for name in RESUMED}


def test_runs_resume_on_another_rank_count_and_ranks_vote_together(tmp_path):
    ranks = run_ranks(3, first_half, tmp_path)
    first, second = ranks[0][0], run_ranks(2, second_half, tmp_path)[0]
    for name in RESUMED:
        assert first[name] + second[name] == pytest.approx(train(name, range(6)), rel=1e-5)
    expected = train("curricular-2", range(2), classes=2)
    assert first["fewer classes than ranks"] == pytest.approx(expected, rel=1e-5)
    for number, classes in enumerate((20, 2)):
        centres = torch.cat([each[number] for _, each in ranks])
        assert torch.equal(centres, dominant(whole_weight(classes)))

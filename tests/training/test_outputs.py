"""`details`, `topk`, `weights`, `label_smoothing` and `ignore_index`, beside torch's own."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, normalize, one_hot
from torch.testing import assert_close

from pyshard import AdaFace, ArcFace, CosFace, Margin, PartialFC, PyshardError
from pyshard.head import tiles, topk
from pyshard.training.communicator import TorchCommunicator
from tests.ranks import run_ranks
from tests.training.reference import batch, sampled_classes

WIDTH, CLASSES, SIZE, F64 = 8, 151, 13, torch.float64
SHARES = [slice(0, 9), slice(9, 9), slice(9, SIZE)]


def new_head(classes=CLASSES, **options):
    return PartialFC(WIDTH, classes, margin=CosFace(16, 0.3), dtype=F64, **options)


def inputs(ignore_index, classes=CLASSES, device="cpu"):
    embeddings, labels = batch(SIZE, WIDTH, classes, dtype=F64, device=device)
    if ignore_index is not None:
        labels[1::4] = ignore_index
    return embeddings, labels, torch.linspace(0, 2, SIZE, dtype=F64)


def dense(embeddings, weight, labels, weights, classes, smoothing, ignore_index):
    """The fields of `details`, from torch's cross-entropy over these classes' logits."""
    cosines = normalize(embeddings) @ normalize(weight[classes]).T
    is_counted = labels != (-1 if ignore_index is None else ignore_index)
    columns = torch.where(is_counted, torch.searchsorted(classes, labels), -100)
    is_own = one_hot(columns.clamp_min(0), len(classes)).double() * is_counted[:, None]
    logits = 16 * (cosines - 0.3 * is_own)
    losses = cross_entropy(logits, columns, reduction="none", label_smoothing=smoothing)
    loss = (losses * weights).sum() / (weights * is_counted).sum()
    return loss, losses, (cosines * is_own).sum(1), classes[cosines.argmax(1)]


@pytest.mark.parametrize(
    ("rate", "smoothing", "ignore_index", "budget"),
    [(1, 0, None, 1 << 30), (1, 0.1, -100, 0), (0.5, 0.3, 5, 1 << 30), (0.5, 1, None, 0)],
)
def test_all_agree_with_cross_entropy(device, monkeypatch, rate, smoothing, ignore_index, budget):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", tiles.ALIGNMENT)
    options = {"label_smoothing": smoothing, "ignore_index": ignore_index, "logit_budget": budget}
    head = new_head(sample_rate=rate, device=device, **options)
    embeddings, labels, weights = inputs(ignore_index, device=device)
    found = head(embeddings, labels, weights=weights, details=True)
    found.loss.backward()
    assert [each.requires_grad for each in found] == [True, False, False, False]

    classes = sampled_classes(head).cpu() if rate < 1 else torch.arange(CLASSES)
    x, weight = (each.detach().cpu().requires_grad_() for each in (embeddings, head.weight))
    expected = dense(x, weight, labels.cpu(), weights, classes, smoothing, ignore_index)
    expected[0].backward()
    assert_close(tuple(found), expected, check_device=False)
    assert_close(embeddings.grad.cpu(), x.grad)
    norms = head.weight.grad.rows._row_norms[: len(classes)]
    assert_close(norms.cpu(), weight.grad[classes].norm(dim=1))
    assert_close((head.weight.grad + 0).cpu(), weight.grad)


def test_class_weights_and_smoothing_are_those_of_torchs_mean():
    embeddings, labels, _ = inputs(-100)
    class_weights = torch.rand(CLASSES, dtype=F64)
    for ours, theirs in (
        ({"weights": class_weights[labels]}, {"weight": class_weights}),
        ({}, {"label_smoothing": 0.2}),
    ):
        smoothing = theirs.get("label_smoothing", 0)
        head = PartialFC(
            WIDTH,
            CLASSES,
            margin=Margin(8),
            dtype=F64,
            ignore_index=-100,
            label_smoothing=smoothing,
        )
        logits = 8 * normalize(embeddings) @ normalize(head.weight).T
        assert_close(head(embeddings, labels, **ours), cross_entropy(logits, labels, **theirs))


def step(classes):
    """Only the last rank asks for details, and the one with no samples passes no weights."""
    head = new_head(classes, sample_rate=0.5, label_smoothing=0.1, ignore_index=-100)
    rows = SHARES[head.rank] if dist.is_initialized() else slice(None)
    embeddings, labels, weights = (each.detach()[rows] for each in inputs(-100, classes))
    is_last = head.rank == head.partition.world_size - 1
    weights = weights if len(weights) else None
    found = head(embeddings.requires_grad_(), labels, weights=weights, details=is_last)
    (found.loss if is_last else found).backward()
    with mock.patch.object(topk, "_MAX_ROWS", 4):
        nearest = head.topk(embeddings, min(classes, 60))
    own = embeddings.grad / head.partition.world_size, head.weight.grad + 0, *nearest
    return [each.detach() for each in found] if is_last else None, own


def count_collectives(**options):
    head = PartialFC(WIDTH, CLASSES, label_smoothing=options.pop("label_smoothing", 0))
    head(*batch(4, WIDTH, CLASSES))
    with mock.patch.object(
        TorchCommunicator, "all_gather", autospec=True, side_effect=TorchCommunicator.all_gather
    ) as gather:
        head(*batch(4, WIDTH, CLASSES), **options)
    return gather.call_count


def refusals():
    head, (embeddings, labels) = PartialFC(WIDTH, CLASSES), batch(4, WIDTH, CLASSES)
    is_odd = head.rank == 1
    for call, problem in (
        (
            lambda: head(embeddings, labels, weights=torch.ones(3 if is_odd else 4)),
            "On rank 1: weights",
        ),
        (
            lambda: PartialFC(WIDTH, CLASSES, ignore_index=-head.rank)(embeddings, labels),
            "ignoring 0 and .* ignoring -1",
        ),
        (lambda: head.topk(embeddings, 3 if is_odd else 4), "topk with k 4 and .* topk with k 3"),
        (
            lambda: head.topk(embeddings, 1) if is_odd else head(embeddings, labels),
            "must be the same",
        ),
        (lambda: head.topk(embeddings[0] if is_odd else embeddings, 1), "On rank 1: embeddings"),
    ):
        with pytest.raises(PyshardError, match=problem):
            call()


def on_ranks():
    refusals()
    assert count_collectives(details=True, label_smoothing=0.1) == count_collectives() == 3
    assert count_collectives(weights=torch.ones(4)) == 3
    return step(CLASSES), step(2)


def test_three_uneven_ranks_give_what_one_does():
    for classes, of_ranks in zip(
        (CLASSES, 2), zip(*run_ranks(3, on_ranks), strict=True), strict=True
    ):
        (loss, *details), whole = step(classes)
        assert_close(of_ranks[-1][0], [loss, *(each[SHARES[-1]] for each in details)])
        parts = zip(*(own for _, own in of_ranks), strict=True)
        assert_close([torch.cat(each) for each in parts], list(whole))


@pytest.mark.parametrize("k", [1, 70, CLASSES])
def test_topk_looks_at_every_class_and_changes_nothing(device, monkeypatch, k):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", tiles.ALIGNMENT)
    head = new_head(sample_rate=0.1, device=device)
    embeddings, _, _ = inputs(None, device=device)
    cosines, classes = head.topk(embeddings, k)
    expected = (normalize(embeddings.cpu()) @ normalize(head.weight.cpu()).T).topk(k)
    assert_close((cosines.cpu(), classes.cpu()), tuple(expected))
    assert (head.draw, cosines.requires_grad) == (0, False)
    assert head.topk(embeddings[:0], k).classes.shape == (0, k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_topk_keeps_the_first_of_equal_centres_and_shows_a_nan(device, monkeypatch, dtype):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", 10 * tiles.ALIGNMENT)
    head = PartialFC(WIDTH, 1500, device=device)
    head.weight.data[5::100] = 1
    embeddings = torch.tensor([[1.0], [torch.nan], [torch.inf]], device=device).expand(3, WIDTH)
    with torch.autocast(head.weight.device.type, dtype, enabled=dtype != torch.float32):
        cosines, classes = head.topk(embeddings, 9)
    assert sorted(classes[0].tolist()) == list(range(5, 900, 100))
    assert cosines[0].tolist() == pytest.approx([1] * 9, abs=0.01)
    assert cosines[1:].isnan().all()


def test_predictions_ignore_the_margin_and_the_filter():
    head = PartialFC(WIDTH, CLASSES, margin=ArcFace(margin=3, filter_threshold=0.5))
    embeddings = head.weight.detach()[[4, 90]]
    found = head(embeddings, torch.tensor([4, 7]), details=True)
    assert (found.predictions.tolist(), found.cosines[0].item()) == ([4, 90], pytest.approx(1))


def test_an_ignored_sample_changes_neither_the_sample_nor_adafaces_statistics():
    embeddings, labels = batch(SIZE, WIDTH, CLASSES)
    labels[labels == 5], labels[:3] = 6, 5
    outcomes = []
    for first in (0, 3):
        head = PartialFC(WIDTH, CLASSES, margin=AdaFace(), sample_rate=0.1, ignore_index=5)
        loss = head(embeddings[first:], labels[first:])
        loss.backward()
        outcomes.append([loss, sampled_classes(head), head.margin.batch_mean])
    assert_close(*outcomes)


@pytest.mark.parametrize(("label", "weight", "size"), [(-1, 1, 4), (3, 0, 4), (3, 1, 0)])
def test_a_batch_in_which_nothing_counts_has_no_loss_and_no_gradient(label, weight, size):
    head = PartialFC(WIDTH, CLASSES, label_smoothing=0.1, ignore_index=-1)
    embeddings, _ = batch(size, WIDTH, CLASSES)
    labels, weights = torch.full([size], label), torch.full([size], weight)
    found = head(embeddings, labels, weights=weights, details=True)
    found.loss.backward()
    assert (found.loss, embeddings.grad.abs().sum(), (head.weight.grad + 0).abs().sum()) == (
        0,
        0,
        0,
    )
    assert [len(each) for each in found[1:]] == [size] * 3


def test_wrong_arguments_are_refused_with_the_remedy():
    head, (embeddings, labels) = PartialFC(WIDTH, CLASSES), batch(4, WIDTH, CLASSES)
    filtering = ArcFace(filter_threshold=0.4)
    for call, problem in (
        (lambda: head(embeddings, labels, weights=torch.ones(CLASSES)), r"class_weights\[labels\]"),
        (lambda: head(embeddings, labels, weights=embeddings[:, 0]), r"weights.detach\(\)"),
        (lambda: head(embeddings, labels, weights=[1] * 4), "must be a tensor"),
        (lambda: head(embeddings, labels * 0 - 100), "set ignore_index"),
        (lambda: head.topk(embeddings, CLASSES + 1), "at most the 151 classes"),
        (lambda: head.topk(embeddings, 0), "k must be"),
        (lambda: head.topk([[1.0] * WIDTH], 1), "must be a tensor"),
        (lambda: PartialFC(WIDTH, CLASSES, label_smoothing=10), "from 0 to 1"),
        (lambda: PartialFC(WIDTH, CLASSES, label_smoothing=0.1, margin=filtering), "together"),
    ):
        with pytest.raises(PyshardError, match=problem):
            call()

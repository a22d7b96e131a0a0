"""Sub-centres and the margins on hard negatives: a step's time and memory."""

import math
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from benchmarks import heads
from benchmarks.memory import peak_bytes
from pyshard import ArcFace, CurricularFace, MVSoftmax, PartialFC
from pyshard.bench.head import SGD, Training, pyshard_step
from pyshard.bench.report import HeadSizes

MARGINS = {"ArcFace": ArcFace, "CurricularFace": CurricularFace, "MVSoftmax": MVSoftmax}


@pytest.fixture
def device():
    return "cpu"


def our_step(training, margin="ArcFace", **options):
    sizes = training.sizes
    head = PartialFC(
        sizes.width,
        sizes.classes,
        margin=MARGINS[margin](),
        sample_rate=sizes.sample_rate,
        device=training.device,
        **options,
    )
    return pyshard_step(training, head, unsampled="frozen")


def curricular_logits(cosines, labels, t):
    own = cosines.gather(1, labels)
    wider = (own.arccos() + 0.5).cos()
    t.lerp_(own.detach().mean(), 0.01)
    target = torch.where(own > math.cos(math.pi - 0.5), wider, own - 0.5 * math.sin(0.5))
    others = torch.where(cosines > wider, cosines * (t + cosines), cosines)
    return others.scatter_(1, labels, target).mul_(64)


def mv_softmax_logits(cosines, labels, t):
    own = cosines.gather(1, labels)
    others = torch.where(cosines > own - 0.35, 1.2 * cosines + 0.2, cosines)
    return others.scatter_(1, labels, torch.where(own > 0, own - 0.35, own)).mul_(32)


def plain_step(training, margin):
    """The unsharded formula. `where` is faster than the boolean indexing that the authors use."""
    sizes, batch = training.sizes, training.new_batch()
    weight = torch.randn(sizes.classes, sizes.width, device=training.device).mul_(0.01)
    optimizer = torch.optim.SGD([weight.requires_grad_()], **SGD)
    logits_of = curricular_logits if margin == "CurricularFace" else mv_softmax_logits
    t = torch.zeros((), device=training.device)

    def step():
        with training.autocast():
            cosines = normalize(batch.embeddings) @ normalize(weight).T
        loss = cross_entropy(logits_of(cosines.float(), batch.labels[:, None], t), batch.labels)
        del cosines
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


WAYS = {
    "pyshard": our_step,
    "pyshard, logit_budget=0": partial(our_step, logit_budget=0),
    "plain torch": plain_step,
}


@pytest.mark.parametrize("shape", heads.SHAPES[:2], ids=str)
def test_three_sub_centres_over_three_times_the_classes(compare, sizes, shape, device):
    whole = shape.sizes(sizes.classes // 3 * 3, sizes.width)
    third = replace(whole, classes=whole.classes // 3)
    contenders = {
        "K = 1": our_step(Training.usual(whole, device)),
        "K = 3, a third of the classes": our_step(Training.usual(third, device), sub_centres=3),
    }
    compare(f"sub-centres on {device}: {whole}", contenders, over="K = 1", device=device, rounds=15)


@pytest.mark.parametrize("shape", heads.SHAPES[:2], ids=str)
def test_hard_negatives_over_arcface(compare, sizes, shape, device):
    training = Training.usual(shape.sizes(sizes.classes, sizes.width), device)
    contenders = {name: our_step(training, name) for name in MARGINS}
    group = f"margins on {device}: {training.sizes}"
    compare(group, contenders, over="ArcFace", device=device, rounds=15)


@pytest.mark.parametrize("margin", ["CurricularFace", "MVSoftmax"])
def test_hard_negatives_over_plain_torch(compare, sizes, margin, device):
    training = Training.usual(heads.SHAPES[2].sizes(sizes.classes, sizes.width), device)
    contenders = {who: step(training, margin) for who, step in WAYS.items()}
    group = f"{margin} on {device}: {training.sizes}"
    compare(group, contenders, over="pyshard", device=device, rounds=3)


@pytest.mark.parametrize("margin", ["CurricularFace", "MVSoftmax"])
def test_memory_beside_plain_torch(report, sizes, margin):
    classes = heads.SHAPES[2].sizes(sizes.classes, sizes.width).classes
    imports = peak_bytes([sys.executable, "-c", f"import {__name__}, torch._dynamo"])
    for who in WAYS:
        peak = peak_bytes(
            [sys.executable, "-m", __name__, who, margin, f"{classes}", f"{sizes.width}"]
        )
        report(f"{margin}: peak memory (GB)", who, classes, peak / 1e9)
        report(
            f"{margin}: peak memory beyond the imports (GB)", who, classes, (peak - imports) / 1e9
        )


if __name__ == "__main__":  # For measuring memory from outside.
    way, name, count, width = sys.argv[1:]
    case = HeadSizes(classes=int(count), width=int(width), batch=512, sample_rate=1.0)
    work = WAYS[way](Training.usual(case, "cpu"), name)
    for _ in range(2):
        work()

"""A whole step on one rank: forward, backward, and SGD with momentum."""

import sys

import pytest
import torch

from benchmarks import heads
from benchmarks.memory import peak_bytes
from pyshard import PartialFC, optim
from pyshard.bench.head import PRODUCTS, Training
from pyshard.bench.report import HeadSizes


@pytest.mark.parametrize("who", heads.WAYS)
@pytest.mark.parametrize("shape", heads.SHAPES, ids=str)
def test_step(measure, sizes, shape, who):
    case = shape.sizes(sizes.classes, sizes.width)
    measure(f"head step: {case}", who, heads.WAYS[who](Training.usual(case, "cpu")))


@pytest.mark.parametrize("shape", heads.SAMPLED_SHAPES, ids=str)
def test_frozen_step_over_its_products(compare, sizes, shape):
    training = Training.usual(shape.sizes(sizes.classes, sizes.width), "cpu")
    contenders = {who: heads.WAYS[who](training) for who in ("pyshard, frozen", PRODUCTS)}
    compare(f"a frozen step over its products: {training.sizes}", contenders, over=PRODUCTS)


def test_a_tiny_step_over_plain_torch(compare):
    """Nearly all of it is Python, which on a GPU is what the host spends on a step of any size."""
    training = Training.usual(HeadSizes(classes=200, width=16, batch=8, sample_rate=0.5), "cpu")
    contenders = {who: heads.WAYS[who](training) for who in ("pyshard", "textbook")}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        compare("a tiny step", contenders, over="textbook", rounds=50)
    finally:
        torch.set_num_threads(threads)


def test_topk_over_its_product(compare, sizes):
    training = Training.usual(heads.SEARCH.sizes(sizes.classes, sizes.width), "cpu")
    compare(f"topk: {training.sizes}", heads.topk_and_product(training), over="product")


@pytest.mark.parametrize("size", [128, 512])
def test_outputs_over_a_plain_step(compare, sizes, size):
    """With frozen rows, whose step is the shortest."""
    head = PartialFC(sizes.width, sizes.classes, sample_rate=0.1)
    optimizer = optim.SGD(head.parameters(), 0.01, momentum=0.9, unsampled="frozen")
    embeddings = torch.randn(size, sizes.width, requires_grad=True)
    labels = torch.randint(sizes.classes, [size])

    def step(details=False, label_smoothing=0.0):
        head.label_smoothing = label_smoothing
        found = head(embeddings, labels, details=details)
        (found.loss if details else found).backward()
        optimizer.step()
        optimizer.zero_grad()

    contenders = {
        "plain": step,
        "details": lambda: step(details=True),
        "label smoothing": lambda: step(label_smoothing=0.1),
    }
    compare(f"the head's outputs, batch {size}", contenders, over="plain", rounds=15)


@pytest.mark.parametrize(
    ("who", "shares"),
    [("pyshard", [0.5, 1]), ("textbook", [0.5, 1]), ("pyshard, frozen, bfloat16", [1, 5])],
)
def test_memory(report, sizes, who, shares):
    counts = [2000, *(int(share * sizes.classes) for share in shares)]
    peaks = [
        peak_bytes([sys.executable, "-m", "benchmarks.heads", who, str(n), str(sizes.width)])
        for n in counts
    ]
    for count, peak in zip(counts[1:], peaks[1:], strict=True):
        report("head step: peak memory (GB) by classes", who, count, peak / 1e9)
    report(
        "head step: bytes for each further class",
        who,
        counts[2],
        (peaks[2] - peaks[1]) / (counts[2] - counts[1]),
    )
    if "bfloat16" not in who:
        imports = peak_bytes([sys.executable, "-c", "import benchmarks.heads, torch._dynamo"])
        report(
            "head step: peak memory beyond the imports, in weights",
            who,
            counts[2],
            (peaks[2] - imports) / (counts[2] * sizes.width * 4),
        )

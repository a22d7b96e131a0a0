"""The steps of bench_head.py on a GPU in 16 bits, and the update beside a copy of its bytes."""

from dataclasses import asdict, replace

import pytest
import torch

from benchmarks import heads
from pyshard import optim
from pyshard.bench.devices import find_device
from pyshard.bench.head import PRODUCTS, SGD, Training, check_head, contenders
from pyshard.bench.timing import time_host_and_gpu

pytestmark = pytest.mark.gpu
# At this size the contenders do not fit on one card together, so each is timed with the products.
LARGE = heads.Shape(share=4, rate=0.1, batch=128)


def on_the_gpu(shape, sizes):
    return Training.usual(shape.sizes(sizes.classes, sizes.width), "cuda")


@pytest.mark.parametrize("shape", heads.SHAPES, ids=str)
def test_step(compare, sizes, shape):
    training = on_the_gpu(shape, sizes)
    check_head(training)
    steps = contenders(training)
    steps["pyshard, frozen, bfloat16"] = heads.frozen_in_bfloat16(training)
    compare(f"GPU, a 16-bit step: {training.sizes}", steps, over=PRODUCTS, device="cuda")


@pytest.mark.parametrize("who", [who for who in heads.WAYS if who != PRODUCTS])
def test_a_large_step(compare, sizes, who):
    training = on_the_gpu(LARGE, sizes)
    steps = {name: heads.WAYS[name](training) for name in (who, PRODUCTS)}
    compare(f"GPU, a 16-bit step: {training.sizes}, {who}", steps, over=PRODUCTS, device="cuda")


@pytest.mark.parametrize("who", heads.WAYS)
def test_memory(report, sizes, who):
    training = on_the_gpu(heads.SHAPES[0], sizes)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step = heads.WAYS[who](training)
    for _ in range(2):
        step()
    peak = torch.cuda.max_memory_allocated() - before
    report("head step: peak GPU memory (GB)", who, training.sizes.classes, peak / 1e9)


def test_topk(compare, sizes):
    training = on_the_gpu(replace(heads.SEARCH, share=4), sizes)
    compare(
        f"GPU, topk: {training.sizes}",
        heads.topk_and_product(training),
        over="product",
        device="cuda",
    )


@pytest.mark.parametrize("shape", heads.SHAPES, ids=str)
def test_host_and_gpu_time(report, sizes, shape):
    training = on_the_gpu(shape, sizes)
    step = heads.frozen(training)
    step()
    split = time_host_and_gpu(step, find_device("cuda"), rounds=9)
    assert split is not None, "the step waits for the GPU"
    for who, seconds in asdict(split).items():
        report(
            f"GPU, a frozen step's ms: {training.sizes}", who, training.sizes.classes, seconds * 1e3
        )


def test_update(compare, sizes):
    training = on_the_gpu(heads.SHAPES[0], sizes)
    head, batch = training.new_head(), training.new_batch()
    optimizer = optim.SGD([head.weight], **SGD)
    head(batch.embeddings, batch.labels).backward()
    spare = torch.empty_like(head.weight)

    def copy():
        for _ in ("centres", "momentum"):
            spare.copy_(head.weight.detach())

    updates = {"pyshard": optimizer.step, "copy": copy}
    compare("GPU, an update of every row", updates, over="copy", device="cuda")

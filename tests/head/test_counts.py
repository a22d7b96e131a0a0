"""The work of a 16-bit step on a GPU, outside its products and its update.

The stand-in sees each load and store of our kernels, and counts each operand of torch's once.
"""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from pyshard import PartialFC, optim
from pyshard.head import tiles
from tests import standin
from tests.ranks import run_ranks
from tests.training.reference import batch

pytestmark = [pytest.mark.standin, pytest.mark.unsanitized]


@dataclass
class Counts:
    sampled: int
    launches: int
    bytes: int
    waits: int
    products: list[bool]  # Whether each is aligned.


def count_step(
    classes, size, width=512, rate=0.5, dtype=torch.float16, scaled=False, details=False, **options
):
    """Forward, backward, clipping, and the optimizer's check."""
    device = f"cuda:{dist.get_rank()}" if dist.is_initialized() else "cuda"
    head = PartialFC(width, classes, sample_rate=rate, device=device, **options)
    optimizer = optim.SGD([head.weight], 0.01, unsampled="frozen")
    scaler = torch.amp.GradScaler("cuda", 2, enabled=scaled)
    x, labels = batch(size, width, classes, device=device)
    if dist.is_initialized():
        head(x, labels)  # The first step's ranks must learn each other's batch sizes.
    with standin.launches() as launches:
        with torch.autocast("cuda", dtype):
            loss = head(x, labels, details=True).loss if details else head(x, labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        optim.clip_grad_norm_([head.weight], 5)
        scaler.step(optimizer)
    assert [each.name for each in launches].count("pyshard::Update") == 1
    rest = [each for each in launches if each.name not in ("aten::mm", "pyshard::Update")]
    return Counts(
        sampled=len(head.weight.grad.rows.values),
        launches=len(rest),
        bytes=sum(each.bytes for each in rest),
        waits=sum(each.waits for each in launches),
        products=[each.is_aligned for each in launches if each.name == "aten::mm"],
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_logit_is_read_once_and_written_once(dtype):
    """From two batch sizes at two class counts, the part that grows with both."""
    bytes_of = {
        (classes, size): count_step(classes, size, width=8, rate=1, dtype=dtype).bytes
        for classes in (2048, 32_768)
        for size in (8, 40)
    }
    growth = [bytes_of[classes, 40] - bytes_of[classes, 8] for classes in (2048, 32_768)]
    per_logit = (growth[1] - growth[0]) / (32 * (32_768 - 2048))
    print(f"{per_logit:.2f} bytes for each logit")
    assert 4 <= per_logit <= 4.5


@pytest.mark.parametrize("scaled", [False, True])
def test_a_sampled_class_moves_under_14_kb_even_with_a_loss_scale_and_clipping(scaled):
    small, large = (count_step(classes, 2, rate=0.1, scaled=scaled) for classes in (3200, 16_000))
    per_class = (large.bytes - small.bytes) / (large.sampled - small.sampled)
    print(f"{per_class:.0f} bytes for each sampled class")
    assert 11_000 <= per_class <= 14_000


@pytest.mark.parametrize("logit_budget", [1 << 30, 0])
def test_launches_for_one_tile_and_for_each_further_one(monkeypatch, logit_budget):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", 64)
    one, four = (count_step(n, 4, width=16, logit_budget=logit_budget) for n in (80, 450))
    assert (-(-one.sampled // 64), -(-four.sampled // 64)) == (1, 4)
    print(f"{one.launches} launches, and {(four.launches - one.launches) / 3} for a further tile")
    assert one.launches <= 70
    assert four.launches - one.launches <= 3 * 10
    assert one.waits == four.waits == 2


def test_details_and_smoothing_take_no_further_product_or_wait():
    plain, more = count_step(80, 4), count_step(80, 4, details=True, label_smoothing=0.1)
    assert (more.products, more.waits) == (plain.products, plain.waits)


def test_two_ranks_wait_no_more_than_one_does():
    for counts in run_ranks(2, count_step, 80, 4):
        print(f"{counts.launches} launches on two ranks")
        assert counts.waits == 2


@pytest.mark.parametrize("rate", [0.3, 1])
def test_every_product_is_aligned_whatever_the_sample_and_the_batch(rate):
    steps = [count_step(201 + 3 * n, 3 + n, width=16, rate=rate) for n in range(8)]
    assert len({counts.sampled % 8 for counts in steps}) > 3
    assert [counts.products for counts in steps] == [[True] * 3] * 8


def test_every_kernel_goes_to_the_current_stream_of_the_heads_device():
    with torch.cuda.device(1):
        switch = torch.cuda.stream(stream := torch.cuda.Stream())
        switch.__enter__()
    try:
        with standin.launches() as launches:
            head = PartialFC(8, 50, sample_rate=0.5, device="cuda:1")
            head(*batch(4, 8, 50, device="cuda:1")).backward()
            optim.SGD([head.weight], 0.1).step()
    finally:
        switch.__exit__(None, None, None)
    ours = [each for each in launches if each.name.startswith("pyshard::")]
    assert len({each.name for each in ours}) == 15
    assert {each.stream for each in ours} == {stream.cuda_stream}
    assert torch.cuda.current_device() == 0

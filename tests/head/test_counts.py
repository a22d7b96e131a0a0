"""The work of a 16-bit step on a GPU, in the steady state.

The stand-in sees each load and store of our kernels, and counts each operand of torch's once.
"""

from dataclasses import dataclass

import pytest
import torch

from pyshard import AdaFace, ArcFace, CurricularFace, MVSoftmax, PartialFC, optim
from pyshard.head import sampling, tiles
from tests import standin
from tests.training.reference import batch, sampled_classes

pytestmark = [pytest.mark.standin, pytest.mark.unsanitized]


@dataclass
class Counts:
    sampled: int
    launches: int
    bytes: int  # Outside the products.
    products: list[bool]  # Whether each is aligned.


def count_step(
    classes, size, width=512, rate=0.5, dtype=torch.float16, scaled=False, details=False, **options
):
    """Forward, backward, clipping, and a frozen update with momentum."""
    head = PartialFC(width, classes, sample_rate=rate, device="cuda", **options)
    optimizer = optim.SGD([head.weight], 1e-6, momentum=0.9, unsampled="frozen")
    scaler = torch.amp.GradScaler("cuda", 2, enabled=scaled)
    x, labels = batch(size, width, classes, device="cuda")

    def step():
        optimizer.zero_grad()
        x.grad = None
        with torch.autocast("cuda", dtype):
            loss = head(x, labels, details=True).loss if details else head(x, labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        optim.clip_grad_norm_([head.weight], 5)
        scaler.step(optimizer)
        scaler.update()

    step()
    with standin.launches() as launches:
        step()
    assert [each.name for each in launches].count("pyshard::Update") == 1
    assert not any(each.waits for each in launches)
    return Counts(
        sampled=classes if rate == 1 else len(sampled_classes(head)),
        launches=len(launches),
        bytes=sum(each.bytes for each in launches if each.name != "aten::mm"),
        products=[each.is_aligned for each in launches if each.name == "aten::mm"],
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_logit_is_read_once_and_written_once(dtype):
    """From two batch sizes at two class counts, the part that grows with both."""
    bytes_of = {
        (classes, size): count_step(classes, size, width=8, rate=1, dtype=dtype).bytes
        for classes in (256, 2304)
        for size in (8, 40)
    }
    growth = [bytes_of[classes, 40] - bytes_of[classes, 8] for classes in (256, 2304)]
    per_logit = (growth[1] - growth[0]) / (32 * 2048)
    print(f"{per_logit:.2f} bytes for each logit")
    assert 4 <= per_logit <= 4.5


@pytest.mark.parametrize("scaled", [False, True])
def test_a_sampled_class_moves_14_kb_with_its_update_a_loss_scale_and_clipping(monkeypatch, scaled):
    # The padding grows with the root of the sample. At these sizes it would be a fifth of it.
    monkeypatch.setattr(sampling, "capacity", lambda classes, rate, size: int(classes * rate) + 80)
    small, large = (count_step(classes, 2, rate=0.1, scaled=scaled) for classes in (3200, 9600))
    per_class = (large.bytes - small.bytes) / (large.sampled - small.sampled)
    print(f"{per_class / 1024:.2f} KiB for each sampled class")
    assert 13.5 <= per_class / 1024 < 14.5


@pytest.mark.parametrize("margin", [ArcFace, AdaFace])
@pytest.mark.parametrize(("logit_budget", "again"), [(1 << 30, 0), (0, 2)])
def test_launches_for_one_tile_and_for_each_further_one(monkeypatch, margin, logit_budget, again):
    """Every launch counts: the products, the update, and torch's own."""
    monkeypatch.setattr(tiles, "_MAX_CLASSES", 64)
    one, four = (
        count_step(n, 4, width=16, logit_budget=logit_budget, margin=margin()) for n in (60, 250)
    )
    print(f"{one.launches} launches, and {(four.launches - one.launches) / 3} for a further tile")
    assert one.launches <= 25 + again
    assert four.launches - one.launches == 3 * (7 + again)


def test_sub_centres_add_no_launch_and_hard_negatives_one():
    plain = count_step(60, 4, width=16).launches
    assert count_step(60, 4, width=16, sub_centres=3).launches == plain
    for margin in (CurricularFace(), MVSoftmax()):
        assert count_step(60, 4, width=16, margin=margin).launches == plain + 1


def test_details_and_smoothing_take_no_further_product():
    plain, more = count_step(80, 4), count_step(80, 4, details=True, label_smoothing=0.1)
    assert more.products == plain.products


def test_topk_reads_each_cosine_once_in_three_launches_for_a_tile(monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_CLASSES", 1024)
    head, (x, _) = PartialFC(8, 8 * 1024, device="cuda"), batch(4, 8, 1, device="cuda")
    with standin.launches() as launches, torch.autocast("cuda", torch.float16):
        head.topk(x, 3)
    names = [each.name for each in launches]
    first = names.index("pyshard::GatherCentres")
    assert names[first:][:24] == ["pyshard::GatherCentres", "aten::mm", "pyshard::UpdateTopK"] * 8
    selecting = sum(each.bytes for each in launches if each.name == "pyshard::UpdateTopK")
    assert 2 <= selecting / (4 * 8 * 1024) <= 2.2
    assert not any(each.waits for each in launches)


@pytest.mark.parametrize("rate", [0.3, 1])
def test_every_product_is_aligned_whatever_the_sample_and_the_batch(rate):
    steps = [count_step(61 + 3 * n, 3 + n, width=16, rate=rate) for n in range(8)]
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

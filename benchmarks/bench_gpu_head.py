"""The steps of bench_head.py on a GPU, and the update kernel beside a copy of the same bytes."""

import pytest
import torch

from benchmarks import heads
from pyshard import PartialFC, optim

pytestmark = pytest.mark.gpu
REPEATS = 10


def repeated(step):
    def work():
        for _ in range(REPEATS):
            step()
        torch.cuda.synchronize()

    return work


@pytest.mark.parametrize("who", heads.WAYS)
@pytest.mark.parametrize("number", range(5))
def test_step(measure, report, sizes, number, who):
    cases = heads.cases(sizes.classes, sizes.width, "cuda")
    case = [*cases, cases[0]._replace(classes=4 * sizes.classes)][number]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    measure(f"{REPEATS} head steps on the GPU: {case}", who, repeated(heads.WAYS[who](case)))
    if number == 0:
        report(
            "head step: peak GPU memory (GB)",
            who,
            case.classes,
            (torch.cuda.max_memory_allocated() - before) / 1e9,
        )


@pytest.mark.parametrize("who", ["pyshard", "copy"])
def test_update(measure, sizes, who):
    head = PartialFC(sizes.width, sizes.classes, sample_rate=0.1, device="cuda")
    optimizer, spare = optim.SGD([head.weight], **heads.SGD), torch.empty_like(head.weight)
    head(*heads.Case(sizes.classes, 0.1, 8, sizes.width, "cuda").inputs()).backward()

    def copy():
        for _ in ("centres", "momentum"):
            spare.copy_(head.weight.detach())

    measure(
        f"{REPEATS} updates of every row on the GPU",
        who,
        repeated(copy if who == "copy" else optimizer.step),
    )

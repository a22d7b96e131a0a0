from types import SimpleNamespace

import pytest

from pyshard.bench import timing
from pyshard.bench.head import Training
from pyshard.bench.sizes import HeadSizes


class QueueingDevice:
    """Its clock moves only when someone waits for the work that is queued."""

    is_gpu = True

    def __init__(self):
        self.now = 0
        self.queue = []
        self.batches = []

    def synchronize(self):
        self.now += sum(self.queue)
        if self.queue:
            self.batches.append(self.queue)
        self.queue = []


def test_calls_are_queued_waited_for_and_interleaved(monkeypatch):
    device = QueueingDevice()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: device.now))
    contenders = {"quick": lambda: device.queue.append(1), "slow": lambda: device.queue.append(3)}
    timings = timing.time_interleaved(contenders, device, rounds=6)
    assert timings["quick"].rounds == [1] * 6
    assert timings["slow"].rounds == [3] * 6

    timed = device.batches[-12:]
    assert {len(batch) for batch in timed} == {10}
    orders = {(first[0], second[0]) for first, second in zip(timed[::2], timed[1::2], strict=True)}
    assert orders == {(1, 3), (3, 1)}


def test_the_bare_products_are_as_large_as_the_heads_own():
    sizes = HeadSizes(classes=6400, width=128, batch=1024, sample_rate=0.3)
    training = Training.usual(sizes, "cpu")
    head, batch = training.new_head(), training.new_batch()
    head(batch.embeddings, batch.labels).backward()
    assert int(head.weight.grad.any(1).sum()) == pytest.approx(sizes.sampled, rel=0.05)

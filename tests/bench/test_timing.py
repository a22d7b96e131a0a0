from types import SimpleNamespace

import pytest
import torch

from pyshard.bench import timing
from pyshard.bench.head import Training
from pyshard.bench.report import HeadSizes
from pyshard.training import private_api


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


@pytest.mark.standin
@pytest.mark.parametrize(
    ("host", "expected"), [(0.001, (0.001, 0.005)), (0.1, (0.1, 0.005)), (9, None)]
)
def test_the_gpu_is_kept_busy_until_the_host_has_queued_a_call(monkeypatch, host, expected):
    clocks = SimpleNamespace(host=0, gpu=0)

    def queue(seconds):
        clocks.gpu = max(clocks.gpu, clocks.host) + seconds

    def work():
        clocks.host += host
        queue(0.005)

    def synchronize():
        clocks.host = max(clocks.host, clocks.gpu)

    def record(event):
        event._time = max(clocks.gpu, clocks.host)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clocks.host))
    monkeypatch.setattr(private_api, "keep_gpu_busy", lambda cycles: queue(cycles / 2e9))
    monkeypatch.setattr(torch.cuda.Event, "record", record)
    monkeypatch.setattr(torch.cuda.Event, "query", lambda event: event._time <= clocks.host)
    device = SimpleNamespace(name="cuda", synchronize=synchronize)
    split = timing.time_host_and_gpu(work, device, rounds=3)
    assert (split and (split.host, split.device)) == pytest.approx(expected)


@pytest.mark.hardware
def test_a_real_gpu_can_be_kept_busy():
    private_api.keep_gpu_busy(10**9)
    assert not torch.cuda.current_stream().query()


def test_the_bare_products_are_as_large_as_the_heads_own():
    sizes = HeadSizes(classes=6400, width=128, batch=1024, sample_rate=0.3)
    training = Training.usual(sizes, "cpu")
    head, batch = training.new_head(), training.new_batch()
    head(batch.embeddings, batch.labels).backward()
    assert int(head.weight.grad.any(1).sum()) == pytest.approx(sizes.sampled, rel=0.05)

"""A wrong result ends the run, whoever computed it."""

import numpy as np
import pytest
import torch

from pyshard import PartialFC, reshard
from pyshard.bench import resharding
from pyshard.bench.devices import NumpyHost, TorchDevice
from pyshard.bench.head import Training, check_head
from pyshard.bench.report import HeadSizes, ReshardSizes
from pyshard.bench.resharding import LAYOUTS, Resharding, ShardBuffers
from pyshard.errors import WrongResultError

SIZES = ReshardSizes(classes=251, width=7, old_ranks=4, new_ranks=3)


@pytest.mark.parametrize("device", [NumpyHost(), TorchDevice("cpu")], ids=["numpy", "torch"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_wrong_value_is_found_in_every_layout(monkeypatch, device, layout):
    def spoil_the_last_value(*args, **options):
        reshard(*args, **options)[-1][-1, -1] *= 1.01

    monkeypatch.setattr(resharding, "_CHUNK", 100)
    job = Resharding(ShardBuffers(SIZES, device), LAYOUTS[layout])
    assert "pyshard" in job.checked_contenders()
    monkeypatch.setattr(resharding, "reshard", spoil_the_last_value)
    with pytest.raises(WrongResultError, match="pyshard gave wrong values for class 250"):
        job.checked_contenders()


def test_shards_in_the_wrong_order_end_the_command_with_no_times(bench, monkeypatch):
    monkeypatch.setattr(
        resharding,
        "reshard",
        lambda shards, *args, **options: reshard(shards[::-1], *args, **options),
    )
    status, out, errors = bench()
    assert (status, out) == (1, "")
    assert errors.startswith("error: pyshard gave wrong values for class 0")


@pytest.mark.parametrize(
    ("library", "function", "message"),
    [(torch, "cat", "torch.cat gave wrong"), (np, "copyto", "bare copy differs")],
)
def test_doing_nothing_does_not_pass_on_an_earlier_result(monkeypatch, library, function, message):
    job = Resharding(ShardBuffers(SIZES, TorchDevice("cpu")), LAYOUTS["rows"])
    monkeypatch.setattr(library, function, lambda *_, **__: None)
    with pytest.raises(WrongResultError, match=message):
        job.checked_contenders()


def test_a_copy_on_several_threads_copies_everything(monkeypatch):
    monkeypatch.setattr(resharding, "_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(resharding._C, "thread_limit", lambda: 3)
    workspace = ShardBuffers(SIZES, NumpyHost())
    Resharding(workspace, LAYOUTS["rows"]).checked_contenders()
    np.testing.assert_array_equal(workspace.target, workspace.source)


def spoil_the_head(monkeypatch, part, factor):
    forward = PartialFC.forward

    def spoiled(head, embeddings, labels):
        loss = forward(head, embeddings, labels)
        if part == "loss":
            return loss + (factor - 1) * loss.detach()
        tensor = embeddings if part == "embeddings" else head.weight
        tensor.register_hook(lambda gradient: torch.where(gradient == 0, 0, gradient * factor))
        return loss

    monkeypatch.setattr(PartialFC, "forward", spoiled)


@pytest.mark.parametrize("part", ["loss", "embeddings", "centres"])
@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.01), (torch.float32, torch.nan), (torch.float16, 1.1)]
)
def test_a_wrong_loss_or_gradient_is_found(monkeypatch, part, dtype, factor):
    sizes = HeadSizes(classes=507, width=32, batch=16, sample_rate=0.3)
    training = Training(sizes, "cpu", dtype)
    check_head(training)
    spoil_the_head(monkeypatch, part, factor)
    with pytest.raises(WrongResultError, match=f"{part} differs from the plain formula"):
        check_head(training)


def test_a_wrong_head_ends_the_command_with_no_times(bench, monkeypatch):
    spoil_the_head(monkeypatch, "centres", 2)
    status, out, errors = bench()
    assert (status, out) == (1, "")
    assert errors.startswith("error: The head's gradient of the centres differs")

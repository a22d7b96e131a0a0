"""Where our kernels cannot run, the references train the same head, after one warning."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from pyshard import _C, AdaFace, PartialFC, PyshardWarning, devices, optim
from pyshard.cli import main
from tests import standin
from tests.ranks import run_ranks
from tests.training.reference import batch, sampled_classes


@pytest.fixture(autouse=True)
def unprobed():
    devices.obstacle.cache_clear()
    yield
    devices.obstacle.cache_clear()
    devices._reported.clear()


def train(device, classes=300):
    """What must be exactly the same on every path, what must be close, and our warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        head = PartialFC(24, classes, margin=AdaFace(), sample_rate=0.3, device=device)
        optimizer = optim.SGD([head.weight], 1e-4, momentum=0.9, weight_decay=0.1)
        exact, close = [head.weight.detach().to("cpu", copy=True)], []
        for step in range(3):
            x, labels = batch(7, 24, classes, step, device=device)
            (loss := head(x, labels)).backward()
            optim.clip_grad_norm_([head.weight], 50)
            optimizer.step()
            exact.append(sampled_classes(head).cpu())
            close += [loss.detach().cpu(), x.grad.cpu()]
            optimizer.zero_grad()
    close.append(head.weight.detach().cpu())
    return exact, close, [str(each.message) for each in caught if each.category is PyshardWarning]


def assert_same_run(actual, expected):
    assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-5)
    assert expected[2] == []


def info(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["info"])
    return capsys.readouterr().out


@pytest.mark.gpu
def test_a_build_without_cuda(monkeypatch, capsys):
    def refuse():
        raise RuntimeError("pyshard was built without CUDA")

    expected = train("cpu")
    monkeypatch.setattr(_C, "cuda_version", lambda: 0)
    monkeypatch.setattr(_C, "uses_nvrtc", lambda: False)
    monkeypatch.setattr(_C, "why_no_cuda", lambda: "no nvcc was found")
    monkeypatch.setattr(_C, "cuda_devices", refuse)
    monkeypatch.delattr(_C, "run_op")
    assert_same_run(result := train("cuda"), expected)
    (warning,) = result[2]
    assert "because no nvcc was found. For the fast path" in warning
    assert train("cuda")[2] == []
    assert "): plain operators\n  The reason: pyshard was built without CUDA" in info(capsys)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("status", "cause"),
    [(35, "driver version is insufficient"), (209, "no kernel image"), (222, "PTX")],
)
def test_a_driver_or_card_that_the_build_does_not_fit(monkeypatch, capsys, status, cause):
    probes, probe = [], _C.probe
    monkeypatch.setattr(_C, "probe", lambda index: probes.append(index) or probe(index))
    with standin.unfit_driver(status):
        assert_same_run(result := train("cuda"), train("cpu"))
        assert probes == [0]
        shown = info(capsys)
    (warning,) = result[2]
    for text in (warning, shown):
        assert cause in text
        assert "CUDA_HOME" in text
    assert "cuda:1 (stand-in): plain operators" in shown


@pytest.mark.gpu
def test_a_card_that_fits_gets_the_kernels_and_no_warning(capsys):
    assert_same_run(train("cpu"), train("cuda"))
    assert f"cuda:0 ({torch.cuda.get_device_name(0)}): native kernels" in info(capsys)


def train_on_another_kind_of_device():
    standin.add_other_device()
    return train("other")


@pytest.mark.standin
def test_another_kind_of_device():
    (result,) = run_ranks(1, train_on_another_kind_of_device)
    assert_same_run(result, train("cpu"))
    (warning,) = result[2]
    assert "no kernels for other devices" in warning


def train_plainly(classes):
    devices.has_kernels = lambda kind, index: False
    return train("cpu", classes)


@pytest.mark.parametrize("classes", [2, 300])
def test_the_references_on_three_ranks_of_which_one_may_have_no_class(classes):
    for plainly, natively in zip(
        run_ranks(3, train_plainly, classes), run_ranks(3, train, "cpu", classes), strict=True
    ):
        assert_same_run(plainly, natively)

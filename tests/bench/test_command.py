import json
import os
import pty
import re
import statistics
import subprocess
import sys

import pytest
import torch

from pyshard.bench import run
from pyshard.bench.report import HeadSizes
from pyshard.bench.resharding import LAYOUTS
from pyshard.errors import ArgumentError

HEADS = ["pyshard", "pyshard, frozen", "textbook", "three bare products"]
# A module that is None cannot be imported, as if it were not installed.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from pyshard.cli import main; main()"


def without_torch(*options):
    command = [sys.executable, "-c", WITHOUT_TORCH, "bench", "--classes=99", "--rounds=1", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_table_has_every_layout_and_contender(bench):
    status, out, errors = bench()
    assert (status, errors) == (0, "")
    assert "251 float32 centres of size 24, from 8 ranks to 6" in out
    for name in (*LAYOUTS, *HEADS, "numpy.concatenate", "bare copy", torch.__version__):
        assert name in out


def test_json_has_the_machine_the_sizes_and_every_round(bench):
    report = json.loads(bench("--json --rounds 3 --old-ranks 3 --sample-rate 0.5")[1])
    assert report["machine"]["versions"]["torch"] == torch.__version__
    sizes = {"classes": 251, "width": 24}
    assert report["reshard"]["sizes"] == sizes | {"old_ranks": 3, "new_ranks": 6}
    assert report["head"]["sizes"] == sizes | {"batch": 8, "sample_rate": 0.5}
    assert list(report["head"]["results"]) == HEADS

    cast = report["reshard"]["layouts"]["rows to bfloat16"]
    assert cast["bytes"] == 251 * 24 * (4 + 2)
    assert list(cast["results"]) == ["pyshard", "numpy.concatenate", "torch.cat", "bare copy"]
    for result in cast["results"].values():
        assert len(result["rounds"]) == 3
        assert result["seconds"] == statistics.median(result["rounds"])
        assert result["ratio"] == result["seconds"] / cast["results"]["bare copy"]["seconds"]


@pytest.mark.gpu
def test_on_a_gpu_the_products_are_16_bit(bench):
    status, out, errors = bench("--device cuda --rounds 1 --json")
    assert status == 0, errors
    report = json.loads(out)
    assert report["machine"]["gpu"] == torch.cuda.get_device_name(0)
    assert list(report["reshard"]["layouts"]) == list(LAYOUTS)
    for layout in report["reshard"]["layouts"].values():
        assert list(layout["results"]) == ["pyshard", "torch.cat", "bare copy"]
    assert report["head"]["dtype"] == "float16"
    assert list(report["head"]["results"]) == HEADS
    for who in HEADS[:2]:
        assert min(report["head"]["splits"][who][side] for side in ("host", "device")) > 0


@pytest.mark.gpu
def test_on_a_gpu_the_table_has_the_hosts_time_beside_the_gpus(bench):
    out = bench("--device cuda --rounds 1 --classes 20")[1]
    assert re.search(r"Over the products +Host +GPU\s+pyshard .*x +[\d.,]+ ms +[\d.,]+ ms", out)


def test_without_torch_it_reshards_and_says_what_is_missing():
    result = without_torch("--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["head"] is None
    assert "Install torch" in report["notes"][0]
    rows = report["reshard"]["layouts"]["rows"]
    assert list(rows["results"]) == ["pyshard", "numpy.concatenate", "bare copy"]


def test_without_torch_a_gpu_is_refused():
    result = without_torch("--device=cuda")
    assert result.returncode == 1
    assert "pip install torch" in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        "--classes 3 --old-ranks 5 --new-ranks 7",
        "--classes 1 --batch 1",
        "--old-ranks 1 --new-ranks 1",
        "--sample-rate 0",
        "--sample-rate 1",
        "--classes 20 --batch 300 --width 8",
    ],
)
def test_awkward_sizes_work(bench, options):
    status, out, errors = bench(options)
    assert (status, errors) == (0, "")
    assert "textbook" in out


@pytest.mark.parametrize(("options", "has_note"), [("--no-head", False), ("--width 1", True)])
def test_the_head_can_be_left_out(bench, options, has_note):
    status, out, _ = bench(options)
    assert status == 0
    assert "bare copy" in out
    assert "textbook" not in out
    assert ("Pass --width 8 or more" in out) == has_note


@pytest.mark.parametrize(
    ("options", "gpus", "status", "message"),
    [
        ("--device tpu", 0, 1, "Pass --device cpu, cuda or cuda:N"),
        ("--device cuda:-1", 1, 1, "Pass --device cpu, cuda or cuda:N"),
        ("--device cuda", 0, 1, "finds no GPU"),
        ("--device cuda:2", 2, 1, "the last GPU that torch finds is cuda:1"),
        ("--classes 0", 0, 2, "--classes"),
        ("--width 0", 0, 2, "--width"),
        ("--new-ranks 0", 0, 2, "--new-ranks"),
        ("--rounds 0", 0, 2, "--rounds"),
        ("--sample-rate 2", 0, 2, "--sample-rate"),
        ("--classes 1000000000000", 0, 1, "lower --classes"),
    ],
)
def test_wrong_use_gets_a_message(bench, monkeypatch, options, gpus, status, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    found, out, errors = bench(options)
    assert (found, out) == (status, "")
    assert message in errors
    assert "Traceback" not in errors


def test_a_sample_rate_of_nan_is_refused():
    """Older releases of typer let it through their range check."""
    with pytest.raises(ArgumentError, match="from 0 to 1"):
        HeadSizes(classes=9, width=8, batch=2, sample_rate=float("nan"))


def test_running_out_of_gpu_memory_is_not_reported_as_a_bug(bench, monkeypatch):
    def allocate(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(run, "ShardBuffers", allocate)
    status, _, errors = bench()
    assert status == 1
    assert "ran out of memory. Lower --classes" in errors


def test_a_terminal_gets_progress_and_the_output_stays_json():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", WITHOUT_TORCH, "bench", "--classes=9", "--rounds=1", "--json"]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    assert json.loads(result.stdout)["rounds"] == 1
    assert b"Resharding rows" in os.read(ours, 1 << 16)

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal

import pyshard
from tests.checkpoint.cases import tensors


def test_reshard_inspect_and_verify(run, tmp_path):
    status, out, errors = run("reshard {torch_v2_sgd}/ new --world-size 6 --events events.jsonl")
    assert (status, out[:10]) == (0, "Wrote new:")
    assert "103 classes on 4 ranks" in out
    assert errors.startswith("warning: ")
    assert (
        json.loads((tmp_path / "events.jsonl").read_text().splitlines()[-1])["outcome"] == "success"
    )
    out = run("inspect new")[1]
    assert "103 classes of size 8, in shards of 1 x 18, 5 x 17" in out
    assert "--num-classes" in out
    summary = json.loads(run("inspect new --json --num-classes 103")[1])
    assert (summary["format"], summary["world_size"], summary["num_classes"]) == (
        "arcface-torch",
        6,
        103,
    )
    assert run("verify new {torch_v2_sgd} --quiet") == (0, "", "")
    status, _, errors = run("verify new {unicom}")
    assert (status, errors) == (1, "error: The weight differs, first in class 0.\n")


def test_convert_and_merge_take_the_readers_options(run, cases):
    assert run("convert {mxnet_partial_fc} new --to dcp --num-classes 101 --momentum-scale -2 -q")[
        :2
    ] == (0, "")
    assert_equal(tensors("new")["momentum"], cases["mxnet_partial_fc"].expected["momentum"] * -2)
    assert run("merge {tface_two_heads} extra.npz --head extra --dtype float64")[0] == 0
    assert np.load("extra.npz")["weight"].shape == (51, 8)
    assert run("reshard {tface_two_heads} both --world-size 2")[0] == 0
    assert list(json.loads(run("inspect both --json")[1])["heads"]) == ["faces", "extra"]
    assert run("verify both {tface_two_heads}")[0] == 0


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("inspect nowhere", 1, "No such file"),
        ("inspect {mxnet_partial_fc}", 1, "--num-classes"),
        ("reshard {unicom} new --world-size 2", 1, "only read"),
        ("reshard {torch_v2_sgd} new", 2, "--world-size"),
        ("reshard {torch_v2_sgd} new --world-size 0", 2, "--world-size"),
        ("convert {unicom} new", 2, "--to"),
        ("convert {unicom} new --template {tface_two_heads}", 1, "--template-head"),
        (
            "convert {unicom} new --template {tface_two_heads} --template-head extra",
            0,
            "template's",
        ),
        ("remap {unicom} new --append 1 --label-map new/manifest.json", 1, "Name a .txt file"),
        ("merge {torch_v2_sgd} out.h5", 1, ".safetensors"),
        ("remap {torch_v2_sgd} new --keep a --drop b", 2, "one of"),
        ("remap {torch_v2_sgd} new --keep missing.txt", 1, "missing.txt"),
        ("reshard {torch_v2_sgd} new --world-size 4 --events no/folder", 0, "Cannot write events"),
    ],
)
def test_exit_status_and_message(run, line, status, message):
    result = run(line)
    assert result[0] == status
    assert message in result[2]
    assert "Traceback" not in result[2]


def test_only_a_bug_prints_a_traceback(run, monkeypatch):
    monkeypatch.setattr(pyshard, "verify", lambda *_, **__: 1 / 0)
    status, _, errors = run("verify {unicom}")
    assert status == 70
    assert "Traceback" in errors


def test_names_from_files_cannot_drive_the_terminal(run, tmp_path):
    torch.save(
        {"\x1b[2J[bold]x": torch.ones(4, 5)}, tmp_path / "HEAD_Epoch_1_Split_0_checkpoint.pth"
    )
    for line in ("inspect .", "inspect . --head other"):
        _, out, errors = run(line)
        assert r"\x1b[2J[bold]x" in out + errors


def test_info_and_help_load_no_framework(run):
    assert pyshard._C.backend() in run("info")[1]
    command = [sys.executable, "-X", "importtime", "-m", "pyshard", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "reshard" in result.stdout
    assert "numpy" not in result.stderr


def test_a_terminal_gets_progress_with_a_rate(cases, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "pyshard", "merge", cases["unicom"].path, tmp_path / "x.pt"]
    subprocess.run(
        command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    )
    assert b"Writing" in os.read(ours, 1 << 16)

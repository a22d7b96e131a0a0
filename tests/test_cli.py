import json
import os
import pty
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal

import pyshard
from pyshard.cli import main
from tests.checkpoint.cases import tensors


@pytest.fixture
def run(cases, capsys, tmp_path, monkeypatch):
    """Runs a command line in which `{name}` is a test checkpoint. Gives status, output, errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(line.format(**{name: case.path for name, case in cases.items()})))
        return exit.value.code, *capsys.readouterr()

    return run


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


NAMES = [f"person {i}" for i in range(102)] + ["Zoë, Jr."]
STYLES = {
    "plain": lambda names: "\n".join(names).encode(),
    "windows": lambda names: ("\r\n\r\n".join(f" {n}\t" for n in names) + "\r\n").encode(
        "utf-8-sig"
    ),
    "spreadsheet": lambda names: "".join(f'"{n}",\r,\r' for n in names).encode("utf-16"),
    "macos": lambda names: "\n".join(names).replace("ë", "e\u0308").encode(),
}


@pytest.mark.parametrize("style", STYLES)
def test_remap_by_names_however_they_were_typed(run, cases, tmp_path, style):
    (tmp_path / "old.txt").write_bytes(STYLES[style](NAMES))
    (tmp_path / "new.txt").write_text("Zoë, Jr.\nnewcomer\nperson 5\nperson 2\n")
    (tmp_path / "same.csv").write_text("person 9, person 2\n")
    np.save("centres.npy", np.ones((1, 8)))
    status, out, _ = run(
        "remap {torch_v2_sgd} new --old-names old.txt --new-names new.txt --join same.csv "
        "--new-centres centres.npy --label-map new/labels.txt"
    )
    assert status == 0
    assert "103 classes became 4: 2 kept, 99 dropped, 2 joined into 1, 1 added" in out
    weight = cases["torch_v2_sgd"].expected["weight"]
    assert_equal(tensors("new")["weight"][:3], [weight[102], np.ones(8), weight[5]])
    assert np.loadtxt("new/labels.txt")[[0, 2, 5, 9, 102]].tolist() == [-1, 3, 2, 3, 0]


def test_remap_by_index(run, cases, tmp_path):
    weight = cases["torch_v2_sgd"].expected["weight"]
    (tmp_path / "list").write_text("9\n3\n7\n1\n")
    run("remap {torch_v2_sgd} kept --keep list --label-map labels")
    run("remap {torch_v2_sgd} mapped --mapping labels --append 2")
    run("remap {torch_v2_sgd} dropped --drop list")
    assert_equal(tensors("kept")["weight"], weight[[9, 3, 7, 1]])
    assert_equal(tensors("mapped")["weight"][:-2], weight[[9, 3, 7, 1]])
    assert_equal(tensors("dropped")["weight"], np.delete(weight, [9, 3, 7, 1], 0))


@pytest.mark.parametrize(
    ("option", "data", "message"),
    [
        ("--new-names list --old-names", b"a\n\nb\n a \n", "line 4, repeats 'a' from line 1"),
        ("--new-names list --old-names", b"a\nb\n", "2 entries, but the checkpoint has 103"),
        ("--new-names list --old-names", b"a\nZo\xeb\n", "line 2, is not UTF-8"),
        ("--keep", b"1\n103\n", "line 2: '103' is not an integer from 0 to 102"),
        ("--drop", b"1\n01\n", "line 2, repeats '1'"),
    ],
)
def test_a_wrong_list_is_refused_by_line(run, tmp_path, option, data, message):
    (tmp_path / "list").write_bytes(data)
    status, _, errors = run(f"remap {{torch_v2_sgd}} new {option} list")
    assert status == 1
    assert message in errors
    assert not (tmp_path / "new").exists()

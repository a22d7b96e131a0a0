"""`pyshard embed`."""

import os
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from PIL import Image

from pyshard import cli
from pyshard.data import RecordDataset
from pyshard.models import export
from pyshard.training.communicator import TorchCommunicator
from tests.data_sets.ijb import TEMPLATE
from tests.data_sets.nets import SIZE, embedded, save_network
from tests.data_sets.people import jpeg, write_people
from tests.ranks import LOOPBACK_ONLY, run_ranks

EMBED = "embed --config net.json --batch-size 4 net.pt"


@pytest.fixture
def expected(run, tmp_path):
    """The embeddings of `people`, which is packed as `set`."""
    write_people(tmp_path / "people", 11, 3)
    run("pack people set")
    records = RecordDataset("set")
    return embedded(save_network(tmp_path), [records[n][0] for n in range(len(records))])


def command_on_a_rank(folder, line):
    """Run a command in the process group of `run_ranks`, and return its status."""
    os.chdir(folder)
    ranks = nullcontext(TorchCommunicator.from_group())
    with (
        mock.patch(f"pyshard.cli.{line.split()[0]}.connected_ranks", return_value=ranks),
        mock.patch("pyshard.models.evaluation.embedding._TURN", 8),
        pytest.raises(SystemExit) as exit,
    ):
        cli.main(shlex.split(line))
    return exit.value.code


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("images", ["set", "people"])
def test_each_image_has_a_row_a_label_and_a_name(run, expected, images, device):
    status, output, _ = run(f"{EMBED} {images} out.npy --device {device}")
    assert (status, "33 embeddings of size 32" in output) == (0, True)
    assert_allclose(np.load("out.npy"), expected, atol=1e-5)
    assert_equal(np.load("out.labels.npy"), RecordDataset("set").labels)
    assert Path("out.names.txt").read_text() == Path("set/identities.txt").read_text()
    fourth = Path("out.images.txt").read_text().splitlines()[3]
    assert fourth == {"set": "3", "people": "s10/0.pgm"}[images]


def test_an_export_embeds_loose_photographs_upright_with_no_torch(expected, tmp_path):
    model = save_network(tmp_path)
    export(model, "net.onnx", torch.zeros(2, 3, SIZE, SIZE), opset=13)
    upright = Image.open("people/s1/0.pgm")
    (exif := Image.Exif())[0x0112] = 6
    Path("loose").mkdir()
    upright.rotate(90).save("loose/phone.png", exif=exif)
    code = "import sys; sys.modules['torch'] = None; from pyshard.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "embed", "net.onnx", "loose", "o.npy"], check=True)
    assert_allclose(np.load("o.npy"), expected[:1], atol=1e-5)
    assert np.load("o.labels.npy").tolist() == [-1]


def test_landmarks_align_as_they_do_in_pack(run, tmp_path):
    save_network(tmp_path)
    Path("people/a").mkdir(parents=True)
    for seed in range(3):
        Path(f"people/a/{seed}.jpg").write_bytes(jpeg(seed, (300, 280)))
    points = " ".join(map(str, (1.5 * TEMPLATE + 60).ravel()))
    Path("points.txt").write_text(f"a/0.jpg {points}\na/1.jpg{' nan' * 10}\na/2.jpg {points}\n")
    assert "1 without a face" in run(f"{EMBED} people a.npy --landmarks points.txt")[1]
    assert Path("a.images.txt").read_text() == "a/0.jpg\na/2.jpg\n"
    run("pack people set --landmarks points.txt")
    run(f"{EMBED} set b.npy")
    assert_allclose(np.load("a.npy"), np.load("b.npy"), atol=0.01)


def test_any_number_of_ranks_writes_the_same_file(run, expected, tmp_path):
    run(f"{EMBED} set one.npy")
    assert run_ranks(3, command_on_a_rank, tmp_path, f"{EMBED} set three.npy") == [0] * 3
    assert Path("three.npy").read_bytes() == Path("one.npy").read_bytes()

    Path("people/s2/1.pgm").write_text("broken")
    assert run_ranks(3, command_on_a_rank, tmp_path, f"{EMBED} people bad.npy") == [1] * 3
    assert not list(tmp_path.glob("*bad*"))


def test_torchrun_starts_it(expected):
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node 2"
    line = [sys.executable, *f"{torchrun} -m pyshard {EMBED} set out.npy".split()]
    environment = os.environ | LOOPBACK_ONLY | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(line, env=environment, capture_output=True, text=True)
    assert result.stdout.count("Wrote out.npy") == 1, result.stderr
    assert_allclose(np.load("out.npy"), expected, atol=1e-5)


def test_a_broken_image_is_named_and_can_be_skipped(run, expected, tmp_path):
    Path("people/s10/1.pgm").write_text("broken")
    assert "s10/1.pgm (index 4): The image is not a JPEG" in run(f"{EMBED} people out.npy")[2]
    assert not list(tmp_path.glob("*out*"))
    Path("skip.txt").write_text("4\n")
    assert "1 skipped" in run(f"{EMBED} people out.npy --skip skip.txt")[1]
    assert_allclose(np.load("out.npy"), np.delete(expected, 4, 0), atol=1e-5)


def test_progress_counts_the_images(run, expected, monkeypatch):
    calls = []
    bar = nullcontext(lambda *counts: calls.append(counts))
    monkeypatch.setattr("pyshard.cli.display.progress", lambda *_, **__: bar)
    monkeypatch.setattr("pyshard.models.evaluation.embedding._TURN", 16)
    run(f"{EMBED} set out.npy")
    assert calls == [(16, 33), (32, 33), (33, 33)]


def test_one_image_is_embedded(run, expected):
    assert run(f"{EMBED} people/s1/1.pgm out.npy")[0] == 0
    assert_allclose(np.load("out.npy"), expected[1:2], atol=1e-5)


def test_no_file_is_replaced_unasked(run, expected):
    assert "must end in .npy" in run(f"{EMBED} set out.csv")[2]
    Path("out.names.txt").write_text("mine")
    assert "out.names.txt exists" in run(f"{EMBED} set out.npy")[2]
    assert Path("out.names.txt").read_text() == "mine"
    assert run(f"{EMBED} set out.npy --overwrite")[0] == 0

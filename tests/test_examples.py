"""The example trainer and packer. test_docs.py runs the tutorial, which uses both."""

import argparse
import contextlib
import io
import os
import re
import signal
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

from pyshard import ArcFace, PartialFC, load_training_state, open_checkpoint
from pyshard.data import RecordDataset, read_pairs
from pyshard.models import ImageInput, create_module, dump_config, load_config
from pyshard.optim import SGD
from tests import standin
from tests.ranks import run_ranks

EXAMPLES = Path(__file__).parent.parent / "examples"
SMALL = {
    "backbone": {
        "name": "mobilefacenet",
        "params": {"embedding_size": 32, "width": 0.25, "depth": 0.1, "input_size": [32, 32]},
    },
    "input_size": [3, 32, 32],
}
REPORT = r"step (\d+): loss ([\d.]+), accuracy ([\d.]+)%, [\d,]+ images/s"


def write_people(folder, count):
    random = np.random.default_rng(0)
    for person in range(1, count + 1):
        (folder / f"s{person}").mkdir(parents=True)
        face = random.uniform(40, 215, (4, 4))
        for number in range(6):
            pixels = (face + random.normal(0, 8, face.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((24, 24)).save(folder / f"s{person}" / f"{number}.pgm")
    return folder


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return import_module(name)


def write_config(folder, name="faces.yaml", **changes):
    small = SMALL | {"batch_size": 8, "workers": 0, "log_every": 5}
    dump_config(load_config(EXAMPLES / name) | small | changes, folder / "config.yaml")


def train(folder, device="cpu", terminate_at=None):
    """What it prints."""
    module = example("train")
    if device == "cuda":
        torch.cuda.set_device(device := f"cuda:{dist.get_rank()}")
    if standin.IS_ACTIVE:  # It cannot run DDP.
        module.DistributedDataParallel = lambda backbone: backbone
    if terminate_at is not None and dist.get_rank() == 1:
        add, steps = module.Meter.add, iter(range(1, 1000))

        def add_and_terminate(*arguments):
            add(*arguments)
            if next(steps) == terminate_at:
                os.kill(os.getpid(), signal.SIGTERM)

        module.Meter.add = add_and_terminate
    config = module.Config(**load_config(folder / "config.yaml"))
    arguments = argparse.Namespace(data=folder / "people", output=folder / "run", init=None)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        module.train(config, arguments, torch.device(device))
    return output.getvalue()


def test_a_folder_is_learnt_across_a_pre_emption_and_a_change_of_ranks(tmp_path):
    write_people(tmp_path / "people", 4)
    write_config(tmp_path, steps=40, jitter=0.02)
    before, silent = run_ranks(2, train, tmp_path, "cpu", 7)
    assert ([step for step, *_ in re.findall(REPORT, before)], silent) == (["5", "7"], "")
    write_config(tmp_path, steps=40, jitter=0.02, weight_decay=1e-4)
    (after,) = run_ranks(1, train, tmp_path)
    assert "resumed at step 7 on 1 ranks" in after
    first, *_, last = re.findall(REPORT, before + after)
    assert float(first[2]) < 70 < float(last[2]) <= 100
    assert float(last[1]) < float(first[1])
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["step-000000040"]
    head = PartialFC(32, 4, margin=ArcFace(scale=16, margin=0.3))
    optimizer = SGD(head.parameters(), 0.1, momentum=0.9)
    state = {"head": head, "optimizer": optimizer, "input": ImageInput(SMALL["input_size"])}
    load_training_state(tmp_path / "run/step-000000040", state)
    assert optimizer.param_groups[0]["weight_decay"] == 1e-4


@pytest.mark.parametrize(("changes", "problem"), [({"warmup": 5}, "'warmup'"), ({}, "torchrun,")])
def test_an_unknown_setting_or_a_plain_start_is_refused(
    tmp_path, monkeypatch, capsys, changes, problem
):
    write_config(tmp_path, **changes)
    line = ["train.py", str(tmp_path / "config.yaml"), "--data", "people", "--output", "run"]
    monkeypatch.setattr(sys, "argv", line)
    with pytest.raises(SystemExit, match="2"):
        example("train").main()
    assert problem in capsys.readouterr().err


def test_a_photograph_of_16_bits_is_refused(tmp_path):
    people, faces = write_people(tmp_path, 2), example("faces")
    Image.new("I;16", (4, 4), 1000).save(people / "s1" / "0.png")
    dataset = faces.open_faces(people, faces.Augment(ImageInput([3, 8, 8]), 0))
    assert (dataset[0][0].shape, dataset[0][0].dtype) == ((3, 8, 8), np.float32)
    with pytest.raises(ValueError, match=r"0\.png has more than 8 bits"):
        dataset[1]


def linear(embedding_size):
    """The stand-in for a GPU has no convolutions."""
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, embedding_size))


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "gloo"), pytest.param("cuda", "nccl", marks=[pytest.mark.gpu, pytest.mark.nccl])],
)
def test_the_full_size_recipe_trains_a_small_network_in_float16(tmp_path, device, backend):
    write_people(tmp_path / "people", 4)
    backbone = {"name": f"{__name__}.linear", "params": {"embedding_size": 32}}
    write_config(tmp_path, "ms1mv3_r50.yaml", steps=20, backbone=backbone)
    (output,) = run_ranks(1, train, tmp_path, device, backend=backend)
    assert len(re.findall(REPORT, output)) == 4
    # The scaler skips steps until its scale fits, and only then is there any momentum.
    momentum = open_checkpoint(tmp_path / "run/step-000000020").read("momentum", 0, 4)
    assert np.isfinite(momentum).all()
    assert np.abs(momentum).max() > 0


def test_the_full_size_recipe_is_iresnet50_for_twenty_epochs():
    config = load_config(EXAMPLES / "ms1mv3_r50.yaml")
    assert config.keys() == load_config(EXAMPLES / "faces.yaml").keys()
    assert config["steps"] == 20 * (5_179_510 // config["batch_size"])
    with torch.device("meta"):
        backbone = create_module(config["backbone"])
        assert backbone(torch.empty(2, *config["input_size"])).shape == (2, 512)


def test_packing_keeps_the_pairs_out_of_training(tmp_path, monkeypatch):
    people = write_people(tmp_path / "people", 11)
    (people / "s2" / "Thumbs.db").write_text("no photograph")
    (people / "s3" / "5.pgm").unlink()
    owner = {file.read_bytes(): file.parent.name for file in people.glob("*/*.pgm")}
    monkeypatch.setattr(sys, "argv", ["pack.py", str(people), str(tmp_path / "packed")])
    example("pack").main()

    names = (tmp_path / "packed/identities.txt").read_text().split()
    records = RecordDataset(tmp_path / "packed")
    training = [records.encoded(n) for n in range(len(records))]
    assert [owner[image] for image in training] == [names[label] for label in records.labels]
    images, same = read_pairs(tmp_path / "packed/pairs.bin")
    pairs = zip(images[::2], images[1::2], strict=True)
    assert [owner[a] == owner[b] for a, b in pairs] == same.tolist() == [True, False] * 30
    assert sorted([*training, *set(images)]) == sorted(owner)
    with pytest.raises(SystemExit, match="2"):
        example("pack").main()

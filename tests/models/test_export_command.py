import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import pyshard
from pyshard.cli import main
from pyshard.models import quantize
from tests.models import nets
from tests.models.test_export import IMAGES, carried, run

CONFIG = """
backbone:
  name: tests.models.nets.Tiny
  params: {size: 16}
  load_path: pretrained.pt
input_size: [3, 8, 8]
learning_rate: 1e-4
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `pyshard export`, where `{name}` is a test checkpoint. Gives status, output, errors."""
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(CONFIG)
    np.save("images.npy", IMAGES.numpy())

    def command(line):
        paths = {name: nets.path(name) for name in nets.FLOAT + nets.QUANTIZED}
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(["export", *shlex.split(line.format(**paths))])
        return exit.value.code, *capsys.readouterr()

    return command


def test_a_float_checkpoint_is_exported_with_its_events(command):
    status, out, errors = command(
        "run.yaml {mmcv_style} out/net.xml --mean 1,2,3 --scale 2 --events events.jsonl"
    )
    assert (status, errors) == (0, "")
    assert out.startswith("Wrote out/net.xml and out/net.bin: fp32, ")
    assert "cosine 1.00000" in out
    assert "Input: 3 x 8 x 8, RGB, NCHW, float32, pixels from 0 to 255." in out
    raw = nets.recorded("mmcv_style", "input") * 2 + torch.tensor([1, 2, 3])[:, None, None]
    torch.testing.assert_close(run(Path("out/net.xml"), raw), nets.recorded("mmcv_style"))
    text = Path("events.jsonl").read_text()
    events = [json.loads(line) for line in text.splitlines()]
    assert [event["event"] for event in events] == ["start", "source", "route", "result", "end"]
    assert (events[1]["framework"], "net.xml" in text, "mmcv" in text) == ("torch", False, False)


@pytest.mark.parametrize(
    ("arguments", "precision", "recorded"),
    [
        ("{otx1_nncf24}", "int8", "output"),
        ("{otx1_nncf24} --float", "fp32", "output_float_tuned"),
        ("{mmcv_style} --int8 --images images.npy", "int8", "output_float_base"),
    ],
)
def test_the_precision_is_the_checkpoints_unless_chosen(command, arguments, precision, recorded):
    assert command(f"run.yaml {arguments} net.xml --quiet")[:2] == (0, "")
    assert carried(Path("net.xml"), "settings")["precision"] == precision
    found = run(Path("net.xml"), nets.recorded("otx1_nncf24", "input"))
    expected = nets.recorded("otx1_nncf24", recorded)
    assert (found - expected).norm() < (0.1 if precision == "int8" else 1e-5) * expected.norm()


def test_key_chooses_between_parts_that_fit(command):
    both = torch.nn.ModuleDict({"raw": nets.Tiny(), "ema": nets.Tiny()})
    torch.save({"state_dict": both.state_dict()}, "last.ckpt")
    for option in ("", "--key best"):
        status, _, errors = command(f"run.yaml last.ckpt net.xml {option}")
        assert status == 1
        assert all(word in errors for word in ("'state_dict.raw'", "'state_dict.ema'", "--key"))
    assert command("run.yaml last.ckpt net.xml --key state_dict.ema")[0] == 0
    torch.testing.assert_close(run(Path("net.xml"), IMAGES), nets.outputs(both["ema"]))


def test_a_quantized_training_state_is_exported_in_int8(command):
    model = quantize(nets.Tiny(), [IMAGES])
    pyshard.save_training_state("run", {"head": pyshard.PartialFC(16, 5), "backbone": model})
    status, out, _ = command("run.yaml run net.onnx")
    assert (status, out[:21]) == (0, "Wrote net.onnx: int8,")
    assert torch.cosine_similarity(run(Path("net.onnx"), IMAGES), nets.outputs(model)).min() > 0.999


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run.yaml absent.pt net.xml", 1, "Cannot read absent.pt"),
        ("run.yaml absent.pt taken.xml", 1, "taken.xml exists. Pass overwrite"),
        ("run.yaml {mmcv_style} net.xml --input-size 3x9x9", 1, "input of shape (2, 3, 9, 9)"),
        ("run.yaml {mmcv_style} net.xml --input-size big", 2, "such as 3,112,112"),
        ("run.yaml {mmcv_style} net.xml --int8", 1, "--int8 needs --images"),
        ("run.yaml {mmcv_style} net.xml --int8 --fp16", 2, "not both"),
        ("run.yaml {mmcv_style} net.xml --images images.npy --input-size 3,4,4", 1, "[3, 8, 8]"),
        ("run.yaml {mmcv_style} net.xml --images run.yaml", 1, "not a NumPy file"),
        ("run.yaml {nncf3_qat} net.xml --fp16", 1, "quantized to int8"),
        ("bare.yaml {mmcv_style} net.xml --input-size 3,8,8", 1, "Is it another model's?"),
        ("sizeless.yaml {mmcv_style} net.xml", 1, "has no input_size. Pass --input-size"),
        ("run.yaml absent.pt net.xml --for opencv", 1, "must end in .onnx"),
        ("run.yaml absent.pt net.onnx --for dlib", 1, "one of insightface, opencv"),
        ("run.yaml {mmcv_style} net.onnx --for opencv", 1, "feeds images of size (3, 112, 112)"),
        ("run.yaml {mmcv_style} net.xml --rgb --bgr", 2, "not both"),
        ("other.json {mmcv_style} net.xml", 1, "has no 'backbone'"),
    ],
)
def test_a_refusal_names_its_cause(command, line, status, message):
    Path("taken.xml").touch()
    Path("bare.yaml").write_text("backbone: {name: torch.nn.PReLU}")
    Path("sizeless.yaml").write_text("backbone: {name: tests.models.nets.Tiny}")
    Path("other.json").write_text('{"model": {}}')
    found, out, errors = command(line)
    assert (found, out, Path("net.xml").exists()) == (status, "", False)
    assert message in errors


def test_the_checkpoint_may_be_in_a_bucket_but_not_the_result(command, bucket):
    bucket.put("weights.pth", Path(nets.path("mmcv_style")).read_bytes())
    status, _, errors = command(f"run.yaml {bucket.url}/weights.pth {bucket.url}/net.xml")
    assert status == 1
    assert "Write to a local path" in errors
    assert command(f"run.yaml {bucket.url}/weights.pth net.xml")[0] == 0
    exported = run(Path("net.xml"), nets.recorded("mmcv_style", "input"))
    torch.testing.assert_close(exported, nets.recorded("mmcv_style"))


def test_a_head_beside_the_backbone_is_named_and_passed_over(command):
    state = (model := nets.Tiny()).state_dict() | {"projection.weight": torch.ones(10, 16)}
    torch.save(state, "model.pt")
    status, _, errors = command("run.yaml model.pt net.xml")
    assert (status, "projection.weight" in errors) == (0, True)
    torch.testing.assert_close(run(Path("net.xml"), IMAGES), nets.outputs(model))

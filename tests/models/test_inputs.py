"""ImageInput, and exports as insightface and OpenCV feed them."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from pyshard import PartialFC, PyshardError, load_training_state, save_training_state
from pyshard.models import ImageInput, export, quantize
from pyshard.models.exporting.traced import TracedModel
from pyshard.models.libraries import require
from tests.models.test_export import carried, run

SIZE = 3, 112, 112
MEAN, SCALE = (103.53, 116.28, 123.675), (57.375, 57.12, 58.395)
OWN = ImageInput(SIZE, "bgr", MEAN, SCALE)
# As OpenCV reads a photograph, so in BGR.
FACE = (
    np.random.default_rng(0).integers(256, size=(7, 7, 3), dtype="u1").repeat(16, 0).repeat(16, 1)
)


def test_an_image_is_prepared_in_the_inputs_order_layout_and_type():
    image = Image.new("RGB", (5, 9), (10, 20, 30))
    first = ImageInput([3, 2, 4], "bgr", [1, 2, 3], 2).prepare(image)
    assert (first.shape, first.dtype, list(first[:, 0, 0])) == ((3, 2, 4), "f4", [14.5, 9, 3.5])
    last = ImageInput([3, 2, 4], mean=0, scale=1, layout="nhwc", dtype="uint8").prepare(image)
    assert (last.shape, last.dtype, list(last[0, 0])) == ((2, 4, 3), "u1", [10, 20, 30])
    assert ImageInput([1, 2, 4]).prepare(image).shape == (1, 2, 4)
    with pytest.raises(PyshardError, match="got I;16"):
        OWN.prepare(Image.new("I;16", (2, 2)))


def test_equal_inputs_are_equal_however_they_are_written():
    assert ImageInput(list(SIZE), mean=np.full(3, 127.5)) == ImageInput(SIZE)
    ImageInput(SIZE, "bgr", list(MEAN), SCALE).load_state_dict(
        json.loads(json.dumps(OWN.state_dict()))
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": 112}, r"such as \[3, 112, 112\]"),
        ({"size": [112, 112, 3]}, "1 or 3 channels"),
        ({"size": [3, 0, 112]}, "at least 1"),
        ({"order": "RGB"}, "order must be one of rgb, bgr"),
        ({"mean": [1, 2]}, "each of the 3 channels"),
        ({"mean": None}, "mean must be"),
        ({"mean": []}, "mean must be"),
        ({"scale": float("nan")}, "finite"),
        ({"scale": 0}, "cannot be 0"),
        ({"layout": "chw"}, "layout must be"),
        ({"dtype": "uint8"}, "mean=0 and scale=1"),
    ],
)
def test_a_wrong_field_is_refused(fields, message):
    with pytest.raises(PyshardError, match=message):
        ImageInput(**{"size": SIZE} | fields)


@pytest.mark.parametrize(
    "change", [{"size": (3, 96, 96)}, {"order": "rgb"}, {"scale": 1}, {"layout": "nhwc"}]
)
def test_a_run_resumes_only_with_its_own_input(tmp_path, change):
    state = {"head": PartialFC(4, 5), "input": OWN}
    save_training_state(tmp_path / "run", state)
    load_training_state(tmp_path / "run", state)
    with pytest.raises(PyshardError, match=f"input has {next(iter(change))}=.* leave the Image"):
        load_training_state(tmp_path / "run", state | {"input": replace(OWN, **change)})


@pytest.mark.parametrize("state", [{}, None, {"pyshard.image_input": {"size": SIZE, "gamma": 2}}])
def test_a_state_that_is_no_record_is_refused(state):
    with pytest.raises(PyshardError, match="no valid record"):
        OWN.load_state_dict(state)


class Net(nn.Module):
    """It has more than eight weights, and gives the norms too, as AdaFace's network does."""

    def __init__(self, layout="nchw"):
        super().__init__()
        self.layout = layout
        layers = [nn.Conv2d(3, 4, 16, 16), *(nn.Conv2d(4, 4, 1, bias=False) for _ in range(8))]
        self.layers = nn.Sequential(*layers, nn.PReLU(4), nn.Flatten(), nn.Linear(196, 8, False))
        for layer in layers[1:]:
            nn.init.orthogonal_(layer.weight)

    def forward(self, x):
        x = self.layers(x.permute(0, 3, 1, 2) if self.layout == "nhwc" else x)
        return x, x.norm(dim=1)


def as_taken(input):
    pixels = FACE if input.order == "bgr" else FACE[..., ::-1]
    batch = torch.tensor((pixels - np.array(input.mean)) / np.array(input.scale)).float()[None]
    return batch if input.layout == "nhwc" else batch.permute(0, 3, 1, 2)


def in_insightface(path):
    """ArcFaceONNX tells from the first nodes' names whether a file normalises for itself."""
    names = [node.name for node in require("onnx", "This test").load(path).graph.node[:8]]
    subtracts = any(name.startswith(("Sub", "_minus")) for name in names)
    multiplies = any(name.startswith(("Mul", "_mul")) for name in names)
    mean, scale = (0, 1) if subtracts and multiplies else (127.5, 127.5)
    session = require("onnxruntime", "This test").InferenceSession(path)
    (port,) = session.get_inputs()
    batch = cv2.dnn.blobFromImages([FACE], 1 / scale, port.shape[:1:-1], [mean] * 3, swapRB=True)
    return session.run(None, {port.name: batch})


def in_opencv(path):
    return cv2.FaceRecognizerSF.create(str(path), "").feature(FACE)


def error(found, model, input):
    expected = model.eval()(as_taken(input))[0].detach().numpy()
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture
def quicker_route(monkeypatch):
    monkeypatch.setattr(TracedModel, "onnx_by_dynamo", TracedModel.onnx_by_torchscript)


@pytest.mark.parametrize(
    ("consumer", "input", "precision", "tolerance"),
    [
        ("opencv", OWN, "fp32", 1e-5),
        ("insightface", OWN, "fp16", 5e-3),
        ("opencv", OWN, "int8", 0.1),
        ("opencv", ImageInput(SIZE), "fp16", 5e-3),
        ("insightface", ImageInput(SIZE, mean=0, scale=1), "fp32", 1e-5),
        ("opencv", replace(OWN, layout="nhwc"), "fp32", 1e-5),
    ],
)
def test_a_consumer_gets_torchs_embedding(tmp_path, request, consumer, input, precision, tolerance):
    if input is not OWN:
        request.getfixturevalue("quicker_route")
    model, path, batch = Net(input.layout), tmp_path / "face.onnx", as_taken(input)
    if precision == "int8":
        nncf = require("nncf", "This test")  # Without VNNI, sums of 8-bit weights would saturate.
        seven_bits = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
        quantize(model, [batch], advanced_parameters=seven_bits)
    report = export(model, path, batch, input=input, consumer=consumer, fp16=precision == "fp16")
    assert (report.input, report.precision) == (ImageInput(SIZE, mean=0, scale=1), precision)
    (embedding,) = in_insightface(path)
    assert error(embedding, model, input) < tolerance
    assert error(in_opencv(path), model, input) < tolerance


@pytest.mark.parametrize("options", [{}, {"mean": MEAN, "scale": SCALE}, {"mean": 9}, {"scale": 9}])
def test_insightface_normalises_only_what_the_file_does_not(tmp_path, quicker_route, options):
    input = ImageInput(SIZE, **{"mean": 0, "scale": 1} | options if options else {})
    export(model := Net(), tmp_path / "face.onnx", as_taken(input), fp16=True, **options)
    assert error(in_insightface(tmp_path / "face.onnx")[0], model, input) < 5e-3


@pytest.mark.parametrize("name", ["face.xml", "face.onnx"])
def test_a_channels_last_export_normalises_and_records_that(tmp_path, quicker_route, name):
    input, model = replace(OWN, layout="nhwc", dtype="float16"), Net("nhwc")
    export(model, tmp_path / name, as_taken(input), input=input, mean=MEAN, scale=SCALE)
    assert (
        error(run(tmp_path / name, torch.tensor(FACE[None]).float()).numpy(), model, input) < 1e-5
    )
    assert carried(tmp_path / name, "input") == {
        "size": [3, 112, 112],
        "order": "bgr",
        "mean": 0,
        "scale": 1,
        "layout": "nhwc",
        "dtype": "float32",
        "assumed": [],
    }

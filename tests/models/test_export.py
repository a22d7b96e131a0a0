import copy
import gc
import json
import logging
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import pyshard
from pyshard import PyshardError, PyshardWarning
from pyshard.models import ImageInput, export, quantize, restore_quantized
from pyshard.models.exporting.traced import TracedModel
from pyshard.models.libraries import require
from tests.models import nets
from tests.models.nets import Tiny, assert_same_state, outputs

IMAGES = nets.recorded("nncf3_qat", "input")
FORMATS = pytest.mark.parametrize("name", ["net.xml", "net.onnx"])


def run(path, images):
    """As a consumer would, with nothing of ours."""
    feed = {"input": images.numpy()}
    if path.suffix == ".onnx":
        session = require("onnxruntime", "This test").InferenceSession(path)
        return torch.from_numpy(session.run(["embedding"], feed)[0])
    core = require("openvino", "This test").Core()
    compiled = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return torch.from_numpy(compiled(feed)["embedding"])


def carried(path, key):
    if path.suffix == ".onnx":
        entries = require("onnx", "This test").load(path).metadata_props
        return json.loads(next(each.value for each in entries if each.key == f"pyshard.{key}"))
    model = require("openvino", "This test").Core().read_model(path)
    return json.loads(model.get_rt_info(["pyshard", key]).astype(str))


@pytest.fixture
def events(caplog):
    caplog.set_level(logging.INFO, "pyshard.events")
    return lambda: [record.event for record in caplog.records if hasattr(record, "event")]


@FORMATS
def test_a_float_export_takes_any_batch_and_carries_its_settings(tmp_path, name, events):
    before = copy.deepcopy(model := Tiny())
    mean, scale = [120, 127.5, 130], 128
    report = export(model, path := tmp_path / name, IMAGES[:1], mean=mean, scale=scale)
    assert model.training
    assert_same_state(model, before)
    pixels = torch.rand(5, 3, 8, 8) * 255
    expected = outputs(model, (pixels - torch.tensor(mean)[:, None, None]) / scale)
    torch.testing.assert_close(run(path, pixels), expected, atol=1e-4, rtol=0)

    assert (report.precision, report.fallbacks, report.cosine > 0.99999) == ("fp32", {}, True)
    assert sorted(report.files) == sorted(tmp_path.iterdir())
    assert report.size == sum(file.stat().st_size for file in report.files)
    assert carried(path, "versions")["torch"] == torch.__version__
    settings = carried(path, "settings")
    assert (settings["mean"], settings["scale"], settings["route"]) == (mean, [128], report.route)
    assert os.fsencode(nets.__file__) not in path.read_bytes()

    start, source, route, result, end = events()
    assert (start["options"]["scale"], end["outcome"]) == ([128], "success")
    assert source["shapes"] == {"input": [None, 3, 8, 8], "embedding": [None, 16]}
    assert (route["route"], set(route["durations"])) == (report.route, {"convert", "check"})
    assert result["operators"]["Conv" if name == "net.onnx" else "Convolution"] == 2
    assert str(tmp_path) not in json.dumps(events())


@FORMATS
def test_fp16_and_int8_weights_are_smaller(tmp_path, name):
    model = Tiny(size=256).eval()
    full = 4 * sum(parameter.numel() for parameter in model.parameters())
    half = export(model, tmp_path / name, IMAGES, fp16=True)
    assert (half.precision, half.size < 0.6 * full) == ("fp16", True)
    torch.testing.assert_close(run(tmp_path / name, IMAGES), outputs(model), atol=2e-3, rtol=0)
    # Or the sums would saturate on a processor without VNNI.
    nncf = require("nncf", "This test")
    seven_bits = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    quantize(model, [IMAGES], advanced_parameters=seven_bits)
    small = export(model, tmp_path / name, IMAGES, overwrite=True)
    assert (small.precision, small.fallbacks, small.size < 0.45 * full) == ("int8", {}, True)
    assert torch.cosine_similarity(run(tmp_path / name, IMAGES), outputs(model)).min() > 0.999


@FORMATS
@pytest.mark.parametrize("source", ["otx1_nncf27", "nncf27_branchy"])
def test_a_restored_legacy_model_exports_in_int8(tmp_path, name, source):
    images = nets.recorded(source, "input")
    model = restore_quantized(
        Tiny() if "otx" in source else nets.Branchy(), nets.path(source), images
    )
    assert export(model, tmp_path / name, images).fallbacks == {}
    found = run(tmp_path / name, images)
    to_int8, to_float = (
        (found - nets.recorded(source, key)).norm() for key in ("output", "output_float_tuned")
    )
    assert to_int8 < to_float / 2


@FORMATS
def test_a_model_that_takes_no_images_is_exported_with_no_record(tmp_path, name, monkeypatch):
    monkeypatch.setattr(
        TracedModel, "onnx_by_dynamo", TracedModel.onnx_by_torchscript
    )  # It is quicker.
    model, rows, mean = nn.Linear(4, 2), torch.randn(3, 4), torch.arange(4.0)
    assert export(model, tmp_path / name, rows, mean=mean).input is None
    torch.testing.assert_close(run(tmp_path / name, rows + mean), outputs(model, rows))


class WithNorm(Tiny):
    def forward(self, x):
        x = super().forward(x)
        return x / x.norm(dim=1, keepdim=True), x.norm(dim=1)


def test_several_outputs_are_named_in_order(tmp_path):
    export(WithNorm(), tmp_path / "net.xml", IMAGES.numpy())
    model = require("openvino", "This test").Core().read_model(tmp_path / "net.xml")
    assert [port.any_name for port in model.outputs] == ["embedding", "output_1"]


class FixesBatch(Tiny):
    """Tracing takes the Python integer for a constant, which only torch.export avoids."""

    def forward(self, x):
        count = int(x.shape[0]) if torch.jit.is_tracing() else x.shape[0]
        return super().forward(x).reshape(count, 16)


def test_a_route_that_gives_a_wrong_model_is_passed_over(tmp_path, events):
    with pytest.warns(PyshardWarning, match=r"took the onnx-dynamo route. \[direct\] "):
        report = export(model := FixesBatch(), tmp_path / "net.xml", IMAGES)
    assert list(report.fallbacks) == ["direct", "onnx-torchscript"]
    torch.testing.assert_close(run(tmp_path / "net.xml", IMAGES[:3]), outputs(model, IMAGES[:3]))
    reasons = [event["reason"] for event in events() if event["event"] == "fallback"]
    assert len(reasons) == 2
    assert not any("/" in reason for reason in reasons)


def test_a_converter_that_fails_is_passed_over(tmp_path, monkeypatch):
    def fail(_):
        raise NotImplementedError("no such operator")

    monkeypatch.setattr(TracedModel, "onnx_by_dynamo", fail)
    with pytest.warns(PyshardWarning, match="torchscript route.*no such operator"):
        export(model := Tiny(), tmp_path / "net.onnx", IMAGES)
    torch.testing.assert_close(run(tmp_path / "net.onnx", IMAGES), outputs(model))


class Doubles(Tiny):
    def forward(self, x):
        is_exporting = torch.jit.is_tracing() or torch.compiler.is_compiling()
        return super().forward(x) * (2 if is_exporting else 1)


def test_a_result_that_disagrees_is_not_written(tmp_path, events):
    with pytest.raises(PyshardError, match=r"every route failed.*differs from torch's by 1 "):
        export(Doubles(), tmp_path / "net.onnx", IMAGES)
    assert (os.listdir(tmp_path), events()[-1]["outcome"]) == ([], "failure")


def test_validate_sees_a_draft_and_can_keep_the_old_files(tmp_path):
    path, old, new = tmp_path / "net.xml", Tiny(), Tiny()

    def accept(draft):
        assert not path.exists()
        (draft.parent / "scratch.txt").touch()
        return torch.allclose(run(draft, IMAGES), outputs(old), atol=1e-4)

    export(old, path, IMAGES, validate=accept)
    with pytest.raises(PyshardError, match="validate refused"):
        export(new, path, IMAGES, validate=lambda _: np.False_, overwrite=True)
    with pytest.raises(ZeroDivisionError):
        export(new, path, IMAGES, validate=lambda _: 1 / 0, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["net.bin", "net.xml"]
    torch.testing.assert_close(run(path, IMAGES), outputs(old))


@pytest.fixture
def compiled(monkeypatch):
    """Weak references to all that the runtimes compile. Only counting references frees them."""
    openvino, runtime = require("openvino", "This test"), require("onnxruntime", "This test")
    references = []

    def watch(kind):
        original = kind.__init__

        def initialise(self, *args, **kwargs):
            original(self, *args, **kwargs)
            references.append(weakref.ref(self))

        monkeypatch.setattr(kind, "__init__", initialise)

    watch(openvino.CompiledModel)
    watch(runtime.InferenceSession)
    monkeypatch.setattr(
        TracedModel, "onnx_by_dynamo", TracedModel.onnx_by_torchscript
    )  # It is quicker.
    gc.disable()
    yield references
    gc.enable()


@FORMATS
@pytest.mark.parametrize("ending", ["success", "disagreement", "validate", "interrupt"])
def test_nothing_compiled_outlives_an_export(tmp_path, name, ending, compiled, monkeypatch):
    def interrupt(model, *_):
        raise KeyboardInterrupt

    def validate(draft):
        try:
            run(draft, IMAGES[:, :1])
        except Exception as error:
            raise ValueError("It takes no grey images.") from error

    if ending == "interrupt":
        monkeypatch.setattr(require("openvino", "This test").CompiledModel, "__call__", interrupt)
        monkeypatch.setattr(require("onnxruntime", "This test").InferenceSession, "run", interrupt)
    model = Doubles() if ending == "disagreement" else Tiny()
    try:
        kept = export(
            model, tmp_path / name, IMAGES, validate=validate if ending == "validate" else None
        )
    except BaseException as error:
        kept = error
    assert (
        type(kept).__name__
        == {
            "success": "ExportReport",
            "disagreement": "ModelError",
            "validate": "ValueError",
            "interrupt": "KeyboardInterrupt",
        }[ending]
    )
    assert compiled
    assert [reference() for reference in compiled] == [None] * len(compiled)


def test_a_failing_event_sink_does_not_fail_the_export(tmp_path, events, monkeypatch):
    class Broken(logging.Handler):
        def emit(self, record):
            raise OSError("The collector is down.")

    monkeypatch.setattr(logging.getLogger("pyshard.events"), "handlers", [Broken()])
    assert export(Tiny(), tmp_path / "net.xml", IMAGES).files[0].exists()


class NeverRun(nn.Module):
    def forward(self, x):
        pytest.fail("The model ran before the arguments were checked.")


class GivesDict(nn.Module):
    def forward(self, x):
        return {"embedding": x}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "net.pt"}, "must end in .xml"),
        ({"path": "taken.onnx"}, "taken.onnx exists. Pass overwrite"),
        ({"path": "weights.xml"}, "weights.bin exists. Pass overwrite"),
        ({"path": "taken.onnx/net.xml"}, "Cannot write taken.onnx/net.xml"),
        ({"example_input": [IMAGES]}, "tensor of floats, got list"),
        ({"example_input": IMAGES.byte()}, "got torch.uint8"),
        ({"example_input": IMAGES[:0]}, "must be a batch"),
        ({"mean": [1, 2]}, "each of the 3 channels"),
        ({"mean": "127"}, "mean must be"),
        ({"scale": [1, 0, 1]}, "cannot be 0"),
        ({"input": [3, 8, 8]}, "must be an ImageInput"),
        ({"input": ImageInput([3, 9, 9])}, r"shape \(3, 8, 8\), but input \(3, 9, 9\)"),
        ({"input": ImageInput([3, 8, 8]), "mean": 100}, "mean=127.5, but mean=100.0 was given"),
        ({"input": ImageInput([3, 8, 8], mean=0, scale=1, dtype="uint8")}, "takes uint8"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"validate": True}, "validate must be a function"),
        ({"model": lambda: nn.Sequential(pyshard.PartialFC(4, 4))}, "backbone alone"),
        ({"model": lambda: quantize(Tiny(), [IMAGES]), "fp16": True}, "fp16 .* int8"),
        ({"model": Tiny, "example_input": IMAGES[:, :, :4]}, r"input of shape \(8, 3, 4, 8\)"),
        ({"model": GivesDict}, "not this dict"),
        ({"model": lambda: nn.Threshold(0, np.nan)}, "NaN or infinity in torch"),
    ],
)
def test_bad_arguments_are_refused_before_any_conversion(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in (present := ["taken.onnx", "weights.bin"]):
        (tmp_path / name).touch()
    arguments = {"model": NeverRun, "path": "net.xml", "example_input": IMAGES} | arguments
    with pytest.raises(PyshardError, match=message):
        export(**arguments | {"model": arguments["model"]()})
    assert sorted(os.listdir()) == present


def test_a_signal_is_still_handled_after_several_models_have_been_open(tmp_path):
    export(Tiny(), tmp_path / "net.xml", IMAGES)
    code = """
import pathlib, signal
from pyshard.models.runtimes import LOADERS
first, second = (LOADERS[".xml"](pathlib.Path("net.xml")) for _ in range(2))
del first, second
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stdout) == (0, b"handled\n")


def opset_of(path):
    (entry,) = require("onnx", "This test").load(path).opset_import
    return entry.version


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_the_opset_that_is_asked_for_is_written(tmp_path, opset):
    model, path = Tiny(), tmp_path / "net.onnx"
    export(model, path, IMAGES, opset=opset, fp16=True, mean=1, scale=2)
    assert (opset_of(path), carried(path, "settings")["opset"]) == (opset, opset)
    torch.testing.assert_close(run(path, 2 * IMAGES + 1), outputs(model, IMAGES), atol=0.01, rtol=0)


def test_an_exporter_that_ignores_the_opset_is_caught(tmp_path, monkeypatch):
    real = TracedModel.onnx_by_torchscript
    monkeypatch.setattr(TracedModel, "onnx_by_torchscript", lambda self, _: real(self, 17))
    with pytest.raises(PyshardError, match=r"wrote opset 17, and not 11"):
        export(Tiny(), tmp_path / "net.onnx", IMAGES, opset=11)
    assert not list(tmp_path.iterdir())


class Attending(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x).flatten(1)


def test_what_an_opset_cannot_express_is_named(tmp_path):
    with pytest.raises(PyshardError, match=r"scaled_dot_product_attention.*version 14"):
        export(Attending(), tmp_path / "net.onnx", IMAGES, opset=13)
    quantized = quantize(Tiny().eval(), [IMAGES])
    with pytest.raises(PyshardError, match="Opset 12 cannot express int8"):
        export(quantized, tmp_path / "net.onnx", IMAGES, opset=12)
    for name, opset, problem in [("a.onnx", 10, "from 11"), ("a.xml", 11, "is for ONNX")]:
        with pytest.raises(PyshardError, match=problem):
            export(Tiny(), tmp_path / name, IMAGES, opset=opset)
    assert not list(tmp_path.iterdir())
    assert export(quantized, tmp_path / "net.onnx", IMAGES, opset=13).precision == "int8"

"""`pyshard evaluate`, and `pyshard export --pairs`."""

import io
import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image
from torch import nn

from pyshard import PartialFC, save_training_state
from pyshard.data import score_pairs
from pyshard.models import ImageInput, export, quantization
from pyshard.models.exporting.traced import TracedModel
from pyshard.models.libraries import require
from tests.checkpoint.full_runs import randomised, small_iresnet
from tests.data_sets.records import png, write_records
from tests.models.test_recognised import ir_state, prefixed

SIZE = 16
EXAMPLE = torch.zeros(2, 3, SIZE, SIZE)


def network():
    layers = nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(128, 8)
    return nn.Sequential(*layers)


def pixels_of(images):
    arrays = np.stack([Image.open(io.BytesIO(image)) for image in images])
    return torch.from_numpy(arrays).permute(0, 3, 1, 2).float()


@torch.no_grad()
def reference(model, pairs, prepare=lambda x: x / 127.5 - 1):
    x = prepare(pixels_of(pairs[0]))
    return score_pairs(model.eval()(x) + model(x.flip(3)), pairs[1])


@pytest.fixture
def pairs(tmp_path):
    """Hard enough that another way of preparing the images gives another score."""
    random = np.random.default_rng(0)
    same = random.random(151) < 0.5
    images = []
    for is_same in same:
        first, second, *noise = random.uniform(0, 255, (4, SIZE, SIZE, 3))
        images += [
            png((first + noise[0] / 2) / 1.5),
            png(((first if is_same else second) + noise[1] / 2) / 1.5),
        ]
    (tmp_path / "pairs.bin").write_bytes(pickle.dumps((images, same.tolist())))
    return images, same


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    model = network()
    torch.save(model.state_dict(), tmp_path / "net.pt")
    config = {"backbone": {"name": f"{__name__}.network"}, "input_size": [3, SIZE, SIZE]}
    (tmp_path / "net.json").write_text(json.dumps(config))
    return model


@pytest.fixture(autouse=True)
def quicker_route(monkeypatch):
    monkeypatch.setattr(TracedModel, "onnx_by_dynamo", TracedModel.onnx_by_torchscript)


def assert_refused(outcome, *words):
    status, _, errors = outcome
    assert (status, [word for word in words if word not in errors]) == (1, []), errors


def assert_scores(outcome, expected):
    status, output, errors = outcome
    assert (status, errors) == (0, "")
    (result,) = json.loads(output)["results"]
    assert (result["accuracy"], result["std"]) == pytest.approx((expected.accuracy, expected.std))
    assert result["tar"] == {far: expected.tar(float(far)) for far in result["tar"]}


def test_a_checkpoint_is_scored_on_each_image_and_its_mirror(run, model, pairs):
    line = "evaluate net.pt pairs.bin --config net.json --json --far 0.1 --far 0.3 --batch-size 7"
    assert_scores(run(line), reference(model, pairs))
    other = reference(model, pairs, lambda x: (x.flip(1) - 100) / 50)
    assert other.accuracy != reference(model, pairs).accuracy
    assert_scores(run(f"{line} --bgr --mean 100 --scale 50"), other)


def test_a_printed_threshold_keeps_its_rate_or_is_not_given(run, model, pairs):
    line = "evaluate net.pt pairs.bin --config net.json --far 0.1 --far 0.001"
    expected, lines = reference(model, pairs), run(line)[1].splitlines()
    _, best, at_rate, unsupported = lines[4].split()
    assert float(best) == pytest.approx(expected.threshold, abs=1e-4)
    assert 0 <= float(at_rate) - expected.threshold_at(0.1) < 1e-4
    assert unsupported == lines[1].split()[-1] == "-"
    (result,) = json.loads(run(f"{line} --json")[1])["results"]
    assert result["threshold_at"] == {"0.1": pytest.approx(float(at_rate), abs=1e-4), "0.001": None}
    assert "too few for a rate of 0.001" in result["notes"][0] in lines[6]


def test_a_stock_network_that_is_not_for_112_needs_its_size(run, pairs, tmp_path):
    model = randomised(small_iresnet((1, 1, 1, 1), positions=1))
    torch.save(model.state_dict(), tmp_path / "stock.pt")
    for line in ("evaluate stock.pt pairs.bin", "export stock.pt out.xml"):
        assert_refused(run(line), "Pass --input-size")
    outcome = run("evaluate stock.pt pairs.bin --json --far 30% --input-size 3,16,16")
    assert_scores(outcome, reference(model, pairs))
    printed = json.loads(outcome[1])
    assert (printed["input_size"], list(printed["results"][0]["tar"])) == ([3, 16, 16], ["0.3"])
    assert ImageInput(**printed["input"]) == ImageInput([3, 16, 16])


def test_a_family_that_is_trained_both_ways_needs_its_order(run, pairs, tmp_path):
    torch.save(prefixed("model.", ir_state()), tmp_path / "ir.pt")
    (tmp_path / "few.bin").write_bytes(pickle.dumps((pairs[0][:40], pairs[1][:20].tolist())))
    line = "evaluate ir.pt few.bin --input-size 3,16,32"
    assert_refused(run(line), "Pass --rgb or --bgr")
    assert_refused(run("export ir.pt out.xml"), "--rgb or --bgr", "--input-size")
    rgb, bgr = run(f"{line} --rgb"), run(f"{line} --bgr")
    assert "Input: 3 x 16 x 32, RGB, NCHW, float32, (pixels - 127.5) / 127.5." in rgb[1]
    assert ", BGR, " in bgr[1]
    (tmp_path / "model.yaml").write_text("color_space: BGR")
    assert (run(line), run(f"{line} --rgb")) == (bgr, rgb)


class Holder(nn.Module):
    """A class of the user's own, with exactly an IR net's names."""

    def __init__(self):
        super().__init__()
        for key, value in ir_state().items():
            *path, name = key.split(".")
            module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = getattr(module, part)
            module.register_buffer(name, value)

    def forward(self, x):
        return x.flatten(1)


def test_bgr_weights_in_a_class_of_ones_own_are_not_given_rgb_silently(run, pairs, tmp_path):
    torch.save(prefixed("model.", ir_state()), tmp_path / "adaface.pt")
    config = {"backbone": {"name": f"{__name__}.Holder"}, "input_size": [3, SIZE, SIZE]}
    (tmp_path / "own.json").write_text(json.dumps(config))
    line = "evaluate adaface.pt pairs.bin --config own.json"
    assert_refused(run(line), "Pass --rgb or --bgr")
    assert run(f"{line} --bgr")[::2] == (0, "")


OWN = ImageInput([3, SIZE, SIZE], "bgr", [90, 100, 110], 50)


def as_own(x):
    return (x.flip(1) - torch.tensor([90, 100, 110])[:, None, None]) / 50


def save_run(path, model, **inputs):
    save_training_state(path, {"backbone": model, "head": PartialFC(8, 5), **inputs})


@pytest.mark.parametrize(
    "out",
    ["a.onnx", "a.xml", "a.xml --mean 90,100,110 --scale 50", "a.onnx --for insightface"],
)
def test_a_recorded_input_follows_the_model_into_its_export(run, model, pairs, tmp_path, out):
    save_run(tmp_path / "run", model, input=OWN)
    (tmp_path / "net.json").write_text(json.dumps({"backbone": {"name": f"{__name__}.network"}}))
    expected = reference(model, pairs, as_own)
    assert_scores(run("evaluate run pairs.bin --config net.json --json"), expected)
    status, output, errors = run(f"export net.json run {out} --pairs pairs.bin --max-drop 0")
    assert (status, f"{expected.accuracy:.2%} exported" in output) == (0, True), errors
    line = f"evaluate {out.split()[0]} pairs.bin --json"
    assert_scores(run(line), expected)
    assert_refused(run(f"{line} --mean 127.5"), "mean=127.5 was given")
    assert_refused(run(f"{line} --{'bgr' if '--for' in out else 'rgb'}"), "order=")


@pytest.mark.parametrize("option", ["--rgb", "--mean 1", "--scale 1", "--input-size 3,17,17"])
def test_an_option_may_not_contradict_a_checkpoints_record(run, model, pairs, tmp_path, option):
    save_run(tmp_path / "run", model, input=OWN)
    for line in ("evaluate run pairs.bin --config net.json", "export net.json run out.xml"):
        assert_refused(run(f"{line} {option}"), "run takes an input with", "was given")


def test_options_choose_between_records_that_differ(run, model, pairs, tmp_path):
    save_run(
        tmp_path / "run", model, student=OWN, teacher=ImageInput(OWN.size, "rgb", OWN.mean, 50)
    )
    line = "evaluate run pairs.bin --config net.json --json"
    assert_refused(run(line), "order ['bgr', 'rgb']", "Pass --rgb or --bgr")
    assert_scores(run(f"{line} --bgr"), reference(model, pairs, as_own))


def test_a_trainers_configured_order_is_recorded_in_the_export(run, model, pairs, tmp_path):
    (tmp_path / "model.yaml").write_text("color_space: BGR")
    assert ", BGR, " in run("export net.json net.pt out.xml")[1]
    expected = reference(model, pairs, lambda x: x.flip(1) / 127.5 - 1)
    assert_scores(run("evaluate out.xml pairs.bin --json"), expected)


@pytest.mark.parametrize("name", ["net.onnx", "net.xml"])
@pytest.mark.parametrize("scaling", [{}, {"mean": 127.5, "scale": 127.5}], ids=["", "baked"])
@pytest.mark.parametrize("has_only_settings", [False, True])
def test_an_option_corrects_what_an_export_only_assumed(
    run, model, pairs, tmp_path, name, scaling, has_only_settings
):
    export(model, path := tmp_path / name, EXAMPLE, **scaling)
    if has_only_settings:
        key = (b"pyshard.input", b"pyshard.other") if name == "net.onnx" else (b"<input v", b"<x v")
        assert path.read_bytes().count(key[0]) == 1
        path.write_bytes(path.read_bytes().replace(*key))
    line = f"evaluate {name} pairs.bin --json"
    assert_scores(run(line), reference(model, pairs))
    assert_scores(run(f"{line} --bgr"), reference(model, pairs, lambda x: x.flip(1) / 127.5 - 1))
    outcome = run(f"{line} --mean 100 --scale 50")
    if scaling:
        assert_refused(outcome, "mean=0.0, but mean=100.0 was given")
    else:
        assert_scores(outcome, reference(model, pairs, lambda x: (x - 100) / 50))


def write_graph(path, model, steps, shape=("n", 3, SIZE, SIZE), dtype="float32"):
    """Someone else's file: `steps`, as (operator, constants, attributes), and then `model`."""
    conv, linear = ([p.detach().numpy() for p in model[n].parameters()] for n in (0, 3))
    steps = [*steps, ("Conv", conv, {"strides": [4, 4]}), ("Relu", [], {}), ("Flatten", [], {})]
    nodes, constants = [], []
    for n, (operator, arrays, attributes) in enumerate([*steps, ("Gemm", linear, {"transB": 1})]):
        names = [f"constant{n}.{index}" for index in range(len(arrays))]
        constants += map(numpy_helper.from_array, arrays, names)
        nodes.append(helper.make_node(operator, [f"x{n}", *names], [f"x{n + 1}"], **attributes))
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    source = helper.make_tensor_value_info("x0", kind, shape)
    result = helper.make_tensor_value_info(f"x{len(nodes)}", onnx.TensorProto.FLOAT, ["n", 8])
    graph = helper.make_graph(nodes, "other", [source], [result], constants)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(proto, path.with_suffix(".onnx"))
    if path.suffix == ".xml":
        openvino = require("openvino", "This test")
        converted = openvino.Core().read_model(path.with_suffix(".onnx"))
        openvino.save_model(converted, path, compress_to_fp16=False)


CAST = "Cast", [], {"to": onnx.TensorProto.FLOAT}
TRANSPOSE = "Transpose", [], {"perm": [0, 3, 1, 2]}
NORMALISE = [(operator, [np.array(127.5, np.float32)], {}) for operator in ("Sub", "Div")]
NORM = "BatchNormalization", [np.full(3, x, np.float32) for x in (1, 0, 127.5, 127.5**2)], {}
LAST = "n", SIZE, SIZE, 3


@pytest.mark.parametrize("name", ["other.onnx", "other.xml"])
@pytest.mark.parametrize(
    "graph",
    [
        {"steps": [TRANSPOSE], "shape": LAST},
        {"steps": [CAST], "dtype": "float16"},
        {"steps": [CAST, TRANSPOSE, *NORMALISE], "shape": LAST, "dtype": "uint8"},
    ],
    ids=["nhwc", "float16", "uint8"],
)
def test_a_graph_fixes_its_layout_and_type(run, model, pairs, tmp_path, name, graph):
    write_graph(tmp_path / name, model, **graph)
    dtype = torch.float16 if graph.get("dtype") == "float16" else torch.float32
    expected = reference(model, pairs, lambda x: (x / 127.5 - 1).to(dtype).float())
    assert_scores(run(f"evaluate {name} pairs.bin --json"), expected)


@pytest.mark.parametrize("name", ["other.onnx", "other.xml"])
@pytest.mark.parametrize(
    "graph",
    [
        {"steps": [("Identity", [], {}), *NORMALISE]},
        {"steps": [CAST, TRANSPOSE, *NORMALISE], "shape": LAST, "dtype": "float16"},
        {"steps": [NORM]},
    ],
    ids=["identity", "cast", "norm"],
)
def test_a_graph_that_does_arithmetic_needs_mean_and_scale(
    run, model, pairs, tmp_path, name, graph
):
    write_graph(tmp_path / name, model, **graph)
    line = f"evaluate {name} pairs.bin --json"
    assert_refused(run(line), "Pass --mean and --scale")
    assert_refused(run(f"{line} --mean 0"), "Pass --scale")
    assert_scores(run(f"{line} --mean 0 --scale 1"), reference(model, pairs))


@pytest.mark.parametrize(
    ("shape", "problem"),
    [(("n", 3, "h", "w"), "fails on images of size (3, 112, 112)"), (("n", 3, 16, "w"), "not fix")],
)
def test_a_graph_that_fixes_no_size_needs_one(run, model, pairs, tmp_path, shape, problem):
    write_graph(tmp_path / "other.onnx", model, [], shape)
    line = "evaluate other.onnx pairs.bin --json"
    assert_refused(run(line), problem, "--input-size")
    assert_scores(run(f"{line} --input-size 3,16,16"), reference(model, pairs))


NET = """
import torch

class Net(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 8, 16)
"""


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("def Net():\n    import absent_layers", "No module named 'absent_layers'"),
        ("def Net(:", "SyntaxError"),
        ("raise SystemExit('no arguments')", "no arguments"),
        (NET + "        self.size = {}['width']", "KeyError: 'width'"),
        (NET + "    def state_dict(self): return 1 / 0", "ZeroDivisionError"),
        (NET + "        self.register_load_state_dict_post_hook(lambda *_: 1 / 0)", "ZeroDivision"),
        (NET + "    def train(self, mode): return 1 / 0", "ZeroDivisionError"),
        (NET + "    def forward(self, x): return 1 / 0", "ZeroDivisionError"),
    ],
    ids=["factory", "syntax", "exit", "constructor", "state", "hook", "train", "forward"],
)
def test_an_error_in_the_users_code_is_not_our_bug(
    run, pairs, tmp_path, monkeypatch, code, problem
):
    (tmp_path / "faulty.py").write_text(code)
    (tmp_path / "own.yaml").write_text("{backbone: {name: faulty.Net}, input_size: [3, 16, 16]}")
    torch.save(nn.Conv2d(3, 8, 16).state_dict(), tmp_path / "own.pt")
    monkeypatch.syspath_prepend(tmp_path)
    for line in ("evaluate own.pt pairs.bin --config own.yaml", "export own.yaml own.pt out.xml"):
        outcome = run(line)
        sys.modules.pop("faulty", None)
        assert_refused(outcome, "Net", problem)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_foreign_file_with_a_fixed_batch_that_normalises_needs_no_torch(model, pairs, tmp_path):
    class Normalising(nn.Sequential):
        def forward(self, x):
            return super().forward((x - 127.5) / 127.5)

    torch.onnx.export(
        Normalising(*model), (torch.zeros(5, 3, SIZE, SIZE),), tmp_path / "other.onnx", dynamo=False
    )
    assert not onnx.load(tmp_path / "other.onnx").metadata_props
    code = "import sys; sys.modules['torch'] = None; from pyshard.cli import main; main()"
    command = [sys.executable, "-c", code, "evaluate", "other.onnx", "pairs.bin", "--json"]
    command += ["--mean", "0", "--scale", "1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert_scores((result.returncode, result.stdout, result.stderr), reference(model, pairs))


def test_the_table_and_the_plot_show_each_file_by_its_own_name(run, model, pairs, tmp_path):
    (tmp_path / "_$x$.bin").write_bytes(pickle.dumps((pairs[0], [True] * len(pairs[1]))))
    line = "evaluate net.pt pairs.bin _$x$.bin --config net.json --plot roc.svg"
    status, output, errors = run(line)
    heading, first, second, *_ = output.splitlines()
    assert (status, "TAR at FAR 0.001" in heading) == (0, True)
    assert first.split()[:3] == ["pairs.bin", "151", f"{reference(model, pairs).accuracy:.2%}"]
    assert second.split()[-1] == "-"
    assert "All 151 pairs are of the same person" in errors
    drawn = (tmp_path / "roc.svg").read_text()
    assert [drawn.count(f"<!-- {x} -->") for x in ("_$x$.bin", "One person", "Two people")] == [
        2,
        2,
        1,
    ]
    assert (run(line)[0], run(f"{line} --overwrite --json")[0]) == (1, 0)


@pytest.mark.parametrize(
    ("line", "status", "problem"),
    [
        ("evaluate pairs.bin net.pt", 1, "net.pt is not a verification file"),
        ("evaluate net.pt pairs.bin", 1, "or to evaluate as --config"),
        ("evaluate net.pt . pairs.bin", 1, "Give one MODEL"),
        ("evaluate net.pt pairs.bin --far nan", 2, "0.005, or 0.5%"),
        ("evaluate absent.onnx pairs.bin", 1, "absent.onnx"),
        ("evaluate empty.onnx pairs.bin", 1, "empty.onnx cannot be loaded"),
        ("evaluate empty.xml pairs.bin", 1, "empty.xml cannot be loaded"),
        ("evaluate empty.onnx pairs.bin --device cuda", 2, "are for a checkpoint"),
        ("evaluate net.pt pairs.bin --config net.json --input-size 3,8,8", 1, "fails on an input"),
        ("evaluate net.pt pairs.bin --config net.json --device gpu", 1, "'gpu' is not a device"),
        ("evaluate net.pt pairs.bin --config net.json --plot roc.txt", 1, "must end in .png"),
        ("evaluate net.pt damaged.bin --config net.json", 1, "Image 1 of damaged.bin is not a"),
        ("export net.json net.pt out.xml --max-drop 0.01", 2, "needs --pairs"),
        ("export net.json net.pt out.xml --pairs pairs.bin --max-drop 5", 2, "0.005, or 0.5%"),
        ("export net.json net.pt out.xml --pairs pairs.bin --max-drop 0.5", 2, "0.5% or 50%"),
        ("export net.json net.pt out.xml --pairs damaged.bin --max-drop 0", 1, "of one kind"),
    ],
)
def test_wrong_uses_are_refused(run, model, pairs, tmp_path, line, status, problem):
    for name in ("empty.onnx", "empty.xml"):
        (tmp_path / name).write_text("nothing")
    (tmp_path / "damaged.bin").write_bytes(pickle.dumps(([pairs[0][0], b"text"], [True])))
    found, _, errors = run(line)
    assert (found, problem in " ".join(errors.split())) == (status, True), errors


def test_an_export_that_keeps_its_accuracy_is_written(run, model, pairs):
    line = "export net.json net.pt out.xml --pairs pairs.bin --max-drop 0 --mean 100 --scale 50"
    status, output, _ = run(line)
    accuracy = reference(model, pairs, lambda x: (x - 100) / 50).accuracy
    assert (status, f"{accuracy:.2%} in torch, {accuracy:.2%} exported" in output) == (0, True)


def test_an_export_that_calibration_has_spoilt_is_refused(run, model, pairs, tmp_path, monkeypatch):
    def spoil(model, _):
        model[0].weight.data[1:] = 0

    monkeypatch.setattr(quantization, "quantize", spoil)
    np.save(tmp_path / "images.npy", EXAMPLE.numpy())
    line = "export net.json net.pt out.xml --int8 --images images.npy --pairs pairs.bin --max-drop"
    status, _, errors = run(f"{line} 0.5%")
    assert (status, "may drop by only 0.50%, so nothing was written" in errors) == (1, True), errors
    assert not list(tmp_path.glob("*out*"))
    assert run(f"{line} 50%")[0] == 0


@pytest.mark.parametrize(
    ("options", "mean", "scale"),
    [("--images train.rec", 127.5, 127.5), ("--images . --mean 100 --scale 50", 100, 50)],
)
def test_an_export_calibrates_on_records_from_all_over_the_set(
    run, model, tmp_path, monkeypatch, options, mean, scale
):
    greys = np.arange(600) // 3
    records = [(n, 0, png(np.full((5, 7, 3), grey))) for n, grey in enumerate(greys)]
    write_records(tmp_path / "train.rec", records)
    seen = []
    monkeypatch.setattr(quantization, "quantize", lambda _, batches: seen.extend(batches))
    status, _, errors = run(f"export net.json net.pt out.xml --int8 {options}")
    assert status == 0, errors
    expected = torch.tensor((greys[::2] - mean) / scale).float().view(-1, 1, 1, 1)
    torch.testing.assert_close(torch.cat(seen), expected.expand(-1, 3, SIZE, SIZE))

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
from PIL import Image
from torch import nn

from pyshard.data import score_pairs
from pyshard.models import export, quantization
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


def assert_scores(outcome, expected):
    status, output, errors = outcome
    assert status == 0, errors
    (result,) = json.loads(output)["results"]
    assert (result["accuracy"], result["std"]) == pytest.approx((expected.accuracy, expected.std))
    assert result["tar"] == {far: expected.tar(float(far)) for far in result["tar"]}


def test_a_checkpoint_is_scored_on_each_image_and_its_mirror(run, model, pairs):
    line = "evaluate net.pt pairs.bin --config net.json --json --far 0.1 --far 0.3 --batch-size 7"
    assert_scores(run(line), reference(model, pairs))
    other = reference(model, pairs, lambda x: (x.flip(1) - 100) / 50)
    assert other.accuracy != reference(model, pairs).accuracy
    assert_scores(run(f"{line} --bgr --mean 100 --scale 50"), other)


def test_a_stock_network_needs_no_configuration_and_gets_its_own_colours(run, pairs, tmp_path):
    model = randomised(small_iresnet((1, 1, 1, 1), positions=1))
    torch.save(model.state_dict(), tmp_path / "stock.pt")
    outcome = run("evaluate stock.pt pairs.bin --json --far 30%")
    assert_scores(outcome, reference(model, pairs))
    printed = json.loads(outcome[1])
    assert (printed["input_size"], list(printed["results"][0]["tar"])) == ([3, 16, 16], ["0.3"])
    assert "16 x 16 is taken" in outcome[2]
    assert run("evaluate stock.pt pairs.bin --input-size 3,14,14")[::2] == (0, "")
    state = ir_state()
    torch.save(state, tmp_path / "plain.pt")
    torch.save(prefixed("model.", state), tmp_path / "adaface.pt")
    line = "pairs.bin --input-size 3,16,32 --far 0.1 --far 0.3 --far 0.5"
    tables = [
        run(f"evaluate {each} {line}")[1] for each in ("adaface.pt", "plain.pt --bgr", "plain.pt")
    ]
    assert tables[0] == tables[1] != tables[2]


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
    status, _, errors = run(line)
    assert (status, "Pass --bgr" in errors) == (0, True), errors
    assert run(f"{line} --bgr")[::2] == (0, "")


@pytest.mark.parametrize("name", ["net.onnx", "net.xml"])
@pytest.mark.parametrize("scaling", [{}, {"mean": 127.5, "scale": 127.5}], ids=["", "baked"])
def test_our_exports_say_whether_they_normalise(run, model, pairs, tmp_path, name, scaling):
    export(model, tmp_path / name, EXAMPLE, **scaling)
    assert_scores(run(f"evaluate {name} pairs.bin --json"), reference(model, pairs))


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
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert_scores((result.returncode, result.stdout, result.stderr), reference(model, pairs))
    assert "given pixels from 0 to 255" in result.stderr


def test_the_table_and_the_plot_show_each_file_by_its_own_name(run, model, pairs, tmp_path):
    (tmp_path / "_$x$.bin").write_bytes(pickle.dumps((pairs[0], [True] * len(pairs[1]))))
    line = "evaluate net.pt pairs.bin _$x$.bin --config net.json --plot roc.svg"
    status, output, errors = run(line)
    heading, first, second = output.splitlines()
    assert (status, "TAR at FAR 0.001" in heading) == (0, True)
    assert first.split()[:3] == ["pairs.bin", "151", f"{reference(model, pairs).accuracy:.2%}"]
    assert second.split()[-1] == "-"
    assert "All 151 pairs are of the same person" in errors
    assert "<!-- _$x$.bin -->" in (tmp_path / "roc.svg").read_text()
    assert (run(line)[0], run(f"{line} --overwrite --json")[0]) == (1, 0)


@pytest.mark.parametrize(
    ("line", "status", "problem"),
    [
        ("evaluate pairs.bin net.pt", 1, "net.pt is not a verification file"),
        ("evaluate net.pt pairs.bin", 1, "Name its class in a CONFIG"),
        ("evaluate net.pt . pairs.bin", 2, "Give one MODEL"),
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
    status, _, errors = run(f"{line} 0.5")
    assert (status, "For percent, write 0.5%" in errors) == (0, True)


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

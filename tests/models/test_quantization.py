import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyshard
from pyshard import PyshardError
from pyshard.checkpoint.io.arrays import InMemory
from pyshard.models import (
    ModuleConfig,
    count_parameters,
    create_module,
    get_nncf_version,
    is_accuracy_aware_training_set,
    is_in_nncf_tracing,
    is_nncf_enabled,
    load_checkpoint,
    nncf_trace,
    no_nncf_trace,
    quantize,
    restore_quantized,
    save_modules,
)
from pyshard.models.libraries import require
from pyshard.models.quantization import nncf2
from tests.models import nets
from tests.models.nets import Branchy, Tiny, assert_reproduces, assert_same_state, outputs

IMAGES = nets.recorded("nncf3_qat", "input")
BRANCHY = "nncf27_branchy"


def hook_names(model):
    config = require("nncf.torch", "This test").get_config(model)
    return [name for entry in config["compression_state"] for name in entry["hook_names_in_model"]]


@pytest.mark.parametrize("name", [*nets.QUANTIZED, BRANCHY])
def test_a_restored_model_gives_the_recorded_outputs(name, tmp_path):
    make = Branchy if name == BRANCHY else Tiny
    model = make()
    assert restore_quantized(model, nets.path(name), IMAGES) is model
    assert model.training
    assert_reproduces(model, name)
    torch.save(model.state_dict(), tmp_path / "again.pt")
    assert_reproduces(restore_quantized(make(), tmp_path / "again.pt", IMAGES), name)


# The first two are ranges that NNCF 2.7.0 and NNCF 3 widen differently.
@pytest.mark.parametrize(
    ("stored", "used_by_nncf_2"),
    [((-2.0, 3.0), [-2.035714, 3.035714]), ((-2.0, 2.5), [-2.05, 2.55]), ((0.5, 2.0), [0.0, 2.5])],
)
def test_a_legacy_asymmetric_quantizer_keeps_its_zero_point(stored, used_by_nncf_2):
    spec = {"num_bits": 8, "half_range": False, "narrow_range": False}
    arrays = [InMemory(np.float32([value])) for value in stored]
    upgraded = nncf2._range_with_exact_zero(*arrays, spec)
    tune = require("nncf.torch.quantization.quantize_functions", "This test").TuneRange.apply
    used = tune(*(torch.tensor(each.load()) for each in upgraded.values()), 256)
    assert [each.item() for each in used] == pytest.approx(used_by_nncf_2, abs=1e-5)


class Checkpointed(Tiny):
    is_reentrant = None

    def forward(self, x):
        x = self.act1(self.bn1(self.conv1(x)))
        if self.is_reentrant is None:
            x = self.conv2(x)
        else:
            x = checkpoint(self.conv2, x, use_reentrant=self.is_reentrant)
        return self.features(self.fc(self.act2(self.bn2(x)).flatten(1)))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_is_refused_inside_a_quantized_model_but_not_around_it(
    is_reentrant,
):
    model, images = quantize(Checkpointed(), [IMAGES]), IMAGES.clone().requires_grad_()
    (expected,) = torch.autograd.grad(model(images).square().sum(), model.conv2.weight)
    checkpoint(model, images, use_reentrant=is_reentrant).square().sum().backward()
    torch.testing.assert_close(model.conv2.weight.grad, expected)
    model.is_reentrant = is_reentrant
    with pytest.raises(PyshardError, match="without its quantizers"):
        model(images).sum().backward()


class RenamedArgument(Tiny):
    def forward(self, images):
        return super().forward(images)


class SkipsActivation(Tiny):
    def forward(self, x):
        x = self.act2(self.bn2(self.conv2(self.bn1(self.conv1(x)))))
        return self.features(self.fc(x.flatten(1)))


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (RenamedArgument, "nncf3_qat", "1 of the 6 quantizers .* did not fire: x__0"),
        (SkipsActivation, "nncf3_qat", "did not fire: act1/prelu"),
        (SkipsActivation, "otx1_nncf27", r"would not fire.*PReLU\[act1\]"),
        (lambda: Tiny(4), "nncf3_qat", r"fc.weight is \(16, 256\) in the file"),
        (Tiny, "mmcv_style", "describes no quantizers"),
    ],
)
def test_a_refused_model_is_left_as_it_was(make, name, message):
    before = copy.deepcopy(model := make())
    with pytest.raises(RuntimeError, match=message):
        restore_quantized(model, nets.path(name), IMAGES)
    assert_same_state(model, before)


def entry(**changes):
    return lambda config: {"compression_state": [config["compression_state"][0] | changes]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (entry(module_path="this"), "malformed.*untrusted"),
        (entry(module_config={}), "malformed"),
        (lambda config: config | {"trace_parameters": True}, "NNCF 2's get_config"),
        (lambda config: config | {"builder_state": {"filter_pruning": {}}}, "filter_pruning"),
    ],
)
def test_a_description_that_cannot_be_restored_is_refused(tmp_path, change, message):
    config, state = load_checkpoint(Tiny(), nets.path("nncf3_qat"))
    torch.save({"state_dict": state, "nncf_config": change(config)}, tmp_path / "a.pt")
    with pytest.raises(PyshardError, match=message):
        restore_quantized(Tiny(), tmp_path / "a.pt", IMAGES)


def test_quantize_gives_what_nncf_gives():
    nncf, model = require("nncf", "This test"), Tiny().eval()
    batches = IMAGES.split(2)
    expected = nncf.quantize(copy.deepcopy(model), nncf.Dataset(batches), subset_size=3)
    before = outputs(model)
    assert quantize(model, ((x.numpy(), "labels") for x in batches), subset_size=3) is model
    assert torch.equal(outputs(model), outputs(expected))
    assert 1e-4 < (outputs(model) - before).abs().max() < 0.2


def test_a_shared_module_stays_shared_and_is_saved_with_its_quantizers(tmp_path):
    path = tmp_path / "a.pt"
    config = ModuleConfig("tests.models.nets.Branchy", shared_module_key="a", save_path=path)
    holder = nn.Sequential(create_module(config))
    quantize(create_module(config), [IMAGES])
    save_modules()
    assert len(torch.load(path, weights_only=True)) > len(Branchy().state_dict())
    restored = restore_quantized(Branchy(), path, IMAGES)
    assert torch.equal(outputs(restored), outputs(holder))
    # An optimizer's state is stored by position.
    assert list(dict(restored.named_parameters())) == list(dict(holder[0].named_parameters()))


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = self.right = Tiny()

    def forward(self, x):
        return self.left(x) + self.right(x.flip(-1))


def test_a_module_shared_inside_the_model_stays_shared(tmp_path):
    torch.save((model := quantize(Twins(), [IMAGES])).state_dict(), tmp_path / "a.pt")
    restored = restore_quantized(Twins(), tmp_path / "a.pt", IMAGES)
    assert restored.left is restored.right
    assert torch.equal(outputs(restored), outputs(model))


def test_a_frozen_module_stays_frozen():
    model = quantize(create_module(ModuleConfig("tests.models.nets.Tiny", freeze=True)), [IMAGES])
    before = copy.deepcopy(model)
    model.train()(IMAGES)
    assert count_parameters(model) == 0
    assert_same_state(model, before)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = Tiny(), pyshard.PartialFC(16, 5)

    def forward(self, x):
        return self.head(self.backbone(x), torch.arange(len(x)) % 5)


@pytest.mark.parametrize(
    ("make", "data", "options", "message"),
    [
        (Tiny, [], {}, "data is empty"),
        (Tiny, IMAGES, {}, "must give batches"),
        (Tiny, [{"image": IMAGES}], {}, "nncf.Dataset"),
        (Tiny, [IMAGES[:, :2]], {}, r"fails on an input of shape \(8, 2, 8, 8\)"),
        (Tiny, [IMAGES, IMAGES / 0], {}, "Batch 1 of data holds NaN"),
        (Tiny, [IMAGES], {"subset": 3}, "Did you mean 'subset_size'"),
        (nn.Identity, [IMAGES], {}, "nothing to quantize"),
        (nn.Sequential, [IMAGES], {}, "bare nn.Sequential"),
        (lambda: nn.DataParallel(Tiny()), [IMAGES], {}, "before wrapping"),
        (lambda: quantize(Tiny(), [IMAGES]), [IMAGES], {}, "already quantized"),
        (Classifier, [IMAGES], {}, "backbone alone"),
    ],
)
def test_quantize_explains_bad_arguments(make, data, options, message):
    with pytest.raises(PyshardError, match=message):
        quantize(make(), data, **options)


def test_the_head_keeps_itself_out_of_the_trace():
    nncf = require("nncf", "This test")
    model = nncf.quantize(Classifier(), nncf.Dataset([IMAGES]), subset_size=1)
    assert len(hook_names(model)) == 6
    assert not [name for name in hook_names(model) if "head" in name or "features" in name]
    model.train()(IMAGES).backward()
    assert model.backbone.conv1.weight.grad.any()


class Switching(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.shown, self.after = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        self.seen = [is_in_nncf_tracing()]
        with no_nncf_trace():
            with no_nncf_trace():
                self.seen.append(is_in_nncf_tracing())
            x = self.hidden(x)
            with nncf_trace():
                self.seen.append(is_in_nncf_tracing())
                x = self.shown(x)
            self.seen.append(is_in_nncf_tracing())
        try:
            with no_nncf_trace():
                raise KeyError
        except KeyError:
            self.seen.append(is_in_nncf_tracing())
        return self.after(x)


def test_the_contexts_nest_and_survive_exceptions():
    (model := Switching())(IMAGES)
    assert model.seen == [False] * 5
    quantize(model, [IMAGES], fast_bias_correction=True)(IMAGES)
    assert model.seen == [True, False, True, False, True]
    assert not is_in_nncf_tracing()
    weights = [name for name in hook_names(model) if name.endswith("__1.0")]
    assert sorted(weights) == ["pre_hooks.after/linear/0__1.0", "pre_hooks.shown/linear/0__1.0"]


def test_the_questions_about_nncf():
    assert is_nncf_enabled()
    assert get_nncf_version() == require("nncf", "This test").__version__
    assert is_accuracy_aware_training_set({"accuracy_aware_training": {}})
    assert not is_accuracy_aware_training_set({"compression": []})

"""The stock networks, and loading them from any trainer's weights."""

import json
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyshard import (
    AdaFace,
    PartialFC,
    PyshardError,
    PyshardWarning,
    convert,
    load_training_state,
    open_checkpoint,
    save_training_state,
)
from pyshard.checkpoint.backbones import families, networks
from pyshard.errors import ConfigError, WeightsError
from pyshard.models import (
    ImageInput,
    ModuleRegistry,
    create_module,
    load_backbone,
    load_checkpoint,
    quantize,
)
from tests.checkpoint import full_runs
from tests.checkpoint.full_runs import randomised, small_iresnet, small_mbf, write_arcface_torch
from tests.notices import ANY, allow

# Of arcface_torch's classes, at an embedding size of 512.
PARAMETERS = {
    "iresnet18": 24_025_600,
    "iresnet34": 34_139_328,
    "iresnet50": 43_590_848,
    "iresnet100": 65_156_160,
    "iresnet200": 118_833_920,
    "mbf": 2_059_520,
    "mbf_large": 6_314_880,
}


def saved(tmp_path, content, name="weights.pt"):
    torch.save(content, tmp_path / name)
    return tmp_path / name


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def ir_state():
    """An IR net's weights, from those of a small iresnet."""
    state = randomised(small_iresnet()).state_dict()
    network = networks.IResNet(blocks=(2, 1, 1, 1))
    lacking = ("layer1.0.downsample", "features.weight", "features.bias")
    names = families.IR.names.of(network)
    return {name: state[key] for key, name in names.items() if not key.startswith(lacking)}


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_stock_networks_have_arcface_torchs_sizes(name):
    with torch.device("meta"):
        model = create_module({"name": name})
        assert model(torch.empty(2, 3, 112, 112)).shape == (2, 512)
    assert sum(each.numel() for each in model.parameters()) == PARAMETERS[name]


def test_arcface_torchs_weights_load_strictly(full_run):
    run = full_run("torch_mbf")
    model = create_module({"name": "mbf", "params": {"embedding_size": 128}})
    model.load_state_dict(torch.load(run.path / "checkpoint_gpu_0.pt")["state_dict_backbone"])
    run.assert_embeddings(model)


def test_a_program_may_have_its_own_class_under_a_stock_name():
    with ModuleRegistry() as registry:
        registry.register("iresnet50", nn.Identity)
        assert isinstance(create_module({"name": "iresnet50"}), nn.Identity)
    with pytest.raises(ConfigError, match="It takes: embedding_size"):
        create_module({"name": "iresnet50", "params": {"num_features": 8}})


@pytest.mark.parametrize("name", full_runs.NAMES)
def test_each_trainers_network_gives_its_embeddings(full_run, name):
    run = full_run(name)
    streams = torch.get_rng_state()
    model = load_backbone(run.path)
    assert torch.equal(torch.get_rng_state(), streams)
    assert not model.training
    assert model.embedding_size == run.info["dim"]
    run.assert_tensors(model.state_dict())
    run.assert_embeddings(model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: small_iresnet((1, 3, 2, 1)),
        lambda: small_mbf(scale=3, blocks=(2, 1, 3, 1)),
        lambda: create_module({"name": "iresnet18"}, embedding_size=5, input_size=[1, 20, 16]),
    ],
)
def test_other_depths_and_sizes_are_recognised(tmp_path, make):
    state = randomised(make()).state_dict()
    assert_close(load_backbone(saved(tmp_path, state)).state_dict(), state, rtol=0, atol=0)


def test_the_network_is_found_under_wrappers_and_beside_a_head(tmp_path):
    state = small_mbf().state_dict()
    for content in (
        prefixed("module.", state) | {"module.head.kernel": torch.ones(8, 11)},
        {"state_dict": prefixed("module.net._orig_mod.", state) | {"loss.weight": torch.ones(2)}},
        {"epoch": 2, "student": state, "alias": state},
    ):
        assert_close(load_backbone(saved(tmp_path, content)).state_dict(), state)


def test_several_networks_need_a_key(tmp_path):
    student, teacher = small_mbf().state_dict(), small_mbf(scale=1).state_dict()
    path = saved(tmp_path, {"state_dict": prefixed("net.", student) | prefixed("ema.", teacher)})
    with pytest.raises(WeightsError, match=r"several networks: 'state_dict.net', 'state_dict.ema'"):
        load_backbone(path)
    assert_close(load_backbone(path, key="ema").state_dict(), teacher)
    with pytest.raises(WeightsError, match="has no part 'emma'"):
        load_backbone(path, key="emma")


def test_an_average_does_not_stand_in_for_a_model_that_nearly_fits(tmp_path):
    state = small_mbf().state_dict()
    path = saved(tmp_path, {"model": state | {"projection.weight": torch.ones(8, 8)}, "ema": state})
    with pytest.raises(WeightsError, match=r"projection.weight is unexpected.*load_checkpoint"):
        load_backbone(path)


def test_an_unknown_network_is_refused_with_the_remedy(cases):
    with pytest.raises(WeightsError, match=r"not one that pyshard recognises.*Build the model"):
        load_backbone(cases["torch_v2_sgd"].path)


def test_an_ir_net_stays_the_same_function_in_training(tmp_path):
    model = load_backbone(saved(tmp_path, ir_state())).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    model(torch.randn(4, 3, 16, 32)).square().sum().backward()
    optimizer.step()
    x = torch.randn(2, 64, 4, 4) * 3 + 1
    assert_close(model.train().layer1[0].downsample(x), x[:, :, ::2, ::2])
    assert not model.features.bias.any()
    assert model.conv1.weight.grad.any()


@allow(
    "other tensors are left out",
    "lacks what",
    "kept as it is",
    "does not record its",
    "buffers are left",
)
def test_an_adaface_file_carries_its_network_counters_and_statistics(tmp_path):
    head = {"head.kernel": torch.randn(8, 11), "head.batch_mean": torch.tensor([23.5])}
    head["head.batch_std"] = torch.tensor([2.5])
    weights = ir_state()
    path = saved(tmp_path, {"epoch": 3, "state_dict": prefixed("model.", weights) | head})
    source = open_checkpoint(path, key="state_dict.head.kernel", class_axis=1)
    convert(source, tmp_path / "new", format="arcface-torch")
    assert_close(dict(torch.load(tmp_path / "new" / "model.pt")), weights)

    convert(source, tmp_path / "ours", format="pyshard")
    for each in (source, tmp_path / "ours"):
        state = {"backbone": load_backbone(path), "head": PartialFC(8, 11, margin=AdaFace())}
        state["backbone"].conv1.weight.data.zero_()
        assert load_training_state(each, state) == {"epoch": 3}
        assert_close(state["backbone"].conv1.weight.data, weights["input_layer.0.weight"])
        assert (state["head"].margin.batch_mean, state["head"].margin.batch_std) == (23.5, 2.5)


def test_an_ir_run_resumes_with_its_momentum_in_the_backbone_that_load_backbone_builds(tmp_path):
    weights = ir_state()
    names = [name for name in weights if "running" not in name]
    state = {n: {"momentum_buffer": 2 * weights[name]} for n, name in enumerate(names)}
    state[len(names)] = {"momentum_buffer": torch.ones(11, 8)}
    settings = {"lr": 0.1, "momentum": 0.9, "dampening": 0}
    groups = [settings | {"params": each} for each in (list(range(len(names))), [len(names)])]
    saved(tmp_path, {"state": state, "param_groups": groups}, "optimizer.pt")
    saved(tmp_path, prefixed("net.", weights), "model.pt")
    saved(tmp_path, {"partial_fc.weight": torch.ones(11, 8)}, "classifier_rank0.pt")

    def resume(backbone):
        head = PartialFC(8, 11)
        optimizer = torch.optim.SGD([head.weight, *backbone.parameters()], lr=1, momentum=0.5)
        load_training_state(tmp_path, {"backbone": backbone, "head": head, "optimizer": optimizer})
        return optimizer

    optimizer = resume(backbone := load_backbone(tmp_path))
    for each in filter(lambda each: each.requires_grad, backbone.parameters()):
        assert_close(optimizer.state[each]["momentum_buffer"], 2 * each.data)
    with pytest.raises(PyshardError, match="trains as another network"):
        resume(small_iresnet())


@allow("no place for", "lacks what", "does not record its")
def test_an_unusual_input_is_not_lost_on_the_way_to_a_trainer(tmp_path):
    state = {"backbone": small_iresnet(), "head": PartialFC(8, 11)}
    save_training_state(tmp_path / "old", state)
    load_training_state(
        tmp_path / "old", state := state | {"input": ImageInput([3, 16, 32], "bgr")}
    )
    save_training_state(tmp_path / "run", state)
    with pytest.raises(PyshardError, match=r"order='bgr'.*--no-strict"):
        convert(tmp_path / "run", tmp_path / "new", format="arcface-torch")
    convert(tmp_path / "run", tmp_path / "dcp", format="dcp")
    with pytest.warns(PyshardWarning, match="order='bgr'"):
        load_backbone(tmp_path / "dcp")


@pytest.mark.parametrize("line", ["color_space: {}", "  color_space: '{}'  # a comment\r"])
def test_cvlface_is_said_to_expect_bgr_if_its_settings_say_so(tmp_path, run, line):
    saved(tmp_path, prefixed("net.", ir_state()), "model.pt")
    saved(tmp_path, {"partial_fc.weight": torch.ones(11, 8)}, "classifier_rank0.pt")
    (tmp_path / "config.yaml").write_text("dataset:\n  num_classes: 11\n  color_space: BGR\n")
    (tmp_path / "model.yaml").write_text(line.format("RGB"))
    load_backbone(tmp_path)
    (tmp_path / "model.yaml").write_text(line.format("BGR"))
    for source in (tmp_path, tmp_path / "model.pt", open_checkpoint(tmp_path)):
        with pytest.warns(PyshardWarning, match="order='bgr'"):
            load_backbone(source)
    assert "order='bgr'" in run(f"inspect {tmp_path}")[1]


def test_load_checkpoint_translates_a_paddle_run_or_its_weights_file(full_run):
    run = full_run("plsc23_r18")
    for source in (run.path, run.path / "latest.pdparams"):
        model = create_module({"name": "iresnet18"}, embedding_size=64)
        load_checkpoint(model, source, strict=True)
        run.assert_tensors(model.state_dict())
    holder = nn.ModuleDict({"backbone": create_module({"name": "iresnet18"}, embedding_size=64)})
    load_checkpoint(holder, run.path, strict=True)
    run.assert_tensors(holder.backbone.state_dict())
    with pytest.raises(WeightsError, match=r"fc.weight is \(64, 25088\) in the file and \(8,"):
        load_checkpoint(
            create_module({"name": "iresnet18"}, embedding_size=8), run.path, strict=True
        )


def test_load_checkpoint_freezes_what_an_ir_net_lacks(tmp_path):
    path, model = saved(tmp_path, ir_state()), small_iresnet()
    load_checkpoint(model, path, strict=True)
    assert_close(model.state_dict(), load_backbone(path).state_dict())
    x = torch.randn(2, 64, 4, 4) * 3 + 1
    assert_close(model.train().layer1[0].downsample(x), x[:, :, ::2, ::2])


@pytest.fixture
def plsc_params(tmp_path):
    model = randomised(small_iresnet())
    with pytest.warns(PyshardWarning):
        convert(write_arcface_torch(tmp_path / "run", model), tmp_path / "plsc", format="plsc-2.3")
    return model, pickle.loads((tmp_path / "plsc" / "latest.pdparams").read_bytes())


def test_a_paddle_state_dict_is_recognised_by_its_variables(tmp_path, plsc_params):
    """As FresResNet's is, whose keys are PLSC 2.3's but for their form of a stage's name."""
    model, params = plsc_params
    names = families.PLSC_23.names.of(networks.IResNet(blocks=(2, 1, 1, 1)))
    variables = families.PLSC_22.names.of(networks.IResNet(blocks=(2, 1, 1, 1)))
    state = {f"any.{index}": params[name] for index, name in enumerate(names.values())}
    state["StructuredToParameterName@@"] = dict(zip(state, variables.values(), strict=True))
    (tmp_path / "net.pdparams").write_bytes(pickle.dumps(state, protocol=4))
    assert_close(load_backbone(tmp_path / "net.pdparams").state_dict(), model.state_dict())


@pytest.mark.parametrize("outputs", [4, 3])
def test_a_paddle_linear_is_transposed_if_the_file_says_that_it_is_one(tmp_path, outputs):
    weight, path = np.arange(4.0 * outputs, dtype="f").reshape(4, outputs), tmp_path / "a.pdparams"
    table = {"StructuredToParameterName@@": {"weight": "linear_0.w_0"}}
    path.write_bytes(pickle.dumps({"weight": weight} | table, protocol=4))
    load_checkpoint(model := nn.Linear(4, outputs, bias=False), path)
    np.testing.assert_array_equal(model.weight.data, weight.T)
    path.write_bytes(pickle.dumps({"weight": weight}, protocol=4))
    with pytest.raises(WeightsError, match=r"which way these lie|Of another shape"):
        load_checkpoint(model, path)


def test_a_quantized_network_gives_its_float_weights_and_says_so(tmp_path):
    model = small_iresnet((1, 1, 1, 1)).eval()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    quantize(model, [torch.randn(2, 3, 16, 32)])
    with pytest.warns(PyshardWarning, match="only its float weights"):
        loaded = load_backbone(saved(tmp_path, model.state_dict()))
    assert_close(loaded.conv1.weight, state["conv1.weight"])


@allow(ANY)
def test_export_needs_no_configuration_for_a_recognised_network(run, tmp_path):
    model = randomised(small_iresnet((1, 1, 1, 1), positions=4)).eval()
    convert(write_arcface_torch(tmp_path / "run", model), "plsc", format="plsc")
    assert run("export plsc face.onnx --input-size 3,32,32")[0] == 0
    session = onnxruntime.InferenceSession("face.onnx")
    images = torch.randn(3, 3, 32, 32)
    (embeddings,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    assert full_runs.relative(embeddings, model(images).detach()) < 1e-4


def test_export_asks_for_what_it_cannot_recognise(run, tmp_path):
    status, _, errors = run("export {torch_v2_sgd} face.onnx")
    assert (status, "to export as CONFIG" in " ".join(errors.split())) == (1, True)
    status, _, errors = run(f"export {saved(tmp_path, small_iresnet().state_dict())} face.onnx")
    assert (status, "--input-size" in errors) == (1, True)
    (tmp_path / "net.json").write_text(json.dumps({"backbone": {"name": "mbf"}}))
    status, _, errors = run("export net.json weights.pt")
    assert (status, "CONFIG CHECKPOINT OUT" in errors) == (2, True)

import copy
import os

import pytest
import torch
from torch import nn

import pyshard
from pyshard import PyshardError, PyshardWarning
from pyshard.models import (
    ModuleConfig,
    ModuleRegistry,
    count_parameters,
    create_module,
    register_module,
    save_modules,
)
from tests.models import nets
from tests.models.nets import Tiny, assert_reproduces, assert_same_state

TINY = "tests.models.nets.Tiny"


def test_a_module_is_built_by_name_or_path_with_its_arguments(registry):
    registry.register("linear", nn.Linear)
    for name in ("linear", "torch.nn.Linear"):
        layer = create_module(ModuleConfig(name, {"out_features": 2}), 3, bias=False)
        assert (layer.weight.shape, layer.bias) == ((2, 3), None)


def test_create_fn_gets_the_config_and_the_arguments():
    def make(config, inputs, bias):
        return nn.Linear(inputs, config.params["size"], bias)

    config = ModuleConfig("anything", {"size": 2}, shared_module_key="a")
    first, second = (create_module(config, 3, create_fn=make, bias=False) for _ in range(2))
    assert (first is second, first.weight.shape) == (True, (2, 3))


@pytest.mark.parametrize("name", [TINY, "torch.nn.Sequential", "torch.nn.ModuleList"])
def test_a_key_and_a_factory_give_one_module(name):
    first = create_module(ModuleConfig(name, shared_module_key="a"))
    assert create_module({"name": name, "shared_module_key": "a", "params": {}}) is first
    assert create_module(ModuleConfig(name, shared_module_key="b")) is not first
    assert create_module(ModuleConfig(name)) is not create_module(ModuleConfig(name))
    assert type(create_module(ModuleConfig("torch.nn.ReLU", shared_module_key="a"))) is nn.ReLU


def test_a_name_and_a_path_of_one_factory_share(registry):
    registry.register("tiny", Tiny)
    first = create_module(ModuleConfig("tiny", {"size": 4}, shared_module_key="a"))
    assert create_module(ModuleConfig(TINY, shared_module_key="a"), size=4) is first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": {"size": 8}}, "size: first 16, now 8"),
        ({"params": None}, "size: first 16, now not given"),
        ({"freeze": True}, "freezing"),
        ({"load_path": "a.pt"}, "the load_path"),
        ({"save_path": "a.pt"}, "the save_path"),
    ],
)
def test_one_key_with_other_settings_is_an_error(change, message):
    config = {"name": TINY, "params": {"size": 16}, "shared_module_key": "a"}
    create_module(config)
    with pytest.raises(ValueError, match=f"share the key 'a' differ in {message}"):
        create_module(config | change)


def test_tensor_arguments_are_compared_by_value():
    config = ModuleConfig("torch.nn.Embedding.from_pretrained", shared_module_key="a")
    assert create_module(config, torch.eye(2)) is create_module(config, torch.eye(2))
    with pytest.raises(ValueError, match="positional arguments"):
        create_module(config, torch.ones(2, 2))


def test_a_registry_can_be_scoped_and_cleared(registry):
    @register_module("test-everywhere")
    class Everywhere(nn.Module):
        pass

    config = ModuleConfig("test-everywhere", shared_module_key="a")
    outer = create_module(config)
    with ModuleRegistry() as inner:
        inner.register("here", Tiny)
        assert ModuleRegistry.current() is inner
        assert create_module(config) is not outer
    assert (create_module(config) is outer, type(outer)) == (True, Everywhere)
    with pytest.raises(KeyError, match="No module is registered as 'here'"):
        create_module(ModuleConfig("here"))
    registry.clear()
    assert create_module(config) is not outer
    with pytest.raises(ValueError, match="is already"):
        register_module("test-everywhere", Tiny)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "mobilefacnet"}, "Did you mean 'mobilefacenet'"),
        ({"name": TINY, "params": {"sise": 3}}, "Cannot build.*Did you mean 'size'"),
        ({"name": TINY, "frezee": True}, "Did you mean 'freeze'"),
        ({"name": TINY, "size": 3}, "go under 'params'"),
        ({"name": TINY, "trust": "false"}, "trust must be true or false"),
        ({"name": TINY, "save_path": "memory://a.pt"}, "must be a local path"),
        ({"name": "collections.OrderedDict"}, "not a torch.nn.Module"),
        ({"name": "mobilefacenet", "params": {"width": 0}}, "width must be a positive"),
        ({"params": {}}, "name must be"),
        ("mobilefacenet", "a mapping with a name"),
    ],
)
def test_a_bad_config_is_explained(config, message):
    with pytest.raises(PyshardError, match=message):
        create_module(config)


def test_a_shared_module_is_loaded_once():
    config = ModuleConfig(TINY, shared_module_key="a", load_path=nets.path("mmcv_style"))
    assert_reproduces(model := create_module(config), "mmcv_style")
    model.fc.bias.data.fill_(7)
    assert create_module(config).fc.bias[0] == 7


def test_a_module_that_failed_to_load_is_not_kept():
    config = ModuleConfig(
        TINY, {"size": 3}, shared_module_key="a", load_path=nets.path("mmcv_style")
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match="does not fit"):
            create_module(config)


def test_a_quantized_load_path_gives_its_tuned_weights_and_says_so():
    with pytest.warns(PyshardWarning, match="restore_quantized"):
        model = create_module(ModuleConfig(TINY, load_path=nets.path("otx1_nncf27")))
    assert_reproduces(model, "otx1_nncf27", "output_float_tuned")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_load_path_needs_trust(tmp_path):
    torch.jit.script(source := Tiny()).save(path := tmp_path / "script.pt")
    with pytest.raises(PyshardError, match="pass trust=True"):
        create_module(ModuleConfig(TINY, load_path=path))
    assert_same_state(create_module(ModuleConfig(TINY, load_path=path, trust=True)), source)


def test_a_head_loads_from_a_trainers_shards(cases):
    path = cases["torch_v2_sgd"].path
    head = create_module(ModuleConfig("partial_fc", load_path=path), 8, 103)
    assert torch.equal(head.weight, torch.from_numpy(pyshard.open_checkpoint(path).read("weight")))


def test_loading_a_head_leaves_the_random_streams_alone(tmp_path):
    create_module(ModuleConfig("partial_fc", save_path=tmp_path / "head"), 8, 5)
    save_modules()
    before = torch.manual_seed(1).get_state()
    create_module(ModuleConfig("partial_fc", load_path=tmp_path / "head"), 8, 5)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "then", [lambda x: x, copy.deepcopy, nn.SyncBatchNorm.convert_sync_batchnorm]
)
def test_a_frozen_module_does_not_change_in_training(then):
    frozen = then(create_module(ModuleConfig(TINY, freeze=True)))
    before = copy.deepcopy(frozen)
    model = nn.Sequential(frozen, nn.Linear(16, 2)).train()
    model(torch.randn(4, 3, 8, 8)).sum().backward()
    assert_same_state(frozen, before)
    assert [name for name, x in model.named_parameters() if x.grad is not None] == [
        "1.weight",
        "1.bias",
    ]
    assert count_parameters(model) == 34


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.npz"])
def test_a_shared_module_is_saved_once_and_loads_again(tmp_path, name):
    config = ModuleConfig(TINY, shared_module_key="a", save_path=(path := tmp_path / "new" / name))
    model, _, _ = create_module(config), create_module(config), create_module(ModuleConfig(TINY))
    for value in (1, 2):
        model.fc.bias.data.fill_(value)
        assert (save_modules(), os.listdir(path.parent)) == ([path], [name])
    assert_same_state(create_module(ModuleConfig(TINY, load_path=path)), model)


def test_two_modules_cannot_have_one_save_path(tmp_path):
    create_module(config := ModuleConfig(TINY, save_path=tmp_path / "a.pt"))
    with pytest.raises(ValueError, match="already has the save_path"):
        create_module(config)


def test_shared_parameters_count_once():
    layer, tied = nn.Linear(3, 2), nn.Linear(3, 2)
    tied.weight = layer.weight
    assert count_parameters(nn.Sequential(layer, layer), tied, layer) == 6 + 2 + 2


def test_mobilefacenet_has_its_published_size_and_takes_any_image():
    published = create_module(ModuleConfig("mobilefacenet", {"input_size": [3, 112, 112]}))
    assert 0.98e6 < count_parameters(published) < 1.02e6
    params = {"embedding_size": 32, "width": 0.25, "depth": 0.3}
    for size in [(56, 48), (17, 9)]:
        for input_size in (None, size):
            small = create_module(ModuleConfig("mobilefacenet", params), input_size=input_size)
            assert small(torch.randn(2, 3, *size)).shape == (2, 32)


def test_a_heads_load_path_must_fill_it(tmp_path):
    pyshard.save_training_state(tmp_path, {"head": pyshard.PartialFC(8, 5)})
    config = ModuleConfig("partial_fc", load_path=tmp_path)
    refusal = pytest.raises(pyshard.PyshardError, match=r"batch_mean.*load_training_state does")
    with pytest.warns(pyshard.PyshardWarning, match="margin was"), refusal:
        create_module(config, 8, 5, margin=pyshard.AdaFace())

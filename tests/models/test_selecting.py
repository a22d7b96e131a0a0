"""A backbone inside something else."""

import argparse
import copy
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.swa_utils import AveragedModel

import pyshard
from pyshard import PyshardWarning
from pyshard.checkpoint.backbones import matching, select
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.io.arrays import zeros
from pyshard.errors import AmbiguousError, WeightsError
from pyshard.models import create_module, load_checkpoint, quantize, restore_quantized
from tests.models import nets
from tests.models.nets import Tiny, assert_same_state
from tests.models.test_loading import arrays, shaped_like

IMAGES = nets.recorded("nncf3_qat", "input")


def holding(**children):
    return nn.ModuleDict(children)


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def assert_loads(source, expected, **options):
    load_checkpoint(model := Tiny(), source, **{"strict": True} | options)
    assert_same_state(model, expected)


def lightning(module, **more):
    optimizer = torch.optim.Adam(module.parameters())
    sum(parameter.sum() for parameter in module.parameters()).backward()
    optimizer.step()
    return {
        "epoch": 3,
        "global_step": 30,
        "pytorch-lightning_version": "2.5.0",
        "state_dict": module.state_dict(),
        "loops": {"fit_loop": {"state_dict": {}}},
        "callbacks": {"ModelCheckpoint{'monitor': 'a.b'}": {"best_model_score": torch.tensor(1.0)}},
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [],
        "hparams_name": "kwargs",
        "hyper_parameters": {"args": argparse.Namespace(lr=0.1)},
        **more,
    }


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "prefix",
    ["model.", "module.", "a.0.b.", "net._orig_mod.", "module.net.module.", "_orig_mod.net."],
)
def test_any_prefix_loads_and_the_head_beside_it_is_no_misfit(saved, prefix, strict):
    state = prefixed(prefix, source := Tiny()) | {"head.kernel": torch.ones(16, 5)}
    assert_loads(saved({"state_dict": state}), source, strict=strict)
    assert_loads(saved(state), source, strict=strict)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"epoch": 3, "net_state_dict": state},
        lambda state: {"best": torch.tensor(0.9), "module": state},
        lambda state: {"model": {"backbone": state, "head": {"weight": torch.ones(5, 16)}}},
        lambda state: {"fc": {"weight": torch.ones(5, 16)}, "nets": {0: [state]}},
        lambda state: (state, 3),
        lambda state: {"net": state, "again": state, "copy": dict(state)},
    ],
)
def test_any_key_loads(saved, wrap):
    assert_loads(saved(wrap((source := Tiny()).state_dict())), source)


def test_a_lightning_file_gives_its_backbone(saved):
    module = holding(model=holding(backbone=Tiny(), head=nn.Linear(16, 5)))
    module["alias"] = module["model"]["backbone"]
    assert_loads(saved(lightning(module)), module["alias"])


def test_lightnings_weight_averaging_gives_the_state_dict_unless_asked(saved):
    average, raw = holding(net=Tiny()), holding(net=Tiny())
    path = saved(lightning(average, current_model_state=raw.state_dict()))
    assert_loads(path, average["net"])
    assert_loads(path, raw["net"], key="current_model_state")


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
@pytest.mark.parametrize("side", ["file", "model"])
@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_submodules_wrapper_does_not_matter(saved, wrap, side, prefix):
    source, model = Tiny(), Tiny()
    wrapped = {"file": source, "model": model}[side]
    wrapped.conv2 = wrap(wrapped.conv2)
    load_checkpoint(model, saved(prefixed(prefix, source)), strict=True)
    assert torch.equal(nets.outputs(model), nets.outputs(source))


@pytest.mark.parametrize("prefix", ["", "module.", "net."])
def test_a_model_that_only_holds_the_backbone_takes_its_weights(saved, prefix):
    model = holding(model=holding(backbone=Tiny()))
    load_checkpoint(model, saved(prefixed(prefix, source := Tiny())), strict=True)
    assert_same_state(model["model"]["backbone"], source)


def test_the_models_own_prefix_decides(saved):
    both, model = holding(teacher=Tiny(), student=Tiny()), holding(student=Tiny())
    with pytest.warns(PyshardWarning, match="Not in the model: teacher"):
        load_checkpoint(model, saved({"net": both.state_dict()}))
    assert_same_state(model["student"], both["student"])


def test_several_parts_that_fit_are_listed_and_key_chooses(saved):
    module = holding(model=Tiny(), ema=AveragedModel(Tiny()))
    path = saved(lightning(module))
    before = copy.deepcopy(model := Tiny())
    for key in (None, "state_dict", "best", "state_dict.mod", "epoch", "callbacks"):
        with pytest.raises(WeightsError, match=r"'state_dict.model', 'state_dict.ema.module'"):
            load_checkpoint(model, path, key=key)
    assert_same_state(model, before)
    for key in ("state_dict.ema.module", "state_dict.ema", "ema", "ema."):
        assert_loads(path, module["ema"].module, key=key)
    assert_loads(path, module["model"], key="state_dict.model")
    with pytest.raises(AmbiguousError, match="load_path cannot choose"):
        create_module({"name": "tests.models.nets.Tiny", "load_path": path})
    with pytest.raises(TypeError, match="key must be a dotted name"):
        load_checkpoint(model, path, key=0)


def test_a_key_may_hold_dots_and_leave_out_wrappers(saved):
    first, second, third = Tiny(), Tiny(), Tiny()
    content = {"ema_0.9": first.state_dict(), "ema_0.99": second.state_dict()}
    path = saved(content | {"all": prefixed("module.net.", third) | prefixed("module.b.", first)})
    for key, expected in {"ema_0.9": first, "ema_0.99": second, "all.net": third}.items():
        assert_loads(path, expected, key=key)


def test_a_head_or_a_counter_in_one_part_does_not_decide_for_the_other(saved):
    raw = Tiny().state_dict() | {"head.weight": torch.ones(5, 16)}
    with pytest.raises(AmbiguousError, match="'net', 'ema'"):
        load_checkpoint(Tiny(), saved({"net": raw, "ema": Tiny().state_dict()}))


def test_a_deeper_or_wider_network_does_not_compete(saved):
    model, student, deeper = nets.Branchy(), nets.Branchy(), nets.Branchy()
    deeper.blocks.append(nets.Block())
    load_checkpoint(model, saved(holding(a=deeper, b=student).state_dict()), strict=True)
    assert_same_state(model, student)
    assert_loads(saved(holding(a=Tiny(size=32), b=(source := Tiny())).state_dict()), source)


def test_the_usual_keys_decide_in_their_order(saved):
    models = {key: Tiny() for key in ("ema", "model_state_dict", "model", "state_dict")}
    while len(models) > 1:
        path = saved({key: model.state_dict() for key, model in models.items()})
        assert_loads(path, models["ema"], key="ema")
        assert_loads(path, models.popitem()[1])


def test_another_part_never_stands_in_for_a_model_that_does_not_fit(saved):
    usual, other = Tiny(size=4), Tiny()
    path = saved({"state_dict": usual.state_dict(), "teacher": other.state_dict()})
    for strict in (None, True):
        with pytest.raises(WeightsError, match=r"does not fit.*key \(--key\): 'teacher'"):
            load_checkpoint(Tiny(), path, strict=strict)
    with pytest.warns(PyshardWarning, match="loaded in part"):
        load_checkpoint(model := Tiny(), path, strict=False)
    assert torch.equal(model.conv1.weight, usual.conv1.weight)
    assert_loads(path, other, key="teacher")


def test_by_default_a_head_beside_the_model_is_named_and_a_further_layer_is_refused(saved):
    state = (source := Tiny()).state_dict() | {"projection.weight": torch.ones(5, 16)}
    with pytest.warns(PyshardWarning, match=r"projection\.weight"):
        assert_loads(saved(state), source, strict=None)
    (deeper := nets.Branchy()).blocks.append(nets.Block())
    with pytest.raises(WeightsError, match=r"Not in the model: blocks.*strict=False"):
        load_checkpoint(nets.Branchy(), saved(deeper.state_dict()))


def test_a_stray_name_does_not_hide_the_backbone(saved):
    state = prefixed("backbone.", source := Tiny()) | {"fc.bias": torch.ones(16)}
    assert_loads(saved({"state_dict": state}), source, strict=False)


def test_a_nested_part_that_fits_in_part_has_to_be_named(saved):
    path = saved({"net": prefixed("model.", source := Tiny(size=4))})
    with pytest.raises(WeightsError, match=r"key \(--key\): 'net.model'"):
        load_checkpoint(model := Tiny(), path, strict=False)
    with pytest.warns(PyshardWarning, match=r"'net.model' in .* in part.*fc.weight is \(4, "):
        load_checkpoint(model, path, strict=False, key="net.model")
    assert torch.equal(model.conv2.weight, source.conv2.weight)


def test_a_chance_agreement_is_not_loaded(saved):
    with pytest.raises(WeightsError, match=r"Nothing in .* fits.*tensors under 'net'"):
        load_checkpoint(Tiny(), saved({"net": nets.Branchy().state_dict()}))


def test_an_average_is_not_taken_in_place_of_a_pickled_model(saved):
    model, average = Tiny(), Tiny()
    path = saved({"model": model, "ema": average.state_dict()})
    with pytest.raises(WeightsError, match="trust=True"):
        load_checkpoint(Tiny(), path)
    assert_loads(path, model, trust=True)
    assert_loads(path, average, key="ema")
    assert_loads(saved({"net": holding(a=model)}), model, trust=True)


def test_otx_gives_the_base_weights_of_the_same_part(saved):
    base, tuned = Tiny(), Tiny()
    state = prefixed("nncf_module.backbone.", tuned)
    state["nncf_module.backbone.conv1.pre_ops.0.op.scale"] = torch.ones(8, 1, 1, 1)
    meta = argparse.Namespace(state_to_build=prefixed("backbone.", base), compression_ctrl={})
    path = saved({"state_dict": state, "meta": {"nncf_meta": meta}})
    assert_loads(path, base)
    assert_loads(path, tuned, weights="tuned")


def test_quantizers_come_with_their_part(saved, tmp_path):
    both = holding(student=quantize(Tiny(), [IMAGES]), teacher=Tiny())
    whole = holding(**both, head=pyshard.PartialFC(16, 5))
    pyshard.save_training_state(tmp_path / "run", {"model": whole})
    for path in (saved({"state_dict": both.state_dict()}), tmp_path / "run"):
        restored = restore_quantized(Tiny(), path, IMAGES, key="student")
        assert torch.equal(nets.outputs(restored), nets.outputs(both["student"]))
        assert load_checkpoint(Tiny(), path, key="teacher") == (None, None)


def test_our_own_state_gives_any_module_in_it(tmp_path):
    head, net, ema = pyshard.PartialFC(16, 5), Tiny(), Tiny()
    states = {
        "beside": {"neck": nn.Linear(2, 2), "encoder": net, "head": head},
        "inside": {"system": holding(net=net, head=head)},
        "both": {"ema": ema, "model": holding(net=net, head=head)},
    }
    for name, state in states.items():
        pyshard.save_training_state(tmp_path / name, state)
        assert_loads(tmp_path / name, net)
    assert_loads(pyshard.open_checkpoint(tmp_path / "both"), ema, key="ema")


def save_dcp(state, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=path)
    return path


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net.state_dict(),
        lambda net: {"model": net.state_dict()},
        lambda net: {"model": holding(backbone=net, head=nn.Linear(16, 5, False)).state_dict()},
        lambda net: {"model": net.state_dict(), "head": {"weight": torch.ones(5, 16)}},
        lambda net: {"app": {"net": holding(a=net, b=nn.Linear(3, 3)).state_dict(), "step": 3}},
    ],
)
def test_a_dcp_folder_gives_its_backbone(tmp_path, wrap):
    path = save_dcp(wrap(source := Tiny()), tmp_path / "run")
    assert_loads(path, source)
    assert_loads(path / "__0_0.distcp", source)


def test_a_dcp_folders_keys_are_those_that_were_saved(tmp_path):
    both = holding(backbone=Tiny(), ema=Tiny(), head=nn.Linear(16, 5, False))
    path = save_dcp({"model": both.state_dict()}, tmp_path / "run")
    with pytest.raises(AmbiguousError, match=r"'model.backbone', 'model.ema'"):
        load_checkpoint(Tiny(), path)
    assert_loads(path, both["ema"], key="model.ema")


def test_a_backbones_only_matrix_is_not_taken_for_a_head(tmp_path):
    source, model = (nn.Sequential(nn.Linear(4, 3), nn.PReLU(3)) for _ in range(2))
    load_checkpoint(model, save_dcp({"model": source.state_dict()}, tmp_path), strict=True)
    assert_same_state(model, source)


def test_a_missing_rank_does_not_block_the_backbone(cases, copy_of):
    expected = pyshard.open_checkpoint(cases["torch_v2_sgd"].path).model_state
    model, folder = shaped_like(expected), copy_of("torch_v2_sgd")
    (folder / "checkpoint_gpu_1.pt").unlink()
    torch.save(model.state_dict(), folder / "model.pt")
    load_checkpoint(model, folder, strict=True)
    np.testing.assert_equal(list(arrays(model.state_dict()).values()), list(expected.values()))


def test_an_unknown_class_count_does_not_block_the_backbone(tmp_path):
    for rank in range(2):
        torch.save({"partial_fc.weight": torch.ones(3, 16)}, tmp_path / f"classifier_rank{rank}.pt")
    torch.save(prefixed("net.", source := Tiny()), tmp_path / "model.pt")
    with pytest.raises(AmbiguousError):
        pyshard.open_checkpoint(tmp_path)
    assert_loads(tmp_path, source)


def test_a_tree_that_shares_and_contains_itself_is_searched_once(saved):
    shared = {"x": torch.ones(1)}
    for _ in range(60):
        shared = {"left": shared, "right": shared}
    content = {"shared": shared, "net": (source := Tiny()).state_dict()}
    content["model"] = content
    assert_loads(path := saved(content), source)
    with pytest.raises(WeightsError, match="has no part"):
        load_checkpoint(Tiny(), path, key="model." * 10_000)


def test_only_a_few_of_very_many_parts_are_matched(monkeypatch):
    calls, match = [], matching.match
    monkeypatch.setattr(matching, "match", lambda *args: calls.append(1) or match(*args))
    vector, matrix = zeros((3,), "f4"), zeros((3, 4), "f4")
    state = {f"{index}.bias": vector for index in range(20_000)} | {"19000.weight": matrix}
    part = select.find_weights({"weight": (3, 4), "bias": (3,)}, Part({"net": state}), "big")
    assert (part.key, len(calls) < 50) == ("net.19000", True)

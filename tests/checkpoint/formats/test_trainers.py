"""What we write, as the real torch and Paddle load it and step from it."""

import json
import pickle
import sys
import types

import numpy as np
import paddle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from numpy.testing import assert_allclose, assert_equal
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import pyshard
from pyshard import Partition, PyshardWarning, convert, remap
from tests.checkpoint.arcface_trainer import backbone, optimizer_for, resume_and_step
from tests.checkpoint.cases import said
from tests.notices import (
    ANY,
    BUFFERS,
    DIVIDED_GRADIENT,
    GUESSED_SETTINGS,
    HEAD_ALONE,
    LACKING,
    RANKS_DIFFER,
    SAMPLED_STATE,
    SCHEDULE,
    STATE_OF_RANK_0,
    TEMPLATE,
    allow,
)


@allow(RANKS_DIFFER, SCHEDULE)
@pytest.mark.parametrize(
    "name", ["torch_v2_sgd", "torch_v2_adamw", "torch_v2_sgd_cuda_tags", "torch1_v1_adamw"]
)
@pytest.mark.parametrize("through", [None, "pyshard", "dcp"])
def test_the_next_torch_step_is_the_same_on_another_world_size(cases, tmp_path, name, through):
    source = case_path = cases[name].path
    if through:
        convert(case_path, source := tmp_path / through, format=through, world_size=2)
    convert(source, tmp_path / "new", format="arcface-torch", world_size=6)
    gradient = torch.randn(cases[name].expected["weight"].shape)
    assert_close(resume_and_step(tmp_path / "new", gradient), resume_and_step(case_path, gradient))
    old = torch.load(case_path / "checkpoint_gpu_0.pt", map_location="cpu")
    new = torch.load(tmp_path / "new" / "checkpoint_gpu_0.pt")
    assert list(new) == list(old)
    for key in ("epoch", "global_step", "state_lr_scheduler"):
        assert new[key] == old[key]
    assert new["state_optimizer"]["param_groups"] == old["state_optimizer"]["param_groups"]
    assert_close(
        *({k: v for k, v in s["state_optimizer"]["state"].items() if k != 8} for s in (new, old))
    )


@allow(RANKS_DIFFER, SAMPLED_STATE, SCHEDULE)
def test_a_head_whose_state_was_left_out_starts_adam_afresh(cases, tmp_path):
    case = cases["torch1_v1_adamw_sampled"]
    convert(case.path, tmp_path / "new", world_size=2)
    weight = torch.tensor(case.expected["weight"])
    saved = torch.load(tmp_path / "new" / "checkpoint_gpu_0.pt")
    group = saved["state_optimizer"]["param_groups"][-1]
    expected = weight * (1 - group["lr"] * group["weight_decay"]) - group["lr"]
    assert_close(resume_and_step(tmp_path / "new", torch.ones_like(weight)), expected)


def test_each_new_rank_takes_an_old_ranks_statistics_and_is_told_so(cases, tmp_path):
    old = cases["torch_v2_sgd"].path
    with pytest.warns(PyshardWarning) as record:
        convert(old, tmp_path, world_size=6)
    assert "BatchNorm statistics" in said(record)
    assert "multiply the batch size per GPU by 4/6" in said(record)
    for rank in range(6):
        before = torch.load(old / f"checkpoint_gpu_{rank % 4}.pt")["state_dict_backbone"]
        after = torch.load(tmp_path / f"checkpoint_gpu_{rank}.pt", mmap=True)["state_dict_backbone"]
        assert_close(after, before, rtol=0, atol=0)
        assert after._metadata == before._metadata
    assert (tmp_path / "model.pt").read_bytes() == (old / "model.pt").read_bytes()


@allow(BUFFERS, GUESSED_SETTINGS, LACKING, RANKS_DIFFER, SCHEDULE, STATE_OF_RANK_0)
@pytest.mark.parametrize(
    "name", ["torch_2021", "torch_softmax_fc", "unicom", "tface_partial", "cvlface"]
)
def test_other_torch_trainers_checkpoints_resume_in_arcface_torch(cases, tmp_path, name):
    case = cases[name]
    convert(case.open(), tmp_path / "new", format="arcface-torch", world_size=2)
    weight = torch.tensor(case.expected["weight"])
    stepped = resume_and_step(tmp_path / "new", torch.ones_like(weight))
    if name == "cvlface":
        # AdamW's first step moves every value by the learning rate, whatever the gradient's size.
        group = torch.load(case.path / "optimizer.pt")["param_groups"][-1]
        expected = weight * (1 - group["lr"] * group["weight_decay"]) - group["lr"]
    else:
        # The settings are arcface_torch's own, unless the source has a backbone optimizer.
        group = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
        if name == "tface_partial":
            (meta,) = case.path.glob("META_*")
            group = torch.load(meta)["BACKBONE_OPT"]["param_groups"][0]
        momentum = torch.tensor(case.expected.get("momentum", 0.0))
        change = group["momentum"] * momentum + group["weight_decay"] * weight + 1
        expected = weight - group["lr"] * change
    assert_close(stepped, expected)
    new = torch.load(tmp_path / "new" / "checkpoint_gpu_1.pt")["state_dict_backbone"]
    assert_equal({key: value.numpy() for key, value in new.items()}, dict(case.open().model_state))


def test_shards_that_stay_where_they_load_name_their_local_gpu(cases, tmp_path):
    convert(cases["torch_2021"].path, tmp_path, world_size=6, gpus_per_node=4)
    seen = []
    for rank in range(6):
        path = tmp_path / f"rank_{rank}_softmax_weight.pt"
        torch.load(path, map_location=lambda storage, tag: seen.append(tag) or storage)
    assert seen == [f"cuda:{rank % 4}" for rank in range(6)]


def paddle_step(folder, rank, gradient):
    name = f"dist@fc@rank@{rank:05}.w"
    with paddle.utils.unique_name.guard():
        layer = paddle.nn.Linear(*gradient.shape, paddle.ParamAttr(name=name), bias_attr=False)
        layer.weight.set_value(paddle.load(str(folder / f"{name}.pdparam"), return_numpy=True))
        optimizer = paddle.optimizer.Momentum(0.1, 0.9, layer.parameters(), weight_decay=5e-4)
        velocity = paddle.load(str(folder / f"{name}_velocity_0.pdopt"))
        optimizer.set_state_dict({velocity.name: velocity})
        (layer.weight * paddle.to_tensor(gradient)).sum().backward()
        optimizer.step()
    return layer.weight.numpy()


@allow(GUESSED_SETTINGS, HEAD_ALONE, RANKS_DIFFER, SCHEDULE)
@pytest.mark.parametrize(
    "name", ["torch_v2_sgd", "paddle3_dynamic", "plsc_paddle2_momentum", "plsc1_arcface"]
)
def test_the_next_step_is_the_same_in_torch_and_in_paddle(cases, tmp_path, name):
    case = cases[name]
    gradient = np.random.default_rng(0).standard_normal(case.expected["weight"].shape, np.float32)
    expected = case.expected["weight"] * (1 - 0.1 * 5e-4) - 0.1 * (
        0.9 * case.expected["momentum"] + gradient
    )
    convert(case.path, tmp_path / "paddle", format="arcface-paddle", world_size=5)
    ranges = map(Partition.ceil(len(gradient), 5).range, range(5))
    stepped = [
        paddle_step(tmp_path / "paddle", r, gradient[rows].T.copy())
        for r, rows in enumerate(ranges)
    ]
    assert_allclose(np.hstack(stepped).T, expected, atol=1e-6)

    convert(tmp_path / "paddle", tmp_path / "torch", format="arcface-torch", world_size=1)
    state = torch.load(tmp_path / "torch" / "checkpoint_gpu_0.pt")
    weight = nn.Parameter(state["state_dict_softmax_fc"]["weight"])
    optimizer = optimizer_for(nn.Identity(), weight, False)
    optimizer.load_state_dict(state["state_optimizer"])
    weight.grad = torch.tensor(gradient)
    optimizer.step()
    assert_allclose(weight.detach(), expected, atol=1e-6)


@allow(HEAD_ALONE, RANKS_DIFFER, SCHEDULE, TEMPLATE)
def test_adams_next_step_survives_a_stay_in_plsc(cases, tmp_path):
    source = cases["torch_v2_adamw"].path
    convert(source, tmp_path / "plsc", format="plsc", world_size=2)
    (entry,) = paddle.load(str(tmp_path / "plsc" / "latest_rank1.pdopt"))["state"].values()
    assert (entry["step"], entry["exp_avg_sq"].shape) == (4, [51, 8])
    convert(tmp_path / "plsc", tmp_path / "new", template=source, world_size=5)
    gradient = torch.randn(103, 8)
    assert_close(resume_and_step(tmp_path / "new", gradient), resume_and_step(source, gradient))


@allow(DIVIDED_GRADIENT, SCHEDULE)
@pytest.mark.parametrize("name", ["paddle2_static", "paddle2_static_fp16", "paddle2_dynamic_fp16"])
def test_paddle_loads_each_form_with_its_own_dtype(cases, tmp_path, name):
    case = cases[name]
    convert(case.path, tmp_path, world_size=3)
    for old in case.path.glob("dist@fc@rank@00000*"):
        paths = [tmp_path / old.name.replace("00000", f"{rank:05}") for rank in range(3)]
        whole = np.hstack([paddle.load(str(path), return_numpy=True) for path in paths])
        assert whole.dtype == paddle.load(str(old), return_numpy=True).dtype
        assert_equal(whole.T, case.expected["momentum" if "velocity" in old.name else "weight"])
        assert (b"eval" in paths[0].read_bytes()) == ("static" in name)
    for old in case.path.iterdir():
        if not old.name.startswith(("dist@", "meta")):
            assert (tmp_path / old.name).read_bytes() == old.read_bytes()
    before, after = (
        json.loads((folder / "meta.json").read_text()) for folder in (case.path, tmp_path)
    )
    assert after == before | {"pretrain_world_size": 3}


@allow(SCHEDULE)
def test_plsc_gets_its_objects_back_and_every_rank_number(cases, tmp_path, monkeypatch):
    for path, name in (
        ("plsc.scheduler.lr_scheduler", "Poly"),
        ("plsc.core.grad_clip", "ClipGradByGlobalNorm"),
    ):
        for depth in range(1, 4):
            module = ".".join(path.split(".")[:depth])
            monkeypatch.setitem(
                sys.modules, module, sys.modules.get(module) or types.ModuleType(module)
            )
        setattr(sys.modules[path], name, type(name, (), {}))
    case = cases["plsc_paddle3_bf16"]
    convert(case.path, tmp_path, world_size=6)
    optimizer = pickle.loads((tmp_path / "latest_rank5.pdopt").read_bytes())
    params = paddle.load(str(tmp_path / "latest_rank5.pdparams"), keep_name_table=True)
    variable, (group,) = "partialfc@dist@rank@00005.w", optimizer["param_groups"]
    assert params["StructuredToParameterName@@"] == {"head.weight": variable}
    assert params["head.weight"].dtype == paddle.bfloat16
    assert (group["params"], group["lr"].T_max, group["grad_clip"].clip_norm) == ([variable], 40, 5)
    assert_equal(
        optimizer["state"][variable]["master_param"][1], case.expected["master_weight"][85:]
    )


@allow(RANKS_DIFFER, SCHEDULE)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["torch_v2_sgd", "torch_v2_adamw"])
def test_dcp_loads_what_we_write_into_a_model_and_its_optimizer(cases, tmp_path, name):
    case = cases[name]
    convert(case.path, tmp_path, format="dcp", world_size=5)
    model = nn.ModuleDict({"backbone": backbone(), "head": nn.Linear(8, 103, bias=False)})
    model.backbone.features.weight.requires_grad_(False)
    optimizer = optimizer_for(model.backbone, model.head.weight, "adamw" in name)
    state = dict(
        zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True), epoch=0
    )
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    model.head.weight.grad = gradient = torch.randn(103, 8)
    optimizer.step()
    assert_close(model.head.weight.detach(), resume_and_step(case.path, gradient))
    assert_close(model.backbone.state_dict(), torch.load(case.path / "model.pt"))
    assert state["epoch"] == 1
    old = torch.load(case.path / "checkpoint_gpu_0.pt")["state_optimizer"]["state"]
    for index, parameter in enumerate(model.backbone.parameters()):
        assert_close(optimizer.state.get(parameter, {}), old.get(index, {}))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_loads_a_checkpoint_with_empty_shards(cases, tmp_path):
    case = cases["dcp_bf16_empty_shard"]
    convert(case.path, tmp_path, world_size=7)
    state = {"model": {"head.weight": torch.empty(9, 8, dtype=torch.bfloat16)}}
    dcp.load(state, checkpoint_id=tmp_path)
    assert_equal(state["model"]["head.weight"].float().numpy(), case.expected["weight"])


@allow(RANKS_DIFFER, SCHEDULE, STATE_OF_RANK_0)
def test_cvlface_gets_random_padding_and_its_new_class_count(cases, tmp_path):
    case = cases["cvlface"]
    remap(case.path, tmp_path, range(103), num_classes=107, world_size=5)
    last = torch.load(tmp_path / "classifier_rank4.pt")
    assert last.keys() == torch.load(case.path / "classifier_rank0.pt").keys()
    assert last["partial_fc.weight"].shape == (22, 8)
    assert last["partial_fc.weight"][-3:].all()
    assert (tmp_path / "config.yaml").read_text() == (
        case.path / "config.yaml"
    ).read_text().replace("103", "107")
    assert 8 not in torch.load(tmp_path / "optimizer.pt")["state"]


@allow(ANY)
def test_the_gpus_per_node_are_asked_for_beyond_one_node(cases, tmp_path):
    with pytest.raises(pyshard.PyshardError, match="--gpus-per-node"):
        convert(cases["torch_v2_sgd"].path, tmp_path, format="arcface-torch-2021", world_size=16)
    assert not list(tmp_path.iterdir())

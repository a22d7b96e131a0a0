"""torch's `load_training_state` on a Paddle trainer's whole run."""

import warnings

import numpy as np
import paddle
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import MultiStepLR, PolynomialLR
from torch.testing import assert_close

import pyshard
import pyshard.paddle
from pyshard import PartialFC, PyshardWarning, load_training_state
from pyshard.checkpoint.backbones import families, networks
from pyshard.head.base import own_shard
from pyshard.models import create_module, load_backbone
from tests.checkpoint.cases import said
from tests.checkpoint.full_runs import (
    CLASSES,
    WIDTH,
    adamw,
    momentum_by_name,
    randomised,
    sgd,
    small_mbf,
    write_arcface_torch,
)
from tests.notices import ANY, allow
from tests.ranks import run_ranks


def as_plsc(tmp_path, make_optimizer):
    """A torch run, and the same in PLSC's files."""
    source = write_arcface_torch(tmp_path / "torch", randomised(small_mbf()), make_optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PyshardWarning)
        pyshard.convert(source, tmp_path / "plsc", format="plsc", world_size=3)
    return source, tmp_path / "plsc"


def objects(optimizer_type=pyshard.optim.SGD, **options):
    backbone, head = small_mbf(), PartialFC(WIDTH, CLASSES)
    groups = [{"params": backbone.parameters()}, {"params": head.parameters()}]
    optimizer = optimizer_type(groups, lr=1.0, **options)
    scheduler = PolynomialLR(optimizer, total_iters=999, power=3)
    return {"backbone": backbone, "head": head, "optimizer": optimizer, "scheduler": scheduler}


def resume_both(source, plsc, optimizer_type):
    states = objects(optimizer_type), objects(optimizer_type)
    for path, state in zip((plsc, source), states, strict=True):
        assert load_training_state(path, state) == {"epoch": 1, "global_step": 3}
        state["optimizer"].step()
        state["scheduler"].step()
    ours, theirs = states
    for key in ("backbone", "head"):
        assert_close(list(ours[key].parameters()), list(theirs[key].parameters()), rtol=0, atol=0)
    ours, theirs = (each["optimizer"].state_dict() for each in states)
    assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
    for group, expected in zip(ours["param_groups"], theirs["param_groups"], strict=True):
        assert group == expected | {"lr": pytest.approx(0.8 * expected["initial_lr"])}


def test_two_ranks_resume_plscs_files_as_they_resume_torchs(tmp_path):
    run_ranks(2, resume_both, *as_plsc(tmp_path, sgd), pyshard.optim.SGD)


def test_adamw_is_resumed_too(tmp_path):
    resume_both(*as_plsc(tmp_path, adamw), pyshard.optim.AdamW)


@allow(ANY)
def test_a_real_run_fills_a_model_that_holds_it_in_any_order(full_run):
    run = full_run("paddle_dynamic_mobilefacenet")
    backbone = create_module({"name": "mbf"}, embedding_size=128, scale=1)
    model = nn.ModuleDict({"net": backbone, "head": PartialFC(128, 101)})
    optimizer = pyshard.optim.SGD(list(model.parameters())[::-1], 0.1, 0.5, weight_decay=0.25)
    scheduler = MultiStepLR(optimizer, [3])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with pytest.raises(pyshard.PyshardError, match="not a MultiStepLR's"):
        load_training_state(run.path, state)
    with pytest.warns(PyshardWarning, match="keeps its own settings, and goes on from step 2"):
        assert load_training_state(run.path, state, strict=False) == {"epoch": 1, "global_step": 2}
    run.assert_tensors(backbone.state_dict(), momentum_by_name(backbone, optimizer))
    momentum = optimizer.state[model.head.weight]["momentum_buffer"]
    np.testing.assert_array_equal(momentum, run.expected["momentum"])

    optimizer.step()
    scheduler.step()
    (group,) = optimizer.param_groups
    # The files record only the rate.
    assert (group["lr"], group["momentum"], group["weight_decay"]) == (
        pytest.approx(2e-6),
        0.5,
        0.25,
    )


def test_another_backbone_is_left_alone_and_the_right_one_is_named(tmp_path):
    state = {"backbone": small_mbf(scale=1), "head": PartialFC(WIDTH, CLASSES)}
    before = state["backbone"].conv_sep.layers[0].weight.clone()
    with pytest.warns(PyshardWarning) as record:
        assert load_training_state(as_plsc(tmp_path, sgd)[1], state, strict=False) == {}
    assert "Its backbone is mbf with embedding size 8" in said(record)
    assert torch.equal(state["backbone"].conv_sep.layers[0].weight, before)


def plscs_mobilefacenet():
    """A layer with the tensors of PLSC's class, in their order."""
    network, root = networks.Mbf(embedding_size=WIDTH), paddle.nn.Layer()
    names = families.PLSC_MBF.names.of(network)
    for tensor in network.tensors:
        layer, (*path, leaf) = root, names[tensor.key].split(".")
        for word in path:
            children = dict(layer.named_children())
            layer = (
                children[word] if word in children else layer.add_sublayer(word, paddle.nn.Layer())
            )
        parameter = layer.create_parameter(families.PLSC_MBF.shape(tensor))
        parameter.stop_gradient = not tensor.is_parameter
        layer.add_parameter(leaf, parameter)
    return root


def test_what_pyshard_paddle_saved_is_resumed_with_its_backbone(tmp_path):
    net, head = plscs_mobilefacenet(), pyshard.paddle.PartialFC(WIDTH, CLASSES, seed=5)
    optimizer = pyshard.paddle.Momentum(0.1, 0.9, [*net.parameters(), *head.parameters()])
    penalty = sum(each.square().sum() for each in net.parameters() if not each.stop_gradient)
    (head(paddle.randn([4, WIDTH]), paddle.arange(4)) + penalty).backward()
    optimizer.step()
    saved = {"backbone": net, "head": head, "optimizer": optimizer, "step": 1, "note": "kept"}
    pyshard.paddle.save_training_state(tmp_path, saved)

    state = objects(momentum=0.9)
    del state["scheduler"]
    assert load_training_state(tmp_path, state) == {"step": 1, "note": "kept"}
    assert_close(state["backbone"].state_dict(), load_backbone(tmp_path).state_dict())
    linear = "features.layers.2.weight"
    weight = torch.from_numpy(net.state_dict()[linear].numpy().T)
    assert_close(state["backbone"].state_dict()[linear], weight)
    # One step took 0.1 of the gradient, which was twice the weight, off the weight.
    momentum = momentum_by_name(state["backbone"], state["optimizer"])
    assert_close(momentum[linear], weight * 2 / 0.8)
    assert state["optimizer"].state[state["head"].weight]["momentum_buffer"].any()
    assert own_shard(state["head"]).seed == 5

"""A backbone that `fully_shard` has split, beside the head."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import pyshard
from pyshard import Checkpointer, PyshardError, models, optim
from tests.integrations import recipe
from tests.ranks import run_ranks, warns_once


def sharded(module, *shape, **options):
    names = ("copies", "shards")[-len(shape or [1]) :]
    mesh = init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and layer.out_features == 7:
            fully_shard(layer, mesh=mesh)
    return fully_shard(module, mesh=mesh, **options)


def train(path, stop, kind, shape=()):
    backbone, head, loader = sharded(recipe.backbone(), *shape), recipe.head(), recipe.loader()
    optimizer = recipe.optimizer(backbone, head, kind=kind)
    schedule = recipe.schedule(optimizer)
    state = {"backbone": backbone, "head": head, "optimizer": optimizer, "schedule": schedule}
    state["sampler"] = loader.batch_sampler
    with Checkpointer(path) as checkpointer:
        step = (checkpointer.load(state) or {"step": 0})["step"]
        for images, labels in recipe.batches(loader, stop - step):
            head(backbone(images), labels).backward()
            optim.clip_grad_norm_([*backbone.parameters(), head.weight], recipe.MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            backbone(images)  # As a validation does, which leaves the root's parameters whole.
        checkpointer.save(stop, state | {"step": stop})


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, torch.optim.AdamW])
def test_two_ranks_resume_on_three_as_if_unbroken(tmp_path, kind):
    run_ranks(2, train, tmp_path, 5, kind)
    run_ranks(3, train, tmp_path, recipe.STEPS, kind)
    expected = recipe.unbroken(kind=kind)
    recipe.assert_matches(tmp_path / "step-000000010", expected)
    models.load_checkpoint(plain := recipe.backbone(), tmp_path / "step-000000010", strict=True)
    assert_close(plain.state_dict(), expected[0].state_dict())


def test_a_mesh_of_copies_and_shards(tmp_path):
    run_ranks(4, train, tmp_path, 2, optim.SGD, (2, 2))
    recipe.assert_matches(tmp_path / "step-000000002", recipe.unbroken(2))


def norms_of(backbone, clip=optim.clip_grad_norm_):
    head = recipe.head()
    images, labels = next(iter(recipe.loader()))
    head(backbone(images), labels).backward()
    parameters = [*backbone.parameters(), head.weight]
    return [float(clip(parameters, 1e9, order)) for order in (1, 2, math.inf)]


def sharded_norms():
    with pytest.raises(PyshardError, match=r"Use pyshard\.optim\.clip_grad_norm_"):
        norms_of(sharded(recipe.backbone()), nn.utils.clip_grad_norm_)
    return norms_of(sharded(recipe.backbone()))


def test_each_norm_is_that_of_one_process():
    assert run_ranks(3, sharded_norms) == [pytest.approx(norms_of(recipe.backbone()), 1e-5)] * 3


def overflow_in_one_part():
    backbone, head = sharded(recipe.backbone()), recipe.head()
    optimizer, before = recipe.optimizer(backbone, head), head.weight.detach().clone()
    images, labels = next(iter(recipe.loader()))
    head(backbone(images), labels).backward()
    if dist.get_rank() == 1:
        backbone[0].weight.grad.to_local()[0] = math.inf
    with warns_once("A step was skipped"):
        optimizer.step()
    assert torch.equal(head.weight, before)
    assert_close(backbone[0].weight.full_tensor(), recipe.backbone()[0].weight, rtol=0, atol=0)


def test_all_ranks_skip_a_step_that_overflows_in_one_ranks_part():
    run_ranks(2, overflow_in_one_part)


def with_the_head_inside(path):
    def build():
        model = recipe.Whole()
        sharded(model, ignored_params=set(model.head.parameters()))
        return {"model": model, "optimizer": recipe.optimizer(model)}

    for images, labels in recipe.batches(recipe.loader(), 2):
        model, optimizer = (state := build()).values()
        pyshard.load_training_state(path, state, missing_ok=True)
        model(images, labels).backward()
        optim.clip_grad_norm_(model.parameters(), recipe.MAX_NORM)
        optimizer.step()
        pyshard.save_training_state(path, state)
    with pytest.raises(PyshardError, match="Put that module into state"):
        pyshard.save_training_state(path, state | {"average": model.backbone.state_dict()})


def test_a_head_inside_the_sharded_model(tmp_path):
    run_ranks(2, with_the_head_inside, tmp_path)
    recipe.assert_matches(tmp_path, recipe.unbroken(2))

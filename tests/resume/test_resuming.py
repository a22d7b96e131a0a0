import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from numpy.testing import assert_equal
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pyshard
from pyshard import (
    AdaFace,
    ElasticBatchSampler,
    PartialFC,
    PyshardError,
    PyshardWarning,
    dcp_state_dict,
    load_training_state,
    optim,
    save_training_state,
)
from pyshard.checkpoint.formats import pyshard_format
from tests.checkpoint.arcface_trainer import backbone, resume_and_step
from tests.checkpoint.cases import DATA, NAMES, flip, said, tensors
from tests.notices import BUFFERS, NO_PLACE, SCHEDULE, allow
from tests.ranks import run_ranks
from tests.training.reference import batch

STATE_NAMES = {"momentum": "momentum_buffer", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}


def make_state(kind):
    torch.manual_seed(0)
    model = nn.Linear(6, 8)
    model = DistributedDataParallel(model) if dist.is_initialized() else model
    head = PartialFC(8, 101, margin=AdaFace(16, momentum=0.3), sample_rate=0.3)
    options = {"momentum": 0.9} if kind.__name__ == "SGD" else {}
    optimizer = kind(
        [{"params": model.parameters()}, {"params": head.parameters()}], 2e-3, **options
    )
    return {
        "backbone": model,
        "head": head,
        "opt": optimizer,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9]),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=4),
        "sampler": ElasticBatchSampler(90, 11, seed=3),
    }


def train(path, kind, stop):
    state, losses = make_state(kind), []
    step = (load_training_state(path, state, missing_ok=True) or {"step": 0})["step"]
    x, labels = batch(90, 6, 101)
    loader = DataLoader(TensorDataset(x.detach(), labels), batch_sampler=state["sampler"])
    while step < stop:
        for x, labels in loader:
            loss = state["head"](state["backbone"](x), labels)
            state["scaler"].scale(loss).backward()
            state["scaler"].step(state["opt"])
            state["scaler"].update()
            state["opt"].zero_grad()
            state["schedule"].step()
            losses.append(loss.item())
            if (step := step + 1) == stop:
                break
    save_training_state(path, state | {"step": step})
    return losses, state["scaler"].get_scale()


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, torch.optim.RMSprop])
def test_three_ranks_resume_on_two_as_if_unbroken(tmp_path, kind):
    expected, scale = train(tmp_path / "unbroken", kind, 15)
    (before, _), *_ = run_ranks(3, train, tmp_path / "run", kind, 5)
    (after, resumed_scale), _ = run_ranks(2, train, tmp_path / "run", kind, 15)
    assert_close(before + after, expected, rtol=1e-5, atol=0)
    assert resumed_scale == scale
    assert pyshard.verify(tmp_path / "run").ok
    assert len(os.listdir(tmp_path / "run")) == 4


@allow(SCHEDULE)
@pytest.mark.parametrize("name", ["training", "training_sealed"])
def test_a_run_saved_in_version_1_still_resumes(tmp_path, name):
    pyshard.convert(DATA / "pyshard-v1" / name, tmp_path / "run", world_size=5)
    expected, _ = train(tmp_path / "unbroken", optim.AdamW, 10)
    assert_close(train(tmp_path / "run", optim.AdamW, 10)[0], expected[5:], rtol=1e-5, atol=0)


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def save_and_draw(path):
    pyshard.seed_all(dist.get_rank())
    random.gauss(0, 1), np.random.randn()
    save_training_state(path, {"head": PartialFC(2, 9)})
    return draws()


def load_and_draw(path):
    pyshard.seed_all(0)
    assert load_training_state(path, {"head": PartialFC(2, 9)}) == {}
    return draws()


def test_random_streams_continue_or_else_differ_between_ranks(tmp_path):
    expected = run_ranks(2, save_and_draw, tmp_path)
    assert run_ranks(2, load_and_draw, tmp_path) == expected
    assert len({x for rank in run_ranks(3, load_and_draw, tmp_path) for x in rank}) == 9


def test_rng_state_survives_torch_save(tmp_path):
    torch.save(pyshard.get_rng_state(), tmp_path / "rng.pt")
    expected = draws()
    pyshard.set_rng_state(torch.load(tmp_path / "rng.pt"))
    assert draws() == expected


def die_while_saving(path, victim, moment):
    def kill(*args):
        original(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        original = getattr(pyshard_format, moment)
        setattr(pyshard_format, moment, kill)
    save_training_state(path, {"head": PartialFC(8, 101, seed=1), "step": 2})


@pytest.mark.parametrize(
    ("victim", "moment"), [(1, "write_files"), (0, "write_files"), (0, "write_manifest")]
)
def test_a_rank_that_dies_while_saving_leaves_the_last_checkpoint(tmp_path, victim, moment):
    (tmp_path / "train.log").touch()
    assert load_training_state(tmp_path, {"head": PartialFC(8, 101)}, missing_ok=True) is None
    save_training_state(tmp_path, {"head": PartialFC(8, 101), "step": 1})
    with pytest.raises(RuntimeError, match=f"Rank {victim}: It died"):
        run_ranks(2, die_while_saving, tmp_path, victim, moment)
    head = PartialFC(8, 101, seed=5)
    assert load_training_state(tmp_path, {"head": head}) == {"step": 1}
    assert torch.equal(head.weight, PartialFC(8, 101).weight)
    save_training_state(tmp_path, {"head": head})
    assert len(os.listdir(tmp_path)) == 4


def fail_together(path):
    rank, head, messages = dist.get_rank(), PartialFC(8, 40_000), []
    save_training_state(path / "good", {"head": head})
    if rank == 1:
        flip(next((path / "good").glob("head0-00001*")), head.weight[7].detach().numpy())
    dist.barrier()
    for call in (
        lambda: save_training_state(path / f"node{rank}" / "run", {"head": head}),
        lambda: save_training_state(path / "bad", {"head": head, "x": {"y": [object()]}}),
        lambda: load_training_state(path / "good", {"head": head}),
        lambda: load_training_state(path / "good", {"head": PartialFC(8, 30)}),
    ):
        with pytest.raises(PyshardError) as caught:
            call()
        messages.append(str(caught.value))
    return messages


def test_a_failure_on_one_rank_is_the_same_error_on_all(tmp_path):
    first, second = run_ranks(2, fail_together, tmp_path)
    assert first == second
    assert "file system that they share" in first[0]
    assert "state['x']['y'][0] is a object" in first[1]
    assert first[2].startswith("On rank 1")  # Rank 0 never read the damaged classes.
    assert all(part in first[3] for part in ("40000 classes", "has 30", "remap"))
    assert [
        path.name for path in tmp_path.rglob("*") if path.is_dir() and "node" not in path.name
    ] == ["good"]


def test_heads_inside_modules_and_plain_values_come_back(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.ModuleDict(
            {
                "net": nn.BatchNorm1d(4),
                "a": PartialFC(4, 9, seed=seed),
                "b": PartialFC(4, 5, seed=seed, dtype=torch.bfloat16),
            }
        )
        return {
            "model": model,
            "first": optim.AdamW([model.a.weight]),
            "second": optim.SGD([model.b.weight, model.net.weight], momentum=0.9),
        }

    saved, loaded = build(0), build(1)
    for head in (saved["model"].a, saved["model"].b):
        head(saved["model"].net(torch.randn(3, 4)), torch.arange(3)).backward()
    saved["first"].step(), saved["second"].step()
    values = {
        "n": 2**70,
        "x": (float("inf"), None, {1: b"\0"}, {"$a"}),
        "path": Path("é"),
        "dtype": torch.half,
    }
    save_training_state(
        tmp_path, saved | values | {"array": np.arange(3), "tensor": torch.ones(2).bfloat16()}
    )
    result = load_training_state(tmp_path, loaded)
    assert_equal(result.pop("array"), np.arange(3))
    assert_close(result.pop("tensor"), torch.ones(2).bfloat16())
    assert result == values
    assert_close(loaded["model"].state_dict(), saved["model"].state_dict(), rtol=0, atol=0)
    for key in ("first", "second"):
        assert_close(
            loaded[key].state_dict()["state"], saved[key].state_dict()["state"], rtol=0, atol=0
        )


@pytest.mark.parametrize("name", NAMES)
def test_every_other_format_loads(cases, name, recwarn):
    case = cases[name]
    head = PartialFC(case.info["dim"], case.info["num_classes"], margin=AdaFace())
    optimizer = (
        optim.AdamW([head.weight])
        if "exp_avg" in case.expected
        else optim.SGD([head.weight], momentum=0.9)
    )
    source = case.open() if case.format == "tface" else case.path
    load_training_state(source, {"head": head, "optimizer": optimizer}, strict=False)
    assert_equal(
        head.weight.detach().numpy(), case.expected.get("master_weight", case.expected["weight"])
    )
    for ours, torchs in STATE_NAMES.items():
        if ours in case.expected and "momentum_scale" not in said(recwarn):
            assert_equal(optimizer.state[head.weight][torchs].numpy(), case.expected[ours])
    assert ("momentum_scale" in said(recwarn)) == name.startswith(
        ("mxnet", "paddle2_static", "paddle2_dynamic_fp16")
    )
    assert (head.margin.batch_mean != 20) == (name == "cvlface")
    head(*batch(4, head.embedding_size, 9)).backward()
    optimizer.step()


@allow(BUFFERS, NO_PLACE, SCHEDULE)
@pytest.mark.parametrize("name", ["torch_v2_sgd", "torch_v2_adamw", "torch1_v1_adamw"])
def test_a_run_moves_from_arcface_torch_to_us_and_back(cases, tmp_path, name):
    source, model, head = cases[name].path, backbone(), PartialFC(8, 103)
    optimizer = (optim.AdamW if "adamw" in name else optim.SGD)([head.weight, *model.parameters()])
    state = {
        "net": model,
        "fc": head,
        "opt": optimizer,
        "lr": torch.optim.lr_scheduler.StepLR(optimizer, 5),
    }
    with pytest.warns(PyshardWarning, match="no state that fits 'lr'"):
        counters = load_training_state(source, state, strict=False)
    assert counters == {"epoch": 1, "global_step": 4}
    old = torch.load(source / "checkpoint_gpu_0.pt", map_location="cpu")
    assert_close(model.state_dict(), old["state_dict_backbone"])
    buffer = "exp_avg" if "adamw" in name else "momentum_buffer"
    assert_close(
        optimizer.state[model.fc.weight][buffer], old["state_optimizer"]["state"][4][buffer]
    )

    save_training_state(tmp_path / "ours", state | counters)
    pyshard.convert(tmp_path / "ours", tmp_path / "new", format="arcface-torch", world_size=2)
    head.weight.grad = gradient = torch.randn(103, 8)
    optimizer.step()
    for folder in (source, tmp_path / "new"):
        assert_close(head.weight.detach(), resume_and_step(folder, gradient))
    assert torch.load(tmp_path / "new" / "checkpoint_gpu_1.pt")["global_step"] == 4


def test_what_does_not_fit_changes_nothing(cases, copy_of):
    head = PartialFC(8, 103)
    with pytest.raises(PyshardError, match=r"fc\.weight has shape \(8, 8\), not \(9, 8\)"):
        load_training_state(cases["torch_v2_sgd"].path, {"head": head, "model": backbone(9)})
    assert torch.equal(head.weight, PartialFC(8, 103).weight)
    folder = copy_of("torch_v2_sgd")
    with pytest.raises(FileExistsError, match="arcface-torch"):
        save_training_state(folder, {"head": head})
    (folder / "checkpoint_gpu_1.pt").unlink()
    with pytest.raises(PyshardError, match=r"checkpoint_gpu_1\.pt is missing"):
        load_training_state(folder, {"head": head}, missing_ok=True)


def through_dcp(path, classes, saves):
    head = PartialFC(8, classes, sample_rate=0.5, margin=AdaFace(), seed=int(saves))
    optimizer = optim.AdamW([head.weight])
    if saves:
        head(*batch(4, 8, classes)).backward()
        optimizer.step()
        dcp.async_save({"head": dcp_state_dict(head, optimizer)}, checkpoint_id=path).result()
    else:
        dcp.load({"head": dcp_state_dict(head, optimizer)}, checkpoint_id=path)
    state = optimizer.state[head.weight]
    return (
        head.weight.detach(),
        state["exp_avg_sq"],
        (head.draw, int(state["step"]), head.margin.batch_std.item()),
    )


@pytest.mark.parametrize("classes", [101, 2])
def test_the_head_round_trips_through_dcp(tmp_path, classes):
    saved, loaded = (run_ranks(size, through_dcp, tmp_path, classes, size == 4) for size in (4, 3))
    before, after = (
        [torch.cat([rank[i] for rank in ranks]) for i in (0, 1)] for ranks in (saved, loaded)
    )
    assert_close(after, before, rtol=0, atol=0)
    assert {rank[2] for rank in loaded} == {saved[0][2]}
    assert_equal(tensors(tmp_path)["exp_avg_sq"], before[1].numpy())
    head = PartialFC(8, classes, margin=AdaFace())
    load_training_state(tmp_path, {"head": head})
    assert head.draw == 1


def die_before_the_manifest(path):
    def replace(source, target):
        if target.name == "manifest.json":
            os.kill(os.getpid(), signal.SIGKILL)
        os.replace(source, target)

    Path.replace = replace
    save_training_state(path, {"head": PartialFC(8, 101)})


def test_a_first_save_that_never_committed_is_absent_but_a_lost_manifest_is_damage(tmp_path):
    state = {"head": PartialFC(8, 101)}
    with pytest.raises(RuntimeError, match="It died"):
        run_ranks(1, die_before_the_manifest, tmp_path)
    assert list(tmp_path.glob("head0*"))
    assert load_training_state(tmp_path, state, missing_ok=True) is None
    save_training_state(tmp_path, state)
    assert len(os.listdir(tmp_path)) == 3
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(PyshardError, match=r"manifest\.json is missing"):
        load_training_state(tmp_path, state, missing_ok=True)


def test_groups_follow_their_parameters_and_samples_follow_the_saved_seed(tmp_path):
    def build(order, seed):
        layer, head = nn.Linear(8, 8, bias=False), PartialFC(8, 101, sample_rate=0.3, seed=seed)
        groups = [
            {"params": [layer.weight], "lr": 0.01 * seed},
            {"params": [head.weight], "lr": 0.05 * seed},
        ]
        return {"layer": layer, "head": head, "optimizer": optim.SGD(groups[::order], momentum=0.9)}

    def step(state):
        x, labels = batch(4, 8, 101)
        state["optimizer"].zero_grad()
        state["head"](state["layer"](x), labels).backward()
        state["optimizer"].step()
        return state["layer"].weight, state["head"].weight

    step(saved := build(1, 1))
    save_training_state(tmp_path, saved)
    load_training_state(tmp_path, loaded := build(-1, 2))
    assert_close(step(loaded), step(saved))


def test_optimizers_of_other_kinds_are_refused_or_start_afresh(cases, tmp_path):
    head = PartialFC(8, 103)
    optimizer = torch.optim.RMSprop([head.weight])
    arguments = cases["torch_v2_sgd"].path, {"head": head, "optimizer": optimizer}
    with pytest.raises(PyshardError, match=r"another kind.*strict=False"):
        load_training_state(*arguments)
    with pytest.warns(PyshardWarning, match="starts afresh"):
        load_training_state(*arguments, strict=False)
    assert not optimizer.state
    optimizer.state[head.weight]["row_var"] = torch.ones(103, 1)
    with pytest.raises(PyshardError, match="row_var"):
        save_training_state(tmp_path, {"head": head, "optimizer": optimizer})


@pytest.mark.parametrize("compiled", ["at save", "at load"])
def test_a_compiled_submodule_makes_no_difference(tmp_path, compiled):
    def build(is_compiled):
        layer = nn.Linear(4, 4)
        layer = torch.compile(layer, backend="eager") if is_compiled else layer
        return {"model": nn.Sequential(layer, nn.BatchNorm1d(4)), "head": PartialFC(4, 9)}

    saved, loaded = build(compiled == "at save"), build(compiled == "at load")
    save_training_state(tmp_path, saved)
    load_training_state(tmp_path, loaded)
    assert_close(*(list(state["model"].state_dict().values()) for state in (loaded, saved)))


def test_a_corrupt_backbone_is_noticed_before_the_model_changes(tmp_path):
    saved, model = nn.Linear(8, 8), nn.Linear(8, 8)
    before = model.weight.detach().clone()
    save_training_state(tmp_path, {"model": saved, "head": PartialFC(8, 9)})
    flip(next(tmp_path.glob("state-*")), saved.bias.detach().numpy())
    with pytest.raises(PyshardError, match="is corrupt"):
        load_training_state(tmp_path, {"model": model, "head": PartialFC(8, 9)})
    assert torch.equal(model.weight, before)

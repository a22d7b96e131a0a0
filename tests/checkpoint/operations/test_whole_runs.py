"""The backbone, its optimizer state and the counters, between Paddle's and torch's trainers."""

import json
import pickle
import shutil
import subprocess
import sys
import types
import warnings
from functools import partial

import numpy as np
import paddle
import pytest
import torch
from torch.testing import assert_close

from pyshard import PyshardError, convert, open_checkpoint, remap
from pyshard.checkpoint.formats.plsc import fused
from pyshard.errors import CheckpointError
from pyshard.models import create_module, load_backbone
from tests.checkpoint import full_runs
from tests.checkpoint.full_runs import (
    adamw,
    momentum_by_name,
    randomised,
    sgd,
    small_iresnet,
    small_mbf,
    write_arcface_torch,
)
from tests.notices import ANY, OTHER_SCHEDULE, RANKS_DIFFER, SCHEDULE, allow

pytestmark = allow(OTHER_SCHEDULE, SCHEDULE)
PADDLE_RUNS = [name for name in full_runs.NAMES if name.startswith(("plsc", "paddle"))]


@pytest.fixture(autouse=True)
def plsc_classes(monkeypatch):
    """Empty ones, so that its pickles load."""
    for name in ("plsc", "plsc.core", "plsc.core.grad_clip", "plsc.scheduler"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    monkeypatch.setitem(sys.modules, "plsc.scheduler.lr_scheduler", types.ModuleType("scheduler"))
    sys.modules["plsc.core.grad_clip"].ClipGradByGlobalNorm = type("Clip", (), {})
    sys.modules["plsc.scheduler.lr_scheduler"].Poly = type("Poly", (), {})


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    return write_arcface_torch(
        tmp_path_factory.mktemp("small") / "run", randomised(small_iresnet())
    )


@pytest.fixture(scope="module")
def mbf_run(tmp_path_factory):
    return write_arcface_torch(tmp_path_factory.mktemp("mbf") / "run", small_mbf(scale=1))


def unpickled(path):
    return pickle.loads(path.read_bytes())


def rank_0(folder):
    return torch.load(folder / "checkpoint_gpu_0.pt")


def messages(src, dst, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        convert(src, dst, **options)
    return "\n".join(str(each.message) for each in caught)


def assert_same_run(actual, expected):
    """In arcface_torch's files. Paddle keeps no count of BatchNorm's batches."""
    actual, expected = rank_0(actual), rank_0(expected)
    assert_close(actual["state_dict_backbone"], expected["state_dict_backbone"], rtol=0, atol=0)
    assert_close(actual["state_dict_softmax_fc"], expected["state_dict_softmax_fc"], rtol=0, atol=0)
    ours, theirs = actual["state_optimizer"], expected["state_optimizer"]
    assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
    assert (actual["epoch"], actual["global_step"]) == (expected["epoch"], expected["global_step"])
    return ours["param_groups"], theirs["param_groups"]


@allow(ANY)
@pytest.mark.parametrize("name", PADDLE_RUNS)
def test_arcface_torch_resumes_a_paddle_run(full_run, tmp_path, name):
    run = full_run(name)
    convert(run.path, tmp_path, format="arcface-torch", world_size=1, momentum_scale=1)
    state = rank_0(tmp_path)
    model = load_backbone(tmp_path / "model.pt")
    model.load_state_dict(state["state_dict_backbone"])
    weight = torch.nn.Parameter(state["state_dict_softmax_fc"]["weight"])
    optimizer = sgd(full_runs.groups_of(model, weight))
    optimizer.load_state_dict(state["state_optimizer"])
    run.assert_tensors(model.state_dict(), momentum_by_name(model, optimizer))
    np.testing.assert_array_equal(weight.detach(), run.expected["weight"])
    momentum = optimizer.state[weight]["momentum_buffer"]
    np.testing.assert_array_equal(momentum, run.expected["momentum"])
    assert (state["epoch"], state["global_step"]) == (1, 2)
    assert state["state_lr_scheduler"]["last_epoch"] == 2
    (tmp_path / "checkpoint_gpu_0.pt").unlink()


@allow(ANY)
@pytest.mark.parametrize(
    ("name", "format"),
    [("paddle_dynamic_mobilefacenet", "arcface-paddle"), ("plsc22_static_r50", "plsc-2.2-static")],
)
def test_each_variables_file_comes_back_from_torch(full_run, tmp_path, name, format):
    run = full_run(name)
    convert(run.path, tmp_path / "torch", format="dcp", momentum_scale=1)
    convert(tmp_path / "torch", tmp_path / "back", format=format, momentum_scale=1)
    names = {path.name for path in run.path.iterdir()} - {"learning_rate_0.pdopt"}
    assert {path.name for path in (tmp_path / "back").iterdir()} == names
    # iresnet has no state for its last scale.
    for each in names - {"meta.json", "LR_Scheduler.pdopt", "batch_norm_78.w_0_velocity_0.pdopt"}:
        old, new = (
            paddle.load(str(folder / each), return_numpy=True)
            for folder in (run.path, tmp_path / "back")
        )
        assert (new.shape, new.tobytes()) == (old.shape, old.tobytes()), each
    old, new = (
        json.loads((each / "meta.json").read_text()) for each in (run.path, tmp_path / "back")
    )
    assert new["epoch"] == old["epoch"]
    assert new["lr_state"].items() >= old["lr_state"].items()


@allow(ANY)
def test_plsc_gets_back_the_fused_state_that_it_wrote(full_run, tmp_path):
    run = full_run("plsc_r50_fused")
    convert(run.path, tmp_path / "torch", format="dcp")
    convert(tmp_path / "torch", tmp_path / "back", format="plsc")
    old, new = (unpickled(each / "latest.pdparams") for each in (run.path, tmp_path / "back"))
    assert list(new) == list(old)
    assert new.pop("StructuredToParameterName@@") == old.pop("StructuredToParameterName@@")
    assert all(np.array_equal(new[key], old[key]) for key in old)

    optimizers = [unpickled(each / "latest.pdopt") for each in (run.path, tmp_path / "back")]
    assert optimizers[1]["param_groups"][0]["params"] == ["fused_param_0"]
    theirs, ours = (each["state"]["fused_param_0"]["exp_avg"][1] for each in optimizers)
    start = 0
    for key, array in old.items():
        part = slice(start, start + array.size)
        is_trained = not key.endswith(("_mean", "_variance", "features.weight"))
        assert np.array_equal(ours[part], theirs[part] * is_trained), key
        start += -(-array.size // 64) * 64
    assert start == len(ours) == len(theirs)
    counters = unpickled(tmp_path / "back" / "latest.pdstates")
    assert counters == {"epoch": 1, "metric": 0.0, "global_step": 2}


@allow(ANY)
def test_plsc_23_gets_its_own_names_with_each_block_twice(full_run, tmp_path):
    run = full_run("plsc23_r18")
    convert(run.path, tmp_path / "later", format="plsc", strict=False)
    assert "layer1.0.prelu._weight" in open_checkpoint(tmp_path / "later").model_state
    convert(tmp_path / "later", tmp_path / "back", format="plsc-2.3")
    old, new = (unpickled(each / "latest.pdparams") for each in (run.path, tmp_path / "back"))
    assert list(new) == list(old)
    assert all(np.array_equal(new[key], old[key]) for key in old)
    assert unpickled(tmp_path / "back" / "latest.pdlr")["last_epoch"] == 2


@allow(RANKS_DIFFER)
def test_a_real_torch_run_goes_to_plsc(full_run, tmp_path):
    run = full_run("torch_mbf")
    convert(run.path, tmp_path, format="plsc")
    run.assert_embeddings(load_backbone(tmp_path))


@pytest.mark.parametrize(
    ("make_optimizer", "format", "ranks"),
    [(sgd, "plsc", 1), (sgd, "plsc", 3), (adamw, "plsc", 1), (adamw, "plsc-2.3", 3)],
)
@allow("The last BatchNorm's scale keeps")
def test_a_torch_run_comes_back_from_plsc_as_it_was(tmp_path, make_optimizer, format, ranks):
    source = write_arcface_torch(tmp_path / "run", randomised(small_iresnet()), make_optimizer)
    convert(source, tmp_path / "plsc", format=format, world_size=ranks)
    convert(tmp_path / "plsc", tmp_path / "back", format="arcface-torch", world_size=2)
    ours, theirs = assert_same_run(tmp_path / "back", source)
    assert ours == theirs
    scheduler = rank_0(source)["state_lr_scheduler"]
    for name, value in rank_0(tmp_path / "back")["state_lr_scheduler"].items():
        assert value == pytest.approx(scheduler.get(name, 0)), name


@allow(ANY)
@pytest.mark.parametrize(
    ("format", "prefix"),
    [("arcface-torch-2021", ""), ("arcface-torch-2022", ""), ("cvlface", "net."), ("dcp", "")],
)
def test_a_paddle_runs_backbone_reaches_the_other_torch_trainers(
    small_run, tmp_path, format, prefix
):
    convert(small_run, tmp_path / "plsc", format="plsc")
    said = messages(tmp_path / "plsc", tmp_path / "torch", format=format, world_size=3)
    assert "holds the head alone" not in said
    expected = rank_0(small_run)["state_dict_backbone"]
    stored = open_checkpoint(tmp_path / "torch", num_classes=open_checkpoint(small_run).num_classes)
    assert list(stored.model_state) == [prefix + name for name in expected]
    assert_close(load_backbone(stored).state_dict(), expected, rtol=0, atol=0)


def test_state_beyond_one_buffer_is_split_as_paddle_splits_it(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "FULL_BYTES", 1 << 20)
    convert(small_run, tmp_path / "plsc", format="plsc")
    params = paddle.load(str(tmp_path / "plsc" / "latest.pdparams"))
    tensors = list(params.values())
    groups = paddle.base.core.eager_assign_group_by_size(tensors, [False] * len(tensors), [1 << 20])
    lengths = [sum(-(-int(tensors[i].size) // 64) * 64 for i in group) for group in groups]
    state = unpickled(tmp_path / "plsc" / "latest.pdopt")["state"]
    assert [len(entry["exp_avg"][1]) for entry in state.values()] == lengths
    assert len(lengths) > 3
    convert(tmp_path / "plsc", tmp_path / "back", format="arcface-torch")
    assert_same_run(tmp_path / "back", small_run)

    monkeypatch.undo()
    assert "how the optimizer's state is fused" in messages(
        tmp_path / "plsc", tmp_path / "unsure", format="arcface-torch", strict=False
    )
    assert len(rank_0(tmp_path / "unsure")["state_optimizer"]["state"]) == 1


def test_mixed_precision_has_a_buffer_for_each_dtype_and_master_weights(small_run, tmp_path):
    convert(small_run, tmp_path, format="plsc")
    params, optimizer = (unpickled(tmp_path / f"latest.{end}") for end in ("pdparams", "pdopt"))
    momentum, start = optimizer["state"]["fused_param_0"]["exp_avg"][1], 0
    halves, singles, masters = [], [], []
    for key in list(params)[:-1]:
        weight = params[key].reshape(-1)
        own = momentum[start : start + weight.size]
        start += -(-weight.size // 64) * 64
        if f"{key.rpartition('.')[0]}._mean" in params:
            singles.append(np.pad(own, (0, -weight.size % 64)))
        else:
            params[key] = params[key].astype(np.float16)
            halves.append(np.pad(own, (0, -weight.size % 128)))
            masters.append(np.pad(weight, (0, -weight.size % 128)))
    optimizer["state"] = {
        "fused_param_0": {
            "exp_avg": np.concatenate(halves),
            "master_param": np.concatenate(masters),
        },
        "fused_param_1": {"exp_avg": np.concatenate(singles)},
    }
    (group,) = optimizer["param_groups"]
    group |= {"params": list(optimizer["state"]), "grad_clip": None}
    (tmp_path / "latest.pdparams").write_bytes(pickle.dumps(params, protocol=4))
    (tmp_path / "latest.pdopt").write_bytes(pickle.dumps(optimizer, protocol=4))
    convert(tmp_path, tmp_path.with_name("from_halves"), format="arcface-torch")
    assert_same_run(tmp_path.with_name("from_halves"), small_run)


def test_a_run_is_translated_from_a_bucket_and_while_it_is_remapped(small_run, bucket, tmp_path):
    convert(small_run, tmp_path / "plsc", format="plsc")
    convert(tmp_path / "plsc", f"{bucket.url}/run", format="pyshard")
    convert(f"{bucket.url}/run", tmp_path / "back", format="arcface-torch")
    assert_same_run(tmp_path / "back", small_run)
    remap(small_run, tmp_path / "fewer", [*range(10), -1], format="plsc")
    assert_close(
        load_backbone(tmp_path / "fewer").state_dict(), rank_0(small_run)["state_dict_backbone"]
    )


@pytest.mark.parametrize(("warmup", "step"), [(0, 3), (2, 3), (8, 3)])
def test_plsc_follows_arcface_torchs_schedule(tmp_path, warmup, step):
    def rate(step):
        return 0.1 * (step / warmup if step < warmup else (20 - step) / (20 - warmup))

    def optimizer(groups):
        return torch.optim.SGD(groups, lr=rate(step) / (1 - 3 / 20), momentum=0.9)

    state = {"base_lrs": [0.1, 0.1], "last_epoch": step, "total_iters": 20, "power": 1.0}
    state["warmup_iters"] = warmup
    source = write_arcface_torch(tmp_path / "run", small_mbf(), optimizer, state_lr_scheduler=state)
    convert(source, tmp_path / "plsc", format="plsc")
    for name in ("latest.pdopt", "latest_rank1.pdopt"):
        (group,) = paddle.load(str(tmp_path / "plsc" / name))["param_groups"]
        assert group["grad_clip"].clip_norm == 5
        for later in range(step, 21):
            assert group["lr"].get_lr() == pytest.approx(rate(later))
            group["lr"].step()
    convert(tmp_path / "plsc", tmp_path / "back", format="arcface-torch")
    back = rank_0(tmp_path / "back")["state_lr_scheduler"]
    assert all(back[name] == pytest.approx(value) for name, value in state.items())


def test_a_schedule_that_cannot_be_carried_stays_constant_only_if_allowed(tmp_path):
    state = {"milestones": [5], "gamma": 0.1, "last_epoch": 3, "base_lrs": [0.05, 0.05]}
    source = write_arcface_torch(tmp_path / "run", small_mbf(), state_lr_scheduler=state)
    with pytest.raises(PyshardError, match=r"stays at the rate 0\.0425 for good.*--no-strict"):
        messages(source, tmp_path / "plsc", format="plsc")
    assert "stays at" in messages(source, tmp_path / "plsc", format="plsc", strict=False)
    (group,) = unpickled(tmp_path / "plsc" / "latest.pdopt")["param_groups"]
    assert group["lr"] == pytest.approx(0.0425)


def test_arcface_paddles_scheduler_takes_the_step(mbf_run, tmp_path):
    assert "follows the one in its configuration from step 3" in messages(
        mbf_run, tmp_path, format="arcface-paddle"
    )
    steps = paddle.optimizer.lr.PiecewiseDecay([2], [1.0, 0.1])
    scheduler = paddle.optimizer.lr.LinearWarmup(steps, 3, 0, 1.0)
    scheduler.set_state_dict(paddle.load(str(tmp_path / "LR_Scheduler.pdopt")))
    rates = []
    for _ in range(3):
        scheduler.step()
        rates.append(scheduler())
    assert rates == [1.0, 0.1, 0.1]


@allow(ANY)
@pytest.mark.parametrize("format", ["plsc-2.2", "plsc"])
def test_a_paddle_run_is_still_whole_after_a_stay_in_our_format(tmp_path, format):
    source = write_arcface_torch(tmp_path / "run", small_mbf(scale=2 if format == "plsc" else 1))
    convert(source, tmp_path / "paddle", format=format)
    convert(tmp_path / "paddle", tmp_path / "ours", format="pyshard")
    convert(tmp_path / "ours", tmp_path / "back", format="arcface-torch")
    assert_same_run(tmp_path / "back", source)

    # The velocities are inside files that our format keeps as bytes, under its own checksums.
    momentum = rank_0(source)["state_optimizer"]["state"][0]["momentum_buffer"].numpy().tobytes()
    (file,) = [each for each in (tmp_path / "ours").iterdir() if momentum in each.read_bytes()]
    file.write_bytes(file.read_bytes().replace(momentum, momentum[::-1]))
    with pytest.raises(CheckpointError, match="is corrupt"):
        convert(tmp_path / "ours", tmp_path / "damaged", format="arcface-torch")


@pytest.mark.parametrize(
    ("network", "format", "reason"),
    [
        ("iresnet50", "arcface-paddle", "one PReLU slope for each layer.*can: .*plsc-2.2"),
        ("iresnet18", "plsc-2.2", "no class for iresnet18"),
        ("mbf", "arcface-paddle", "no class for mbf\\. These formats can: .*plsc"),
        ("mbf_large", "plsc", "no class for mbf_large"),
        ("mbf", "plsc-0.1", "writes no backbone in the plsc-0.1 format"),
        ("mobilefacenet", "plsc", "this backbone is none of them"),
    ],
)
def test_the_head_goes_alone_where_the_network_would_change(tmp_path, network, format, reason):
    model = create_module({"name": network}, embedding_size=full_runs.WIDTH).requires_grad_(False)
    source = write_arcface_torch(tmp_path / "run", model, ranks=1)
    with pytest.warns(UserWarning, match=f"holds the head alone.*{reason}"):
        convert(source, tmp_path / "new", format=format)
    assert not open_checkpoint(tmp_path / "new").model_state


def test_an_ir_net_is_not_passed_off_as_iresnet(full_run, small_run, tmp_path):
    tface, shortcut = full_run("tface_ir18").path, "first shortcut only subsamples"
    assert shortcut in messages(tface, tmp_path / "plsc", format="plsc")
    assert not open_checkpoint(tmp_path / "plsc").model_state
    assert shortcut in messages(small_run, tmp_path / "tface", format="tface")


def test_a_network_with_one_more_layer_is_not_taken_for_the_stock_one(tmp_path):
    model = small_iresnet()
    model.layer2[0].attention = torch.nn.Linear(2, 2, bias=False)
    source = write_arcface_torch(tmp_path / "run", model)
    said = messages(source, tmp_path / "new", format="plsc")
    assert "resembles arcface_torch's iresnet, but layer2.0.attention.weight is unexpected" in said
    assert not open_checkpoint(tmp_path / "new").model_state


@allow(ANY)
def test_a_templates_backbone_wins(mbf_run, tmp_path):
    other = write_arcface_torch(tmp_path / "other", small_mbf(scale=1))
    convert(other, tmp_path / "template", format="plsc-2.2")
    convert(mbf_run, tmp_path / "new", format="plsc-2.2", template=tmp_path / "template")
    weights = rank_0(other)["state_dict_backbone"]
    assert_close(load_backbone(tmp_path / "new").state_dict(), weights)
    centres = [open_checkpoint(each).read("weight") for each in (tmp_path / "new", mbf_run)]
    np.testing.assert_array_equal(*centres)


def test_an_optimizer_without_the_frozen_scale_keeps_its_state(tmp_path):
    def groups(model, weight):
        return [
            {"params": [p for p in model.parameters() if p.requires_grad]},
            {"params": [weight]},
        ]

    source = write_arcface_torch(tmp_path / "run", small_iresnet(), groups=groups)
    convert(source, tmp_path / "plsc", format="plsc")
    convert(tmp_path / "plsc", tmp_path / "back", format="arcface-torch")
    ours, theirs = (
        rank_0(each)["state_optimizer"]["state"] for each in (tmp_path / "back", source)
    )
    assert_close(list(ours.values()), list(theirs.values()), rtol=0, atol=0)


def test_an_optimizer_in_another_order_is_not_guessed_at(tmp_path):
    def groups(model, weight):
        vectors = [each for each in model.parameters() if each.ndim == 1]
        others = [each for each in model.parameters() if each.ndim > 1]
        return [{"params": others}, {"params": vectors, "weight_decay": 0}, {"params": [weight]}]

    source = write_arcface_torch(tmp_path / "run", small_mbf(), groups=groups)
    with pytest.raises(PyshardError, match="not in the order of the backbone"):
        messages(source, tmp_path / "new", format="plsc")
    said = messages(source, tmp_path / "new", format="plsc", strict=False)
    assert "not in the order of the backbone" in said
    assert "groups become one" in said
    state = unpickled(tmp_path / "new" / "latest.pdopt")["state"]
    assert not state["fused_param_0"]["exp_avg"][1].any()


def test_adamw_starts_from_zero_in_a_trainer_that_has_only_momentum(tmp_path):
    source = write_arcface_torch(tmp_path / "run", small_mbf(scale=1), adamw)
    to_paddle = partial(messages, source, tmp_path / "new", format="arcface-paddle")
    with pytest.raises(PyshardError, match=r"AdamW state is left out.*strict=False"):
        to_paddle()
    assert "AdamW state is left out" in to_paddle(strict=False)
    for name in ("create_parameter_0.w_0", "dist@fc@rank@00001.w"):
        velocity = paddle.load(str(tmp_path / "new" / f"{name}_velocity_0.pdopt"))
        assert not velocity.numpy().any()


def test_what_else_changes_about_training_is_said(tmp_path):
    model = small_iresnet()
    model.features.weight.fill_(0.5)

    def nesterov(groups):
        return torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=True)

    source = write_arcface_torch(tmp_path / "run", model, nesterov, scaler={"scale": 2.0})
    with pytest.raises(PyshardError, match=r"PLSC resets to 1.*strict=False"):
        messages(source, tmp_path / "new", format="plsc")
    said = messages(source, tmp_path / "new", format="plsc", strict=False)
    for words in ("PLSC resets to 1", "no Nesterov momentum", "left out: scaler"):
        assert words in said


def test_a_run_moves_with_no_framework_installed(small_run, tmp_path):
    code = f"""
import sys
sys.modules.update(torch=None, paddle=None)
import pyshard
pyshard.convert({str(small_run)!r}, "plsc", format="plsc")
pyshard.convert("plsc", "back", format="arcface-torch")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    assert_same_run(tmp_path / "back", small_run)


def test_inspect_names_the_network_in_a_file_with_no_head(run, full_run, tmp_path):
    shutil.copy(full_run("plsc23_r18").path / "latest.pdparams", tmp_path)
    assert "iresnet18, embedding size 64" in run("inspect latest.pdparams")[1]
    assert json.loads(run("inspect latest.pdparams --json")[1])["heads"] == {}
    assert run("inspect latest.pdparams --key centres")[0] == 1
    torch.save({"a": torch.ones(3, 4), "b": torch.ones(3, 4)}, tmp_path / "other.pt")
    status, output, _ = run("inspect other.pt")
    assert (status, "a backbone alone" in output, "--key" in output) == (0, True, True)


def test_naming_the_exported_backbone_does_not_pass_for_choosing_it(cases):
    with pytest.raises(PyshardError, match=r"model\.pt holds fc\.weight.*--key"):
        open_checkpoint(cases["torch_v2_sgd"].path / "model.pt")


def test_inspect_names_the_network(run, full_run):
    path = full_run("plsc23_r18").path
    _, output, _ = run(f"inspect {path}")
    assert "iresnet18, embedding size 64, stored as PLSC 2.3's IResNet" in output
    assert json.loads(run(f"inspect {path} --json")[1])["network"]["name"] == "iresnet18"
    assert json.loads(run("inspect {torch_v2_sgd} --json")[1])["network"] is None

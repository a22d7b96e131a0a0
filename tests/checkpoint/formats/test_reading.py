import os
import re
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import paddle
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_equal

import pyshard
from benchmarks.runs import write_arcface_torch
from pyshard import PyshardError, open_checkpoint
from tests.checkpoint.cases import NAMES, tensors
from tests.notices import OTHER_TENSORS, SAMPLED_STATE, STATE_OF_RANK_0, allow

WHOLE = np.random.default_rng(0).standard_normal((47, 6)).astype(np.float32)


@allow(SAMPLED_STATE, STATE_OF_RANK_0)
@pytest.mark.parametrize("name", NAMES)
def test_every_trainers_checkpoint_is_read_exactly(cases, name):
    case = cases[name]
    checkpoint = case.open()
    assert checkpoint.format == case.format
    assert checkpoint.num_classes == case.info["num_classes"]
    assert checkpoint.embedding_size == case.info["dim"]
    assert checkpoint.partition.world_size == case.info["world_size"]
    assert_equal(tensors(checkpoint), case.expected)
    assert_equal(checkpoint.read("weight", 2, 8).astype("f4"), case.expected["weight"][2:8])
    assert any(array.ndim == 4 for array in checkpoint.model_state.values())


def test_a_second_head_is_read_by_name(cases):
    case = cases["tface_two_heads"]
    assert_equal(tensors(case.path, head="extra")["weight"], case.arrays["weight_extra"])


def test_the_backbone_is_what_torch_loads(cases):
    case = cases["torch_v2_sgd"]
    state = torch.load(case.path / "checkpoint_gpu_0.pt")["state_dict_backbone"]
    assert_equal(dict(case.open().model_state), {k: v.numpy() for k, v in state.items()})


@pytest.mark.parametrize("name", ["torch_v1_sgd_sampled", "torch1_v1_adamw_sampled", "cvlface"])
def test_state_that_cannot_be_carried_is_named(cases, name):
    assert re.search("sampled rows|rank 0 only", str(pyshard.verify(cases[name].open())))


@pytest.mark.parametrize("name", ["torch_v2_sgd", "paddle3_dynamic"])
def test_reading_into_out_converts_and_follows_strides(cases, name):
    checkpoint, expected = cases[name].open(), torch.from_numpy(cases[name].expected["weight"])
    out = torch.zeros(8, 50, dtype=torch.bfloat16).t()
    assert checkpoint.read("weight", 10, 60, out=out) is out
    assert torch.equal(out, expected[10:60].bfloat16())
    wide = np.zeros((50, 16))[::-1, ::2]
    assert_equal(checkpoint.read("weight", 10, 60, out=wide), expected[10:60].numpy())
    assert checkpoint.read("weight", 5, 5).shape == (0, 8)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"name": "bias"}, KeyError, "no tensor 'bias'. It has: weight, momentum"),
        ({"stop": 104}, IndexError, "0 to 104 of 103"),
        ({"start": -1}, ValueError, "-1 to 103"),
        ({"out": np.zeros((103, 9))}, ValueError, r"\(103, 9\)"),
        ({"out": np.zeros((103, 8), int)}, TypeError, "Cannot convert"),
        ({"out": np.broadcast_to(0.0, (103, 8))}, ValueError, "read-only"),
    ],
)
def test_a_wrong_read_is_refused(cases, arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        cases["torch_v2_sgd"].open().read(**{"name": "weight"} | arguments)
    assert isinstance(caught.value, PyshardError)


SAVERS = {
    ".npy": lambda array, path: np.save(path, array),
    ".pt": lambda array, path: torch.save({"fc": {"w": torch.tensor(array)}, "epoch": 1}, path),
    ".pdparams": lambda array, path: paddle.save({"w": paddle.to_tensor(array)}, str(path)),
    ".safetensors": lambda array, path: safetensors.numpy.save_file({"w": array.copy()}, path),
}


@pytest.mark.parametrize("suffix", SAVERS)
@pytest.mark.parametrize("axis", [0, 1])
def test_plain_shards_are_joined_in_numeric_order(tmp_path, suffix, axis):
    for rank, shard in enumerate(np.array_split(WHOLE, 12)):
        SAVERS[suffix](shard.T if axis else shard, tmp_path / f"v2_part{rank}{suffix}")
    pattern = tmp_path / f"v2_part*{suffix}"
    for source in (pattern, sorted(tmp_path.iterdir())):
        assert_equal(tensors(source), {"weight": WHOLE})
    for source in (tmp_path, tmp_path / f"v2_part3{suffix}"):
        with pytest.raises(PyshardError, match="--num-classes"):
            open_checkpoint(source)
        assert_equal(tensors(source, num_classes=len(WHOLE)), {"weight": WHOLE})
    (tmp_path / f"v2_part5{suffix}").unlink()
    with pytest.raises(PyshardError, match="numbered 5 is missing"):
        open_checkpoint(pattern)


@allow(OTHER_TENSORS)
def test_plain_shards_are_never_guessed(tmp_path):
    for rank, shard in enumerate(np.split(WHOLE[:40], 2), 1):
        torch.save({"a": torch.tensor(shard), "b": torch.zeros(2, 2)}, tmp_path / f"{rank}.pt")
    options = {}
    for option, value in {"num_classes": 40, "key": "a", "class_axis": 0}.items():
        with pytest.raises(PyshardError, match=f"Pass {option} "):
            open_checkpoint(tmp_path, **options)
        options[option] = value
    assert_equal(tensors(tmp_path, **options)["weight"], WHOLE[:40])


@pytest.mark.parametrize("zipped", [True, False])
def test_views_parameters_and_bfloat16_are_read_as_torch_reads_them(tmp_path, zipped):
    base = torch.randn(40, 30).bfloat16()
    for view in (base[3:20:2, 4:9], base.t()[2:], torch.nn.Parameter(base[5:])):
        torch.save(view, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
        weight = open_checkpoint(tmp_path / "w.pt", class_axis=0).read("weight")
        assert weight.dtype == ml_dtypes.bfloat16
        assert_equal(weight.astype("f4"), view.detach().float().numpy())


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_every_paddle_protocol_and_order_is_read(tmp_path, protocol):
    paddle.save({"w": paddle.to_tensor(WHOLE).t()}, str(tmp_path / "w.pdparams"), protocol)
    assert_equal(tensors(tmp_path / "w.pdparams", class_axis=1)["weight"], WHOLE)


@pytest.mark.parametrize(
    ("name", "option"), [("mxnet_partial_fc", "num-classes"), ("tface_two_heads", "head")]
)
def test_an_ambiguous_checkpoint_names_the_option(cases, name, option):
    with pytest.raises(PyshardError, match=f"--{option}"):
        open_checkpoint(cases[name].path)


def test_several_checkpoints_in_a_folder_need_a_choice(cases, copy_of):
    folder = copy_of("plsc_paddle2_momentum")
    for file in cases["plsc_paddle3_adamw"].path.iterdir():
        shutil.copy(file, folder / file.name.replace("latest", "best_model"))
    with pytest.raises(PyshardError, match=r"best_model.*latest.*--prefix"):
        open_checkpoint(folder)
    assert open_checkpoint(folder, prefix="latest").num_classes == 101
    assert open_checkpoint(folder / "best_model_rank1.pdopt").num_classes == 103
    shutil.copytree(cases["unicom"].path, folder, dirs_exist_ok=True)
    with pytest.raises(PyshardError, match="--format"):
        open_checkpoint(folder)
    assert open_checkpoint(folder, format="unicom").format == "unicom"


def test_square_plsc_shards_need_the_class_axis(cases, tmp_path):
    case = cases["plsc23_paddle2_momentum"]
    pyshard.remap(case.path, tmp_path, [*range(32), *[-1] * 69])
    with pytest.raises(PyshardError, match="--class-axis"):
        open_checkpoint(tmp_path)
    assert_equal(tensors(tmp_path, class_axis=1)["weight"], case.expected["weight"][:32])


def test_a_parent_folder_points_to_its_checkpoints(cases):
    with pytest.raises(PyshardError, match=r"These folders in it do: .*checkpoint"):
        open_checkpoint(cases["paddle3_dynamic"].root)


@allow(SAMPLED_STATE, STATE_OF_RANK_0)
@pytest.mark.parametrize("name", NAMES)
def test_ordinary_untidiness_is_ignored(cases, tmp_path, name):
    case, folder = cases[name], tmp_path / "mon entraînement [2]"
    (folder / "tensorboard").mkdir(parents=True)
    for file in case.path.iterdir():
        (folder / file.name).symlink_to(file)
        (folder / f"._{file.name}").write_bytes(b"\0\5\26\7")
        shutil.copy(file, folder / f"{file.name}.bak")
    for junk in ("training.log", ".DS_Store", "nohup"):
        (folder / junk).write_text("junk")
    (tmp_path / "link").symlink_to(folder)
    folder.chmod(0o555)
    assert_equal(tensors(case.open(f"{tmp_path}/link/")), case.expected)
    shard = max(case.path.iterdir(), key=lambda file: file.stat().st_size)
    assert_equal(tensors(case.open(folder / shard.name)), case.expected)


def test_a_file_that_changes_after_opening_is_refused(tmp_path):
    run = write_arcface_torch(tmp_path / "run", 20, 4, 2)
    checkpoint = open_checkpoint(run)
    os.truncate(run / "checkpoint_gpu_1.pt", 100)
    with pytest.raises(PyshardError, match=r"checkpoint_gpu_1\.pt"):
        checkpoint.read("weight")


def test_converting_imports_no_framework(cases, tmp_path):
    script = (
        "import sys, pyshard\n"
        "assert 'numpy' not in sys.modules\n"
        "pyshard.convert(sys.argv[1], sys.argv[2], format='dcp')\n"
        "assert pyshard.verify(sys.argv[2])\n"
        "assert not {'torch', 'paddle', 'jax', 'mxnet', 'safetensors'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, cases["paddle3_dynamic"].path, tmp_path / "out"]
    assert subprocess.run(command).returncode == 0

"""One test for each way in which a checkpoint can be wrong."""

import json
import os
import pickle
import re
import shutil
import struct
import warnings

import numpy as np
import pytest
import torch

import pyshard
from benchmarks.runs import write_arcface_torch
from pyshard import PyshardError, PyshardWarning, convert, merge, open_checkpoint, remap, verify
from tests.checkpoint.cases import DATA, flip, tensors
from tests.notices import HEAD_ALONE, RANKS_DIFFER, SCHEDULE, STATE_OF_RANK_0, allow

SHARDS = {
    "cvlface": "classifier_rank1.pt",
    "dcp_adamw": "__1_0.distcp",
    "mxnet_partial_fc": "1_centers_mom.param",
    "paddle3_dynamic": "dist@fc@rank@00003.w_velocity_0.pdopt",
    "plsc1_arcface": "dist@arcface@rank@00002.w_0",
    "plsc_paddle3_adamw": "latest_rank2.pdopt",
    "tface_two_heads": "HEAD_Epoch_2_Split_0_checkpoint.pth",
    "torch_2021_colon_nonzip": "rank:2_softmax_weight.pt",
    "torch_softmax_fc": "softmax_fc_gpu_10.pt",
    "torch_v2_sgd": "checkpoint_gpu_1.pt",
    "unicom": "ViT-B-32_pfc_2_01.pt",
}
HARMS = {
    "missing": os.unlink,
    "empty": lambda file: file.write_bytes(b""),
    "truncated": lambda file: os.truncate(file, file.stat().st_size - 30),
    "Git LFS": lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\noid x\n"),
}


def assert_refused(source, name, cause="", **options):
    parent = source.parent
    before = sorted(parent.iterdir())
    with pytest.raises(PyshardError, match=f"{re.escape(name)}.*{cause}"):
        convert(open_checkpoint(source, **options), parent / "new", format="pyshard")
    assert sorted(parent.iterdir()) == before


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", SHARDS)
def test_a_harmed_shard_is_refused_by_name(cases, copy_of, name, harm):
    folder = copy_of(name)
    HARMS[harm](folder / SHARDS[name])
    assert_refused(folder, SHARDS[name], harm, **cases[name].options)


@allow(RANKS_DIFFER, SCHEDULE, STATE_OF_RANK_0)
@pytest.mark.parametrize("name", ["torch_v2_sgd", "cvlface", "dcp_adamw"])
def test_a_flipped_bit_never_gets_a_fresh_checksum(cases, copy_of, tmp_path, name):
    folder = copy_of(name)
    flip(folder / SHARDS[name], cases[name].expected["weight"][40])
    assert_refused(folder, SHARDS[name], "CRC")
    assert SHARDS[name] in verify(folder).problems[0]
    with pytest.raises(PyshardError, match="CRC"):
        merge(folder, tmp_path / "merged.pt")
    with pytest.raises(PyshardError, match="CRC"):
        remap(
            folder,
            tmp_path / "new",
            np.where(np.arange(len(cases[name].expected["weight"])) == 41, 0, -1),
            world_size=1,
        )


@pytest.mark.parametrize("file", ["model.pt", "checkpoint_gpu_0.pt", "checkpoint_gpu_3.pt"])
def test_verify_checks_every_copy_of_the_backbone(copy_of, tmp_path, file):
    folder = copy_of("torch_v2_sgd")
    flip(folder / file, torch.load(folder / "model.pt")["fc.weight"].numpy())
    assert file in verify(folder).problems[0]
    with pytest.raises(PyshardError, match=file):
        convert(folder, tmp_path / "new")


def test_our_format_checks_a_partial_read_by_block(tmp_path):
    convert(
        write_arcface_torch(tmp_path / "run", 30_000, 128, 1), tmp_path / "ours", format="pyshard"
    )
    weight = tensors(tmp_path / "run")["weight"]
    flip(next((tmp_path / "ours").glob("head*")), weight[20_000])
    checkpoint = open_checkpoint(tmp_path / "ours")
    assert np.array_equal(checkpoint.read("weight", 5, 16_384), weight[5:16_384])
    with pytest.raises(PyshardError, match="CRC"):
        checkpoint.read("weight", 16_384, 16_385)


def test_files_without_checksums_are_reported_as_unchecked(cases, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        run = write_arcface_torch(tmp_path / "run", 20, 4, 2)
    finally:
        torch.serialization.set_crc32_options(True)
    for path, is_checked in (
        (run, False),
        (cases["paddle3_dynamic"].path, False),
        (cases["unicom"].path, True),
    ):
        report = verify(path)
        assert report.ok
        assert ("unchecked" not in str(report)) == is_checked


@pytest.mark.parametrize(
    ("classes", "width", "seed", "cause"),
    [(400, 8, 1, "another run"), (400, 16, 0, "embedding size 16"), (360, 8, 0, "90 classes")],
)
@pytest.mark.parametrize("rank", [0, 2])
def test_a_shard_from_another_run_is_refused(tmp_path, rank, classes, width, seed, cause):
    run, name = write_arcface_torch(tmp_path / "run", 400, 8, 4), f"checkpoint_gpu_{rank}.pt"
    shutil.copy(write_arcface_torch(tmp_path / "other", classes, width, 4, seed=seed) / name, run)
    assert_refused(run, name, cause)


def test_a_shard_from_another_step_is_refused(copy_of):
    file = copy_of("torch_v2_sgd") / "checkpoint_gpu_2.pt"
    torch.save(torch.load(file) | {"global_step": 3}, file)
    assert_refused(file.parent, file.name, "different runs or steps")


def test_a_leftover_or_misplaced_paddle_shard_is_refused(copy_of):
    folder = copy_of("paddle3_dynamic")
    shutil.copy(folder / "dist@fc@rank@00003.w.pdparam", folder / "dist@fc@rank@00004.w.pdparam")
    assert_refused(folder, "00004.w.pdparam", "left over")
    os.rename(folder / "dist@fc@rank@00004.w.pdparam", folder / "dist@fc@rank@00002.w.pdparam")
    assert_refused(folder, "00002.w.pdparam", "another rank")
    folder = copy_of("plsc_paddle2_momentum")
    shutil.copy(folder / "latest_rank1.pdparams", folder / "latest_rank2.pdparams")
    assert_refused(folder, "latest_rank2.pdparams", "another rank")


def test_a_count_that_no_file_records_stays_unconfirmed_until_it_is_given(copy_of, tmp_path):
    folder = copy_of("torch_v2_sgd")
    (folder / "checkpoint_gpu_3.pt").unlink()
    with pytest.raises(PyshardError, match=r"78 classes.*103.*checkpoint_gpu_3\.pt"):
        open_checkpoint(folder, num_classes=103)

    def is_unconfirmed(source):
        report = verify(source)
        assert report.ok
        return "unconfirmed" in str(report)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PyshardWarning)
        convert(folder, tmp_path / "copy", format="pyshard")
        convert(tmp_path / "copy", tmp_path / "again", world_size=2)
        convert(open_checkpoint(tmp_path / "copy", num_classes=78), tmp_path / "counted")
    assert all(map(is_unconfirmed, [folder, tmp_path / "copy", tmp_path / "again"]))
    assert not is_unconfirmed(tmp_path / "counted")
    for pair in ([folder, tmp_path / "counted"], [tmp_path / "counted", folder]):
        assert "unconfirmed" not in str(pyshard.verify(*pair))
    assert "unconfirmed" in str(pyshard.verify(folder, tmp_path / "copy"))
    with pytest.raises(PyshardError, match="78 classes"):
        pyshard.load_training_state(tmp_path / "copy", {"head": pyshard.PartialFC(8, 103)})
    state = {"head": pyshard.PartialFC(8, 78)}
    pyshard.load_training_state(tmp_path / "copy", state)
    pyshard.save_training_state(tmp_path / "trained", state)
    assert not is_unconfirmed(tmp_path / "trained")


@allow(HEAD_ALONE)
def test_verify_finds_the_first_non_finite_and_the_first_different_class(tmp_path):
    whole = np.ones((9000, 256), np.float32)
    np.savez(tmp_path / "a.npz", weight=whole, momentum=whole)
    other = whole.copy()
    other[[5000, 8000], 7] = 2, np.nan
    np.savez(tmp_path / "b.npz", weight=whole, momentum=other)
    convert(tmp_path / "b.npz", tmp_path / "b", format="arcface-paddle", world_size=7)
    report = verify(tmp_path / "a.npz", tmp_path / "b")
    assert (report.ok, bool(report), report.first_difference) == (False, False, 5000)
    assert "non-finite momentum, first in class 8000, on rank 6" in str(report)
    assert "momentum differs, first in class 5000" in str(report)


def test_verify_reports_another_shape_and_borrows_the_class_count(cases):
    assert "differ in shape" in str(verify(cases["unicom"].path, cases["dcp_adamw"].path))
    assert verify(cases["dcp_adamw"].path, cases["mxnet_partial_fc"].path).first_difference == 0


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@allow(RANKS_DIFFER)
def test_a_checkpoint_runs_no_code_and_its_objects_are_carried_inert(copy_of, tmp_path):
    folder, proof = copy_of("torch_v2_sgd"), tmp_path / "ran"
    for file in folder.glob("checkpoint_gpu_*"):
        torch.save(torch.load(file) | {"extra": Command(str(proof))}, file)
    convert(folder, tmp_path / "ours", format="pyshard")
    convert(tmp_path / "ours", tmp_path / "back", format="arcface-torch")
    assert verify(folder, tmp_path / "back").ok
    assert not proof.exists()
    torch.load(tmp_path / "back" / "checkpoint_gpu_0.pt", weights_only=False)
    assert proof.exists()


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    # One with no checksum, which would fail first.
    folder = shutil.copytree(DATA / "pyshard-v1" / "training", tmp_path / "ours")
    manifest = json.loads((folder / "manifest.json").read_text())
    name = manifest["state"]["file"]
    (folder / name).rename(tmp_path / name)
    manifest["state"]["file"] = f"../{name}"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert_refused(folder, name, "missing")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x04" + b"]" * 5000 + b"a" * 4999 + b".", "limit of 100 levels"),
        (b"\x80\x04" + b"N0" * 2_000_001, "limit of 4000000 instructions"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**60), "refers to"),
        (b"\x80\x04Nr\xff\xff\xff\xff.", "no tensors"),
        (struct.pack("<Q", 2**31) + b"{}", "refers to"),
        (pickle.dumps(np.zeros((2, 2), object)), "no tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_stated_and_kept(tmp_path, data, cause):
    (tmp_path / "shard.pdparams").write_bytes(data)
    assert_refused(tmp_path / "shard.pdparams", "shard.pdparams", cause)

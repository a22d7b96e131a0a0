"""Input past a stated limit is refused by name, with little memory to do it in."""

import os
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal

import pyshard
from pyshard import PyshardError, open_checkpoint

MEBIBYTE = 1 << 20


def long_string(protocol):
    def write(file):
        file.write(b"\x80" + bytes([protocol]) + b"X" + struct.pack("<I", 1500 * MEBIBYTE))
        file.seek(1500 * MEBIBYTE, os.SEEK_CUR)
        file.write(b".")

    return write


def many_members(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a/data.pkl", b"")
        archive.filelist *= 300_000


def empty_lists(count):
    return b"[" + b"[]," * count + b"[]]"


INPUTS = {
    "a long string": ("w.pdparams", long_string(4), "limit of 128 MiB"),
    "a long string of protocol 2": ("w.pdparams", long_string(2), "limit of 128 MiB"),
    "many sets": (
        "w.pdparams",
        lambda file: file.write(b"\x80\x04](" + b"\x8f" * 3_900_000 + b"e."),
        "limit of 1000000 lists, dicts and sets",
    ),
    "a long integer": (
        "w.pdparams",
        lambda file: pickle.dump({"epoch": 10**5000}, file),
        "limit of 1024 bytes",
    ),
    "many members": ("w.pt", many_members, "limit of 250000"),
    "one value, repeated": (
        "w.pt",
        lambda file: torch.save({"weight": torch.ones(1).expand(1 << 30, 512)}, file),
        "repeats its values",
    ),
    "a key of many parts": (
        "w.pdparams",
        lambda file: pickle.dump({tuple(range(100)): 0}, file),
        "limit of 64 parts",
    ),
    "a long name": (
        "w.pdparams",
        lambda file: file.write(b"\x80\x02cmodule\n" + b"a" * 2000 + b"\n."),
        "limit of 1024 bytes",
    ),
    "a long NumPy header": (
        "w.npy",
        lambda file: np.save(file, np.zeros(1, [(f"field{n}", "f4") for n in range(1000)])),
        "limit of 10000 bytes",
    ),
    "many MXNet arrays": (
        "w.params",
        lambda file: file.write(struct.pack("<QQQ", 0x112, 0, 100_001) + bytes(400_012)),
        "limit of 100000 arrays",
    ),
    "many MXNet dimensions": (
        "w.params",
        lambda file: file.write(struct.pack("<QQQI40I", 0x112, 0, 1, 40, *[1] * 40) + bytes(24)),
        "limit of 32 dimensions",
    ),
    "many dimensions": (
        "w.pt",
        lambda file: torch.save({"weight": torch.zeros([1] * 40)}, file),
        "the limit is 32",
    ),
    "a deep pickle": (
        "w.pdparams",
        lambda file: file.write(b"\x80\x04" + b"]" * 200 + b"a" * 199 + b"."),
        "limit of 100 levels",
    ),
    "deep JSON": (
        "w.safetensors",
        lambda file: file.write(
            struct.pack("<Q", 200_006) + b'{"a":%s}' % (b"[" * 100_000 + b"]" * 100_000)
        ),
        "limit of 100 levels",
    ),
    "a header of many values": (
        "w.safetensors",
        lambda file: file.write(
            struct.pack("<Q", 90_000_010) + b'{"a":%s }' % empty_lists(30_000_000)
        ),
        "limit of 4000000 values",
    ),
    "a manifest of many values": (
        "manifest.json",
        lambda file: file.write(empty_lists(30_000_000)),
        "limit of 4000000 values",
    ),
}


@pytest.mark.parametrize("name", INPUTS)
def test_it_is_refused_within_one_gibibyte(tmp_path, name):
    file_name, write, cause = INPUTS[name]
    (tmp_path / f"state-{'0' * 16}.safetensors").touch()
    with (tmp_path / file_name).open("wb") as file:
        write(file)
    limit = "from resource import *; setrlimit(RLIMIT_AS, [1 << 30] * 2); import pyshard.__main__"
    result = subprocess.run(
        [sys.executable, "-c", limit, "inspect", tmp_path / file_name],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    (tmp_path / file_name).unlink()
    assert result.returncode == 1
    assert cause in result.stderr
    assert "truncated" not in result.stderr
    assert "damaged" not in result.stderr


def test_a_tensor_of_too_many_chunks_is_told_the_limit(cases, monkeypatch):
    monkeypatch.setattr("pyshard.checkpoint.io.containers.dcp_folder.MAX_SHARDS", 1)
    with pytest.raises(PyshardError, match=r"more than pyshard reads: .* limit of 1 chunks"):
        open_checkpoint(cases["dcp_bf16_empty_shard"].path)


def test_arrays_of_protocol_2_and_long_strings_within_the_limit_are_read(tmp_path, monkeypatch):
    weight = np.random.default_rng(0).random((300, 8), np.float32)
    # The array alone would be beyond it.
    monkeypatch.setattr("pyshard.checkpoint.io.containers.paddle_file.MAX_HEADER_BYTES", 5000)
    (tmp_path / "w.pdparams").write_bytes(pickle.dumps({"é" * 2000: weight}, 2))
    checkpoint = open_checkpoint(tmp_path / "w.pdparams", key="é" * 2000, class_axis=0)
    assert_equal(checkpoint.read("weight"), weight)


@pytest.mark.parametrize("value", ["x" * 50_000, torch.zeros([1] * 40)], ids=["long", "deep"])
def test_what_could_not_be_read_back_is_not_saved(tmp_path, monkeypatch, value):
    monkeypatch.setattr("pyshard.checkpoint.io.source.MAX_HEADER_BYTES", 50_000)
    head = pyshard.PartialFC(2, 3)
    pyshard.save_training_state(tmp_path, {"head": head, "log": "short"})
    with pytest.raises(PyshardError, match=r"could not be loaded again.*limit"):
        pyshard.save_training_state(tmp_path, {"head": head, "log": value})
    assert pyshard.load_training_state(tmp_path, {"head": head}) == {"log": "short"}

"""Resharding on the host, beside torch, NumPy and the machine's limit."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.memory import peak_bytes
from pyshard import _C, Partition, reshard
from pyshard.bench.devices import find_device
from pyshard.bench.resharding import LAYOUTS, Resharding, ShardBuffers, concatenated

SIMD_LEVELS = [name for name in _C.backends() if name in ("portable", "avx2", "avx512")]
TINY_ROUNDS = 50


@pytest.fixture(scope="module")
def old(sizes):
    return Partition.balanced(sizes.classes, sizes.old_ranks)


@pytest.fixture(scope="module")
def new(sizes):
    return Partition.balanced(sizes.classes, sizes.new_ranks)


@pytest.fixture(scope="module")
def rows(sizes, old):
    return [torch.rand(n, sizes.width) for n in old.sizes]


@pytest.fixture(scope="module")
def columns(rows):
    return [shard.view(shard.shape[::-1]) for shard in rows]


@pytest.fixture(scope="module")
def whole(sizes):
    return torch.zeros(sizes.classes, sizes.width)


@pytest.fixture(scope="module")
def streaming_copy(tmp_path_factory):
    library = tmp_path_factory.mktemp("limit") / "copy.so"
    source = Path(__file__).with_name("streaming_copy.c")
    subprocess.run(["cc", "-O2", "-march=native", "-shared", "-o", library, source], check=True)
    copy = ctypes.CDLL(library).copy
    copy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    return copy


@pytest.fixture
def workspace(reshard_sizes):
    return ShardBuffers(reshard_sizes, find_device("cpu"))


def test_into_out(compare, workspace, streaming_copy):
    contenders = Resharding(workspace, LAYOUTS["rows"]).checked_contenders()
    threads = _C.thread_limit()
    share = workspace.source.nbytes // threads // 64 * 64
    source, target = workspace.source.data_ptr(), workspace.target.data_ptr()

    def copy_share(number):
        streaming_copy(target + number * share, source + number * share, share)

    with ThreadPoolExecutor(threads) as pool:
        contenders["bare streaming copy"] = lambda: list(pool.map(copy_share, range(threads)))
        compare("in memory: into out", contenders, over="pyshard")


def test_transposing_over_plain(compare, workspace):
    names = ["rows", "columns", "columns to rows", "rows to columns"]
    contenders = {
        name: Resharding(workspace, LAYOUTS[name]).checked_contenders()["pyshard"] for name in names
    }
    compare("each layout over rows, into out", contenders, over="rows")


@pytest.mark.parametrize("axis", [0, 1])
def test_into_fresh_arrays(compare, axis, rows, columns, old, new):
    """They take turns, since the time is mostly page faults, whose cost drifts."""
    shards = columns if axis else rows
    arrays = [shard.numpy() for shard in shards]
    work = {
        "pyshard": lambda: reshard(shards, new, class_axis=axis),
        "torch.cat": lambda: concatenated(torch.cat, shards, old, new, axis=axis),
        "numpy.concatenate": lambda: concatenated(np.concatenate, arrays, old, new, axis=axis),
    }
    compare(f"in memory: into fresh arrays, {['[n, D]', '[D, n]'][axis]}", work, over="pyshard")


@pytest.mark.parametrize(
    "who", ["pyshard", "t().contiguous()", "pyshard, with a cast", "pyshard, not transposed"]
)
def test_transposing(measure, who, columns, new):
    work = {
        "pyshard": lambda: reshard(columns, new, class_axis=1, out_class_axis=0),
        "t().contiguous()": lambda: [shard.t().contiguous() for shard in columns],
        "pyshard, with a cast": lambda: reshard(
            columns, new, class_axis=1, out_class_axis=0, dtype="bfloat16"
        ),
        "pyshard, not transposed": lambda: reshard(columns, new, class_axis=1),
    }
    measure("in memory: [D, n] to [n, D], into fresh arrays", who, work[who])


@pytest.mark.parametrize("level", SIMD_LEVELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_simd_levels(measure, level, dtype, rows, whole, new):
    out = whole.view(-1).view(dtype)[: whole.numel()].view(whole.shape).split(new.sizes)
    default = _C.backend()
    _C.set_backend(level)
    try:
        measure(f"SIMD levels, to {dtype}", level, lambda: reshard(rows, new, dtype=dtype, out=out))
    finally:
        _C.set_backend(default)


def test_a_tiny_input(compare):
    old, new = Partition.balanced(100, 8), Partition.balanced(100, 6)
    shards = [torch.rand(n, 8) for n in old.sizes]
    contenders = {
        "pyshard": lambda: reshard(shards, new),
        "torch.cat": lambda: concatenated(torch.cat, shards, old, new, axis=0),
        "cat and tensor_split": lambda: torch.cat(shards).tensor_split(new.world_size),
    }
    compare("100 x 8, 8 shards to 6", contenders, over="cat and tensor_split", rounds=TINY_ROUNDS)


def test_a_tiny_cast(compare):
    shards = [np.ones((n, 8), np.float32) for n in Partition.balanced(100, 8).sizes]
    contenders = {
        "no cast": lambda: reshard(shards, 6),
        "to float16": lambda: reshard(shards, 6, dtype="float16"),
    }
    compare("100 x 8 in NumPy, 8 shards to 6", contenders, over="no cast", rounds=TINY_ROUNDS)


def test_memory_beyond_input_and_output(report, sizes, old):
    setup = (
        "import numpy as np; from pyshard import reshard;"
        f"shards = [np.ones(({sizes.width}, n), 'f4') for n in {old.sizes}];"
    )
    work = f"reshard(shards, {sizes.new_ranks}, class_axis=1, out_class_axis=0)"
    before, after = (peak_bytes([sys.executable, "-c", code]) for code in (setup, setup + work))
    extra = after - before - sizes.classes * sizes.width * 4
    report("memory beyond input and output (MB)", "transposing", sizes.classes, extra / 1e6)

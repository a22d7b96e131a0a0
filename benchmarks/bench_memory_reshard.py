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
from pyshard.partition import plan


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


def concatenated(cat, shards, old, new, axis, out=None):
    """What a careful user writes: for each new rank, slices and one concatenation."""
    pieces = [[] for _ in new.sizes]
    for run in plan(old, new):
        index = (slice(None),) * axis + (slice(run.start, run.stop),)
        pieces[run.target].append(shards[run.source][index])
    return [cat(each, axis, out=out and out[rank]) for rank, each in enumerate(pieces)]


@pytest.mark.parametrize("who", ["pyshard", "torch.cat(out=)", "bare streaming copy"])
def test_into_out(measure, who, rows, whole, old, new, streaming_copy):
    out = list(whole.split(new.sizes))
    threads = _C.thread_limit()
    spans, to = [], whole.data_ptr()
    for shard in rows:
        share = shard.nbytes // threads // 64 * 64
        spans += [(to + i * share, shard.data_ptr() + i * share, share) for i in range(threads)]
        to += threads * share
    with ThreadPoolExecutor(threads) as pool:
        work = {
            "pyshard": lambda: reshard(rows, new, out=out),
            "torch.cat(out=)": lambda: concatenated(torch.cat, rows, old, new, 0, out),
            "bare streaming copy": lambda: list(pool.map(lambda s: streaming_copy(*s), spans)),
        }
        measure("in memory: into out", who, work[who])


@pytest.mark.parametrize("who", ["pyshard", "torch.cat", "numpy.concatenate"])
@pytest.mark.parametrize("axis", [0, 1])
def test_into_fresh_arrays(measure, who, axis, rows, columns, old, new):
    shards = columns if axis else rows
    arrays = [shard.numpy() for shard in shards]
    work = {
        "pyshard": lambda: reshard(shards, new, class_axis=axis),
        "torch.cat": lambda: concatenated(torch.cat, shards, old, new, axis),
        "numpy.concatenate": lambda: concatenated(np.concatenate, arrays, old, new, axis),
    }
    measure(f"in memory: into fresh arrays, {['[n, D]', '[D, n]'][axis]}", who, work[who])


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


@pytest.mark.parametrize("level", _C.backends()[:-1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_simd_levels(measure, level, dtype, rows, whole, new):
    out = whole.view(-1).view(dtype)[: whole.numel()].view(whole.shape).split(new.sizes)
    default = _C.backend()
    _C.set_backend(level)
    try:
        measure(f"SIMD levels, to {dtype}", level, lambda: reshard(rows, new, dtype=dtype, out=out))
    finally:
        _C.set_backend(default)


@pytest.mark.parametrize("who", ["pyshard", "torch.cat"])
def test_a_tiny_input(measure, who):
    old, new = Partition.balanced(100, 8), Partition.balanced(100, 6)
    shards = [torch.rand(n, 8) for n in old.sizes]
    work = {
        "pyshard": lambda: reshard(shards, new),
        "torch.cat": lambda: concatenated(torch.cat, shards, old, new, 0),
    }
    measure("100 x 8", who, work[who], rounds=500)


def test_memory_beyond_input_and_output(report, sizes, old):
    setup = (
        "import numpy as np; from pyshard import reshard;"
        f"shards = [np.ones(({sizes.width}, n), 'f4') for n in {old.sizes}];"
    )
    work = f"reshard(shards, {sizes.new_ranks}, class_axis=1, out_class_axis=0)"
    before, after = (peak_bytes([sys.executable, "-c", code]) for code in (setup, setup + work))
    extra = after - before - sizes.classes * sizes.width * 4
    report("memory beyond input and output (MB)", "transposing", sizes.classes, extra / 1e6)

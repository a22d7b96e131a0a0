"""Reading RecordIO from a warm page cache, shuffling the largest public set, and scoring pairs."""

import mmap
import shutil
import struct
import sys
import time
import tracemalloc

import numpy as np
import pytest

from benchmarks.memory import peak_bytes
from pyshard import ElasticBatchSampler
from pyshard.data import RecordDataset, score_pairs

GLINT360K, WEBFACE42M = 17_091_657, 42_474_557
FIELDS = [("magic", "<u4"), ("length", "<u4"), ("flag", "<u4"), ("label", "<f4"), ("ids", "<u8", 2)]


def write_records(path, count, payload_bytes):
    """With insightface's header, which is key 0 and comes last. Returns the images' offsets."""
    records = np.zeros(count + 1, [*FIELDS, ("payload", "u1", payload_bytes)])
    records["magic"], records["length"] = 0xCED7230A, 24 + payload_bytes
    records["label"] = np.arange(count + 1) // 50
    records["payload"][:-1] = 1
    records["flag"][-1] = 2
    records["payload"][-1, :8] = np.full(2, count + 1, "<f4").view("u1")
    records.tofile(path)
    offsets = np.arange(count + 1) * records.itemsize
    with path.with_suffix(".idx").open("w") as file:
        file.writelines(f"{n + 1}\t{n * records.itemsize}\n" for n in range(count))
        file.write(f"0\t{offsets[-1]}\n")
    return offsets[:-1]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_reading(compare, folder):
    offsets = write_records(folder / "train.rec", 50_000, 3900).tolist()
    order = np.random.default_rng(0).permutation(len(offsets)).tolist()
    dataset = RecordDataset(folder)
    with (folder / "train.rec").open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def bare():
        for i in order:
            offset = offsets[i]
            _, length, _, _ = struct.unpack_from("<IIIf", memory, offset)
            memory[offset + 32 : offset + 8 + length]

    def ours():
        for i in order:
            dataset.encoded(i)

    contenders = {"mmap, with no checks": bare, "pyshard": ours}
    compare("50,000 records of 3.9 kB, in random order", contenders, over="mmap, with no checks")


def test_opening(report, folder):
    write_records(folder / "train.rec", GLINT360K, 8)
    start = time.perf_counter()
    assert len(RecordDataset(folder)) == GLINT360K
    report("opening a RecordIO file", "seconds", GLINT360K, time.perf_counter() - start)

    python = [sys.executable, "-c"]
    code = "from pyshard.data import RecordDataset"
    used = peak_bytes([*python, f"{code}; RecordDataset({str(folder)!r})"]) - peak_bytes(
        [*python, code]
    )
    report("opening a RecordIO file", "peak bytes for each record", GLINT360K, used / GLINT360K)


def test_shuffling(report):
    start = time.perf_counter()
    next(iter(ElasticBatchSampler(WEBFACE42M, 4096)))
    report("an epoch's first batch", "seconds", WEBFACE42M, time.perf_counter() - start)


def test_scoring_pairs(compare, report):
    pairs = 50_000
    embeddings = np.random.default_rng(0).standard_normal((2 * pairs, 512), np.float32)
    same = np.arange(pairs) % 2 == 0

    def bare():
        units = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
        np.square(units[0::2] - units[1::2]).sum(axis=1)

    contenders = {"float32 distances alone": bare, "pyshard": lambda: score_pairs(embeddings, same)}
    compare("scoring 50,000 pairs of size 512", contenders, over="float32 distances alone")
    tracemalloc.start()
    score_pairs(embeddings, same)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    report("scoring pairs", "peak memory over the input's", pairs, peak / embeddings.nbytes)

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from safetensors.numpy import load_file

from benchmarks.runs import write_arcface_torch
from pyshard import Partition, PyshardError, convert, open_checkpoint, remap
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.io.arrays import InMemory, Joined
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.io.source import SourceFile
from tests.checkpoint.cases import tensors
from tests.notices import HEAD_ALONE, ONLY_READ, SCHEDULE, allow


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@allow(HEAD_ALONE)
@pytest.mark.parametrize("format", ["arcface-torch", "arcface-paddle", "pyshard"])
def test_many_classes_match_a_plain_reference(tmp_path, format):
    convert(write_arcface_torch(tmp_path / "run", 30_000, 128, 3), tmp_path / "old", format=format)
    old, random = tensors(tmp_path / "old"), np.random.default_rng(0)
    mapping = random.integers(-3000, 25_000, 30_000).clip(-1)
    mapping[20_000:] = 7  # More rows than one read takes.
    counts = np.bincount(mapping[mapping >= 0], minlength=26_000)
    given = random.standard_normal(((counts == 0).sum(), 128)).astype(np.float32)
    remap(tmp_path / "old", tmp_path / "new", mapping, num_classes=26_000, new_centres=given)

    new, alone = tensors(tmp_path / "new"), (mapping >= 0) & (counts[mapping] == 1)
    for name in ("weight", "momentum"):
        assert_equal(new[name][mapping[alone]], old[name][alone])
    sums = np.zeros((26_001, 128))
    np.add.at(sums, mapping, unit(old["weight"]))
    assert_allclose(
        new["weight"][counts > 1], sums[:-1][counts > 1] / counts[counts > 1, None], atol=1e-7
    )
    assert_equal(new["weight"][counts == 0], given)
    assert not new["momentum"][counts != 1].any()
    assert open_checkpoint(tmp_path / "new").format == format
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "old", "run"]


@allow(SCHEDULE)
def test_random_centres_have_the_median_norm_and_depend_only_on_the_seed(cases, tmp_path):
    case = cases["plsc_paddle3_bf16"]
    for name, seed, world_size in (("a", 0, 2), ("b", 0, 7), ("c", 1, 2)):
        remap(
            case.path,
            tmp_path / name,
            range(101),
            num_classes=900,
            seed=seed,
            world_size=world_size,
        )
    a, b, c = (tensors(tmp_path / name) for name in "abc")
    assert_equal(a, b)
    assert not np.isin(a["master_weight"][101:, 0], c["master_weight"][:, 0]).any()
    median = np.median(np.linalg.norm(case.expected["weight"], axis=1))
    assert_allclose(np.linalg.norm(a["master_weight"][101:], axis=1), median, rtol=1e-5)
    assert_allclose(a["weight"], a["master_weight"], rtol=2**-8)
    assert len(np.unique(a["master_weight"], axis=0)) == 900


def test_a_bias_is_averaged_and_starts_from_zero(cases, tmp_path):
    case = cases["plsc1_softmax_bias"]
    remap(case.path, tmp_path, [0, 0, *range(1, 100)], num_classes=101)
    bias = case.expected["bias"]
    assert_allclose(tensors(tmp_path)["bias"], [bias[:2].mean(), *bias[2:], 0], rtol=1e-6)


@allow(ONLY_READ)
def test_other_heads_stay_and_a_format_that_is_only_read_becomes_ours(cases, tmp_path):
    case = cases["tface_two_heads"]
    remap(case.open(), tmp_path / "two", range(102, -1, -1))
    assert_equal(tensors(tmp_path / "two", head="faces")["weight"], case.expected["weight"][::-1])
    assert_equal(tensors(tmp_path / "two", head="extra")["weight"], case.arrays["weight_extra"])
    remap(cases["mxnet_partial_fc"].open(), tmp_path / "ours", range(101))
    assert_equal(tensors(tmp_path / "ours", format="pyshard"), cases["mxnet_partial_fc"].expected)


@pytest.mark.parametrize(
    ("mapping", "options", "message"),
    [
        (range(100), {}, "each of the 103 classes"),
        (np.zeros(103), {}, "integers"),
        ([-2, *range(102)], {}, r"mapping\[0\] is -2"),
        (range(103), {"num_classes": 50}, r"mapping\[50\] is 50"),
        ([*range(102), 2**31], {}, r"mapping\[102\] is 2147483648, .* at most 50,000,000"),
        (np.full(103, 2**64 - 1, np.uint64), {}, "at most 50,000,000"),
        (range(103), {"num_classes": 50_000_104}, "would add 50,000,001 classes"),
        ([-1] * 103, {}, "leaves 0 classes"),
        (range(103), {"num_classes": 105, "new_centres": np.ones((3, 8))}, r"\(2, 8\)"),
        (range(103), {"num_classes": 104, "new_centres": np.full((1, 8), np.nan)}, "finite"),
    ],
)
def test_a_wrong_mapping_writes_nothing(cases, tmp_path, mapping, options, message):
    with pytest.raises(PyshardError, match=message):
        remap(cases["torch_v2_sgd"].path, tmp_path / "new", mapping, **options)
    assert not list(tmp_path.iterdir())


def sharded(folder, centres, ranks):
    np.save(folder / "centres.npy", centres)
    source = open_checkpoint([folder / "centres.npy"], class_axis=0)
    convert(source, folder / f"on{ranks}", format="pyshard", world_size=ranks)
    return folder / f"on{ranks}"


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(None)
        return method(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


CENTRES = np.random.default_rng(0).standard_normal((16_384, 4), np.float32)
SHUFFLE = np.random.default_rng(1).permutation(16_384)
ORDERS = {
    "shuffled": SHUFFLE,
    "interleaved": np.arange(16_384).reshape(-1, 2).T.ravel(),
    "reversed": np.arange(16_384)[::-1],
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_work_for_each_rank_does_not_grow_with_the_ranks(tmp_path, monkeypatch, order):
    opens = count_calls(monkeypatch, SourceFile, "open")
    lookups = count_calls(monkeypatch, Partition, "range")
    work = {}
    for ranks in (32, 128):
        source = sharded(tmp_path, CENTRES, ranks)
        opens.clear()
        lookups.clear()
        remap(source, tmp_path / f"new{ranks}", ORDERS[order])
        work[ranks] = np.array([len(opens), len(lookups)]) / ranks
        assert_equal(tensors(tmp_path / f"new{ranks}")["weight"][ORDERS[order]], CENTRES)
    assert (work[128] <= 1.2 * work[32]).all()


def test_only_a_shuffle_of_many_ranks_is_copied_first_and_the_result_is_the_same(
    tmp_path, monkeypatch
):
    spools = count_calls(monkeypatch, Sink, "spool")
    few, many = sharded(tmp_path, CENTRES, 8), sharded(tmp_path, CENTRES, 64)
    mapping = np.where(SHUFFLE % 7 == 0, -1, SHUFFLE % 15_000)  # It drops, joins and adds.
    remap(few, tmp_path / "a", mapping, seed=3)
    remap(many, tmp_path / "in order", np.sort(mapping))
    assert not spools
    remap(many, tmp_path / "b", mapping, seed=3)
    assert len(spools) == 1
    assert (
        tensors(tmp_path / "a")["weight"].tobytes() == tensors(tmp_path / "b")["weight"].tobytes()
    )
    assert not list(tmp_path.rglob("spool*"))


def test_a_shuffle_of_many_ranks_checks_the_shards(tmp_path):
    source = sharded(tmp_path, CENTRES, 64)
    row = CENTRES[9000].tobytes()
    (shard,) = (file for file in source.iterdir() if row in file.read_bytes())
    shard.write_bytes(shard.read_bytes().replace(row, row[::-1]))
    with pytest.raises(PyshardError, match=f"{shard.name} is corrupt"):
        remap(source, tmp_path / "new", SHUFFLE)
    assert not (tmp_path / "new").exists()


def test_added_classes_take_no_memory(tmp_path, monkeypatch):
    source, peaks = sharded(tmp_path, CENTRES[:4], 2), []

    def write_the_end(contents, sink, options):
        last = contents.head.tensors["weight"].chunk(
            range(49_999_990, 50_000_000), sink.reader, "x"
        )
        assert_allclose(
            np.linalg.norm(last, axis=1), np.median(np.linalg.norm(CENTRES[:4], axis=1)), 1e-5
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        raise InterruptedError

    monkeypatch.setattr(PYSHARD, "write", write_the_end)
    tracemalloc.start()
    try:
        with pytest.raises(InterruptedError):
            remap(source, tmp_path / "new", range(4), num_classes=50_000_000)
    finally:
        tracemalloc.stop()
    assert peaks[0] < 10 << 20


@pytest.mark.parametrize("ranks", [2, 64])
def test_buffers_of_any_dtype_and_shape_move_exactly(tmp_path, monkeypatch, ranks):
    buffers = {
        "seen": 2**62 + np.arange(16_384),  # Too large for a float to hold.
        "is_clean": SHUFFLE % 3 == 0,
        "history": np.arange(16_384 * 6).reshape(-1, 2, 3).astype(np.int16),
        "votes": SHUFFLE.astype(np.uint8).reshape(-1, 1),
        "margin": CENTRES[:, 0].astype(np.float16),
    }
    source, read = sharded(tmp_path, CENTRES, ranks), PYSHARD.read

    def read_with_buffers(*arguments):
        reading = read(*arguments)
        head = reading.contents.head
        extra = {}
        for name, array in buffers.items():
            extra[name] = Joined([InMemory(part) for part in np.split(array, ranks)])
        heads = {"head": replace(head, tensors=head.tensors | extra)}
        return replace(reading, contents=replace(reading.contents, heads=heads))

    monkeypatch.setattr(PYSHARD, "read", read_with_buffers)
    mapping = np.where(SHUFFLE % 7 == 0, -1, SHUFFLE % 15_000)
    remap(source, tmp_path / "new", mapping, num_classes=15_010)

    alone = (mapping >= 0) & (np.bincount(mapping[mapping >= 0])[mapping] == 1)
    shards = [load_file(file) for file in sorted(tmp_path.glob("new/head0-*"))]
    for name, array in buffers.items():
        expected = np.zeros((15_010, *array.shape[1:]), array.dtype)
        expected[mapping[alone]] = array[alone]
        assert_array_equal(np.concatenate([shard[name] for shard in shards]), expected, strict=True)

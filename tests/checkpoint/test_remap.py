import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from benchmarks.runs import write_arcface_torch
from pyshard import PyshardError, convert, open_checkpoint, remap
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
        ([-1] * 103, {}, "leaves 0 classes"),
        (range(103), {"num_classes": 105, "new_centres": np.ones((3, 8))}, r"\(2, 8\)"),
        (range(103), {"num_classes": 104, "new_centres": np.full((1, 8), np.nan)}, "finite"),
    ],
)
def test_a_wrong_mapping_writes_nothing(cases, tmp_path, mapping, options, message):
    with pytest.raises(PyshardError, match=message):
        remap(cases["torch_v2_sgd"].path, tmp_path / "new", mapping, **options)
    assert not list(tmp_path.iterdir())

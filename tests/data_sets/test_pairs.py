import math
import os
import pickle
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyshard import PyshardError, PyshardWarning
from pyshard.data import read_pairs, score_pairs
from pyshard.errors import DataError
from tests.data_sets.records import IMAGE, PAIR_SETS, expected, png
from tests.notices import allow


def at_angles(angles):
    """A pair of embeddings for each."""
    seconds = np.stack([np.cos(angles), np.sin(angles)], 1)
    return np.stack([np.broadcast_to([1.0, 0.0], seconds.shape), seconds], 1).reshape(-1, 2)


@pytest.mark.parametrize("name", PAIR_SETS)
def test_each_writers_file_is_read_and_scored_as_insightface_does(recorded, name):
    images, same = read_pairs(recorded / name / "pairs.bin")
    truth = expected(recorded / name)
    assert {type(image) for image in images} == {bytes}
    assert list(map(zlib.crc32, images)) == truth["crc32"].tolist()
    assert same.tolist() == truth["same"].tolist()
    summed = torch.from_numpy(truth["embeddings_plain"] + truth["embeddings_mirrored"])
    for embeddings in (truth["embeddings"], summed):
        scores = score_pairs(embeddings, same)
        assert (scores.accuracy, scores.std) == (truth["accuracy"], truth["accuracy_std"])


FLAGS = {
    "NumPy booleans": [np.True_, np.False_],
    "integers": [1, 0],
    "floats": (1.0, 0.0),
    "NumPy floats": [np.float32(1), np.float32(0)],
    "a column": np.array([[True], [False]]),
    **{code: np.array([1, 0], code) for code in ("i8", "u2", "f2", "f8", ">i4", "O")},
}
IMAGES = {
    "bytearrays": lambda images: list(map(bytearray, images)),
    "NumPy strings": lambda images: list(map(np.bytes_, images)),
    "an array of strings": np.array,
    "an array of objects": lambda images: np.array(images, object),
    "an array of arrays": lambda images: np.array([np.frombuffer(x, "u1") for x in images], object),
}


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("flags", FLAGS)
def test_flags_may_be_of_any_kind(tmp_path, flags, protocol):
    (tmp_path / "pairs.bin").write_bytes(pickle.dumps([[IMAGE] * 4, FLAGS[flags]], protocol))
    assert read_pairs(tmp_path / "pairs.bin")[1].tolist() == [True, False]


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("kind", IMAGES)
def test_images_may_be_bytes_of_any_kind(tmp_path, kind, protocol):
    images = [IMAGE, png(np.eye(5))]
    (tmp_path / "pairs.bin").write_bytes(pickle.dumps((IMAGES[kind](images), [True]), protocol))
    assert read_pairs(tmp_path / "pairs.bin")[0] == images


def test_no_code_runs(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "pairs.bin").write_bytes(pickle.dumps(([Call(), IMAGE], [True])))
    with pytest.raises(DataError, match=r"refers to 'posix.mkdir', and no code is run"):
        read_pairs(tmp_path / "pairs.bin")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (pickle.dumps(([IMAGE] * 3, [True] * 2)), "3 images for 2 pairs"),
        (pickle.dumps(([IMAGE, "a.jpg"], [True])), "a str in place of an encoded image"),
        (pickle.dumps(([IMAGE, np.zeros(2, object)], [True])), "a list in place of"),
        (pickle.dumps(([IMAGE] * 2, np.array(["1"]))), "an array of type 'U1'"),
        (pickle.dumps(([IMAGE, np.zeros((2, 2, 3), "u1")], [1])), r"uint8 array \(2, 2, 3\)"),
        (pickle.dumps(([IMAGE] * 2, np.array([0.5]))), "not all true or false"),
        ("10\t300\r\nZoë\t1\t2\r\n".encode(), "is text, such as LFW's pairs.txt"),
        (pickle.dumps(([IMAGE, np.zeros((2, 2, 3))], [True])), "a float64 array"),
        (pickle.dumps(([IMAGE] * 2, [2])), "not all true or false"),
        (pickle.dumps({"a": 1}), "two lists"),
        (pickle.dumps(([IMAGE] * 2, [True]))[:50], "truncated"),
        (b"", "truncated"),
        (IMAGE, "not a verification file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused(tmp_path, data, problem):
    (tmp_path / "pairs.bin").write_bytes(data)
    with pytest.raises(DataError, match=problem) as caught:
        read_pairs(tmp_path / "pairs.bin")
    assert ("is truncated" in str(caught.value)) == (problem == "truncated")


@allow("pairs are of")
@given(st.lists(st.tuples(st.integers(0, 30), st.booleans()), min_size=1, max_size=35))
def test_any_count_of_pairs_is_scored_by_the_definition(pairs):
    angles, same = np.array(pairs).T
    embeddings, same = at_angles(angles / 10), same.astype(bool)
    distances = np.square(embeddings[::2] - embeddings[1::2]).sum(1)
    is_right = (distances < np.arange(0, 4, 0.01)[:, None]) == same
    folds = []
    for fold in np.array_split(np.arange(len(same)), min(10, len(same))):
        folds.append(is_right[np.delete(is_right, fold, 1).sum(1).argmax(), fold].mean())
    scores = score_pairs(embeddings, same)
    assert scores.accuracy == pytest.approx(np.mean(folds))

    if 0 < same.sum() < len(same):
        accepted = angles <= np.arange(-1, 31)[:, None]
        for far in (0, 0.1, 0.5, 1):
            rates = accepted[accepted[:, ~same].mean(1) <= far][:, same].mean(1)
            assert scores.tar(far) == pytest.approx(rates.max())


def test_scoring_makes_no_copy_of_the_embeddings():
    embeddings = np.random.default_rng(0).standard_normal((12_002, 512), np.float32)
    same = np.arange(6001) % 3 == 0
    embeddings[1::6] = embeddings[0::6]
    tracemalloc.start()
    try:
        scores = score_pairs(embeddings, same)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert scores.accuracy == 1
    assert peak < embeddings.nbytes / 10


@pytest.mark.parametrize(("same", "kind"), [(True, "the same person"), (False, "different people")])
def test_pairs_of_one_kind_are_said_to_be_that(same, kind):
    with pytest.warns(PyshardWarning, match=f"All 20 pairs are of {kind}"):
        scores = score_pairs(at_angles(np.linspace(0, 1, 20)), [same] * 20)
    assert math.isnan(scores.tar(0.01))


@pytest.mark.parametrize(
    ("embeddings", "same", "problem"),
    [
        (np.ones((2, 4)), [True, False], "2 pairs need 4 rows"),
        (np.ones((4, 4)), [3, 7], "True or False"),
        (np.ones((0, 4)), [], "at least one pair"),
        ([[1, 0], [np.nan, 1]], [True], "image 1 is zero or not finite"),
        (np.outer(np.arange(400) != 301, np.ones(512)), [0, 1] * 100, "image 301 is"),
        (np.ones((2, 0)), [True], "image 0 is zero"),
        (torch.ones(2, 2, requires_grad=True), [True], "no gradient"),
    ],
)
def test_wrong_arguments_are_refused(embeddings, same, problem):
    with pytest.raises(PyshardError, match=problem):
        score_pairs(embeddings, same)

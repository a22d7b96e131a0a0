"""Thresholds, templates and searches, against their definitions in plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import roc_curve

from pyshard import PyshardError
from pyshard.data import (
    compare_templates,
    pool_templates,
    score_identification,
    score_pairs,
    score_verification,
)
from pyshard.data.joins import lowest_of_groups

RANDOM = np.random.default_rng(0)
# Few distinct scores, so that there are many ties.
PAIRS = st.lists(st.tuples(st.integers(-9, 9), st.booleans()), max_size=60).map(
    lambda pairs: np.array([*pairs, (0, True), (1, False)]).T
)


def units(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@given(PAIRS, st.sampled_from([0, 0.01, 0.1, 0.29, 0.5, 1]))
def test_a_threshold_is_the_best_that_keeps_its_rate(pairs, far):
    scores, same = pairs[0] / 10, pairs[1] == 1
    found, accepted = score_verification(scores, same), scores > np.arange(-1, 1, 0.01)[:, None]
    assert np.mean((scores > found.threshold) == same) == (accepted == same).mean(1).max()
    best = accepted[accepted[:, ~same].mean(1) <= far][:, same].mean(1).max()
    assert found.tar(far) == best
    if far * (~same).sum() < 1:
        with pytest.raises(PyshardError, match=r"too few|No number"):
            found.threshold_at(far)
    else:
        is_accepted = scores > found.threshold_at(far)
        assert (is_accepted[~same].mean() <= far, is_accepted[same].mean()) == (True, best)


@given(PAIRS, st.sampled_from([1e-6, 0.05, 0.1, 0.25, 0.5, 1]))
def test_the_nearest_rate_is_read_from_scikit_learns_curve(pairs, far):
    fars, tars, _ = roc_curve(pairs[1], pairs[0])
    distances = np.abs(fars - far)
    assert score_verification(*pairs).tar_nearest(far) == tars[distances == distances.min()].max()


def test_a_threshold_keeps_its_rate_on_cosines_in_float32():
    embeddings, same = RANDOM.normal(size=(600, 512)).astype(np.float32), np.arange(300) < 100
    scores, vectors = score_pairs(embeddings, same), units(embeddings)
    cosines = (vectors[0::2] * vectors[1::2]).sum(1)
    for allowed in range(1, 200):
        assert (cosines[~same] > scores.threshold_at(allowed / 200)).sum() == allowed
    with pytest.raises(PyshardError, match=r"200 pairs of two people are too few.*needs 1,000"):
        scores.threshold_at(1e-3)


def pooled_by_loops(embeddings, templates, media, weights):
    weighted = embeddings.astype(np.float64) * weights[:, None]
    sums = [
        sum(weighted[(templates == t) & (media == m)].mean(0) for m in set(media[templates == t]))
        for t in np.unique(templates)
    ]
    return units(np.array(sums))


@pytest.mark.parametrize(("kind", "lowest"), [(int, 3), (int, -5), (str, 0)])
def test_templates_are_pooled_by_medium_and_compared(kind, lowest):
    embeddings, weights = RANDOM.normal(size=(3000, 7)).astype(np.float32), RANDOM.random(3000)
    templates, media = (RANDOM.integers(lowest, n, 3000).astype(kind) for n in (1200, 6))
    vectors, names = pool_templates(embeddings, templates.astype(object), media, weights)
    assert names.tolist() == sorted(set(templates.tolist()))
    assert_allclose(vectors, pooled_by_loops(embeddings, templates, media, weights), atol=1e-12)

    first, second = RANDOM.integers(len(names), size=(2, 5000))
    found = compare_templates(3 * vectors[::-1], names[::-1], names[first], names[second])
    assert_allclose(found, (vectors[first] * vectors[second]).sum(1), atol=1e-12)


def test_a_search_ranks_people_and_keeps_strangers_out(monkeypatch):
    monkeypatch.setattr("pyshard.data.scoring.identification._BLOCK_VALUES", 1000)
    people = RANDOM.normal(size=(40, 16))
    enrolled, wanted = RANDOM.permutation(np.arange(50) % 25), RANDOM.integers(40, size=300)
    gallery, probes = (people[x] + RANDOM.normal(size=(len(x), 16)) for x in (enrolled, wanted))
    found = score_identification(probes, wanted, gallery, enrolled)

    cosines = units(probes) @ units(gallery).T
    cosines = np.stack([cosines[:, enrolled == person].max(1) for person in range(25)], 1)
    known, labels = cosines[wanted < 25], wanted[wanted < 25]
    for k in (1, 3, 99):
        assert found.rank(k) == np.mean((np.argsort(-known)[:, :k] == labels[:, None]).any(1))
    alarms = np.sort(cosines[wanted >= 25].max(1))[::-1]
    for fpir in (0.01, 0.3):
        is_above = known.max(1) > alarms[int(fpir * len(alarms))]
        assert found.tpir(fpir) == np.mean(is_above & (known.argmax(1) == labels))
    assert 0 < found.tpir(0.01) < found.tpir(0.3) < found.tpir(1) == found.rank(1) < 1
    with pytest.raises(PyshardError, match="probes of strangers are too few"):
        found.tpir(1e-3)


def test_a_model_that_gives_everyone_one_embedding_finds_nobody():
    assert score_identification(np.ones((3, 2)), [0, 1, 2], np.ones((3, 2)), [0, 1, 2]).rank(1) == 0


ONES = np.ones((2, 3))


@pytest.mark.parametrize(
    ("function", "arguments", "problem"),
    [
        (score_verification, (np.ones((4, 3)), [0, 1]), "use score_pairs"),
        (score_verification, ([0, 1], [0.2, 0.9]), "True or False"),
        (score_verification, ([0.1, np.nan], [0, 1]), "pair 1 is not finite"),
        (pool_templates, (ONES, [1], [1, 2]), "templates must have 2 entries"),
        (pool_templates, (ONES, [1, np.nan], [1, 2]), "missing value"),
        (pool_templates, (ONES, [1, 2], [1, 2], [1, -1]), "none below 0"),
        (pool_templates, (ONES, [1, 7], [1, 2], [1, 0]), "template 7 is zero"),
        (compare_templates, (ONES, [1, 7], [1], [9]), "template 9 has no images"),
        (compare_templates, (ONES, [1, 1], [1], [1]), "twice"),
        (compare_templates, (ONES, [1, 7], ["1"], ["7"]), "all numbers or all names"),
        (score_identification, (ONES, [1, 2], ONES, ["1", "2"]), "No probe's person"),
        (score_identification, (ONES, [1, 2], np.ones((2, 4)), [1, 2]), "one model"),
        (score_identification, (0 * ONES, [1, 2], ONES, [1, 2]), "probe 0 is zero"),
    ],
)
def test_wrong_arguments_are_refused(function, arguments, problem):
    with pytest.raises(PyshardError, match=problem):
        function(*arguments)


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_chains_of_duplicates_form_one_group(pairs):
    groups = list(range(20))
    for pair in pairs:
        low, high = sorted(groups[each] for each in pair)
        groups = [low if group == high else group for group in groups]
    assert lowest_of_groups(*np.array(pairs, int).reshape(-1, 2).T, 20).tolist() == groups


def test_rows_of_nobody_are_not_one_person():
    gallery, probes = [[1, 0], [1, 0.1], [1, 0.5]], [[1, 0], [1, 0]]
    found = score_identification(probes, [-1, 4], gallery, [-1, -1, 4])
    assert (found.known, found.strangers, found.rank(2), found.rank(3)) == (1, 1, 0, 1)

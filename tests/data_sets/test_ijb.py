"""`pyshard evaluate` on a folder in IJB's layout."""

import json
import math
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from pyshard.data import score_identification
from pyshard.data.ijb import Ijb
from tests.data_sets.ijb import person_of, write_ijb
from tests.data_sets.nets import embedded, save_network
from tests.data_sets.test_scoring import pooled_by_loops

LINE = "evaluate net.pt IJB --config net.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ijb") / "IJB"
    return folder, write_ijb(folder)


@pytest.fixture
def written(original, tmp_path):
    shutil.copytree(original[0], tmp_path / "IJB")
    return original[1]


@pytest.fixture
def model(tmp_path):
    return save_network(tmp_path, 112)


def test_the_images_are_aligned_by_their_landmarks(original):
    ijb = Ijb(original[0])
    for index in range(5):
        assert np.abs(np.array(ijb.picture(index), int) - original[1].faces[index]).mean() < 1.5


def test_the_tables_are_those_of_the_protocols(run, written, model, tmp_path):
    status, output, errors = run(f"{LINE} --json")
    assert (status, errors) == (0, "")
    (result,) = json.loads(output)["results"]

    ijb = Ijb(tmp_path / "IJB")
    embeddings = embedded(model, [ijb.picture(n) for n in range(len(ijb))])
    names = np.unique(written.templates)
    vectors = pooled_by_loops(embeddings, *written[1:4])
    first, second = (vectors[np.searchsorted(names, written.pairs[:, n])] for n in (0, 1))
    cosines, same = (first * second).sum(1), written.pairs[:, 2] == 1
    fars, tars, _ = roc_curve(same, cosines)
    assert list(result["tar_nearest"]) == ["1e-06", "1e-05", "0.0001", "0.001", "0.01", "0.1"]
    for far, tar in result["tar_nearest"].items():
        assert tar == tars[::-1][np.abs(fars - float(far))[::-1].argmin()]
    assert 0 < result["tar_nearest"]["1e-06"] < result["tar_nearest"]["0.1"]
    assert result["threshold_at"]["0.001"] is None
    assert result["threshold_at"]["0.01"] == pytest.approx(np.sort(cosines[~same])[-4], abs=1e-5)

    probes, gallery = vectors[names % 10 > 0], vectors[::4]
    wanted, enrolled = person_of(names[names % 10 > 0]), person_of(names[::4])
    scores, is_mate = probes @ gallery.T, wanted[:, None] == enrolled
    alarm = np.sort(scores[~is_mate])[-math.ceil(0.1 * len(probes))]
    assert result["galleries"]["G1 + G2"]["tpir"]["0.1"] == np.mean(scores[is_mate] > alarm)
    assert result["galleries"]["G1 + G2"]["rank"]["1"] == np.mean(scores.argmax(1) + 1 == wanted)
    alone = score_identification(probes, wanted, gallery[1::2], enrolled[1::2])
    assert result["galleries"]["G2"]["tpir"] == {"0.01": None, "0.1": alone.tpir(0.1)}

    _, table, _ = run(f"{LINE} --plot roc.png")
    assert f"{result['tar_nearest']['0.1']:.2%}\nAccept above" in table
    assert "396 pairs of two people are too few for a rate of 1e-06" in table


def test_ijb_b_has_other_names_and_1_to_n_is_optional(run, model, tmp_path):
    write_ijb(tmp_path / "IJB", 4, "ijbb", ("S1", "S2"))
    assert "S1 + S2" in run(LINE)[1]
    for path in tmp_path.glob("IJB/meta/*"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
        if path.suffix == ".csv":
            path.unlink()
    assert "no lists for 1:N" in run(LINE)[1]


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("face_tid_mid.txt", lambda lines: lines[::-1], "in the same order"),
        ("face_tid_mid.txt", lambda lines: lines[1:], "in the same order"),
        ("face_tid_mid.txt", lambda lines: [], "a template and a medium"),
        ("name_5pts_score.txt", lambda lines: ["0.jpg 1 2", *lines[1:]], "five x and y"),
        ("name_5pts_score.txt", lambda x: ["0.jpg" + " 0" * 11, *x[1:]], "distinct points"),
        ("name_5pts_score.txt", lambda x: [f"9{x[0]}9", *x[1:-1], f"x{x[-1]}"], "lacks"),
        ("template_pair_label.txt", lambda lines: [*lines, "10 7 0"], "template 7 has no images"),
        ("template_pair_label.txt", lambda lines: [*lines, "10 11 -1"], "end in 1 or 0"),
        ("1N_gallery_G1.csv", lambda lines: [*lines, "10,2,x"], "two subjects"),
        ("1N_gallery_G2.csv", None, "1N_gallery_G2.csv: No such file"),
    ],
)
def test_a_wrong_list_is_refused_before_the_model_is_loaded(
    run, written, tmp_path, name, change, problem
):
    path = tmp_path / f"IJB/meta/ijbc_{name}"
    if change is None:
        path.unlink()
    else:
        path.write_text("\n".join(change(path.read_text().splitlines())))
    status, _, errors = run("evaluate absent.pt IJB")
    assert (status, problem in errors) == (1, True), errors

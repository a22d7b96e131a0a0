"""`pyshard audit`, and the commands that take its files."""

import base64
import csv
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from pyshard import PartialFC, PyshardError, open_checkpoint, save_training_state
from pyshard.audit import duplicates
from pyshard.audit.centres import Centres
from pyshard.data import RecordDataset
from pyshard.training.communicator import TorchCommunicator
from tests.data_sets.nets import embedded, save_network
from tests.data_sets.people import write_people
from tests.data_sets.test_embed import command_on_a_rank
from tests.data_sets.test_scoring import units
from tests.ranks import run_ranks
from tests.trainer.test_training import LINEAR, train, weights

AUDIT = "audit --config net.json --batch-size 8 --duplicate-threshold 0.97 run set"
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
# In the order of their classes. The last is s2 again, and s3 has an image of s5, as record 24.
ODD_NAME = '=1+<b>"é;@x'
NAMES = ["007", ODD_NAME, "s2", "s3", "s4", "s5", "twin"]


def save_head(path, centres, **state):
    head = PartialFC(centres.shape[-1], len(centres), sub_centres=centres.shape[1])
    head.weight.data.copy_(torch.tensor(centres).flatten(1))
    save_training_state(path, {"head": head, **state})


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))[1:]


@pytest.fixture
def planted(run, tmp_path):
    """Writes `set`, and `run`, whose centres are the classes' medians. Gives the unit vectors."""
    people = write_people(tmp_path / "people", 6)
    (people / "s1").rename(people / "007")
    (people / "s6").rename(people / ODD_NAME)
    shutil.copytree(people / "s2", people / "twin")
    (people / "s5/0.pgm").rename(people / "s3/stray.pgm")
    run("pack people set")
    records, model = RecordDataset("set"), save_network(tmp_path)
    vectors = units(embedded(model, [records[n][0] for n in range(len(records))]))
    centres = np.stack([np.median(vectors[records.labels == n], 0) for n in range(7)])
    save_head("run", 3 * centres[:, None], backbone=model)
    return vectors, units(centres)


def duplicates_with_small_tiles(path, threshold, device="cpu"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(duplicates, "tile_side", lambda _: 7)
        patch.setattr(duplicates, "_PANEL_TILES", 3)
        centres = Centres(open_checkpoint(path), torch.device(device))
        ranks = TorchCommunicator.from_group()
        return duplicates.find_duplicates(centres, threshold, ranks, lambda *_: None)


@DEVICES
def test_the_search_finds_exactly_the_close_pairs(tmp_path, device, monkeypatch):
    centres = np.random.default_rng(0).normal(size=(101, 1, 6)).astype(np.float32)
    save_head(tmp_path / "head", centres)
    cosines = np.triu(units(centres[:, 0]) @ units(centres[:, 0]).T, 1)
    first, second = np.nonzero(cosines > 0.6)
    order = np.argsort(-cosines[first, second])
    results = [duplicates_with_small_tiles(tmp_path / "head", 0.6, device)]
    if device == "cpu":
        results += run_ranks(3, duplicates_with_small_tiles, tmp_path / "head", 0.6)
    for found in results:
        assert_allclose(found, [first[order], second[order], cosines[first, second][order]], 1e-5)
    monkeypatch.setattr(duplicates, "MAX_PAIRS", len(first) - 1)
    with pytest.raises(PyshardError, match="Raise --duplicate-threshold"):
        duplicates_with_small_tiles(tmp_path / "head", 0.6, device)


@DEVICES
def test_the_tables_have_the_planted_faults(run, planted, device, monkeypatch):
    monkeypatch.setattr("pyshard.audit.matching.tile_side", lambda _: 10)
    before = {path: path.read_bytes() for path in Path().glob("[rs]*/*")}
    status, output, errors = run(f"{AUDIT} out --device {device}")
    assert (status, errors, "leaves 6 of 7 classes" in output) == (0, "", True)
    assert table("out/duplicates.csv") == [["2", "6", "1.000000", "s2", "twin", "7"]]
    assert [row[:3] for row in table("out/suspects.csv")] == [["24", "3", "5"]]
    assert before == {path: path.read_bytes() for path in Path().glob("[rs]*/*")}

    assert "Pass --overwrite" in run(f"{AUDIT} out")[2]
    output = run(f"{AUDIT} out --device {device} --overwrite --suspect-threshold -2")[1]
    assert "Another 12 are near a listed duplicate" in output
    cosines, labels = planted[0] @ planted[1].T, RecordDataset("set").labels
    rows = np.array([row[:5] for row in table("out/suspects.csv")], float)
    records = rows[:, 0].astype(int)
    assert sorted(records) == np.flatnonzero(~np.isin(labels, [2, 6])).tolist()
    own, others = cosines[range(len(labels)), labels], np.where(np.eye(7)[labels], -1, cosines)
    expected = np.stack([labels, others.argmax(1), own, others.max(1)], 1)
    rows[rows[:, 2] == 6, 2] = 2  # The twins' centres are equally near.
    expected[expected[:, 1] == 6, 1] = 2
    assert_allclose(rows[:, 1:], expected[records], atol=1e-5)
    assert (np.diff(rows[:, 4] - rows[:, 3]) < 1e-5).all()


def test_sub_centres_hide_no_wrong_image_and_make_no_duplicate(run, planted, tmp_path):
    centres = np.repeat(planted[1][:, None], 2, 1)
    centres[3, 0] = planted[0][24]  # The stray image has drawn a sub-centre to itself.
    shutil.rmtree("run")
    save_head("run", centres, backbone=save_network(tmp_path))
    angle = np.degrees(np.arccos(planted[0][24] @ planted[1][3])) - 1
    line = f"{AUDIT} --max-angle {angle}"
    assert run(f"{line} one")[0] == 0
    assert [row[:2] for row in table("one/duplicates.csv")] == [["2", "6"]]
    ((record, *_, reason, _, _),) = table("one/suspects.csv")
    assert (record, reason) == ("24", "near another class and far from its dominant sub-centre")

    assert run_ranks(3, command_on_a_rank, tmp_path, f"{line} three") == [0] * 3
    for name in ("duplicates.csv", "suspects.csv", "audit.html"):
        assert Path("three", name).read_text() == Path("one", name).read_text()


def test_a_record_that_cannot_be_decoded_is_the_first_suspect(run, planted):
    file, image = Path("set/train.rec"), RecordDataset("set").encoded(3)
    file.write_bytes(file.read_bytes().replace(image, b"X" * len(image)))
    assert "Of those, 1 cannot be decoded" in run(f"{AUDIT} out")[1]
    assert [row[0] for row in table("out/suspects.csv")] == ["3", "24"]
    assert "2 skipped" in run("pack set clean --skip out/suspects.csv")[1]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_has_pictures_and_names_stay_text(run, planted):
    run(f"{AUDIT.replace(' set', ' people')} out --suspect-threshold -2")
    page = Page("out/audit.html")
    assert f"Class 1, {ODD_NAME}" in page.text
    assert not {"b", "script", "link", "a"} & {tag for tag, _ in page.tags}
    images = {each["title"]: each["src"] for tag, each in page.tags if tag == "img"}
    assert all(source.startswith("data:image/jpeg;base64,") for source in images.values())
    shown = Image.open(io.BytesIO(base64.b64decode(images["record 24: s3/stray.pgm"][23:])))
    assert np.abs(np.array(shown, int) - RecordDataset("set").pixels(24)[0]).mean() < 3
    names = {row[6] for row in table("out/suspects.csv")}
    assert {"'007", "'=1+<b>\"é;'@x", "s3"} <= names


def in_a_german_spreadsheet(path):
    rows = csv.reader(io.StringIO(Path(path).read_text("utf-8-sig").replace("0.", "0~")))
    csv.writer(text := io.StringIO(), delimiter=";", quoting=csv.QUOTE_ALL).writerows(rows)
    Path(path).write_text(text.getvalue().replace("~", ",") + ";;\r\n", "utf-16")


def with_the_index_of_pandas(path):
    lines = Path(path).read_text("utf-8-sig").splitlines(keepends=True)
    Path(path).write_text("".join(f"{n - 1 if n else ''},{x}" for n, x in enumerate(lines)))


@pytest.mark.parametrize("edit", [Path, in_a_german_spreadsheet, with_the_index_of_pandas])
def test_every_command_joins_the_classes_alike(run, planted, edit):
    run(f"{AUDIT} out")
    for name in ("duplicates", "suspects"):
        edit(f"out/{name}.csv")
    run("remap run numbers --join out/duplicates.csv --label-map map.txt")
    assert np.loadtxt("map.txt").tolist() == [0, 1, 2, 3, 4, 5, 2]
    options = "--join out/duplicates.csv", "--label-map out/duplicates.csv", "--label-map map.txt"
    for number, option in enumerate(options):
        output = run(f"pack set clean{number} {option} --skip out/suspects.csv")[1]
        assert "41 images in 6 classes" in output
        assert (
            Path(f"clean{number}/train.rec").read_bytes() == Path("clean0/train.rec").read_bytes()
        )
    by_name = "remap run names --join out/duplicates.csv --old-names set/identities.txt"
    assert "the new list has both" in run(f"{by_name} --new-names set/identities.txt")[2]
    assert run(f"{by_name} --new-names clean0/identities.txt")[0] == 0
    assert_allclose(*(open_checkpoint(path).read("weight") for path in ("names", "numbers")))

    assert "is for 7 classes" in run("remap numbers again --join out/duplicates.csv")[2]
    assert "is for 7 classes" in run("pack clean0 again --join out/duplicates.csv")[2]
    assert "that was audited" in run("pack clean0 again --skip out/suspects.csv")[2]
    assert "two classes" in run("pack set again --join out/suspects.csv")[2]
    Path("people/twin").rename("people/a")
    assert "another name than class 2" in run("pack people again --join out/duplicates.csv")[2]


def test_classes_are_joined_by_typed_numbers(run, planted):
    Path("joins.txt").write_text("6 3 the same man\n\n3 1\n")
    assert "3 joined into 1" in run("remap run joined --join joins.txt")[1]
    Path("joins.txt").write_text("6, 3, 1\n")
    assert "two classes on each line" in run("pack set other --join joins.txt")[2]


def test_one_round_of_cleaning(run, tmp_path):
    people = write_people(tmp_path / "people", 8, 12)
    (people / "s9").mkdir()
    for number in range(6):
        (people / f"s2/{number}.pgm").rename(people / f"s9/{number}.pgm")
    (people / "s5/0.pgm").rename(people / "s1/stray.pgm")
    run("pack people set")
    changes = LINEAR, "batch_size=32", "lr=0.02", "margin={name: softmax, scale: 8}"
    train("set", "run", *changes, "steps=90")
    assert run("audit run set out --trust --duplicate-threshold 0.8")[0] == 0
    assert [row[3:5] for row in table("out/duplicates.csv")] == [["s2", "s9"]]
    assert [row[0] for row in table("out/suspects.csv")] == ["12"]

    run("pack set clean --join out/duplicates.csv --skip out/suspects.csv")
    assert run("remap run joined --join out/duplicates.csv")[0] == 0
    text = train("clean", "tuned", *changes, "steps=3", "lr=0", init="joined")
    assert ("the centres have the weights" in text, "95 images in 8 classes" in text) == (
        True,
        True,
    )
    assert_allclose(weights("tuned")["head"][2:], weights("run")["head"][2:8])
    assert "accuracy 100.0%" in text
    run("audit tuned clean second --trust --duplicate-threshold 0.8")
    assert table("second/duplicates.csv") == table("second/suspects.csv") == []
    assert "95 images in 8" in run("pack clean same --join second/duplicates.csv")[1]


@pytest.mark.parametrize(
    ("line", "status", "problem"),
    [
        (f"{AUDIT} people/007 out", 1, "in no person's folder"),
        (f"{AUDIT} people out", 1, "has 7 classes, but the data has 14"),
        (f"{AUDIT} set --overwrite", 1, "set has other files"),
        (f"{AUDIT}", 2, "and then OUT"),
        (f"{AUDIT} out --suspect-threshold nan", 2, "expected -2 to 2"),
        ("audit net.pt set out --config net.json", 1, "a backbone alone is not enough"),
        ("audit head set out --config net.json", 1, "--model"),
        ("audit wide set out --config net.json --model net.pt", 1, "size 32, but the centres 40"),
        ("audit head set out --config net.json --model net.pt", 0, "of the images are nearer"),
    ],
)
def test_wrong_uses_are_named(run, planted, line, status, problem):
    save_head("head", planted[1][::-1, None].copy())
    save_head("wide", np.eye(7, 40)[:, None])
    found, _, errors = run(line)
    assert (found, problem in " ".join(errors.split())) == (status, True), errors
    assert Path("out").exists() == (status == 0)

import copy
import json
import os
import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest
from torch.utils.data import DataLoader, get_worker_info

from pyshard import PyshardError, PyshardWarning
from pyshard.data import RecordDataset
from pyshard.errors import DataError
from tests.data_sets.records import IMAGE, RECORD_SETS, expected, png, write_records


def checksums(dataset):
    return [zlib.crc32(dataset.encoded(i)) for i in range(len(dataset))]


@pytest.mark.parametrize("name", RECORD_SETS)
def test_each_of_mxnets_files_gives_its_images_in_the_order_of_their_keys(recorded, name):
    dataset, truth = RecordDataset(recorded / name), expected(recorded / name)
    assert checksums(dataset) == truth["crc32"].tolist()
    images, labels = zip(*dataset, strict=True)
    assert list(labels) == dataset.labels.tolist() == truth["labels"].tolist()
    assert {image.mode for image in images} == {"RGB"}
    np.testing.assert_array_equal(images[0], truth["first_image"])
    assert (
        dataset.num_classes
        == json.loads((recorded / name / "info.json").read_text())["num_classes"]
    )


@pytest.mark.parametrize("name", RECORD_SETS)
def test_a_file_needs_no_index_and_no_property(own_copy, name):
    folder = own_copy(name)
    (folder / "train.idx").unlink()
    (folder / "property").unlink(missing_ok=True)
    before = sorted(folder.iterdir())
    dataset, truth = RecordDataset(folder / "train.rec"), expected(folder)
    order = np.argsort(truth["keys"] if name == "shuffled_idx" else truth["offsets"])
    assert checksums(dataset) == truth["crc32"][order].tolist()
    assert dataset.num_classes == truth["labels"].max() + 1
    assert sorted(folder.iterdir()) == before


def test_the_images_end_where_the_markers_begin_whatever_the_header_rounds_to(tmp_path):
    first = 2**24 + 1
    images = [(first + n, [n, 1], IMAGE) for n in range(4)]
    markers = [
        (0, [first + 4, first + 6], bytes(8)),
        (first + 4, [1, 2], b""),
        (first + 5, [2, 3], b""),
    ]
    assert int(np.float32(first + 4)) != first + 4
    dataset = RecordDataset(write_records(tmp_path / "faces.rec", images + markers))
    assert dataset.labels.tolist() == [0, 1, 2, 3]


def test_labels_that_float32_may_have_rounded_are_warned_of_once(tmp_path):
    path = write_records(tmp_path / "train.rec", [(0, 2**24 - 1, IMAGE), (1, 2**24 + 1, IMAGE)])
    dataset = RecordDataset(path)
    assert dataset[0][1] == 2**24 - 1
    with pytest.warns(PyshardWarning, match="exact only up to 16,777,216"):
        dataset[1]
    dataset[1]
    (tmp_path / "property").write_text("17000000,112,112")
    with pytest.warns(PyshardWarning, match="exact only"):
        RecordDataset(path)


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("cut", [1, 700, 20_000])
def test_a_truncated_file_is_refused_by_name_and_record(own_copy, cut, has_index):
    path = own_copy("no_header") / "train.rec"
    os.truncate(path, size := path.stat().st_size - cut - 3)
    truth = expected(path.parent)
    key = truth["keys"][truth["offsets"] < size][-1]
    if not has_index:
        path.with_suffix(".idx").unlink()
    with pytest.raises(DataError, match=rf"train.rec.*record (number )?{key}, .* is cut off"):
        RecordDataset(path)


def test_a_file_that_ends_between_two_records_is_refused(own_copy):
    path = own_copy("no_header") / "train.rec"
    os.truncate(path, expected(path.parent)["offsets"][7])
    with pytest.raises(DataError, match=r"record 7, .* is cut off"):
        RecordDataset(path)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda lines: lines[:-2], r"train.idx is stale or incomplete: its last record, 18,"),
        (
            lambda lines: [*lines[:5], "5\t8", *lines[6:]],
            r"record 5, at byte 8, does not begin.*stale",
        ),
        (lambda lines: lines + lines[3:4], "has the key 3 twice"),
        (lambda lines: [*lines, "21"], "train.idx is not an index"),
        (lambda lines: ["0\t-4"], "train.idx is not an index"),
        (lambda lines: [], "train.idx is not an index"),
    ],
)
def test_a_stale_or_damaged_index_is_refused(own_copy, change, problem):
    path = own_copy("no_header") / "train.idx"
    path.write_text("\n".join(change(path.read_text().splitlines())))
    with pytest.raises(DataError, match=problem):
        RecordDataset(path.parent)


def test_damage_that_opening_does_not_meet_is_refused_when_it_is_read(tmp_path):
    records = [(key, 0, IMAGE) for key in range(10, 1000)]
    records[2:5] = [(12, 0.5, IMAGE), (13, 0, b"text"), (14, 0, IMAGE[:45])]
    path = write_records(tmp_path / "train.rec", records)
    with path.open("r+b") as file:
        file.seek(int(path.with_suffix(".idx").read_text().split()[3]))
        file.write(b"....")
    dataset = RecordDataset(path)
    problems = ["11, at byte", "12 has the label 0.5", "13 is not a JPEG", "14 is a damaged image"]
    for i, problem in enumerate(problems, 1):
        with pytest.raises(DataError, match=f"train.rec: record {problem}"):
            dataset[i]
    with pytest.raises(DataError, match="record 11, at byte"):
        _ = dataset.labels
    os.truncate(path, 1000)
    with pytest.raises(DataError, match=r"record 999, .* is cut off"):
        dataset[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_typed_files_give_what_clean_ones_do(own_copy, encoding):
    folder = own_copy("header")
    (folder / "property").write_bytes("\r\n 20 , 112, 112 \r\n42\r\n".encode(encoding))
    index = (folder / "train.idx").read_text().replace("\n", " \r\n").replace("\t", "  ")
    (folder / "train.idx").write_bytes(f"{index}\r\n".encode(encoding.replace("16", "8")))
    dataset = RecordDataset(folder)
    assert (dataset.num_classes, checksums(dataset)) == (20, expected(folder)["crc32"].tolist())


def test_a_wrong_property_is_refused(own_copy):
    folder = own_copy("header")
    (folder / "property").write_text("5,112,112")
    with pytest.raises(DataError, match="has the label 10, but property says that there are 5"):
        RecordDataset(folder)[-1]
    for text in ("", "93,431,112,112", "many,112,112"):
        (folder / "property").write_text(text)
        with pytest.raises(DataError, match="must begin with the classes"):
            RecordDataset(folder)


def test_other_paths_and_indices_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"has no \.rec file"):
        RecordDataset(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent\.rec"):
        RecordDataset(tmp_path / "absent.rec")
    (tmp_path / "photo.png").write_bytes(IMAGE)
    with pytest.raises(DataError, match="not a RecordIO file"):
        RecordDataset(tmp_path / "photo.png")
    write_records(tmp_path / "a.rec", [(0, 3, png(np.zeros((2, 2))))])
    dataset = RecordDataset(tmp_path, np.asarray)
    assert dataset[np.int64(-1)][0].shape == (2, 2, 3)
    for wrong in (1, -2, 2**70, slice(1), 0.0):
        with pytest.raises(PyshardError):
            dataset[wrong]
    write_records(tmp_path / "b.rec", [(0, [1, 1], b"")])
    with pytest.raises(DataError, match=r"Name one of a\.rec, b\.rec"):
        RecordDataset(tmp_path)
    with pytest.raises(DataError, match="holds no images"):
        RecordDataset(tmp_path / "b.rec")


def with_file_of_index(image):
    """Runs in a worker."""
    return np.array(image), os.fstat(get_worker_info().dataset._offsets.descriptor).st_ino


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_the_same_images_through_the_same_memory(recorded, start):
    dataset, truth = (
        RecordDataset(recorded / "im2rec", with_file_of_index),
        expected(recorded / "im2rec"),
    )
    loader = DataLoader(dataset, 7, num_workers=2, multiprocessing_context=start)
    batches = list(loader)
    assert [n for _, labels in batches for n in labels.tolist()] == truth["labels"].tolist()
    np.testing.assert_array_equal(batches[0][0][0][0], truth["first_image"])
    files = {n for (_, numbers), _ in batches for n in numbers.tolist()}
    assert files == {os.fstat(dataset._offsets.descriptor).st_ino}


def test_a_copy_outlives_the_original_but_not_a_change_of_the_file(own_copy):
    folder = own_copy("multipart")
    twin = copy.deepcopy(RecordDataset(folder))
    assert checksums(twin) == expected(folder)["crc32"].tolist()
    os.truncate(folder / "train.rec", 100)
    with pytest.raises(DataError, match="has changed"):
        pickle.loads(pickle.dumps(twin))


def test_it_needs_no_framework_and_pillow_only_to_decode(recorded):
    code = f"""
import sys
sys.modules.update(torch=None, mxnet=None, PIL=None)
import pyshard
dataset = pyshard.data.RecordDataset({str(recorded / "header")!r})
print(len(dataset.encoded(0)))
dataset[0]
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert int(result.stdout) == expected(recorded / "header")["sizes"][0]
    assert "pip install 'pyshard[data]'" in result.stderr

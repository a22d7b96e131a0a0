import copy
import io
import json
import os
import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader, get_worker_info

from pyshard import PyshardError
from pyshard.data import RecordDataset, index
from pyshard.data.recordio import RecordFile
from pyshard.errors import DataError
from tests.data_sets.records import IMAGE, RECORD_SETS, expected, png, with_header, write_records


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


def packed(folder, records, has_index=True):
    path = write_records(folder / "train.rec", records)
    if not has_index:
        path.with_suffix(".idx").unlink()
    return path


@pytest.mark.parametrize("stop", range(2**24 - 1, 2**24 + 6))
def test_the_images_end_where_the_ranges_begin_whatever_the_header_rounds_to(tmp_path, stop):
    file = RecordFile(packed(tmp_path, [(1, 0, IMAGE), (0, [stop, stop + 3], b"")]))
    _, (offset, header) = file.walk()
    # All the images are the first record, and all the ranges are the second.
    offsets = np.zeros(stop + 3, np.int64)
    offsets[0] = offsets[stop:] = offset
    images = index._images_by_header(file, index.Index(offsets, range(stop + 3)), header)
    assert images.keys == range(1, stop)


@pytest.mark.parametrize("has_index", [True, False])
def test_an_empty_photograph_anywhere_is_named_and_hides_no_other(tmp_path, has_index):
    for key in range(1, 13):
        records = with_header(4, 3)
        records[key - 1] = (key, records[key - 1][1], b"")
        path = packed(tmp_path, records, has_index)
        with pytest.raises(DataError, match=f"record {key} (is empty|has no image)"):
            list(RecordDataset(path))
        if key < 12:
            assert RecordDataset(path).labels.tolist() == np.repeat(range(4), 3).tolist()


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda records: records[:3] + records[5:], "before key 13, but record 4 is missing"),
        (lambda records: [records[12], *records[:7]], "before key 13, but record 8 is missing"),
        (lambda records: [*records, (17, 4, IMAGE)], "record 17 is an image"),
        (lambda records: [*records[:12], (0, [9, 17], b""), *records[13:]], "record 9 is an image"),
        (lambda records: [*records[:12], (0, [15, 17], b""), *records[13:]], "14 has no image"),
        (lambda records: [*records[:12], (0, [0, 1], b"")], "which is impossible"),
        (lambda records: records[:12] + records[13:], "there is no header at key 0"),
    ],
)
def test_records_that_contradict_the_header_are_refused(tmp_path, change, problem, has_index):
    with pytest.raises(DataError, match=problem):
        RecordDataset(packed(tmp_path, change(with_header(4, 3)), has_index))


def test_a_header_needs_no_ranges_of_identities(tmp_path):
    assert len(RecordDataset(packed(tmp_path, with_header(4, 3)[:13]))) == 12


@pytest.mark.parametrize("name", RECORD_SETS)
def test_an_index_that_lacks_any_one_line_is_refused(own_copy, name):
    path = own_copy(name) / "train.idx"
    lines = path.read_text().splitlines()
    for lost in range(len(lines)):
        path.write_text("\n".join(lines[:lost] + lines[lost + 1 :]))
        with pytest.raises(DataError, match="incomplete"):
            RecordDataset(path)


@pytest.mark.parametrize("lost", [101, 998])
def test_a_lost_line_is_found_among_keys_that_have_gaps_anyway(tmp_path, lost):
    path = packed(tmp_path, [(2 * n, 0, IMAGE) for n in range(1000)]).with_suffix(".idx")
    assert len(RecordDataset(path)) == 1000
    lines = path.read_text().splitlines()
    path.write_text("\n".join(lines[:lost] + lines[lost + 1 :]))
    with pytest.raises(DataError, match="it lists no record from"):
        RecordDataset(path)


@pytest.mark.parametrize("name", ["header", "no_header", "im2rec"])
def test_sets_that_were_joined_end_to_end_are_refused(own_copy, name):
    path = own_copy(name) / "train.rec"
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(DataError, match="stale or incomplete"):
        RecordDataset(path)
    path.with_suffix(".idx").unlink()
    with pytest.raises(DataError, match=r"has the id \d+ twice.*different people share a label"):
        RecordDataset(path)


def test_a_writer_may_leave_every_id_zero(tmp_path):
    path = packed(tmp_path, [(0, label, IMAGE) for label in (2, 0, 1)], has_index=False)
    assert RecordDataset(path).labels.tolist() == [2, 0, 1]


def test_a_file_that_was_cut_before_its_header_is_refused_by_its_property(own_copy):
    folder = own_copy("header")
    os.truncate(folder / "train.rec", expected(folder)["offsets"][20])
    (folder / "train.idx").unlink()
    with pytest.raises(DataError, match="labels up to 4, but property says that there are 11"):
        RecordDataset(folder)


def test_labels_that_float32_may_have_rounded_are_refused_with_the_limit(tmp_path):
    dataset = RecordDataset(packed(tmp_path, [(0, 2**24 - 1, IMAGE), (1, 2**24 + 1, IMAGE)]))
    assert dataset[0][1] == 2**24 - 1
    for use in (lambda: dataset[1], lambda: dataset.labels, lambda: dataset.num_classes):
        with pytest.raises(DataError, match=r"record 1 .* the limit is 16,777,216 classes"):
            use()
    (tmp_path / "property").write_text("17000000,112,112")
    with pytest.raises(DataError, match="17,000,000 classes, but the limit is 16,777,216"):
        RecordDataset(tmp_path)


def encoded(pixels, format):
    Image.fromarray(pixels).save(data := io.BytesIO(), format)
    return data.getvalue()


LEVELS = np.array([[0, 100, 255]])


@pytest.mark.parametrize(
    "image",
    [
        encoded((LEVELS * 257).astype(np.uint16), "PNG"),
        b"P5 3 1 65535 " + (LEVELS * 257).astype(">u2").tobytes(),
        b"P5 3 1 1020 " + (LEVELS * 4).astype(">u2").tobytes(),
        b"P6 3 1 65535 " + (LEVELS * 257).repeat(3).astype(">u2").tobytes(),
    ],
    ids=["grey PNG", "PGM", "10-bit PGM", "PPM"],
)
def test_a_deep_image_is_scaled_to_8_bits(tmp_path, image):
    pixels, _ = RecordDataset(packed(tmp_path, [(0, 0, image)]), np.array)[0]
    np.testing.assert_array_equal(pixels, np.dstack([LEVELS] * 3))


def test_an_image_that_cannot_be_scaled_or_is_too_large_is_told_so(tmp_path, monkeypatch):
    jpeg = encoded(LEVELS.astype(np.uint8), "JPEG")
    problems = {
        b"Pf 1 1 -1.0 " + np.float32(0.5).tobytes(): "32-bit float pixels",
        jpeg.replace(b"\xff\xc0\0\x0b\x08", b"\xff\xc1\0\x0b\x0c"): "12-bit",
        png(np.zeros((20, 20))): "more pixels than the limit of 200",
    }
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for image, problem in problems.items():
        with pytest.raises(DataError, match=problem):
            RecordDataset(packed(tmp_path, [(0, 0, image)]))[0]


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
        (lambda lines: lines[:-2], r"train.idx is stale or incomplete: it lists no record from"),
        (
            lambda lines: [*lines[:5], "5\t8", *lines[6:]],
            r"record 5, at byte 8, does not begin.*stale",
        ),
        (lambda lines: lines[:5] + lines[9:], "it lists no record from"),
        (lambda lines: lines[1:], "it lists no record from byte 0 to"),
        (lambda lines: [*lines, "21\t0"], "lists byte 0 twice"),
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
    problems = ["11, at byte", "12 has the label 0.5", "13 is not a JPEG", "14 cannot be decoded"]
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
    return np.array(image), os.fstat(get_worker_info().dataset._sets[0]._offsets.descriptor).st_ino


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
    assert files == {os.fstat(dataset._sets[0]._offsets.descriptor).st_ino}


def test_a_copy_outlives_the_original_but_not_a_change_of_the_file(own_copy):
    folder = own_copy("multipart")
    clone = copy.deepcopy(RecordDataset(folder))
    assert checksums(clone) == expected(folder)["crc32"].tolist()
    os.truncate(folder / "train.rec", 100)
    with pytest.raises(DataError, match="has changed"):
        pickle.loads(pickle.dumps(clone))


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

"""`pyshard pack`, `RecordWriter`, and several sets as one."""

import io
import os
import signal
import unicodedata
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from pyshard import PyshardError
from pyshard.data import RecordDataset, RecordWriter, decode_image, read_pairs, recordio
from pyshard.data.alignment import align
from pyshard.data.names import match_names, read_names
from pyshard.storage.paths import locate
from tests.data_sets.ijb import TEMPLATE
from tests.data_sets.people import jpeg, write_people
from tests.data_sets.records import expected
from tests.ranks import CONTEXT

MAGIC = bytes.fromhex("0a23d7ce")


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def contents(folder):
    """Each image's bytes and its person."""
    records = RecordDataset(folder)
    names = read_names(locate(f"{folder}/identities.txt", ""), records.num_classes)
    return [(records.encoded(n), names[label]) for n, label in enumerate(records.labels)]


def test_records_are_framed_as_mxnet_frames_them(recorded):
    records, truth = RecordDataset(recorded / "multipart"), expected(recorded / "multipart")
    written = (recorded / "multipart" / "train.rec").read_bytes()
    plain = [n for n in range(len(records)) if truth["flags"][n] == 0 and truth["ids2"][n] == 0]
    for n in plain:
        ours = recordio.framed(int(truth["ids"][n]), int(truth["labels"][n]), records.encoded(n))
        assert written[truth["offsets"][n] :].startswith(ours)
    assert sum(MAGIC in records.encoded(n) for n in plain) >= 3


def test_what_is_written_is_read(tmp_path):
    images = [jpeg(n, comment=b"x" * n + MAGIC * 2) for n in range(5)]
    with RecordWriter(tmp_path / "set") as writer:
        for label, image in enumerate(images):
            writer.add(image, np.int64(2 * label))
        assert not (tmp_path / "set").exists()
    records = RecordDataset(tmp_path / "set")
    assert [records.encoded(n) for n in range(5)] == images
    assert (records.labels.tolist(), records.num_classes) == ([0, 2, 4, 6, 8], 9)
    assert (tmp_path / "set/property").read_text() == "9,32,24\n"
    with pytest.raises(PyshardError, match="not empty"):
        RecordWriter(tmp_path / "set")
    with pytest.raises(PyshardError, match="inside its `with`"):
        writer.add(images[0], 0)


@pytest.mark.parametrize(
    ("image", "label", "message"),
    [
        (jpeg()[:-40], 0, "cannot be decoded"),
        (b"text", 0, "is not a JPEG"),
        ("face.jpg", 0, "bytes of an image"),
        (jpeg(), -1, "at least 0"),
        (jpeg(), 2**24, "below 16,777,216"),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_a_refused_record_leaves_no_folder(tmp_path, image, label, message):
    with pytest.raises(PyshardError, match=message), RecordWriter(tmp_path / "set") as writer:
        writer.add(image, label)
    assert list(tmp_path.iterdir()) == []


def write_and_die(folder):
    with RecordWriter(folder) as writer:
        writer.add(jpeg(), 0)
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_writer_leaves_no_set_and_no_obstacle(tmp_path):
    process = CONTEXT.Process(target=write_and_die, args=[tmp_path / "set"])
    process.start()
    process.join()
    assert not (tmp_path / "set").exists()
    with RecordWriter(tmp_path / "set") as writer:
        writer.add(jpeg(), 0)
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


def test_several_sets_are_one_with_their_labels_apart(recorded):
    first, second = (RecordDataset(recorded / name) for name in ("header", "no_header"))
    both = RecordDataset([recorded / "header", recorded / "no_header"])
    assert both.num_classes == first.num_classes + second.num_classes
    labels = [*first.labels, *(second.labels + first.num_classes)]
    assert both.labels.tolist() == [label for _, label in both] == labels
    assert both.encoded(len(first)) == second.encoded(0)
    for index in (0, len(first), -1):
        pixels, label = both.pixels(index)
        assert (pixels.tolist(), label) == (np.array(both[index][0]).tolist(), labels[index])
    with pytest.raises(PyshardError, match="named twice"):
        RecordDataset([recorded / "header", recorded / "header/train.rec"])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_the_fast_decoder_gives_pillows_pixels(mode, options):
    file = io.BytesIO()
    Image.open(io.BytesIO(jpeg(size=(37, 21)))).convert(mode).save(file, "JPEG", **options)
    assert np.array_equal(decode_image(file.getvalue()), Image.open(file).convert("RGB"))


def test_a_real_folder_is_packed(run):
    turned = Image.Exif()
    turned[0x0112] = 6
    photograph = jpeg(1, exif=turned)
    names = ["Smith, John", "name", "张伟", 'Ana "Z" 2', unicodedata.normalize("NFD", "José")]
    write({f"people/{name}/A.JPG": jpeg(n + 2) for n, name in enumerate(names)})
    write({"people/张伟/phone/b.jpeg": photograph, "people/张伟/empty.jpg": b""})
    junk = ["张伟/Thumbs.db", "张伟/._A.JPG", ".DS_Store", "nobody/notes.txt", "__MACOSX/x/y.jpg"]
    write({f"people/{name}": b"junk" for name in junk})
    status, out, _ = run("pack people set")
    assert (status, "6 images in 5 classes" in out) == (0, True)
    assert "4 not images" in out
    assert "1 empty" in out

    *kept, (upright, _) = contents("set")
    composed = [unicodedata.normalize("NFC", name) for name in names]
    assert sorted(kept) == sorted((jpeg(n + 2), name) for n, name in enumerate(composed))
    wanted = np.rot90(decode_image(photograph), -1).astype(int)
    assert np.abs(decode_image(upright) - wanted).mean() < 3
    assert 0x0112 not in Image.open(io.BytesIO(upright)).getexif()
    listed = locate("set/identities.txt", "")
    assert match_names(listed, listed, None, 5)[0].tolist() == list(range(5))


def test_all_broken_images_are_named_and_can_be_skipped(run):
    scrambled = jpeg()[:700] + b"\xff\xc4\0\0" + jpeg()[700:]
    images = [jpeg(), jpeg()[:-50], b"<html>", scrambled]
    write({f"people/{n % 2}/{n}.jpg": image for n, image in enumerate(images)})
    status, _, errors = run("pack people set")
    assert (status, "2 of the images" in errors, Path("set").exists()) == (1, True, False)
    assert "people/0/2.jpg (index 1)" in errors
    assert "3 of the images" in run("pack people set --decode")[2]
    Path("bad.csv").write_text('\ufeffrecord;note\r\n1;x\r\n"2";y\r\n3;z\r\n\r\n')
    assert "3 skipped" in run("pack people set --skip bad.csv")[1]
    Path("bad.csv").write_text("1 200;blurred\n")
    assert "does not begin with an index" in run("pack people other --skip bad.csv")[2]
    assert contents("set") == [(jpeg(), "0")]


@pytest.mark.parametrize(
    ("files", "line", "message"),
    [
        (["p/a/1.jpg", "p/a/2.HEIC"], "p set", "2.HEIC is in a format"),
        (["p/1.jpg"], "p set", "in no person's folder"),
        (["p/a/1.txt"], "p set", "has no images"),
        (["p/a/1.jpg"], "p p/set", "outside"),
        (["p/a/1.jpg", "q/a/1.jpg"], "p q", "not empty"),
        (["p/a/1.jpg", "p/b/1.jpg"], "p set --held-out 2", "leave two people"),
        (["p/a/1.jpg"], "p/a/1.jpg set", "is one image"),
    ],
)
def test_wrong_uses_are_refused(run, files, line, message):
    write(dict.fromkeys(files, jpeg()))
    status, _, errors = run(f"pack {line}")
    assert (status, message in errors) == (1, True), errors


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "im/a 1.jpg 10\nim/b.jpg 9\n"),
        ("list.csv", "\ufeffperson,file\r\n10,im\\a 1.jpg\r\n9,im\\b.jpg\r\n"),
        ("list.lst", "0\t10.000000\tim/a 1.jpg\n1\t9.000000\tim/b.jpg\n"),
        ("list.lst", "1\tim/a 1.jpg\t10\n1\tim/b.jpg\t9\n"),
        ("list.csv", ",path,label\n0,im/a 1.jpg,10.0\n1,im/b.jpg,9\n2,9/b.jpg,-1.0\n"),
        ("list.txt", "10/a 1.jpg\n9/b.jpg\n"),
    ],
)
def test_a_list_names_images_and_their_people(run, name, text):
    write({f"in/{folder}/a 1.jpg": jpeg(1) for folder in ("im", "10")})
    write({f"in/{folder}/b.jpg": jpeg(2) for folder in ("im", "9")} | {f"in/{name}": text.encode()})
    assert run(f"pack in/{name} set")[0] == 0
    assert contents("set") == [(jpeg(1), "10"), (jpeg(2), "9")]
    assert RecordDataset("set").labels.tolist() == [1, 0]


def test_a_link_back_up_the_tree_is_refused(run):
    write({"p/a/1.jpg": jpeg()})
    Path("p/a/again").symlink_to("..")
    assert "links to a folder that it is in" in run("pack p set")[2]


def test_sources_are_joined_and_their_classes_mapped(run):
    write({"p/ann/1.jpg": jpeg(1), "p/bob/1.jpg": jpeg(2), "q/ann/1.jpg": jpeg(3)})
    run("pack p first")
    assert "1 names are in several" in run("pack first q both")[1]
    assert contents("both") == [(jpeg(1), "ann"), (jpeg(2), "bob"), (jpeg(3), "2/ann")]
    Path("map.txt").write_text("0\n-1\n0\n")
    assert "1 in dropped classes" in run("pack both joined --label-map map.txt")[1]
    assert contents("joined") == [(jpeg(1), "ann"), (jpeg(3), "ann")]


def test_held_out_people_are_in_the_pairs_alone(run, tmp_path):
    people = write_people(tmp_path / "people", 9)
    owner = {file.read_bytes(): file.parent.name for file in people.glob("*/*.pgm")}
    assert "90 pairs of 3 other people" in run("pack people set --held-out 3")[1]
    training = contents("set")
    assert [owner[image] for image, _ in training] == [name for _, name in training]
    images, same = read_pairs("set/pairs.bin")
    pairs = list(zip(images[::2], images[1::2], strict=True))
    assert [owner[a] == owner[b] for a, b in pairs] == same.tolist() == [True, False] * 45
    assert len(set(map(frozenset, pairs))) == 90
    assert sorted([*dict(training), *set(images)]) == sorted(owner)
    assert {owner[image] for image in images}.isdisjoint(dict(training).values())


def test_landmarks_align_as_opencv_does(run):
    angle, image = 0.3, jpeg(size=(300, 280), quality=100)
    turn = 1.7 * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    points = TEMPLATE @ turn.T + [80, 10]
    write({"p/a/one 1.jpg": image, "p/a/none.jpg": image})
    numbers = " ".join(map(str, points.ravel()))
    Path("points.txt").write_text(f"a/one 1.jpg {numbers} 0.99\na/none.jpg{' nan' * 10}\n")
    assert "1 without a face" in run("pack p set --landmarks points.txt")[1]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    wanted = cv2.warpAffine(decode_image(image), np.c_[turn, [80, 10]], (112, 112), flags=flags)
    assert np.abs(RecordDataset("set").pixels(0)[0].astype(int) - wanted).mean() < 1.5

    quoted = '","'.join(numbers.split())
    Path("points.txt").write_text(f'"a/one 1.jpg","{quoted}"\n"a/none.jpg","{quoted}"\n')
    assert run("pack p quoted --landmarks points.txt")[0] == 0
    assert RecordDataset("quoted").encoded(1) == RecordDataset("set").encoded(0)

    for text, message in [
        (f"a/none.jpg {numbers}", "no line for 'a/one 1.jpg'"),
        (f"a/none.jpg {' '.join(map(str, points.T.ravel()))}", "do not form a face"),
        (f"a/none.jpg {' '.join(map(str, points[:, ::-1].ravel()))}", "do not form a face"),
        ("a/none.jpg 28 62 46 32 58 50 50 70 87 87", "do not form a face"),
        (f"a/none.jpg {' '.join(map(str, points.ravel() / 300))}", "not as fractions"),
        ("a/none.jpg 1 2 3", "five x and y"),
    ]:
        Path("points.txt").write_text(text)
        assert message in run("pack p other --landmarks points.txt")[2]


@pytest.mark.parametrize("shift", [(40, 10), (-50, 200), (900, 900)])
def test_alignment_is_opencvs_inside_the_picture_and_at_its_edge(shift):
    pixels, matrix = decode_image(jpeg(size=(300, 280))), np.c_[[[1.5, -0.4], [0.4, 1.5]], shift]
    aligned = align(Image.fromarray(pixels), (TEMPLATE @ matrix[:, :2].T + shift).ravel())
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    errors = np.array(aligned, int) - cv2.warpAffine(pixels, matrix, (112, 112), flags=flags)
    assert (np.abs(errors).max() <= 1, abs(errors.mean()) < 0.05) == (True, True)


def test_lfws_list_is_read_with_its_folder(run):
    write(
        {
            f"lfw/{name}/{name}_000{n}.jpg": jpeg(n + len(name))
            for name in ("A", "Bob")
            for n in (1, 2)
        }
    )
    Path("pairs.txt").write_bytes(b"1\t1\r\nA\t1\t2\r\nA\t2\tBob\t1\r\n")
    images, same = read_pairs("pairs.txt", "lfw")
    assert (images, same.tolist()) == ([jpeg(2), jpeg(3), jpeg(3), jpeg(4)], [True, False])
    Path("lfw/Bob/Bob_0001.jpg").unlink()
    with pytest.raises(PyshardError, match=r"Bob_0001\.jpg"):
        read_pairs("pairs.txt", "lfw")
    Path("pairs.txt").write_text("10\t300\nA\t1\t2\n")
    with pytest.raises(PyshardError, match="promises 6000"):
        read_pairs("pairs.txt", "lfw")

"""What every store must do, on each that there is."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import fsspec
import numpy as np
import pytest

import pyshard
from pyshard import PyshardError
from pyshard.storage.in_place import SequentialFile
from pyshard.storage.paths import locate, shown
from pyshard.storage.text import Undecodable, decode, write_text

DATA = bytes(range(100))


@pytest.fixture(params=["local", "memory", "s3", "download"])
def folder(request, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "b.bin").write_bytes(DATA)
    (tmp_path / "run" / "a é.txt").write_text("a")
    source = tmp_path / "run"
    if request.param == "s3":
        source = request.getfixturevalue("bucket").upload(source, "run")
    elif request.param != "local":
        source = f"memory://{tmp_path.name}"
        fsspec.filesystem("memory").put(str(tmp_path / "run"), source, recursive=True)
        source = "simplecache::" * (request.param == "download") + source
    location = locate(source, "source")
    with closing(location.store):
        yield location


def test_a_folder_is_listed_and_its_files_are_read_by_ranges(folder):
    assert folder.is_folder()
    assert folder.files() == ["a é.txt", "b.bin"]
    status = (folder / "b.bin").status()
    assert (status.kind, status.size) == ("file", 100)
    buffer = np.zeros(4, np.uint8)
    with (folder / "b.bin").open() as file:
        assert file.status() == status
        assert file.read(7, 3) == DATA[7:10]
        assert file.read_into(np.array([50, 2]), buffer)
        assert not file.read_into(np.array([98]), buffer.copy())
    assert buffer.tolist() == [50, 51, 2, 3]


def test_a_missing_file_is_named_as_the_user_knows_it(folder):
    assert not (folder / "c.bin").exists()
    with pytest.raises(FileNotFoundError, match=f"Cannot read {folder}/c.bin"):
        (folder / "c.bin").read_bytes()


def test_downloads_are_only_read_and_go_when_the_store_is_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fsspec.filesystem("memory").pipe("/weights.bin", DATA)
    location = locate("simplecache::memory://weights.bin", "source")
    assert location.read_bytes() == DATA
    assert list(tmp_path.glob("pyshard-*/*"))
    with pytest.raises(PyshardError, match="is only read"):
        location.stage_file(overwrite=True)
    location.store.close()
    assert not list(tmp_path.glob("pyshard-*"))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s4://bucket/run", "Cannot use s4://bucket/run: Protocol not known: s4"),
        ("gs://bucket/run", "gs://bucket/run: .*install gcsfs"),
        (Path("s3://bucket/run"), "as a URL does once pathlib.Path has had it"),
        ("s3://", "names no bucket"),
        ("s3://key:hunter2@bucket/run", "s3://bucket/run: s3 takes no credentials in a URL"),
    ],
)
def test_a_url_is_never_taken_for_a_local_folder(
    cases, s3_server, tmp_path, monkeypatch, url, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    state = {"head": pyshard.PartialFC(2, 3)}
    for call in (
        lambda: pyshard.convert(cases["torch_v2_sgd"].path, url, format="pyshard"),
        lambda: pyshard.save_training_state(url, state),
        lambda: pyshard.load_training_state(url, state, missing_ok=True),
        lambda: pyshard.Checkpointer(url),
    ):
        with pytest.raises(PyshardError, match=cause):
            call()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "url",
    [
        "ftp://ann:hunter2@host/run",
        "ftp://ann:hun/ter2@host/run",
        "ftp://ann:hun@ter2@host/run",
        "ftp://ann:hun?ter2@host/run",
        "ftp://hunter2@host/run",
        "ftp://host/run?signature=hunter2",
        "simplecache::ftp://ann:hunter2@host/run",
    ],
)
def test_a_url_is_shown_without_its_secrets(url):
    assert shown(url) == "ftp://host/run"


def test_ranges_that_come_out_of_order_are_appended_in_order():
    appended = bytearray()
    file = SequentialFile(appended.extend)
    file.write_spans([6, 2], np.frombuffer(b"ghcd", np.uint8))
    assert not appended
    file.write(0, b"ab")
    assert appended == b"abcd"
    file.write(4, b"ef")
    file.finish()
    assert appended == b"abcdefgh"


def test_a_draft_that_is_not_committed_leaves_nothing(tmp_path):
    location = locate(tmp_path / "notes.txt", "path")
    write_text(location.stage_file(overwrite=False), "old")
    staging = location.stage_file(overwrite=True)
    with staging as draft, draft.create(staging.name) as file:
        file.write(0, b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["hpc_ckpt_2.ckpt", "step-000000010", ".é\udcff", "x" * 99])
def test_a_workspace_stands_for_its_destination_without_showing_its_name(tmp_path, name):
    folder = locate(tmp_path, "path")
    with (folder / name).stage_file(overwrite=False):
        (workspace,) = os.listdir(tmp_path)
        assert name not in workspace
        assert folder.store.destinations(tmp_path) == [name]
    (tmp_path / f".{name}.pyshard-tmp").mkdir()  # As an older release left it.
    assert folder.store.destinations(tmp_path) == [name]
    (folder / name).stage_file(overwrite=False).check()
    assert not os.listdir(tmp_path)


def test_a_destination_may_have_the_longest_name(tmp_path):
    write_text(locate(tmp_path / ("x" * 255), "path").stage_file(overwrite=False), "text")
    assert os.listdir(tmp_path) == ["x" * 255]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_the_same_however_it_was_saved(encoding):
    assert decode("Zoë\n李\n".encode(encoding)) == "Zoë\n李\n"


def test_text_in_another_encoding_is_refused_by_line():
    with pytest.raises(Undecodable, match="line 2"):
        decode("Ann\nZoë\n".encode("latin-1"))


def test_writing_a_configuration_does_not_import_the_converter(tmp_path):
    script = (
        "import sys, pyshard\n"
        "pyshard.models.dump_config({'a': 1}, 'run.yaml')\n"
        "assert 'pyshard.checkpoint' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "run.yaml").read_text() == "a: 1\n"

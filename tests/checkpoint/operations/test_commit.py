"""The destination is as it was, or complete, whatever happens to the job."""

import errno
import itertools
import os
import shutil
import subprocess
import sys

import pytest

from benchmarks.runs import write_arcface_torch
from pyshard import PyshardError, convert, merge, open_checkpoint, verify
from pyshard.checkpoint.detection import is_absent
from pyshard.storage.local import folders
from pyshard.storage.paths import locate
from tests.checkpoint.cases import snapshot
from tests.notices import GUESSED_SETTINGS, HEAD_ALONE, LACKING, RANKS_DIFFER, SCHEDULE, allow

# Runs one conversion for each line of input, in a child that signals itself before the nth
# operation that changes the file system.
VICTIM = """
import os, signal, sys, warnings
from pyshard import convert
from pyshard.checkpoint import formats
from pyshard.storage.local import staging
warnings.simplefilter("ignore")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
formats.everything()
source, destination, format, name, exchange = sys.argv[1:]
if exchange == "False":
    staging._exchange = lambda *paths: False
for line in sys.stdin:
    if (child := os.fork()) == 0:
        left = [int(line)]
        def hook(event, args):
            creates = event == "open" and args[2] & os.O_CREAT
            if creates or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link"):
                left[0] -= 1
                if left[0] == -1:
                    os.kill(os.getpid(), getattr(signal, name))
        sys.addaudithook(hook)
        try:
            convert(source, destination, format=format, world_size=3, overwrite=True)
        finally:
            os._exit(0 if left[0] >= 0 else 1)
    print(os.waitpid(child, 0)[1], flush=True)
"""


def victim(*arguments):
    command = [sys.executable, "-c", VICTIM, *map(str, arguments)]
    return subprocess.Popen(command, stdin=-1, stdout=-1, text=True, start_new_session=True)


def run_until(process, operation):
    print(operation, file=process.stdin, flush=True)
    return int(process.stdout.readline())


def add_foreign_files(folder):
    (folder / "logs").mkdir()
    (folder / "logs" / "events").write_text("precious")
    (folder / "notes.txt").write_text("precious")


@allow(HEAD_ALONE, RANKS_DIFFER, SCHEDULE)
@pytest.mark.parametrize(
    ("name", "is_legacy"), [("SIGKILL", False), ("SIGKILL", True), ("SIGINT", False)]
)
@pytest.mark.parametrize(
    ("old", "format", "exchange"),
    [
        (None, "arcface-torch", True),
        ("arcface-torch", "arcface-torch", True),
        ("plsc", "pyshard", False),
        ("pyshard", "pyshard", True),
    ],
)
def test_a_signal_at_any_point_leaves_the_old_or_the_new(
    cases, tmp_path, old, format, exchange, name, is_legacy
):
    source, destination = cases["torch_v2_sgd"].path, tmp_path / "work" / "out"
    untouched, outcomes = snapshot(source), set()
    with victim(source, destination, format, name, exchange) as process:
        for operation in itertools.count():
            shutil.rmtree(destination, ignore_errors=True)
            if old:
                convert(source, destination, format=old, world_size=2)
                add_foreign_files(destination)
            if run_until(process, operation) == 0:
                break
            for workspace in set(destination.parent.glob("*")) - {destination}:
                assert "out" not in workspace.name
                if is_legacy:  # Older releases left the same contents under this name.
                    workspace.rename(workspace.with_name(".out.pyshard-tmp"))
            if not exchange and not destination.exists():
                with pytest.raises(PyshardError, match="replacement was cut short"):
                    is_absent(locate(destination, "path"))
                with pytest.raises(FileExistsError):  # Between two renames: the next run recovers.
                    convert(source, destination)
            if old or destination.exists():
                assert verify(source, destination).ok
                outcomes.add(open_checkpoint(destination).partition.world_size)
            if old:
                assert (destination / "logs" / "events").read_text() == "precious"
            convert(source, destination, format=format, world_size=1, overwrite=True)
            assert os.listdir(destination.parent) == ["out"]
            assert len(os.listdir(destination)) == (3 if format == "pyshard" else 2) + 2 * bool(old)
    assert outcomes == ({2, 3} if old else {3})
    assert snapshot(source) == untouched


@allow(RANKS_DIFFER, SCHEDULE)
def test_a_running_jobs_files_are_left_alone(cases, tmp_path):
    source, destination = cases["torch_v2_sgd"].path, tmp_path / "out"

    def interfere(done, total):
        command = [
            sys.executable,
            "-m",
            "pyshard",
            "reshard",
            source,
            destination,
            "--world-size=2",
        ]
        if not results:
            results.append(subprocess.run(command, capture_output=True, text=True))

    results = []
    convert(source, destination, world_size=3, progress=interfere)
    assert results[0].returncode == 1
    assert "Another job is writing" in results[0].stderr
    assert verify(source, destination).ok


@allow(SCHEDULE)
def test_a_write_that_the_system_refuses_leaves_the_destination(tmp_path):
    source = write_arcface_torch(tmp_path / "run", 20_000, 128, 2)
    convert(source, tmp_path / "out", world_size=5)
    before = snapshot(tmp_path)
    limit = (
        "from resource import *; setrlimit(RLIMIT_FSIZE, [6 << 20] * 2); import pyshard.__main__"
    )
    command = [
        sys.executable,
        "-c",
        limit,
        "reshard",
        source,
        tmp_path / "out",
        "--world-size=1",
        "--overwrite",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Cannot write checkpoint_gpu_0.pt" in result.stderr
    assert snapshot(tmp_path) == before


@allow(HEAD_ALONE)
@pytest.mark.parametrize("format", ["arcface-paddle", "pyshard"])
def test_a_full_disk_leaves_the_destination(cases, tmp_path, format):
    source, disk = write_arcface_torch(tmp_path / "run", 20_000, 128, 2), tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        convert(cases["unicom"].path, disk / "out", format=format)
        before = snapshot(disk)
        with pytest.raises(PyshardError, match="No space left") as caught:
            convert(source, disk / "out", format=format, overwrite=True)
        assert caught.value.errno == errno.ENOSPC
        assert snapshot(disk) == before
    finally:
        subprocess.run(["umount", disk], check=True)


@allow(GUESSED_SETTINGS, LACKING)
@pytest.mark.parametrize("can_link", [True, False])
def test_overwrite_replaces_one_checkpoint_and_nothing_else(cases, copy_of, monkeypatch, can_link):
    if not can_link:
        monkeypatch.setattr(folders, "link", lambda source, target: None)
    folder = copy_of("torch_v2_sgd_cuda_tags")
    add_foreign_files(folder)
    (folder / "checkpoint_gpu_7.pt").rename(folder / "checkpoint_gpu_7.pt.bak")
    (link := folder.with_name("link")).symlink_to(folder)
    convert(cases["unicom"].path, link, format="arcface-torch", world_size=1, overwrite=True)
    expected = {
        "checkpoint_gpu_0.pt",
        "model.pt",
        "checkpoint_gpu_7.pt.bak",
        "logs",
        "logs/events",
        "notes.txt",
    }
    assert set(snapshot(folder)) == expected
    assert link.is_symlink()


def test_destinations_that_are_in_the_way_are_refused(cases, copy_of, tmp_path):
    source, other, two = map(copy_of, ["torch_v2_sgd", "paddle3_dynamic", "unicom"])
    shutil.copytree(other, two, dirs_exist_ok=True)
    (other / "model.pt").write_text("not part of this checkpoint")
    (tmp_path / "link").symlink_to(source)
    add_foreign_files(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="--overwrite"):
        convert(source, other)
    for destination, cause in {
        source: "overlaps",
        source / "inside": "overlaps",
        tmp_path / "link": "overlaps",
        tmp_path: "overlaps",
        tmp_path / "logs": "no checkpoint",
        tmp_path / "notes.txt": "not a folder",
        tmp_path / "notes.txt" / "below": "Cannot write",
        two: "single checkpoint",
        other: "in the way: model.pt",
    }.items():
        with pytest.raises(PyshardError, match=cause):
            convert(source, destination, overwrite=True)
    with pytest.raises(PyshardError, match="overlaps"):
        merge(source, source / "model.pt", overwrite=True)
    assert snapshot(tmp_path) == before

"""Read-only folders, as an ordinary user meets them. Root would be let through."""

import os
import shutil
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pytest

from pyshard import PyshardError, convert, open_checkpoint
from pyshard.storage.local import folders
from tests.ranks import CONTEXT

NOBODY = 65534


def write(world_size, **options):
    convert("source", "out", world_size=world_size, **options)


def in_a_child(scenario, *args):
    """Not in pytest's folders, which only their owner can enter."""
    process = CONTEXT.Process(target=run_scenario, args=(scenario, *args))
    process.start()
    process.join()
    assert process.exitcode == 0


def run_scenario(scenario, *args):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        np.savez("w.npz", weight=np.ones((6, 2), np.float32))
        with pytest.warns(UserWarning, match="head alone"):
            convert("w.npz", "source", format="arcface-torch-2022")
        write(1)  # That has also imported all that will be needed.
        Path("out/logs/old").mkdir(parents=True)
        Path("out/logs/old/events").write_text("precious")
        is_root = os.geteuid() == 0
        if is_root:
            for path in [Path(), *Path().rglob("*")]:
                os.chown(path, NOBODY, NOBODY)
        if not (pid := os.fork()):
            try:
                scenario(lambda: is_root and os.setuid(NOBODY), *args)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0


def assert_all_is_well(world_size):
    assert open_checkpoint("out").partition.world_size == world_size
    assert Path("out/logs/old/events").read_text() == "precious"
    assert sorted(os.listdir()) == ["out", "source", "w.npz"]


def read_only_subfolders(give_up_root, can_link):
    give_up_root()
    if not can_link:
        folders.link = lambda source, target: None
    for folder in ("out/logs/old", "out/logs"):
        os.chmod(folder, 0o555)
    for world_size in (2, 3):
        write(world_size, overwrite=True)
        assert_all_is_well(world_size)
        assert {os.stat(path).st_mode & 0o777 for path in ("out/logs", "out/logs/old")} == {0o555}


@pytest.mark.parametrize("can_link", [True, False])
def test_read_only_folders_in_the_destination_are_kept_as_they_are(can_link):
    in_a_child(read_only_subfolders, can_link)


def read_only_destination(give_up_root):
    give_up_root()
    os.chmod("out", 0o555)
    with pytest.raises(PyshardError, match="it is read-only"):
        write(2, overwrite=True)
    assert_all_is_well(1)
    os.chmod("out", 0o755)
    write(2, overwrite=True)
    assert_all_is_well(2)


def test_a_read_only_destination_is_refused_and_blocks_nothing():
    in_a_child(read_only_destination)


def read_only_leftovers(give_up_root):
    give_up_root()
    shutil.copytree("out", ".out.pyshard-tmp/new")
    os.chmod(".out.pyshard-tmp/new/logs", 0o500)
    write(2, overwrite=True)
    assert_all_is_well(2)


def test_read_only_leftovers_of_an_earlier_run_are_cleared():
    in_a_child(read_only_leftovers)


def another_users_folder(give_up_root):
    os.chown("out/logs/old", 0, 0)
    give_up_root()
    with pytest.raises(PyshardError, match="logs/old is another user's"):
        write(2, overwrite=True)
    assert_all_is_well(1)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to give a folder away")
def test_a_folder_that_could_not_be_kept_is_refused_before_anything_changes():
    in_a_child(another_users_folder)

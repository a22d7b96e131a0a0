"""Cluster file systems, each as a mock that refuses what its documentation says that it does."""

import errno
import fcntl
import itertools
import os
import signal
import stat
from pathlib import Path

import pytest

from pyshard import Checkpointer, PyshardError, convert, save_training_state, verify
from tests.notices import RANKS_DIFFER, SCHEDULE, allow
from tests.ranks import CONTEXT, run_ranks
from tests.resume.test_live_saves import once, state_at
from tests.storage.test_object_storage import step_at


def refuse(patch, owner, name, number, when=lambda *args: True):
    real = getattr(owner, name)

    def call(*args, **options):
        if when(*args):
            raise OSError(number, os.strerror(number))
        return real(*args, **options)

    patch.setattr(owner, name, call)
    if hasattr(getattr(Path, "_accessor", None), name):  # Python 3.10's has its own reference.
        patch.setattr(type(Path._accessor), name, staticmethod(call))


def lustre_without_locks(patch):
    refuse(patch, fcntl, "flock", errno.ENOSYS)


def no_folder_sync(patch):
    refuse(patch, os, "fsync", errno.EINVAL, lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode))


def gcsfuse(patch):
    for name in ("rename", "replace"):
        refuse(patch, os, name, errno.EMFILE, lambda old, _: os.path.isdir(old) and os.listdir(old))
    refuse(patch, os, "link", errno.ENOSYS)


def mountpoint(patch):
    for name in ("rename", "replace", "link", "chmod", "ftruncate"):
        refuse(patch, os, name, errno.ENOSYS)
    refuse(patch, os, "pwrite", errno.EINVAL)
    lustre_without_locks(patch)


MOUNTS = [lustre_without_locks, no_folder_sync, gcsfuse, mountpoint]


def save_steps(mount, folder):
    mount(pytest.MonkeyPatch())
    with Checkpointer(folder / "steps", keep=2) as checkpointer:
        for step in (1, 2, 3):
            save_training_state(folder / "run", state_at(step))
            checkpointer.save(step, state_at(step))


@pytest.mark.parametrize("mount", MOUNTS)
def test_ranks_save_again_and_again(tmp_path, mount):
    run_ranks(2, save_steps, mount, tmp_path)
    assert step_at(tmp_path / "run") == step_at(tmp_path / "steps" / "step-000000003") == 3
    assert sorted(os.listdir(tmp_path)) == ["run", "steps"]
    assert sorted(os.listdir(tmp_path / "steps")) == ["step-000000002", "step-000000003"]
    assert len(os.listdir(tmp_path / "run")) == 2 + 2


@allow(RANKS_DIFFER, SCHEDULE)
@pytest.mark.parametrize("mount", MOUNTS)
def test_converting_works_or_names_the_format_that_does(cases, tmp_path, monkeypatch, mount):
    source = cases["torch_v2_sgd"].path
    mount(monkeypatch)
    convert(source, tmp_path / "ours", format="pyshard", world_size=3)
    assert verify(source, tmp_path / "ours").ok
    if mount in (gcsfuse, mountpoint):
        with pytest.raises(PyshardError, match=r"cannot rename folders.*--to pyshard"):
            convert(source, tmp_path / "theirs", world_size=3)
        assert os.listdir(tmp_path) == ["ours"]
    else:
        convert(source, tmp_path / "theirs", world_size=3)
        assert verify(source, tmp_path / "theirs").ok


def save_until(operation, mount, path):
    patch, count = pytest.MonkeyPatch(), itertools.count()
    mount(patch)

    def die(*_):
        if next(count) == operation:
            os.kill(os.getpid(), signal.SIGKILL)

    for name in ("fsync", "unlink", "rmdir", "replace", "rename"):
        refuse(patch, os, name, 0, die)
    save_training_state(path, state_at(2))


@pytest.mark.parametrize("old", [None, 1])
@pytest.mark.parametrize("mount", [lustre_without_locks, gcsfuse, mountpoint])
def test_a_kill_at_any_point_leaves_the_old_or_the_new(tmp_path, monkeypatch, mount, old):
    outcomes = set()
    for operation in itertools.count():
        path = tmp_path / str(operation) / "run"
        if old:
            save_training_state(path, state_at(old))
        victim = CONTEXT.Process(target=save_until, args=(operation, mount, path))
        victim.start()
        victim.join()
        if victim.exitcode == 0:
            break
        assert victim.exitcode == -signal.SIGKILL
        outcomes.add(step_at(path))
        with monkeypatch.context() as patch:
            mount(patch)
            save_training_state(path, state_at(3))
        assert step_at(path) == 3
        assert len(os.listdir(path)) == 3, operation
        assert os.listdir(path.parent) == ["run"], operation
    assert outcomes == {old, 2}


@pytest.mark.parametrize("mount", [lustre_without_locks, gcsfuse])
def test_without_locks_the_later_of_two_jobs_wins(tmp_path, monkeypatch, mount):
    save_training_state(tmp_path / "one", state_at(1))
    save_training_state(tmp_path / "run", state_at(0))
    mount(monkeypatch)
    interrupt = once(lambda: save_training_state(tmp_path / "run", state_at(2)))
    with pytest.raises(PyshardError, match="Another job has begun to write"):
        convert(tmp_path / "one", tmp_path / "run", overwrite=True, progress=interrupt)
    assert step_at(tmp_path / "run") == 2
    assert len(os.listdir(tmp_path / "run")) == 3

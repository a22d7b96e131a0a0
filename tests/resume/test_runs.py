"""A Checkpointer's folder belongs to one run, and has one writer."""

import json
import os
import shutil
import signal

import pytest
import torch
from torch import nn

import pyshard
from pyshard import Checkpointer, PyshardError
from pyshard.resume import loading, steps
from tests.checkpoint.cases import DATA, snapshot
from tests.ranks import CONTEXT, run_ranks
from tests.resume.test_checkpointer import loaded_step, save_steps
from tests.resume.test_live_saves import once, state_at


def folder(root, step):
    return root / f"step-{step:09}"


def record(root, step):
    return json.loads((folder(root, step) / "manifest.json").read_text())["run"]


def test_each_step_records_its_run_and_its_parent(tmp_path):
    save_steps(tmp_path / "a", 1, 2)
    save_steps(tmp_path / "a", 5, 5)
    save_steps(tmp_path / "b", 1)
    records = [record(tmp_path / "a", step) for step in (1, 2, 5)]
    assert [each["parent"] for each in records] == [None, 1, 2]
    assert len({each["id"] for each in records}) == 1
    assert records[0]["id"] != record(tmp_path / "b", 1)["id"]


def save_without_loading(path):
    with Checkpointer(path, keep=1) as checkpointer:
        for call in (
            checkpointer.should_stop,
            lambda: checkpointer.save(10, state_at(0)),
            lambda: checkpointer.save(100, state_at(0)),
        ):
            with pytest.raises(
                FileExistsError, match="10, 20 of a run that this job has not loaded"
            ):
                call()


def test_a_job_that_never_loaded_cannot_touch_a_run(tmp_path):
    save_steps(tmp_path, 10, 20)
    before = snapshot(tmp_path)
    run_ranks(2, save_without_loading, tmp_path)
    assert snapshot(tmp_path) == before


def test_a_rollback_is_refused_until_the_later_steps_may_go(tmp_path):
    save_steps(tmp_path, 100, 200, 300)
    with Checkpointer(tmp_path) as checkpointer:
        assert loaded_step(checkpointer, 100) == 100
        with pytest.raises(PyshardError, match=r"later steps.*200, 300.*rewind=True"):
            checkpointer.save(110, state_at(110))
        checkpointer.load(state_at(0), 100, rewind=True)
        assert checkpointer.steps == [100, 200, 300]
        checkpointer.save(110, state_at(110))
    with Checkpointer(tmp_path) as checkpointer:
        assert (loaded_step(checkpointer), checkpointer.steps) == (110, [100, 110])


def test_a_requeued_job_does_not_rewind_over_its_own_work(tmp_path):
    def job(step):
        with Checkpointer(tmp_path) as checkpointer:
            checkpointer.load(state_at(0), 100, rewind=True)
            checkpointer.save(step, state_at(step))

    save_steps(tmp_path, 100, 200)
    job(150)
    with pytest.raises(PyshardError, match=r"later steps.*150.*load the last one"):
        job(110)
    assert save_steps(tmp_path, 160) == [100, 150, 160]


def test_a_load_that_fails_leaves_the_run_as_it_was(tmp_path):
    save_steps(tmp_path, 1)
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.load(state_at(0))
        with pytest.raises(PyshardError, match="7"):
            checkpointer.load(state_at(0), 7)
        checkpointer.save(2, state_at(2))
    assert record(tmp_path, 2)["parent"] == 1


def test_a_step_before_the_last_is_refused(tmp_path):
    save_steps(tmp_path, 100)
    with pytest.raises(PyshardError, match="Step 1 comes before step 100"):
        save_steps(tmp_path, 1)
    assert os.listdir(tmp_path) == ["step-000000100"]


def test_a_link_to_another_runs_step_is_loaded_and_never_changed(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    save_steps(old, 50)
    before = snapshot(old)
    new.mkdir()
    folder(new, 50).symlink_to(folder(old, 50))
    with pytest.raises(PyshardError, match="is a link"):
        save_steps(new, 50)
    assert save_steps(new, 60, 70, keep=1) == [50, 70]
    assert snapshot(old) == before


def test_another_runs_step_is_neither_resumed_nor_removed(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    save_steps(theirs, 1, 500)
    with Checkpointer(ours, keep=1) as checkpointer:
        checkpointer.save(10, state_at(10))
        checkpointer.wait()
        shutil.copytree(folder(theirs, 1), folder(ours, 1))
        checkpointer.save(20, state_at(20))
        assert checkpointer.steps == [1, 20]
    shutil.copytree(folder(theirs, 500), folder(ours, 500))
    with Checkpointer(ours) as checkpointer:
        with pytest.raises(PyshardError, match="2 runs: 1, 500; 20"):
            loaded_step(checkpointer)
        assert loaded_step(checkpointer, 20) == 20


def write_until_killed(path, has_saved):
    checkpointer = Checkpointer(path)
    checkpointer.save(1, state_at(1))
    checkpointer.wait()
    if os.fork() == 0:  # As a loader's worker, it outlives the job for a while.
        signal.alarm(5)
    has_saved.send(True)
    signal.pause()


def test_a_second_writer_is_refused_while_the_first_lives(tmp_path):
    ours, theirs = CONTEXT.Pipe()
    first = CONTEXT.Process(target=write_until_killed, args=(tmp_path, theirs))
    first.start()
    try:
        assert ours.recv()
        with pytest.raises(FileExistsError, match="Another job is saving"):
            save_steps(tmp_path, 2)
    finally:
        first.kill()
    while first.exitcode is None:
        first.join(0.05)
    assert save_steps(tmp_path, 2) == [1, 2]


def test_so_is_a_second_in_the_same_process(tmp_path):
    with Checkpointer(tmp_path) as first:
        first.save(1, state_at(1))
        first.wait()
        with pytest.raises(FileExistsError, match="Another job is saving"):
            save_steps(tmp_path, 2)


def test_in_a_bucket_the_job_that_falls_behind_stops(bucket):
    with Checkpointer(bucket.url, keep=1) as first:
        first.save(1, state_at(1))
        first.wait()
        save_steps(bucket.url, 2)
        first.save(3, state_at(3))
        with pytest.raises(PyshardError, match="Another job has saved the steps 2"):
            first.wait()
        assert first.steps == [1, 2]


@pytest.mark.parametrize(
    "moment", [(steps, "present"), (steps, "require_one_run"), (loading, "_open")]
)
def test_a_reader_follows_a_writer_that_removes_its_step(tmp_path, monkeypatch, moment):
    with Checkpointer(tmp_path, keep=1) as writer, Checkpointer(tmp_path) as reader:
        writer.save(1, state_at(1))
        writer.wait()
        save, original = (
            once(lambda: (writer.save(2, state_at(2)), writer.wait())),
            getattr(*moment),
        )
        monkeypatch.setattr(*moment, lambda *args: save() or original(*args))
        assert loaded_step(reader) == 2


def resume_released_steps(path):
    head = pyshard.PartialFC(4, 10, margin=pyshard.AdaFace())
    head.register_class_buffer("seen", torch.zeros(len(head.weight)))
    net, neck, scale = nn.Linear(3, 4), nn.Linear(4, 4), nn.Parameter(torch.zeros(4))
    parameters = [*net.parameters(), *neck.parameters(), scale, head.weight]
    optimizer = pyshard.optim.SGD(parameters, lr=1, momentum=0.9)
    sampler = pyshard.ElasticBatchSampler(40, 4)
    state = {"net": net, "neck": neck, "scale": scale, "head": head, "optimizer": optimizer}
    state["sampler"] = sampler
    with Checkpointer(path, keep=1) as checkpointer:
        assert checkpointer.load(state)["step"] == 2
        expected = torch.load(DATA / "pyshard-v1" / "steps" / "expected.pt")
        rows = head.partition.range(head.rank)
        found = {"weight": head.weight, "seen": head.seen}
        found["momentum"] = optimizer.state[head.weight]["momentum_buffer"]
        for name, tensor in found.items():
            assert torch.equal(tensor, expected[name][rows.start : rows.stop])
        found = {"net": net.weight, "scale": scale, "batch_mean": head.margin.batch_mean}
        assert all(torch.equal(tensor, expected[name]) for name, tensor in found.items())
        assert sampler.state_dict()["offset"] == 8
        checkpointer.save(3, state)
        return checkpointer.steps


def test_steps_that_record_no_run_resume_and_only_the_loaded_one_is_removed(tmp_path):
    shutil.copytree(DATA / "pyshard-v1" / "steps", tmp_path / "run")
    assert run_ranks(3, resume_released_steps, tmp_path / "run") == [[1, 3]] * 3
    # Its recorded backbone is the first module.
    assert pyshard.open_checkpoint(folder(tmp_path / "run", 1)).model_state["weight"].shape == (
        4,
        3,
    )

"""A reader gets one whole save, and a commit loses nothing, whatever else is going on."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pyshard
from benchmarks.runs import write_arcface_torch
from pyshard import PartialFC, PyshardError, load_training_state, save_training_state
from pyshard.checkpoint import consistency, detection
from pyshard.checkpoint.formats import pyshard_format
from tests.checkpoint.cases import flip, tensors
from tests.ranks import CONTEXT, run_ranks


def state_at(step, group=None):
    """Every value in it is `step`."""
    backbone, head = nn.Linear(4, 4), PartialFC(4, 60, group=group)
    for parameter in (*backbone.parameters(), head.weight):
        parameter.data.fill_(step)
    return {"backbone": backbone, "head": head, "step": step}


def steps_in(state, values):
    parameters = *state["backbone"].parameters(), state["head"].weight
    return {values["step"], *torch.cat([each.flatten() for each in parameters]).tolist()}


def once(action):
    pending = [action]

    def call(*_):
        if pending:
            pending.pop()()

    return call


@pytest.fixture(params=["held open", "not held open, as on NFS"])
def expected_step(request, monkeypatch):
    """Of a read of step 1 that a save of step 2 interrupts."""
    if request.param == "held open":
        return 1
    monkeypatch.setattr(consistency, "_MAX_HELD_FILES", 0)
    return 2


def test_a_save_in_the_middle_of_a_load(tmp_path, expected_step):
    save_training_state(tmp_path, state_at(1))
    state = state_at(0)
    interrupt = once(lambda: save_training_state(tmp_path, state_at(2)))
    state["backbone"].register_load_state_dict_post_hook(interrupt)
    assert steps_in(state, load_training_state(tmp_path, state)) == {expected_step}


def test_a_save_in_the_middle_of_a_command(tmp_path, expected_step):
    run = tmp_path / "run"

    def interrupted():
        save_training_state(run, state_at(1))
        return once(lambda: save_training_state(run, state_at(2)))

    assert pyshard.verify(run, progress=interrupted()).ok
    pyshard.convert(run, tmp_path / "copy", world_size=3, progress=interrupted())
    state = state_at(0)
    assert steps_in(state, load_training_state(tmp_path / "copy", state)) == {expected_step}


def test_a_trainer_that_writes_over_its_files_is_read_again(tmp_path):
    run = write_arcface_torch(tmp_path / "run", 40, 4, 2)
    later = write_arcface_torch(tmp_path / "later", 40, 4, 2, seed=1)
    interrupt = once(lambda: shutil.copytree(later, run, dirs_exist_ok=True))
    pyshard.convert(run, tmp_path / "copy", progress=interrupt)
    assert pyshard.verify(tmp_path / "copy", later).ok


def test_an_opened_checkpoint_that_is_replaced_is_not_called_damaged(tmp_path):
    save_training_state(tmp_path, state_at(1))
    checkpoint = pyshard.open_checkpoint(tmp_path)
    save_training_state(tmp_path, state_at(2))
    state = state_at(0)
    for call in (tensors, pyshard.verify, lambda opened: load_training_state(opened, state)):
        with pytest.raises(PyshardError, match=r"saved again.*Open it again\.$"):
            call(checkpoint)
    assert steps_in(state, state) == {0}


def test_damage_is_still_reported_while_a_log_grows(tmp_path):
    state = {"head": PartialFC(4, 60)}
    save_training_state(tmp_path, state)
    flip(next(tmp_path.glob("head0*")), state["head"].weight[7].detach().numpy())
    with pytest.raises(PyshardError, match=r"is corrupt.*loaded in part"):
        load_training_state(tmp_path, state)
    with (tmp_path / "train.log").open("a", buffering=1) as log:
        read = detection.read
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(detection, "read", lambda *args: log.write("step\n") and read(*args))
            assert "is corrupt" in pyshard.verify(tmp_path).problems[0]


def keep_saving(path, has_saved, stop):
    step = 0
    while not stop.is_set():
        save_training_state(path, state_at(step := step + 1))
        has_saved.set()


def keep_loading(path):
    seen = []
    while len(set(seen)) < 10:
        state = state_at(0)
        (step,) = steps_in(state, load_training_state(path, state, missing_ok=True))
        seen.append(step)
    return seen


def test_ranks_load_the_same_whole_saves_beside_a_running_trainer(tmp_path):
    has_saved, stop = CONTEXT.Event(), CONTEXT.Event()
    trainer = CONTEXT.Process(target=keep_saving, args=(tmp_path, has_saved, stop))
    trainer.start()
    try:
        assert has_saved.wait(120)
        first, second = run_ranks(2, keep_loading, tmp_path)
    finally:
        stop.set()
        trainer.join()
    assert first == second
    assert trainer.exitcode == 0


def load_own_folder(folders):
    consistency._PAUSE_SECONDS = 0  # Nothing changes between the attempts.
    head = PartialFC(4, 60)
    before = head.weight.detach().clone()
    try:
        load_training_state(folders[dist.get_rank()], {"head": head})
    except PyshardError as error:
        assert torch.equal(head.weight, before)
        return str(error)
    return "loaded"


@pytest.mark.filterwarnings("ignore::pyshard.errors.PyshardWarning")
@pytest.mark.parametrize("format", ["pyshard", "arcface-torch-2022", "arcface-paddle"])
def test_ranks_may_load_copies_of_one_save_but_not_different_saves(tmp_path, format):
    for step in (1, 2):
        save_training_state(tmp_path / "run", {"head": state_at(step)["head"]})
        pyshard.convert(tmp_path / "run", tmp_path / str(step), format=format, world_size=2)
    shutil.copytree(tmp_path / "1", tmp_path / "copy", copy_function=shutil.copyfile)
    assert run_ranks(2, load_own_folder, [tmp_path / "1", tmp_path / "copy"]) == ["loaded"] * 2
    for message in run_ranks(2, load_own_folder, [tmp_path / "1", tmp_path / "2"]):
        assert message.startswith("Ranks 0 and 1 find different saves.")


def save_with_a_fault(path, fault):
    save_training_state(path, state_at(1))
    listdir, write_files = os.listdir, pyshard_format.write_files

    def harm(files, sink):
        entries = write_files(files, sink)
        (shard,) = path.glob(".pyshard-tmp/new/head0-00001*")
        sink.finish = lambda: shard.unlink() if fault == "lost" else os.truncate(shard, 10)
        return entries

    if fault == "stale listing":
        os.listdir = lambda folder: [name for name in listdir(folder) if "head0-00001" not in name]
    elif dist.get_rank() == 1:
        pyshard_format.write_files = harm
    try:
        save_training_state(path, state_at(2))
    except PyshardError as error:
        return str(error)
    return "saved"


@pytest.mark.parametrize(
    ("fault", "outcome", "step"),
    [("stale listing", "saved", 2), ("lost", "but is not there", 1), ("short", "but has 10", 1)],
)
def test_a_commit_goes_by_the_manifests_names_and_sizes(tmp_path, fault, outcome, step):
    assert all(outcome in message for message in run_ranks(2, save_with_a_fault, tmp_path, fault))
    state = state_at(0)
    assert steps_in(state, load_training_state(tmp_path, state)) == {step}

import os
import shutil
import signal
import threading
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_equal
from torch.testing import assert_close

import pyshard
from pyshard import (
    Checkpointer,
    PartialFC,
    PyshardError,
    load_training_state,
    optim,
    save_training_state,
)
from pyshard.checkpoint.formats import pyshard_format
from pyshard.resume import host_copy, steps
from pyshard.training.resume import pinned_memory
from tests.checkpoint.cases import all_but_the_classes, flip, tensors
from tests.conftest import GPU
from tests.ranks import CONTEXT, run_ranks, warns_once
from tests.resume.test_live_saves import state_at, steps_in
from tests.resume.test_resuming import make_state
from tests.scripts import run_script
from tests.storage.s3 import DENIED, with_environment
from tests.training.reference import batch


def loaded_step(checkpointer, step=None):
    state = state_at(0)
    (found,) = steps_in(state, checkpointer.load(state, step))
    return found


def save_steps(path, *numbers, keep=3):
    with Checkpointer(path, keep=keep) as checkpointer:
        checkpointer.load(state_at(0))
        for step in numbers:
            checkpointer.save(step, state_at(step))
        return checkpointer.steps


@contextmanager
def before_writing(action):
    write_files = pyshard_format.write_files

    def later(*args):
        action()
        return write_files(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyshard_format, "write_files", later)
        yield


def train(path, stop):
    """It saves at every step, so training's collectives run beside the saves'."""
    state, losses = make_state(optim.AdamW), []
    x, labels = batch(90, 6, 101)
    with Checkpointer(path, keep=2) as checkpointer:
        step = (checkpointer.load(state) or {"step": 0})["step"]
        while step < stop:
            for indices in state["sampler"]:
                loss = state["head"](state["backbone"](x.detach()[indices]), labels[indices])
                loss.backward()
                state["opt"].step()
                state["opt"].zero_grad()
                state["schedule"].step()
                losses.append(loss.item())
                step += 1
                checkpointer.save(step, state | {"step": step})
                if checkpointer.should_stop() or step == stop:
                    break
    assert checkpointer.steps == [stop - 1, stop]
    return losses


@pytest.mark.parametrize("is_remote", [False, True])
def test_two_ranks_resume_on_three_as_if_unbroken(tmp_path, bucket, is_remote):
    path = f"{bucket.url}/run" if is_remote else tmp_path / "run"
    job = with_environment, bucket.environment, train, path
    losses = run_ranks(2, *job, 5)[0] + run_ranks(3, *job, 10)[0]
    assert_close(losses, train(tmp_path / "unbroken", 10), rtol=1e-5, atol=0)
    names = bucket.names() if is_remote else [*path.glob("*/*"), *path.glob(".*")]
    assert len(names) == 2 * (3 + 2)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("slab", [200, 1 << 20])
def test_what_is_saved_is_the_state_when_save_was_called(tmp_path, monkeypatch, device, slab):
    monkeypatch.setattr(host_copy, "SLAB_BYTES", slab)
    head = PartialFC(8, 101, margin=pyshard.AdaFace(), dtype=torch.bfloat16, device=device)
    model = torch.nn.Sequential(torch.nn.Linear(80, 8), torch.nn.BatchNorm1d(8)).to(device)
    optimizer = optim.AdamW([*model.parameters(), *head.parameters()])
    odd = [torch.ones(3, 4).t(), torch.ones(0, 2), torch.tensor(True), torch.ones(3).numpy()]
    state = {"head": head, "model": model, "optimizer": optimizer, "odd": odd}

    def step():
        x, labels = torch.randn(4, 80, device=device), torch.arange(4, device=device)
        head(model(x), labels).backward()
        optimizer.step()
        for values in odd[0], odd[3]:
            values += 1

    has_trained_on = threading.Event()
    with Checkpointer(tmp_path / "steps") as checkpointer:
        for number in (1, 2):
            step()
            save_training_state(tmp_path / "expected", state)
            has_trained_on.clear()
            with before_writing(has_trained_on.wait):
                checkpointer.save(number, state)
                step()
                has_trained_on.set()
                checkpointer.wait()
            saved = tmp_path / "steps" / f"step-00000000{number}"
            assert_equal(tensors(saved), tensors(tmp_path / "expected"))
            assert all_but_the_classes(saved) == all_but_the_classes(tmp_path / "expected")


def test_the_snapshots_memory_is_reused(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        places = []
        for step in range(3):
            checkpointer.save(step, {"head": PartialFC(8, 101)})
            places.append([slab.ctypes.data for slab in checkpointer._memory._slabs])
    assert places[0] == places[1] == places[2] != []


@pytest.mark.gpu
@pytest.mark.parametrize("pinnable", [1, 3, 100])
def test_training_waits_for_one_slab_to_be_pinned_and_a_thread_pins_the_rest(
    tmp_path, monkeypatch, pinnable
):
    pinned, pinners = pinned_memory._pinned, []

    def pin(size):
        if len(pinners) == pinnable:
            raise RuntimeError("CUDA error: out of memory")
        pinners.append(threading.current_thread().name)
        return pinned(size)

    monkeypatch.setattr(pinned_memory, "_pinned", pin)
    monkeypatch.setattr(host_copy, "SLAB_BYTES", 1024)
    monkeypatch.setattr(pinned_memory, "_PAUSE_SECONDS", 0)
    with Checkpointer(tmp_path) as checkpointer:
        for step in range(3):
            head, loaded = (PartialFC(8, 150, seed=seed, device="cuda") for seed in (step, 9))
            checkpointer.save(step, {"head": head})
            checkpointer._memory._pinning.join()
            checkpointer.load({"head": loaded})
            assert torch.equal(loaded.weight, head.weight)
    assert pinners == ["MainThread", *["pyshard-pin"] * 5][:pinnable]


def test_kept_steps_are_looked_at_again_only_before_one_is_removed(tmp_path, monkeypatch):
    looked_at, has_manifest = [], steps._has_manifest
    with Checkpointer(tmp_path, keep=4) as checkpointer:
        monkeypatch.setattr(
            steps, "_has_manifest", lambda *at: looked_at.append(at[1]) or has_manifest(*at)
        )
        for step in range(4):
            checkpointer.save(step, state_at(step))
        checkpointer.wait()
        assert looked_at == []
        (tmp_path / "step-000000002" / pyshard_format.MANIFEST).unlink()
        checkpointer.save(4, state_at(4))
        assert checkpointer.steps == [0, 1, 3, 4]


def test_the_last_few_are_kept_and_other_files_stay(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.load(state_at(0)) is None
        assert checkpointer.steps == []
    assert not os.listdir(tmp_path)
    assert save_steps(tmp_path, 0, 9, 10, keep=2) == [9, 10]
    (notes := tmp_path / "step-000000009" / "notes.txt").write_text("precious")
    assert save_steps(tmp_path, 11, 11, 1_000_000_000, keep=2) == [11, 1_000_000_000]
    assert notes.read_text() == "precious"
    with Checkpointer(tmp_path) as checkpointer:
        assert loaded_step(checkpointer) == 1_000_000_000
        assert loaded_step(checkpointer, 11) == 11
        with pytest.raises(FileNotFoundError, match=r"has no step 10. It has: 11"):
            loaded_step(checkpointer, 10)


def test_a_relative_path_stays_where_it_was_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs").mkdir()
    with Checkpointer("run") as checkpointer:
        monkeypatch.chdir("outputs")
        checkpointer.save(1, state_at(1))
    assert os.listdir(tmp_path / "run") == ["step-000000001"]


def test_a_folder_of_either_kind_is_never_taken_for_an_empty_one(tmp_path):
    save_training_state(tmp_path / "one", state_at(7))
    with Checkpointer(tmp_path / "one") as checkpointer:
        assert loaded_step(checkpointer) == 7
        checkpointer.save(8, state_at(8))
        assert loaded_step(checkpointer) == 8
    with pytest.raises(PyshardError, match=r"steps too.*step-000000008.*manifest\.json"):
        load_training_state(tmp_path / "one", state_at(0), missing_ok=True)
    assert load_training_state(tmp_path / "one" / "manifest.json", state_at(0)) == {"step": 7}
    save_steps(tmp_path / "many", 1)
    with pytest.raises(PyshardError, match="holds a Checkpointer's steps"):
        load_training_state(tmp_path / "many", state_at(0), missing_ok=True)


def load_past_damage(path):
    with Checkpointer(path, keep=2) as checkpointer:
        with pytest.raises(PyshardError):
            loaded_step(checkpointer, 3)
        with warns_once("Step 3 is damaged"):
            assert loaded_step(checkpointer) == 2
        checkpointer.save(4, state_at(4))
        assert 2 in checkpointer.steps


DAMAGE = {
    "a flipped bit": lambda step: flip(next(step.glob("head0*")), torch.full([4], 3.0).numpy()),
    "a short shard": lambda step: os.truncate(next(step.glob("head0*")), 100),
    "a lost shard": lambda step: next(step.glob("head0*")).unlink(),
    "a short manifest": lambda step: os.truncate(step / "manifest.json", 100),
    "a lost manifest": lambda step: (step / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_step_is_passed_over_and_does_not_count_as_kept(tmp_path, damage):
    save_steps(tmp_path, 1, 2, 3)
    DAMAGE[damage](tmp_path / "step-000000003")
    run_ranks(2, load_past_damage, tmp_path)


def test_with_no_whole_step_or_the_wrong_model_load_raises(tmp_path):
    save_steps(tmp_path, 2, 3)
    with Checkpointer(tmp_path) as checkpointer:
        with pytest.raises(PyshardError, match=r"step-000000003.*60"):
            checkpointer.load({"head": PartialFC(4, 61)})
        shutil.rmtree(tmp_path / "step-000000002")
        DAMAGE["a flipped bit"](tmp_path / "step-000000003")
        with pytest.raises(PyshardError, match="is corrupt"):
            loaded_step(checkpointer)


def test_a_store_that_denies_the_newest_step_does_not_give_an_older_one(bucket):
    save_steps(bucket.url, 1, 2)
    denied = bucket.failing(lambda request: "02/head0" in request.path and DENIED)
    with Checkpointer(bucket.url) as checkpointer, denied, pytest.raises(OSError, match="02/head0"):
        loaded_step(checkpointer)


def fill_the_disk_on_rank_1():
    if dist.get_rank() == 1:
        raise OSError(28, "No space left on device")


def fail_in_the_background(path):
    def keep_asking():
        while not checkpointer.should_stop():
            pass

    with Checkpointer(path, keep=1) as checkpointer:
        checkpointer.save(1, state_at(1))
        checkpointer.wait()
        for call in (
            checkpointer.wait,
            lambda: checkpointer.save(3, state_at(3)),
            lambda: checkpointer.load(state_at(0)),
            keep_asking,
            checkpointer.__exit__,
        ):
            with before_writing(fill_the_disk_on_rank_1):
                checkpointer.save(2, state_at(2))
                with pytest.raises(PyshardError, match=r"Step 2 was not saved\..*No space left"):
                    call()
            assert checkpointer.steps == [1]


def test_a_background_failure_is_raised_on_every_rank_and_removes_nothing(tmp_path):
    run_ranks(2, fail_in_the_background, tmp_path)
    assert os.listdir(tmp_path) == ["step-000000001"]


def misuse(path):
    with pytest.raises(PyshardError, match="not the folder that rank 0 writes to"):
        Checkpointer(path / str(dist.get_rank()))
    with Checkpointer(path) as checkpointer:
        with pytest.raises(PyshardError, match="All ranks must pass one step"):
            checkpointer.save(dist.get_rank(), state_at(1))
        with pytest.raises(PyshardError, match="step must be"):
            checkpointer.save(1 if dist.get_rank() else -1, state_at(1))
        with pytest.raises(PyshardError, match="save, and others its should_stop"):
            checkpointer.should_stop() if dist.get_rank() else checkpointer.save(1, state_at(1))
        checkpointer.save(1, state_at(1))
    with pytest.raises(PyshardError, match="block has ended"):
        checkpointer.save(2, state_at(2))


def test_misuse_is_the_same_error_on_every_rank(tmp_path):
    run_ranks(2, misuse, tmp_path)


def test_a_place_that_cannot_be_written_is_refused_at_once(tmp_path, bucket):
    (tmp_path / "file").touch()
    read_only = bucket.failing(lambda request: request.is_write and DENIED)
    with read_only:
        for path in (tmp_path / "file", tmp_path / "file" / "in", bucket.url, f"{bucket.url}-typo"):
            with pytest.raises(PyshardError, match=r"^Cannot"):
                Checkpointer(path)
    with pytest.raises(PyshardError, match="keep must be"):
        Checkpointer(tmp_path, keep=0)


def save_in_groups(path):
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    index = dist.get_rank() % 2
    with Checkpointer(path / str(index), group=groups[index]) as checkpointer:
        checkpointer.save(index + 1, state_at(index + 1, groups[index]))
        state = state_at(0, groups[index])
        found = steps_in(state, checkpointer.load(state))
    # Groups that only some ranks have made must not upset the next that all make.
    dist.barrier(dist.new_group())
    return found


def test_each_group_has_a_checkpointer_of_its_own(tmp_path):
    assert run_ranks(3, save_in_groups, tmp_path) == [{1}, {2}, {1}]


def open_many(path):
    counts = []
    for step in range(30):
        save_steps(path, step, keep=1)
        counts.append(len(os.listdir("/proc/self/fd")))
    return counts[-1] - counts[9]


def test_closed_checkpointers_give_up_their_sockets(tmp_path):
    assert max(run_ranks(2, open_many, tmp_path)) <= 0


def die_at(moment, path):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    with Checkpointer(path, keep=1) as checkpointer:
        checkpointer.load(state_at(0))
        moments = {
            "writing": (pyshard_format, "write_manifest"),
            "pruning": (steps.RunWriter, "finish"),
        }
        setattr(*moments[moment], die)
        checkpointer.save(2, state_at(2))


@pytest.mark.parametrize(("moment", "step"), [("writing", 1), ("pruning", 2)])
def test_what_a_killed_job_leaves_is_no_damage_and_goes_later(tmp_path, moment, step):
    save_steps(tmp_path, 1)
    victim = CONTEXT.Process(target=die_at, args=(moment, tmp_path))
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    with Checkpointer(tmp_path, keep=1) as checkpointer:
        assert loaded_step(checkpointer) == step
        checkpointer.save(3, state_at(3))
    assert os.listdir(tmp_path) == ["step-000000003"]


def stop_when_asked(path):
    with Checkpointer(path) as checkpointer:
        for step in range(100):
            if (step, dist.get_rank()) == (7, 1):
                signal.raise_signal(signal.SIGTERM)
            if checkpointer.should_stop():
                checkpointer.save(step, state_at(step))
                break
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return step, checkpointer.steps


def test_sigterm_on_one_rank_stops_all_at_one_step(tmp_path):
    assert run_ranks(3, stop_when_asked, tmp_path) == [(7, [7])] * 3


def test_a_handler_of_the_programs_still_runs(tmp_path):
    heard = []
    previous = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    try:
        with Checkpointer(tmp_path) as checkpointer:
            assert not checkpointer.should_stop()
            signal.raise_signal(signal.SIGTERM)
            assert checkpointer.should_stop()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert heard == [True]


def test_one_that_cannot_hear_the_signal_says_so(tmp_path):
    made = []
    thread = threading.Thread(target=lambda: made.append(Checkpointer(tmp_path)))
    thread.start()
    thread.join()
    with made[0] as checkpointer, pytest.raises(PyshardError, match="main thread"):
        checkpointer.should_stop()


PRELUDE = """
import os, signal, subprocess, torch, pyshard
state = {"head": pyshard.PartialFC(4, 60)}
"""


def script(folder, body):
    return run_script(PRELUDE + body, cwd=folder)


def test_a_signal_to_the_whole_job_spares_the_loaders_workers(tmp_path):
    body = """
with pyshard.Checkpointer('.') as checkpointer:
    for step, _ in enumerate(torch.utils.data.DataLoader(range(1000), num_workers=2)):
        if step == 5:
            subprocess.run(['bash', '-c', f'kill -- -{os.getpid()}'], start_new_session=True)
        if step > 50 and checkpointer.should_stop():
            checkpointer.save(step, state)
            break
"""
    result = script(tmp_path, body)
    assert result.returncode == 0, result.stderr
    assert os.listdir(tmp_path) == ["step-000000051"]


def test_a_program_that_never_asks_is_ended_after_its_save(tmp_path):
    body = """
with pyshard.Checkpointer('.') as checkpointer:
    checkpointer.load(state)
    signal.raise_signal(signal.SIGTERM)
    checkpointer.save(1, state)
"""
    assert script(tmp_path, body).returncode == -signal.SIGTERM
    assert pyshard.verify(tmp_path / "step-000000001").ok
    assert "ZeroDivisionError" in script(tmp_path, body + "    1 / 0").stderr


def test_a_program_that_does_not_wait_still_saves_or_hears_why_not(tmp_path):
    body = """
pyshard.Checkpointer('good').save(1, state)
bad = pyshard.Checkpointer('bad')
os.makedirs('bad', exist_ok=True)
open('bad/step-000000001', 'w').close()
bad.save(1, state)
"""
    assert "Step 1 was not saved." in script(tmp_path, body).stderr
    assert pyshard.verify(tmp_path / "good" / "step-000000001").ok

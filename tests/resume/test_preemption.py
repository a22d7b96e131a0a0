"""SIGTERM to a whole job, with real processes of each start method. This file is also the job."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pytest
from torch.utils.data import DataLoader, _utils

import pyshard
from pyshard.resume import preemption
from pyshard.resume.preemption import HeldSignal

pytestmark = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


def run_job(job, method, folder):
    """Return the exit status, once every process of the job has closed its standard error."""
    from tests.scripts import run_file  # The job itself may not find `tests`.

    result = run_file(__file__, job.__name__, method, cwd=folder)
    assert "Traceback" not in result.stderr, result.stderr
    return result.returncode


def signal_the_job(*_):
    os.killpg(0, signal.SIGTERM)


class Dataset:
    """It calls `action` when its second item is read."""

    def __init__(self, action):
        self.action = action

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 1:
            self.action()
        return index


class SignalWhenUnpickled:
    def __reduce__(self):
        return signal_the_job, ()


def train(loader):
    with pyshard.Checkpointer("steps") as checkpointer:
        assert [int(batch) for batch in loader] == list(range(6))
        assert checkpointer.should_stop()
        checkpointer.save(1, {"head": pyshard.PartialFC(4, 10)})


def signalled_while_loading():
    earlier = multiprocessing.Process(target=int)  # The usual fork server is now running.
    earlier.start()
    earlier.join()
    train(DataLoader(Dataset(signal_the_job), num_workers=1))


def signalled_as_a_worker_starts():
    os.register_at_fork(after_in_child=signal_the_job)
    dataset = Dataset(int)
    dataset.trigger = SignalWhenUnpickled()
    train(DataLoader(dataset, num_workers=1))


def signalled_by_the_users_init_function():
    train(DataLoader(range(6), num_workers=1, worker_init_fn=signal_the_job))


@pytest.mark.parametrize(
    "job",
    [signalled_while_loading, signalled_as_a_worker_starts, signalled_by_the_users_init_function],
)
def test_a_signal_to_the_whole_job_ends_in_a_saved_step(tmp_path, method, job):
    assert run_job(job, method, tmp_path) == 0
    assert pyshard.verify(tmp_path / "steps" / "step-000000001").ok


def hang():
    threading.Event().wait()


def hang_with_the_gil():
    while True:
        ctypes.PyDLL(None).pause()


def start_stuck_worker(action):
    batches = iter(DataLoader(Dataset(action), num_workers=1, prefetch_factor=2))
    if action is hang:  # With the GIL held, the first batch may never be sent.
        next(batches)
    return batches


def stop_stuck_workers():
    HeldSignal()
    _utils.MP_STATUS_CHECK_INTERVAL = 0.1
    batches = start_stuck_worker(hang)
    (worker,) = multiprocessing.active_children()
    del batches
    worker.join()
    assert worker.exitcode == 0
    # This one is stopped when the interpreter exits.
    sys.modules[__name__].batches = start_stuck_worker(hang)


def test_a_loader_stops_its_own_workers(tmp_path, method):
    assert run_job(stop_stuck_workers, method, tmp_path) == 0


def stop_worker_that_holds_the_gil():
    HeldSignal()
    _utils.MP_STATUS_CHECK_INTERVAL = preemption._STOP_SECONDS = 0.1
    batches = start_stuck_worker(hang_with_the_gil)
    (worker,) = multiprocessing.active_children()
    worker.join(1)
    del batches
    worker.join()


def test_a_worker_that_cannot_answer_is_killed(tmp_path, method):
    assert run_job(stop_worker_that_holds_the_gil, method, tmp_path) == 0


def never_ask():
    held = HeldSignal()
    _batches = start_stuck_worker(hang)
    signal_the_job()
    while not held.has_come:
        pass
    held.release()
    hang()


def test_workers_do_not_outlive_a_job_that_the_signal_ends(tmp_path, method):
    assert run_job(never_ask, method, tmp_path) == -signal.SIGTERM


def terminate_a_command():
    with subprocess.Popen(["sleep", "600"]) as command:
        command.terminate()
    assert command.returncode == -signal.SIGTERM


def terminate_other_children():
    held = HeldSignal()
    list(DataLoader(Dataset(terminate_a_command), num_workers=1))
    terminate_a_command()
    for delay in (0, 0.2):
        child = multiprocessing.Process(target=hang_with_the_gil)
        child.start()
        child.join(delay)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    assert not held.has_come


def test_other_children_of_the_job_and_of_its_workers_hear_the_signal(tmp_path, method):
    assert run_job(terminate_other_children, method, tmp_path) == 0


if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[2])
    globals()[sys.argv[1]]()

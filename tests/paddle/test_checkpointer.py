import multiprocessing
import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import paddle
import pytest

from pyshard import PyshardError
from pyshard.paddle import Checkpointer
from pyshard.paddle.resume import background
from pyshard.resume import saving
from tests.paddle import runs
from tests.paddle.ranks import run_ranks
from tests.paddle.support import assert_close


def writing_after(wait):
    """Holds this rank's shards back until `wait` returns."""
    write = saving._write_shards
    return mock.patch.object(saving, "_write_shards", lambda *args: (wait(), write(*args))[1])


def train_during_each_save(folder):
    state, has_trained = runs.whole("AdamW"), threading.Semaphore(0)
    with Checkpointer(folder, keep=2) as checkpointer, writing_after(has_trained.acquire):
        assert checkpointer.load(state) is None
        for step in range(4):
            checkpointer.save(step, state | {"step": step})
            runs.train(state, [step])
            has_trained.release()
        checkpointer.wait()
        return checkpointer.steps


def test_a_run_trains_during_its_saves_keeps_the_last_and_resumes_on_one_rank(tmp_path):
    assert run_ranks(2, train_during_each_save, tmp_path) == [[2, 3]] * 2
    state, unbroken = runs.whole("AdamW", seed=1), runs.whole("AdamW")
    with Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.load(state) == {"step": 3}
        assert_close(runs.train(state, range(3, 5)), runs.train(unbroken, range(5))[3:])
        checkpointer.save(5, state)
        assert checkpointer.steps == [2, 3, 5]


class Numbers(paddle.io.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return np.array([index])


def be_preempted(folder):
    state, stops = runs.head_alone("Momentum"), []
    loader = paddle.io.DataLoader(Numbers(), num_workers=1, use_shared_memory=False)
    with Checkpointer(folder) as checkpointer:
        for step, _ in enumerate(loader):
            if step == 2 and paddle.distributed.get_rank() == 1:
                (worker,) = multiprocessing.active_children()
                os.kill(worker.pid, signal.SIGTERM)
                os.kill(os.getpid(), signal.SIGTERM)
            stops.append(checkpointer.should_stop())
        checkpointer.save(step, state)
        return stops, checkpointer.steps


def test_sigterm_on_one_rank_stops_all_and_spares_the_loaders_workers(tmp_path):
    assert run_ranks(2, be_preempted, tmp_path) == [([False] * 2 + [True] * 18, [19])] * 2


def save_slowly_then_fail_then_fall_silent(folder):
    state, is_odd = runs.head_alone("Momentum"), paddle.distributed.get_rank() == 1
    background._HEARTBEAT_SECONDS, background._SILENCE_SECONDS = 0.05, 2

    def fail():
        if is_odd:
            raise OSError("The disk is full")

    with Checkpointer(folder) as checkpointer:
        with writing_after(lambda: time.sleep(3 * is_odd)):
            checkpointer.save(1, state)
            checkpointer.wait()
        with writing_after(fail):
            checkpointer.save(2, state)
            with pytest.raises(PyshardError, match=r"Step 2 was not saved.*rank 1.*disk is full"):
                checkpointer.wait()
        if is_odd:
            checkpointer._write = lambda *_: None
        checkpointer.save(3, state)
        if not is_odd:
            with pytest.raises(PyshardError, match=r"Step 3 was not saved.*has not answered"):
                checkpointer.wait()
        return checkpointer.steps


def test_a_slow_rank_is_waited_for_and_a_failed_or_silent_one_is_reported(tmp_path):
    assert run_ranks(2, save_slowly_then_fail_then_fall_silent, tmp_path) == [[1]] * 2


def save_twice_at_once(folder):
    state = runs.head_alone("Momentum")
    with Checkpointer(folder / "last") as last, Checkpointer(folder / "best") as best:
        last.save(7, state)
        best.save(5, state)
        return last.steps, best.steps


def test_two_checkpointers_save_at_once(tmp_path):
    assert run_ranks(3, save_twice_at_once, tmp_path) == [([7], [5])] * 3

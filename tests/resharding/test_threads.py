import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import numpy as np
import pytest

from pyshard import _C, reshard

pytestmark = pytest.mark.usefixtures("all_threads")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's affinity mask")


@linux
def test_the_thread_limit_follows_the_affinity_mask_and_omp_num_threads(monkeypatch):
    mask = os.sched_getaffinity(0)
    for setting, expected in [("1", 1), ("1,4", 1), ("9999", len(mask)), ("junk", len(mask))]:
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
        assert _C.thread_limit() == expected
    os.sched_setaffinity(0, [min(mask)])
    try:
        assert _C.thread_limit() == 1
    finally:
        os.sched_setaffinity(0, mask)


def test_a_forked_child_can_use_threads_after_its_parent_has():
    script = """if True:
        import os, numpy as np, pyshard
        x = np.arange(1 << 23)
        pyshard.reshard([x], 3)
        if os.fork() == 0:
            os._exit(0 if np.array_equal(np.concatenate(pyshard.reshard([x], 3)), x) else 1)
        raise SystemExit(os.wait()[1] != 0)
    """
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


POOL = """
import os, pathlib, numpy as np, pyshard, pyshard._C, pyshard.partition
def work():
    x = np.arange(1 << 22)
    assert np.array_equal(np.concatenate(pyshard.reshard([x], 3)), x)
def helpers():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return {int(task.name) for task in tasks if (task / "comm").read_text() == "pyshard\\n"}
def work_until_there_are_helpers():
    while not helpers():
        work()
"""
two_cpus = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs"
)


def run_with_pool(script):
    subprocess.run([sys.executable, "-c", POOL + dedent(script)], timeout=120, check=True)


@two_cpus
def test_threads_are_kept_between_calls_and_a_forked_child_starts_its_own():
    run_with_pool("""
        work_until_there_are_helpers()
        first = helpers()
        for _ in range(5):
            work()
        assert first <= helpers() and len(helpers()) < pyshard._C.thread_limit()
        if os.fork() == 0:
            work_until_there_are_helpers()
            os._exit(bool(helpers() & first))
        assert os.wait()[1] == 0
    """)


@two_cpus
def test_forking_while_other_threads_use_the_pool_is_safe():
    run_with_pool("""
        import threading
        is_done = threading.Event()
        def keep_working():
            while not is_done.is_set():
                work()
        work()
        threading.Thread(target=keep_working).start()
        try:
            for _ in range(20):
                if os.fork() == 0:
                    work()
                    os._exit(0)
                assert os.wait()[1] == 0
        finally:
            is_done.set()
    """)


@two_cpus
def test_kept_threads_follow_their_callers_affinity():
    run_with_pool("""
        cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cpus)])
        x = np.arange(1 << 22)
        views = [[pyshard._C.View.of_numpy(array, 0)] for array in (x, x.copy())]
        runs = [pyshard.partition.Segment(0, 0, len(x), 0, 0)]
        def move():
            pyshard._C.move(*views, runs, pyshard._C.Queue(threads=2))
        while not helpers():
            move()
        (helper,) = helpers()
        assert os.sched_getaffinity(helper) == {min(cpus)}
        os.sched_setaffinity(0, cpus)
        while os.sched_getaffinity(helper) != cpus:
            move()
    """)


def test_python_runs_while_the_engine_copies():
    """Only without the GIL can another thread see the copy begun but not finished."""
    source, out = np.broadcast_to(np.uint8(1), (1 << 28,)), np.zeros(1 << 28, np.uint8)
    worker = threading.Thread(target=reshard, args=([source], 1), kwargs={"out": [out]})
    seen = set()
    worker.start()
    while worker.is_alive():
        seen.add((int(out[0]), int(out[-1])))
    assert (1, 0) in seen


def test_concurrent_calls_do_not_interfere():
    wholes = [np.full((9000, 300), i, np.float32) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: np.hstack(reshard([x], 3, out_class_axis=1)), wholes)
        assert all(np.array_equal(r, x.T) for r, x in zip(results, wholes, strict=True))

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyshard import _C, reshard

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

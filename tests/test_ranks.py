"""The tests' own launcher of ranks."""

import os
import subprocess
import sys
from pathlib import Path

from tests import ranks


def test_a_rank_that_hangs_shows_where_and_fails_its_test():
    script = "import time; from tests.ranks import run_ranks; run_ranks(1, time.sleep, 200)"
    child = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"PYSHARD_RANK_SECONDS": "1"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert "in _main" in child.stderr
    assert "Rank 0: It died." in child.stderr


def test_a_trial_tells_whether_a_forked_rank_would_work():
    assert ranks._works_after_fork(os.getpid)
    assert not ranks._works_after_fork(os.getenv)  # It lacks an argument.

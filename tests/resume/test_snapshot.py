import subprocess
import sys

import numpy as np
from numpy.testing import assert_equal

from pyshard import open_checkpoint

WITHOUT_A_FRAMEWORK = """
import os, sys
import numpy as np
from pyshard import Partition
from pyshard.checkpoint.contents import Contents
from pyshard.resume.snapshot import OwnShard, Snapshot
from pyshard.resume.saving import commit, write
from pyshard.checkpoint.io.arrays import InMemory
from pyshard.storage.paths import locate

class Alone:
    rank, world_size = 0, 1
    def run_on_all_ranks(self, work):
        return [work()]

shard = OwnShard(Partition.balanced(3, 1), {"weight": InMemory(np.eye(3, 2))})
shared = Contents(heads={"head": shard.outline()})
snapshot = Snapshot(shards={"head": shard}, random_streams=None, shared=shared)
with write(snapshot, locate("abandoned", "path"), Alone()):
    pass
assert os.listdir() == []
with write(snapshot, locate("run", "path"), Alone()) as written:
    assert not os.path.exists("run")
    commit(snapshot, written, Alone())
assert not {"torch", "paddle"} & set(sys.modules)
"""


def test_a_snapshot_is_written_and_then_committed_with_no_framework(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_A_FRAMEWORK], cwd=tmp_path, check=True)
    assert_equal(open_checkpoint(tmp_path / "run").read("weight"), np.eye(3, 2))

import subprocess
import sys

import torch
from numpy.testing import assert_array_equal

import pyshard

WRITE_WITHOUT_TORCH = """
import pathlib, sys
sys.modules["torch"] = None
from benchmarks.demo import write_checkpoint
write_checkpoint(pathlib.Path(sys.argv[1]), classes=101, width=8)
"""


def test_the_checkpoint_is_written_without_torch_and_resumes_in_it(tmp_path, pytestconfig):
    command = [sys.executable, "-c", WRITE_WITHOUT_TORCH, tmp_path / "run"]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    checkpoint = pyshard.open_checkpoint(tmp_path / "run")
    assert checkpoint.format == "arcface-torch"
    assert checkpoint.partition == pyshard.Partition.balanced(101, 8)

    for rank in range(8):
        classes = checkpoint.partition.range(rank)
        state = torch.load(tmp_path / "run" / f"checkpoint_gpu_{rank}.pt", weights_only=True)
        backbone = torch.nn.Linear(64, 8)
        head = torch.nn.ParameterDict({"weight": torch.empty(len(classes), 8)})
        groups = [{"params": backbone.parameters()}, {"params": head.parameters()}]
        optimizer = torch.optim.SGD(groups, lr=1)
        backbone.load_state_dict(state["state_dict_backbone"])
        head.load_state_dict(state["state_dict_softmax_fc"])
        optimizer.load_state_dict(state["state_optimizer"])

        momentum = optimizer.state[head.weight]["momentum_buffer"]
        for name, loaded in {"weight": head.weight.detach(), "momentum": momentum}.items():
            assert_array_equal(loaded, checkpoint.read(name, classes.start, classes.stop))

"""`make demo`: reshard an 8-rank checkpoint with momentum to 6, verify it, and time the machine.

It needs no torch, so the checkpoint comes from pyshard's own writer of torch files.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from pyshard import Partition
from pyshard.checkpoint.io.arrays import InMemory
from pyshard.checkpoint.io.containers import torch_file
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.sink import ProgressMeter, Sink
from pyshard.checkpoint.io.tree import StateDict
from pyshard.storage.local.files import LocalDraft
from pyshard.storage.paths import locate

CLASSES, WIDTH = 360_232, 512  # Glint360K.
RANKS = 8
COMMANDS = (
    "reshard run run6 --world-size 6",
    "inspect run6",
    "verify run run6",
    "info",
    "bench --rounds 3",
)
_SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 5e-4, "nesterov": False}
_FEATURES = 64


def write_checkpoint(folder: Path, *, classes: int, width: int) -> None:
    """The files that arcface_torch saves, with random values and one linear layer as backbone."""
    random = np.random.default_rng(0)

    def tensor(*shape: int) -> InMemory:
        return InMemory(random.random(shape, np.float32) - 0.5)

    backbone = StateDict(weight=tensor(width, _FEATURES), bias=tensor(width))
    backbone_momentum = [tensor(*parameter.shape) for parameter in backbone.values()]
    folder.mkdir()
    with Reader() as reader:
        sink = Sink(LocalDraft(folder, locate(folder, "folder")), reader, ProgressMeter())
        for rank, count in enumerate(Partition.balanced(classes, RANKS).sizes):
            head = StateDict(weight=tensor(count, width))
            # What torch records for every module. Without it, the head is of the first generation.
            head.attributes = {"_metadata": StateDict({"": {"version": 1}})}
            state = {
                "epoch": 3,
                "global_step": 12_000,
                "state_dict_backbone": backbone,
                "state_dict_softmax_fc": head,
                "state_optimizer": _optimizer_state(backbone_momentum, tensor(count, width)),
                "state_lr_scheduler": {"last_epoch": 12_000},
            }
            with sink.create(f"checkpoint_gpu_{rank}.pt") as file:
                torch_file.save(state, file)
        with sink.create("model.pt") as file:
            torch_file.save(backbone, file)


def _optimizer_state(backbone_momentum: list[InMemory], head_momentum: InMemory) -> dict[str, Any]:
    """SGD's, with a group for the backbone and then one for the head."""
    buffers = [*backbone_momentum, head_momentum]
    head_index = len(backbone_momentum)
    return {
        "state": {index: {"momentum_buffer": buffer} for index, buffer in enumerate(buffers)},
        "param_groups": [
            _SGD | {"params": list(range(head_index))},
            _SGD | {"params": [head_index]},
        ],
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(f"Writing {CLASSES:,} classes on {RANKS} ranks, as arcface_torch does...", flush=True)
        write_checkpoint(Path(folder, "run"), classes=CLASSES, width=WIDTH)
        for command in COMMANDS:
            print(f"\n$ pyshard {command}", flush=True)
            subprocess.run(
                [sys.executable, "-I", "-m", "pyshard", *command.split()], cwd=folder, check=True
            )


if __name__ == "__main__":
    main()

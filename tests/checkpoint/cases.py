"""The checkpoints that the real frameworks wrote, and helpers for looking at folders."""

import json
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import pyshard
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.tree import Instance
from pyshard.checkpoint.opening import open_reader
from pyshard.checkpoint.optimizer_state import OptimizerState

DATA = Path(__file__).parent.parent / "data"
with tarfile.open(DATA / "checkpoints.tar.xz") as archive:
    NAMES = sorted({name.partition("/")[0] for name in archive.getnames()})
FORMATS = {
    "cvlface": "cvlface",
    "dcp": "dcp",
    "mxnet": "mxnet",
    "paddle": "arcface-paddle",
    "plsc1": "plsc-0.1",
    "plsc23": "plsc-2.3",
    "plsc": "plsc",
    "tface": "tface",
    "torch1_2021": "arcface-torch-2021",
    "torch_2021": "arcface-torch-2021",
    "torch_softmax": "arcface-torch-2022",
    "torch": "arcface-torch",
    "unicom": "unicom",
}


@dataclass
class Case:
    root: Path

    def __post_init__(self):
        self.name, self.path = self.root.name, self.root / "checkpoint"
        self.info = json.loads((self.root / "info.json").read_text())
        self.format = next(v for k, v in FORMATS.items() if self.name.startswith(k))
        self.arrays = dict(np.load(self.root / "expected.npz"))
        self.expected = {
            k: v for k, v in self.arrays.items() if not k.endswith(("_padded", "_extra"))
        }
        self.options = {"head": "faces"} if self.format == "tface" else {}
        if self.format == "mxnet":
            self.options = {"num_classes": self.info["num_classes"]}

    def open(self, path=None):
        return pyshard.open_checkpoint(path or self.path, **self.options)


def tensors(source, **options):
    if not isinstance(source, pyshard.Checkpoint):
        source = pyshard.open_checkpoint(source, **options)
    return {name: source.read(name).astype(np.float32) for name in source.tensors}


def snapshot(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def flip(file, needle):
    """Change one bit of `needle`, an array or bytes, where it stands in the file."""
    data = bytearray(file.read_bytes())
    data[data.index(needle if isinstance(needle, bytes) else needle.tobytes())] ^= 1
    file.write_bytes(data)


def said(record):
    return " ".join(str(warning.message) for warning in record)


def is_named(tensor, record):
    """As a word of its own: "exp_avg" is not named by "exp_avg_sq", nor by "momentum_scale"."""
    return re.search(rf"(?<![\w-]){tensor}(?![\w-])", said(record)) is not None


def comparable(tree, ancestors=()):
    """An inert tree as plain values, with every array read."""
    if id(tree) in ancestors:  # OmegaConf's nodes refer to their parents.
        return f"its ancestor {ancestors.index(id(tree))}"
    ancestors = (*ancestors, id(tree))
    if isinstance(tree, LazyArray):
        return tree.dtype.name, tree.shape, tree.load().tobytes()
    if isinstance(tree, dict):
        return {key: comparable(value, ancestors) for key, value in tree.items()}
    if isinstance(tree, Instance):
        tree = [tree.callable, tree.args, tree.state, tree.appended, tree.assigned]
    if isinstance(tree, list | tuple):
        return [comparable(item, ancestors) for item in tree]
    return tree


def all_but_the_classes(checkpoint):
    """The backbone, its optimizer state, the scheduler, the counters and the heads' settings."""
    contents = open_reader(checkpoint).contents
    state, heads = dict(contents.state), {}
    for name, head in contents.heads.items():
        step = head.step if head.optimizer_state else None
        heads[name] = [step, head.settings, head.buffers, head.parameter, head.convention]
        if "optimizer" in state and not head.optimizer_state:
            optimizer = OptimizerState(state["optimizer"]).without_entries([head.parameter])
            state["optimizer"] = optimizer.tree
    return comparable({"state": state, "heads": heads})

"""Runs with real networks: the trainers' own, from `tests/data/backbones`, and small ones."""

import json
import subprocess
import zlib
from functools import cached_property

import numpy as np
import torch
from torch import nn

from pyshard import Partition
from pyshard.checkpoint.backbones import networks
from pyshard.models.iresnet import IResNet
from pyshard.models.mbf import Mbf
from tests.checkpoint.cases import DATA

FOLDER = DATA / "backbones"
NAMES = sorted(path.name.removesuffix(".tar.xz") for path in FOLDER.iterdir())
CLASSES, WIDTH = 11, 8


class FullRun:
    def __init__(self, name, root):
        self.name, self.root = name, root / name
        self.root.mkdir()
        subprocess.run(["tar", "-xf", FOLDER / f"{name}.tar.xz", "-C", self.root], check=True)
        self.path = self.root / "checkpoint"
        self.info = json.loads((self.root / "info.json").read_text())

    @cached_property
    def expected(self):
        with np.load(self.root / "expected.npz") as arrays:
            return dict(arrays)

    def assert_embeddings(self, model):
        with torch.no_grad():
            embeddings = model.eval()(torch.from_numpy(self.expected["input"][:1]))
        assert relative(embeddings, self.expected["embeddings"][:1]) < 1e-4

    def assert_tensors(self, weights, momentum=None):
        """Both go by arcface_torch's keys. iresnet does not train its last scale."""
        for key, (_, weight_crc, momentum_crc) in self.info["tensors"].items():
            assert crc(weights[key]) == weight_crc, key
            if momentum is not None and momentum_crc is not None and key != "features.weight":
                assert crc(momentum[key]) == momentum_crc, key


def crc(array):
    return zlib.crc32(np.ascontiguousarray(array, np.float32))


def relative(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def small_iresnet(blocks=(2, 1, 1, 1), positions=2):
    """For images of 16 x 32."""
    return IResNet(networks.IResNet(blocks=blocks, embedding_size=WIDTH, positions=positions))


def small_mbf(**sizes):
    return Mbf(networks.Mbf(embedding_size=WIDTH, **sizes))


def randomised(model):
    """So that no two tensors could be swapped unseen."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and name != "features.weight":
            tensor.uniform_(0.5, 1.5)
    return model


def groups_of(model, weight):
    return [{"params": model.parameters()}, {"params": [weight]}]


def sgd(groups):
    return torch.optim.SGD(groups, lr=0.05, momentum=0.8, weight_decay=1e-3)


def adamw(groups):
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.2)


def write_arcface_torch(folder, model, make_optimizer=sgd, ranks=2, groups=groups_of, **changes):
    """After three steps on random gradients, with the stock trainer's keys."""
    folder.mkdir()
    weight = nn.Parameter(torch.randn(CLASSES, WIDTH))
    optimizer = make_optimizer(groups(model, weight))
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=20, power=1.0)
    for _ in range(3):
        for parameter in (*model.parameters(), weight):
            if parameter.requires_grad:
                parameter.grad = torch.randn_like(parameter) / 100
        optimizer.step()
        scheduler.step()
    whole = optimizer.state_dict()
    head = whole["param_groups"][-1]["params"][0]
    for rank in range(ranks):
        rows = list(Partition.balanced(CLASSES, ranks).range(rank))
        own = {k: v[rows] if v.ndim else v for k, v in whole["state"][head].items()}
        state = {
            "epoch": 1,
            "global_step": 3,
            "state_dict_backbone": model.state_dict(),
            "state_dict_softmax_fc": nn.ParameterDict(
                {"weight": weight.detach()[rows]}
            ).state_dict(),
            "state_optimizer": whole | {"state": whole["state"] | {head: own}},
            "state_lr_scheduler": scheduler.state_dict(),
        }
        torch.save(state | changes, folder / f"checkpoint_gpu_{rank}.pt")
    return folder


def momentum_by_name(model, optimizer):
    states = {name: optimizer.state.get(each) for name, each in model.named_parameters()}
    return {name: state["momentum_buffer"] for name, state in states.items() if state}

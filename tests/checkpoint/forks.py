"""Runs in arcface_torch's layout, written by torch and then changed as its forks change them."""

import torch
from torch import nn

from pyshard import Partition

WIDTH = 8
GROUPS = {
    "head last": lambda backbone, head: [backbone, head],
    "head first": lambda backbone, head: [head, backbone],
    "one group": lambda backbone, head: [backbone + head],
    "one group, head first": lambda backbone, head: [head + backbone],
    "decay groups": lambda backbone, head: [backbone[::2] + head, backbone[1::2]],
}


def centres(classes):
    return torch.randn(classes, WIDTH, generator=torch.Generator().manual_seed(1))


def network(hidden=12, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(6, WIDTH), nn.Linear(WIDTH, hidden), nn.BatchNorm1d(hidden)]
    return nn.Sequential(*layers, nn.Linear(hidden, WIDTH))


def stepped(groups, kind=torch.optim.SGD):
    """SGD's momentum is then twice each parameter, and no parameter has moved."""
    settings = {"momentum": 0.9} if kind is torch.optim.SGD else {}
    optimizer = kind([{"params": group} for group in groups], lr=0.0, **settings)
    for group in groups:
        for parameter in group:
            parameter.grad = 2 * parameter.detach()
    optimizer.step()
    return optimizer


def write_fork(
    folder,
    classes=100,
    ranks=4,
    *,
    name="checkpoint_gpu_{}.pt",
    groups="head last",
    hidden=12,
    change=lambda saved, backbone, weight, rows: None,
):
    folder.mkdir(exist_ok=True)
    for rank in range(ranks):
        rows = Partition.balanced(classes, ranks).range(rank)
        backbone = network(hidden)
        head = nn.ParameterDict({"weight": centres(classes)[rows.start : rows.stop].clone()})
        optimizer = stepped(GROUPS[groups](list(backbone.parameters()), [head.weight]))
        saved = {
            "epoch": 1,
            "global_step": 9,
            "state_dict_backbone": backbone.state_dict(),
            "state_dict_softmax_fc": head.state_dict(),
            "state_optimizer": optimizer.state_dict(),
            "state_lr_scheduler": {},
        }
        change(saved, backbone, head.weight, torch.tensor(rows))
        torch.save(saved, folder / name.format(rank))
    return folder


def load_ranks(folder, name="checkpoint_gpu_{}.pt"):
    count = len(list(folder.glob(name.split("{")[0] + "*")))
    return [torch.load(folder / name.format(rank)) for rank in range(count)]

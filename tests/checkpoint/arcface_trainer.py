"""How arcface_torch builds its network and optimizer, and resumes."""

import torch
from torch import nn

from pyshard import Partition


def backbone(width=8):
    """The network that the test checkpoints were trained with."""
    layers = {
        "conv1": nn.Conv2d(3, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(2),
        "prelu": nn.PReLU(2),
    }
    return nn.ModuleDict(layers | {"fc": nn.Linear(8, width), "features": nn.BatchNorm1d(width)})


def optimizer_for(model, weight, is_adam):
    groups = [{"params": model.parameters()}, {"params": [weight]}]
    return torch.optim.AdamW(groups) if is_adam else torch.optim.SGD(groups, lr=1, momentum=0.5)


def resume_and_step(folder, gradient):
    """As train_v2.py resumes, on every rank. Returns the centres after one more step."""
    paths, centres = list(folder.glob("checkpoint_gpu_*.pt")), []
    for rank in range(len(paths)):
        state = torch.load(
            folder / f"checkpoint_gpu_{rank}.pt",
            map_location=None if "new" in folder.name else "cpu",
        )
        rows = Partition.balanced(len(gradient), len(paths)).range(rank)
        model = backbone(gradient.shape[1])
        head = nn.ParameterDict({"weight": torch.empty(len(rows), gradient.shape[1])})
        is_adam = "betas" in state["state_optimizer"]["param_groups"][0]
        optimizer = optimizer_for(model, head.weight, is_adam)
        model.load_state_dict(state["state_dict_backbone"])
        head.load_state_dict(state["state_dict_softmax_fc"])
        optimizer.load_state_dict(state["state_optimizer"])
        head.weight.grad = gradient[rows.start : rows.stop]
        optimizer.step()
        centres.append(head.weight.detach())
    return torch.cat(centres)

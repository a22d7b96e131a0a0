"""A backbone with no training, whose embeddings still tell the synthetic people apart."""

import json

import numpy as np
import torch
from torch import nn

SIZE = 24


def network():
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 32, bias=False))


def save_network(folder, size=SIZE):
    """Write net.pt and net.json."""
    torch.manual_seed(0)
    model = network()
    torch.save(model.state_dict(), folder / "net.pt")
    config = {"backbone": {"name": f"{__name__}.network"}, "input_size": [3, size, size]}
    (folder / "net.json").write_text(json.dumps(config))
    return model


@torch.no_grad()
def embedded(model, pixels):
    images = torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2) / 127.5 - 1
    return (model(images) + model(images.flip(3))).numpy()

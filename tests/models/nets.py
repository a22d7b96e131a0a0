"""The networks in tests/data/nncf. NNCF's names depend on these classes' attributes and calls."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

DATA = Path(__file__).parent.parent / "data" / "nncf"
FLOAT = ["plain_ordereddict", "mmcv_style"]
OTX = ["otx1_nncf27", "otx1_nncf24", "otx1_weights_wrapper"]
QUANTIZED = ["nncf3_qat", *OTX]


class Tiny(nn.Module):
    def __init__(self, size=16):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, 1, 1, bias=False)
        self.bn1, self.act1 = nn.BatchNorm2d(8), nn.PReLU(8)
        self.conv2 = nn.Conv2d(8, 16, 3, 2, 1, bias=False)
        self.bn2, self.act2 = nn.BatchNorm2d(16), nn.PReLU(16)
        self.fc, self.features = nn.Linear(256, size), nn.BatchNorm1d(size)

    def forward(self, x):
        x = self.act1(self.bn1(self.conv1(x)))
        x = self.act2(self.bn2(self.conv2(x)))
        return self.features(self.fc(torch.flatten(x, 1)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(inplace=True))
        self.last = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        y = self.last(self.layers(x))
        y += x
        return y


class Branchy(nn.Module):
    """A ModuleList, three kinds of addition, a module called twice and a concatenation."""

    def __init__(self):
        super().__init__()
        self.stem, self.act = nn.Conv2d(3, 8, 3, 2, 1), nn.PReLU(8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.left, self.right = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.fc = nn.Linear(256, 16)

    def forward(self, image):
        x = self.act(self.stem(image))
        for block in self.blocks:
            x = block(x)
        left, right = self.act(self.left(x)), self.right(x)
        x = torch.cat([torch.add(left, x), right + x], 1)
        return self.fc(x.flatten(1))


def path(name):
    return DATA / name / "checkpoint.pth"


def recorded(name, key="output"):
    return torch.from_numpy(np.load(DATA / name / "expected.npz")[key])


def outputs(model, images=None):
    with torch.no_grad():
        return model.eval()(recorded("nncf3_qat", "input") if images is None else images)


def assert_reproduces(model, name, key="output"):
    found = outputs(model, recorded(name, "input"))
    torch.testing.assert_close(found, recorded(name, key), atol=1e-4, rtol=0)


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)

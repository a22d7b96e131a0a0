"""The improved ResNet of ArcFace (Deng et al., 2019), with arcface_torch's key names."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from pyshard.checkpoint.backbones import networks
from pyshard.errors import ArgumentError, integer, number


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.prelu = nn.PReLU(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(width)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1:
            shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        result: Tensor = self.bn3(self.conv2(y)) + self.downsample(x)
        return result


def _stage(inputs: int, width: int, count: int) -> nn.Sequential:
    others = (_Block(width, width, stride=1) for _ in range(count - 1))
    return nn.Sequential(_Block(inputs, width, stride=2), *others)


class IResNet(nn.Module):
    def __init__(self, network: networks.IResNet, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding_size = network.embedding_size
        first, second, third, last = networks.IRESNET_WIDTHS
        self.conv1 = nn.Conv2d(network.channels, first, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(first)
        self.prelu = nn.PReLU(first)
        self.layer1 = _stage(first, first, network.blocks[0])
        self.layer2 = _stage(first, second, network.blocks[1])
        self.layer3 = _stage(second, third, network.blocks[2])
        self.layer4 = _stage(third, last, network.blocks[3])
        self.bn2 = nn.BatchNorm2d(last)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(last * network.positions, network.embedding_size)
        self.features = nn.BatchNorm1d(network.embedding_size)
        # The head ignores an embedding's length, so only weight decay would move its scale.
        self.features.weight.requires_grad_(False)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.prelu(self.bn1(self.conv1(x)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        x = self.dropout(self.bn2(x).flatten(1))
        embeddings: Tensor = self.features(self.fc(x))
        return embeddings


def _factory(name: str) -> Callable[..., IResNet]:
    def build(
        embedding_size: int = 512, dropout: float = 0.0, input_size: Sequence[int] = (3, 112, 112)
    ) -> IResNet:
        if not isinstance(input_size, Sequence) or len(input_size) not in (2, 3):
            raise ArgumentError(f"input_size must be like [3, 112, 112], got {input_size!r}.")
        *channels, height, width = (integer(n, "input_size", 1) for n in input_size)
        network = networks.IResNet(
            blocks=networks.IRESNET_BLOCKS[name],
            embedding_size=integer(embedding_size, "embedding_size", 1),
            channels=channels[0] if channels else 3,
            positions=math.ceil(height / networks.STRIDE) * math.ceil(width / networks.STRIDE),
        )
        return IResNet(network, number(dropout, "dropout", 0, 1))

    return build


FACTORIES = {name: _factory(name) for name in networks.IRESNET_BLOCKS}

"""arcface_torch's variant of MobileFaceNet, with its key names. It takes 112 x 112 images."""

from torch import Tensor, nn

from pyshard.checkpoint.backbones import networks
from pyshard.errors import integer


class _Chain(nn.Module):
    """A sequence of layers, under the name `layers` that arcface_torch's keys have."""

    def __init__(self, *layers: nn.Module, is_residual: bool = False) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.is_residual = is_residual

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if self.is_residual else y


def _unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> _Chain:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return _Chain(convolution, nn.BatchNorm2d(outputs), nn.PReLU(outputs))


def _linear_unit(inputs: int, outputs: int, kernel: int = 1, groups: int = 1) -> _Chain:
    convolution = nn.Conv2d(inputs, outputs, kernel, groups=groups, bias=False)
    return _Chain(convolution, nn.BatchNorm2d(outputs))


def _bottleneck(inputs: int, hidden: int, outputs: int, stride: int) -> _Chain:
    return _Chain(
        _unit(inputs, hidden),
        _unit(hidden, hidden, 3, stride, groups=hidden),
        _linear_unit(hidden, outputs),
        is_residual=stride == 1,
    )


def _stage(width: int, hidden: int, count: int) -> _Chain:
    return _Chain(*(_bottleneck(width, hidden, width, stride=1) for _ in range(count)))


class Mbf(nn.Module):
    def __init__(self, network: networks.Mbf) -> None:
        super().__init__()
        self.embedding_size = network.embedding_size
        narrow, wide, last = 64 * network.scale, 128 * network.scale, networks.LAST_WIDTH
        first, second, third, fourth = network.blocks
        self.layers = nn.Sequential(
            _unit(network.channels, narrow, 3, stride=2),
            _unit(narrow, narrow, 3, groups=64) if first == 1 else _stage(narrow, 128, first),
            _bottleneck(narrow, 128, narrow, stride=2),
            _stage(narrow, 128, second),
            _bottleneck(narrow, 256, wide, stride=2),
            _stage(wide, 256, third),
            _bottleneck(wide, 512, wide, stride=2),
            _stage(wide, 256, fourth),
        )
        self.conv_sep = _unit(wide, last)
        self.features = _Chain(
            _linear_unit(last, last, 7, groups=last),
            nn.Flatten(),
            nn.Linear(last, network.embedding_size, bias=False),
            nn.BatchNorm1d(network.embedding_size),
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        embeddings: Tensor = self.features(self.conv_sep(self.layers(x)))
        return embeddings


def mbf(embedding_size: int = 512, scale: int = 2) -> Mbf:
    """Build the network. `scale` multiplies the widths, and 1 gives Paddle's MobileFaceNet_128."""
    size, scale = integer(embedding_size, "embedding_size", 1), integer(scale, "scale", 1)
    return Mbf(networks.Mbf(embedding_size=size, scale=scale))


def mbf_large(embedding_size: int = 512) -> Mbf:
    size = integer(embedding_size, "embedding_size", 1)
    return Mbf(networks.Mbf(embedding_size=size, scale=4, blocks=networks.MBF_LARGE_BLOCKS))


FACTORIES = {"mbf": mbf, "mbf_large": mbf_large}

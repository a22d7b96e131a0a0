"""MobileFaceNet (Chen et al., 2018), for any image size."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from pyshard.errors import ArgumentError, integer

# Expansion, channels, blocks, and the first block's stride.
_STAGES = ((2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1))
_STRIDE = 16


def _convolution(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        nn.PReLU(outputs),
    ]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.layers = nn.Sequential(
            *_convolution(inputs, hidden),
            *_convolution(hidden, hidden, 3, stride, groups=hidden),
            *_convolution(hidden, outputs)[:-1],
        )
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if self.is_residual else y


class MobileFaceNet(nn.Module):
    """MobileFaceNet, which has about a million parameters with the default arguments.

    Args:
        width: Multiplies the channel counts.
        depth: Multiplies the block counts. Each stage keeps at least one.
        input_size: The images' height and width, after their channels if those are not 3. The last
            convolution then weighs each position, as in the paper. With None the positions are
            averaged instead, and images of any size will do.
    """

    def __init__(
        self,
        embedding_size: int = 128,
        width: float = 1.0,
        depth: float = 1.0,
        input_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.embedding_size = integer(embedding_size, "embedding_size", 1)
        for name, factor in (("width", width), ("depth", depth)):
            if not isinstance(factor, int | float) or not 0 < factor < math.inf:
                raise ArgumentError(f"{name} must be a positive number, got {factor!r}.")
        size = [] if input_size is None else input_size
        if not isinstance(size, Sequence) or len(size) not in (0, 2, 3):
            raise ArgumentError(f"input_size must be like [3, 112, 112], got {input_size!r}.")
        size = [integer(n, "input_size", 1) for n in size]

        def scaled(channels: int) -> int:
            return max(8, round(channels * width / 8) * 8)

        channels, last = scaled(64), scaled(512)
        self.stem = nn.Sequential(
            *_convolution(size[0] if len(size) == 3 else 3, channels, 3, 2),
            *_convolution(channels, channels, 3, groups=channels),
        )
        self.blocks = nn.Sequential()
        for expansion, outputs, count, stride in _STAGES:
            for index in range(max(1, round(count * depth))):
                block = _Bottleneck(channels, scaled(outputs), expansion, 1 if index else stride)
                self.blocks.append(block)
                channels = scaled(outputs)
        self.expand = nn.Sequential(*_convolution(channels, last))
        self.pool: nn.Module = nn.AdaptiveAvgPool2d(1)
        if size:
            kernel = math.ceil(size[-2] / _STRIDE), math.ceil(size[-1] / _STRIDE)
            self.pool = nn.Conv2d(last, last, kernel, groups=last, bias=False)
        self.pool_norm = nn.BatchNorm2d(last)
        self.linear = nn.Linear(last, embedding_size, bias=False)
        self.features = nn.BatchNorm1d(embedding_size)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool_norm(self.pool(self.expand(self.blocks(self.stem(x)))))
        embeddings: Tensor = self.features(self.linear(x.flatten(1)))
        return embeddings

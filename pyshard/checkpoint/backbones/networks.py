"""The networks that we recognise, as lists of layers, with arcface_torch's names and shapes."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from typing_extensions import Self

Shape = tuple[int, ...]
Blocks = tuple[int, ...]
Kind = Literal["conv", "norm", "slope", "linear", "layer_norm", "parameter"]

STATISTICS = ("running_mean", "running_var")
IRESNET_BLOCKS: dict[str, Blocks] = {
    "iresnet18": (2, 2, 2, 2),
    "iresnet34": (3, 4, 6, 3),
    "iresnet50": (3, 4, 14, 3),
    "iresnet100": (3, 13, 30, 3),
    "iresnet200": (6, 26, 60, 6),
}
IRESNET_WIDTHS = (64, 128, 256, 512)
MBF_BLOCKS: Blocks = (1, 4, 6, 2)
MBF_LARGE_BLOCKS: Blocks = (2, 8, 12, 4)
# The width and the depth.
VIT_SIZES = {
    "vit_t": (256, 12),
    "vit_s": (512, 12),
    "vit_b": (512, 24),
    "vit_l": (768, 24),
    "vit_h": (1024, 48),
}
VIT_PATCH, VIT_TOKENS, VIT_EXPANSION = 9, 144, 4
# Both convolutional networks shrink an image by this much, to this many channels.
STRIDE = 16
LAST_WIDTH = 512
# The scale of iresnet's last BatchNorm, which most trainers keep at 1.
LAST_SCALE = "features.weight"


class Layer(NamedTuple):
    name: str
    kind: Kind
    # Of its weight.
    shape: Shape
    # What it does, where a family's names depend on that. Those in a block begin with "block.".
    role: str = ""
    # The stage from 1, and the block from 0: in its stage, and over all stages.
    stage: int = 0
    in_stage: int = 0
    block: int = 0
    has_bias: bool = False

    @property
    def leaves(self) -> tuple[str, ...]:
        if self.kind == "norm":
            return "weight", "bias", *STATISTICS
        if self.kind == "parameter":  # It is a tensor itself, and no module.
            return ("",)
        return ("weight", "bias") if self.has_bias else ("weight",)


class TensorSpec(NamedTuple):
    layer: Layer
    leaf: str

    @property
    def key(self) -> str:
        return f"{self.layer.name}.{self.leaf}".removesuffix(".")

    @property
    def shape(self) -> Shape:
        return self.layer.shape if self.leaf in ("weight", "") else self.layer.shape[:1]

    @property
    def is_parameter(self) -> bool:
        return self.leaf not in STATISTICS


@dataclass(frozen=True, kw_only=True)
class Network(ABC):
    embedding_size: int = 512
    channels: int = 3

    @classmethod
    @abstractmethod
    def guess(cls, stem: Shape, shapes: Mapping[str, Shape]) -> Self:
        """Return the only network that these tensors can be, apart from its linear layer."""

    @abstractmethod
    def with_linear(self, outputs: int, inputs: int) -> Self: ...

    @property
    @abstractmethod
    def name(self) -> str:
        """The registered name, or else a description."""

    @property
    @abstractmethod
    def input_size(self) -> Shape | None:
        """The shape of an input image, or None if the weights do not show it."""

    @abstractmethod
    def layers(self) -> Iterator[Layer]:
        """Yield the layers in the order of the state dict."""

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        return [TensorSpec(layer, leaf) for layer in self.layers() for leaf in layer.leaves]


def _spaced(blocks: Blocks) -> str:
    return " ".join(map(str, blocks))


@dataclass(frozen=True, kw_only=True)
class IResNet(Network):
    blocks: Blocks = IRESNET_BLOCKS["iresnet18"]
    # Of the last feature map.
    positions: int = 49

    @classmethod
    def guess(cls, stem: Shape, shapes: Mapping[str, Shape]) -> Self:
        # A block has two square convolutions, or one if it widens its input.
        counts = Counter(shapes.values())
        blocks = tuple(max(1, (counts[w, w, 3, 3] + 1) // 2) for w in IRESNET_WIDTHS)
        return cls(blocks=blocks, channels=stem[1])

    def with_linear(self, outputs: int, inputs: int) -> Self:
        positions = max(1, inputs // LAST_WIDTH)
        return type(self)(
            blocks=self.blocks, channels=self.channels, embedding_size=outputs, positions=positions
        )

    @property
    def name(self) -> str:
        names = {blocks: name for name, blocks in IRESNET_BLOCKS.items()}
        return names.get(self.blocks, f"iresnet with blocks {_spaced(self.blocks)}")

    @property
    def input_size(self) -> Shape | None:
        side = math.isqrt(self.positions)
        return (self.channels, STRIDE * side, STRIDE * side) if side**2 == self.positions else None

    def layers(self) -> Iterator[Layer]:
        inputs = IRESNET_WIDTHS[0]
        yield Layer("conv1", "conv", (inputs, self.channels, 3, 3), "conv1")
        yield Layer("bn1", "norm", (inputs,), "bn1")
        yield Layer("prelu", "slope", (inputs,), "prelu")
        block = 0
        for stage, (width, count) in enumerate(zip(IRESNET_WIDTHS, self.blocks, strict=True), 1):
            for index in range(count):
                for part, kind, shape in _residual_block(inputs, width, has_shortcut=index == 0):
                    name = f"layer{stage}.{index}.{part}"
                    yield Layer(name, kind, shape, f"block.{part}", stage, index, block)
                inputs = width
                block += 1
        size = self.embedding_size
        yield Layer("bn2", "norm", (inputs,), "bn2")
        yield Layer("fc", "linear", (size, inputs * self.positions), "fc", has_bias=True)
        yield Layer("features", "norm", (size,), "features")


def _residual_block(
    inputs: int, width: int, has_shortcut: bool
) -> Iterator[tuple[str, Kind, Shape]]:
    yield "bn1", "norm", (inputs,)
    yield "conv1", "conv", (width, inputs, 3, 3)
    yield "bn2", "norm", (width,)
    yield "prelu", "slope", (width,)
    yield "conv2", "conv", (width, width, 3, 3)
    yield "bn3", "norm", (width,)
    if has_shortcut:
        yield "downsample.0", "conv", (width, inputs, 1, 1)
        yield "downsample.1", "norm", (width,)


@dataclass(frozen=True, kw_only=True)
class Mbf(Network):
    """arcface_torch's MobileFaceNet."""

    blocks: Blocks = MBF_BLOCKS
    scale: int = 2

    @classmethod
    def guess(cls, stem: Shape, shapes: Mapping[str, Shape]) -> Self:
        # Names that only count the layers do not show the blocks, and their class has the usual.
        first_weight = re.compile(r"layers\.([1357])\.layers\.\d+\.layers\.0\.layers\.0\.weight")
        counts = Counter(match[1] for name in shapes if (match := first_weight.fullmatch(name)))
        blocks = tuple(counts[stage] or n for stage, n in zip("1357", MBF_BLOCKS, strict=True))
        return cls(blocks=blocks, scale=max(1, stem[0] // 64), channels=stem[1])

    def with_linear(self, outputs: int, inputs: int) -> Self:
        return type(self)(
            blocks=self.blocks, scale=self.scale, channels=self.channels, embedding_size=outputs
        )

    @property
    def name(self) -> str:
        if (self.blocks, self.scale) == (MBF_LARGE_BLOCKS, 4):
            return "mbf_large"
        if self.blocks != MBF_BLOCKS:
            return f"mbf with scale {self.scale} and blocks {_spaced(self.blocks)}"
        return "mbf" if self.scale == 2 else f"mbf with scale {self.scale}"

    @property
    def input_size(self) -> Shape:
        return self.channels, 112, 112

    def layers(self) -> Iterator[Layer]:
        narrow, wide = 64 * self.scale, 128 * self.scale
        yield from _unit("layers.0", (narrow, self.channels, 3, 3))
        if self.blocks[0] == 1:
            yield from _unit("layers.1", (narrow, self.scale, 3, 3))
        else:
            yield from _stage("layers.1", narrow, 128, self.blocks[0])
        yield from _bottleneck("layers.2", narrow, 128, narrow)
        yield from _stage("layers.3", narrow, 128, self.blocks[1])
        yield from _bottleneck("layers.4", narrow, 256, wide)
        yield from _stage("layers.5", wide, 256, self.blocks[2])
        yield from _bottleneck("layers.6", wide, 512, wide)
        yield from _stage("layers.7", wide, 256, self.blocks[3])
        yield from _unit("conv_sep", (LAST_WIDTH, wide, 1, 1))
        yield from _unit("features.layers.0", (LAST_WIDTH, 1, 7, 7), is_linear=True)
        yield Layer("features.layers.2", "linear", (self.embedding_size, LAST_WIDTH), "fc")
        yield Layer("features.layers.3", "norm", (self.embedding_size,), "features")


def _unit(name: str, shape: Shape, is_linear: bool = False) -> Iterator[Layer]:
    yield Layer(f"{name}.layers.0", "conv", shape)
    yield Layer(f"{name}.layers.1", "norm", shape[:1])
    if not is_linear:
        yield Layer(f"{name}.layers.2", "slope", shape[:1])


def _bottleneck(name: str, inputs: int, hidden: int, outputs: int) -> Iterator[Layer]:
    yield from _unit(f"{name}.layers.0", (hidden, inputs, 1, 1))
    yield from _unit(f"{name}.layers.1", (hidden, 1, 3, 3))
    yield from _unit(f"{name}.layers.2", (outputs, hidden, 1, 1), is_linear=True)


def _stage(name: str, width: int, hidden: int, count: int) -> Iterator[Layer]:
    for index in range(count):
        yield from _bottleneck(f"{name}.layers.{index}", width, hidden, width)


@dataclass(frozen=True, kw_only=True)
class Vit(Network):
    """One of arcface_torch's five ViTs. Weights do not show the heads, so no other size counts."""

    width: int = 256
    depth: int = 12

    @classmethod
    def guess(cls, stem: Shape, shapes: Mapping[str, Shape]) -> Self:
        size = stem[0], sum(name.endswith(".attn.qkv.weight") for name in shapes)
        width, depth = size if size in VIT_SIZES.values() else VIT_SIZES["vit_t"]
        outputs = (shapes.get("feature.2.weight") or (1,))[0]
        return cls(width=width, depth=depth, channels=stem[1], embedding_size=max(1, outputs))

    def with_linear(self, outputs: int, inputs: int) -> Self:
        return self

    @property
    def name(self) -> str:
        return next(name for name, size in VIT_SIZES.items() if size == (self.width, self.depth))

    @property
    def input_size(self) -> Shape:
        return self.channels, 112, 112

    def layers(self) -> Iterator[Layer]:
        width, hidden = self.width, VIT_EXPANSION * self.width
        yield Layer("pos_embed", "parameter", (1, VIT_TOKENS, width))
        yield Layer("mask_token", "parameter", (1, 1, width))
        patches = width, self.channels, VIT_PATCH, VIT_PATCH
        yield Layer("patch_embed.proj", "conv", patches, has_bias=True)
        for block in (f"blocks.{number}" for number in range(self.depth)):
            yield Layer(f"{block}.norm1", "layer_norm", (width,), has_bias=True)
            yield Layer(f"{block}.norm2", "layer_norm", (width,), has_bias=True)
            yield Layer(f"{block}.attn.qkv", "linear", (3 * width, width))
            yield Layer(f"{block}.attn.proj", "linear", (width, width), has_bias=True)
            yield Layer(f"{block}.mlp.fc1", "linear", (hidden, width), has_bias=True)
            yield Layer(f"{block}.mlp.fc2", "linear", (width, hidden), has_bias=True)
        yield Layer("norm", "layer_norm", (width,), has_bias=True)
        yield Layer("feature.0", "linear", (width, VIT_TOKENS * width))
        yield Layer("feature.1", "norm", (width,))
        yield Layer("feature.2", "linear", (self.embedding_size, width))
        yield Layer("feature.3", "norm", (self.embedding_size,))

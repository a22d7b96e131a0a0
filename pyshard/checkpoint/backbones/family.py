"""How a trainer's class names and lays out a network's tensors. `families` declares them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pyshard.checkpoint.backbones.networks import Layer, Network, Shape, Tensor


@dataclass(frozen=True, kw_only=True)
class NameMap:
    """Templates for `str.format`. What has none keeps arcface_torch's name.

    Their fields:
        stage, next_stage: The layer's stage, counted from 1 and from 2.
        ordinal, letter: Its block in the stage, counted from 1 and from "a".
        block: Its block over all stages, from 0.
        count: How many layers of its kind come before it.
        parameter: How many parameters come before the tensor, slopes apart.
        layer: In `leaves`, the layer's name.
    """

    # A layer's name by its role, or else by its kind.
    layers: Mapping[str, str] = field(default_factory=dict)
    # A tensor's name by "kind.leaf".
    leaves: Mapping[str, str] = field(default_factory=dict)
    # Whether a block's shortcut is counted before the block's other layers.
    shortcut_first: bool = False

    def of(self, network: Network) -> dict[str, str]:
        """By arcface_torch's key, in its order."""
        names = {}
        counts: Counter[str] = Counter()
        parameters = 0
        for layer in self._as_counted(list(network.layers())):
            template = self.layers.get(layer.role) or self.layers.get(layer.kind, layer.name)
            name = template.format(
                stage=layer.stage,
                next_stage=layer.stage + 1,
                ordinal=layer.in_stage + 1,
                letter=chr(ord("a") + layer.in_stage),
                block=layer.block,
                count=counts[layer.kind],
            )
            counts[layer.kind] += 1
            for leaf in layer.leaves:
                tensor = Tensor(layer, leaf)
                template = self.leaves.get(f"{layer.kind}.{leaf}", "{layer}." + leaf)
                names[tensor.key] = template.format(layer=name, parameter=parameters)
                parameters += tensor.is_parameter and layer.kind != "slope"
        return {tensor.key: names[tensor.key] for tensor in network.tensors}

    def _as_counted(self, layers: list[Layer]) -> list[Layer]:
        if not self.shortcut_first:
            return layers
        ordered: list[Layer] = []
        start = 0
        for layer in layers:
            if layer.role == "block.bn1":
                start = len(ordered)
            if layer.role.startswith("block.downsample"):
                ordered.insert(start, layer)
                start += 1
            else:
                ordered.append(layer)
        return ordered


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    # The class and its trainer, as their users know them.
    title: str
    network: type[Network]
    names: NameMap = field(default_factory=NameMap)
    # The linear layer's weight is [out, in], [in, out], or a 1 x 1 convolution's.
    linear: Literal["rows", "columns", "convolution"] = "rows"
    # PReLU's slopes are [C], [1], [1, C, 1, 1] or [1, 1, 1, C].
    slopes: Literal["channels", "shared", "nchw", "nhwc"] = "channels"
    # Groups of arcface_torch's keys, by how they begin. The class may lack each group as a whole.
    optional: tuple[tuple[str, ...], ...] = ()
    # The names of the networks that the trainer can build. Empty if it can build any.
    builds: tuple[str, ...] = ()
    # A second name for each tensor in a block, and a pattern that only those names begin with.
    copies: tuple[NameMap, str] | None = None
    # Paddle's own names for the tensors, where the files go by others.
    variables: NameMap | None = None
    # Whether the trainer keeps the scale of iresnet's last norm at 1.
    resets_last_scale: bool = False

    def is_copy(self, name: str) -> bool:
        return self.copies is not None and re.match(self.copies[1], name) is not None

    def shape(self, tensor: Tensor) -> Shape:
        """As it is stored."""
        shape, kind = tensor.shape, tensor.layer.kind
        if kind == "linear" and tensor.leaf == "weight":
            return {"rows": shape, "columns": shape[::-1], "convolution": (*shape, 1, 1)}[
                self.linear
            ]
        if kind == "slope":
            (width,) = shape
            shapes = {"shared": (1,), "nchw": (1, width, 1, 1), "nhwc": (1, 1, 1, width)}
            return shapes.get(self.slopes, shape)
        return shape

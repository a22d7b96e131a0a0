"""Each trainer's class for a known network, as a map from arcface_torch's names and layouts."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from pyshard.checkpoint.backbones.networks import (
    IResNet,
    Layer,
    Mbf,
    Network,
    Shape,
    TensorSpec,
    Vit,
)


@dataclass(frozen=True, kw_only=True)
class NameMap:
    """Templates for a class's tensor names. A tensor with none keeps arcface_torch's name.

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
        """Return each tensor's name by its key in arcface_torch, in arcface_torch's order."""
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
                tensor = TensorSpec(layer, leaf)
                template = self.leaves.get(
                    f"{layer.kind}.{leaf}", f"{{layer}}.{leaf}".removesuffix(".")
                )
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
    """One trainer's class for a network: how it names and lays out the tensors."""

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

    def shape(self, tensor: TensorSpec) -> Shape:
        """Return the shape in which this class stores the tensor."""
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


TORCH_IRESNET = Family(title="arcface_torch's iresnet", network=IResNet)
TORCH_MBF = Family(title="arcface_torch's MobileFaceNet", network=Mbf)
TORCH_VIT = Family(title="arcface_torch's ViT", network=Vit)

IR = Family(
    title="the IR net of TFace, AdaFace and CVLface",
    network=IResNet,
    names=NameMap(
        layers={
            "conv1": "input_layer.0",
            "bn1": "input_layer.1",
            "prelu": "input_layer.2",
            "block.bn1": "body.{block}.res_layer.0",
            "block.conv1": "body.{block}.res_layer.1",
            "block.bn2": "body.{block}.res_layer.2",
            "block.prelu": "body.{block}.res_layer.3",
            "block.conv2": "body.{block}.res_layer.4",
            "block.bn3": "body.{block}.res_layer.5",
            "block.downsample.0": "body.{block}.shortcut_layer.0",
            "block.downsample.1": "body.{block}.shortcut_layer.1",
            "bn2": "output_layer.0",
            "fc": "output_layer.3",
            "features": "output_layer.4",
        }
    ),
    # Its first shortcut only subsamples, and its last norm has no scale or bias.
    optional=(("layer1.0.downsample.",), ("features.weight", "features.bias")),
)

# What Paddle calls a layer's tensors in a state dict, and its variables if they get no name.
_KEYS = {
    "norm.running_mean": "{layer}._mean",
    "norm.running_var": "{layer}._variance",
    "slope.weight": "{layer}._weight",
}
_VARIABLES = {
    "conv.weight": "{layer}.w_0",
    "norm.weight": "{layer}.w_0",
    "norm.bias": "{layer}.b_0",
    "norm.running_mean": "{layer}.w_1",
    "norm.running_var": "{layer}.w_2",
    "slope.weight": "{layer}.w_0",
    "linear.weight": "{layer}.w_0",
    "linear.bias": "{layer}.b_0",
}

PLSC_IRESNET = Family(
    title="PLSC's IResNet",
    network=IResNet,
    names=NameMap(leaves=_KEYS),
    linear="columns",
    variables=NameMap(
        layers={
            "conv": "conv2d_{count}",
            "norm": "batch_norm2d_{count}",
            "slope": "p_re_lu_{count}",
            "fc": "linear_0",
            "features": "batch_norm1d_0",
        },
        leaves=_VARIABLES,
        shortcut_first=True,
    ),
    resets_last_scale=True,
)


PLSC_MBF = replace(
    PLSC_IRESNET,
    title="PLSC's MobileFaceNet_base",
    network=Mbf,
    builds=("mbf",),  # Its MobileFaceNet_large fails when it is built.
    resets_last_scale=False,
)


def _fres_names(unit: str) -> NameMap:
    return NameMap(
        layers={
            "conv1": "conv1",
            "bn1": "bn_conv1",
            "slope": "p_re_lu_{count}",
            "block.bn1": f"bn_{unit}_before",
            "block.conv1": f"res{unit}_branch2a",
            "block.bn2": f"bn{unit}_branch2a",
            "block.conv2": f"res{unit}_branch2b",
            "block.bn3": f"bn{unit}_branch2b",
            "block.downsample.0": f"res{unit}_branch1",
            "block.downsample.1": f"bn{unit}_branch1",
            "bn2": "bn_fc_1",
            "features": "bn_fc_2",
        },
        leaves={
            **_VARIABLES,
            "conv.weight": "{layer}_weights",
            "norm.weight": "{layer}_scale",
            "norm.bias": "{layer}_offset",
            "norm.running_mean": "{layer}_mean",
            "norm.running_var": "{layer}_variance",
        },
    )


def _plsc_23_names(block: str) -> NameMap:
    return NameMap(
        layers={
            "conv1": "conv._conv",
            "bn1": "conv._batch_norm",
            "block.bn1": f"{block}._batch_norm",
            "block.conv1": f"{block}.conv0._conv",
            "block.bn2": f"{block}.conv0._batch_norm",
            "block.prelu": f"{block}.prelu",
            "block.conv2": f"{block}.conv1._conv",
            "block.bn3": f"{block}.conv1._batch_norm",
            "block.downsample.0": f"{block}.short._conv",
            "block.downsample.1": f"{block}.short._batch_norm",
            "bn2": "fc._batch_norm_1",
            "fc": "fc.fc",
            "features": "fc._batch_norm_2",
        },
        leaves=_KEYS,
    )


PLSC_23 = Family(
    title="PLSC 2.3's IResNet",
    network=IResNet,
    names=_plsc_23_names("block_list.{block}"),
    linear="columns",
    copies=(_plsc_23_names("res{next_stage}_{ordinal}"), r"res\d_\d+\."),
    variables=_fres_names("{next_stage}_{ordinal}"),
)

PLSC_22 = Family(
    title="PLSC 2.2's FresResNet",
    network=IResNet,
    names=_fres_names("{next_stage}{letter}"),
    linear="columns",
    builds=("iresnet50", "iresnet100"),
)
PLSC_22_STATIC = replace(
    PLSC_22,
    title="PLSC 2.2's static FresResNet",
    names=NameMap(
        layers={
            "conv": "conv2d_{count}",
            "norm": "batch_norm_{count}",
            "slope": "prelu_{count}",
            "fc": "fc_0",
        },
        leaves=_VARIABLES,
    ),
    slopes="nhwc",
)
PLSC_22_STATIC_NCHW = replace(PLSC_22_STATIC, slopes="nchw")
ARCFACE_PADDLE = replace(PLSC_22, title="arcface_paddle's FresResNet", slopes="shared")
ARCFACE_PADDLE_STATIC = replace(
    PLSC_22_STATIC, title="arcface_paddle's static FresResNet", slopes="shared"
)

MOBILEFACENET_128 = Family(
    title="the MobileFaceNet_128 of arcface_paddle and PLSC 2.2",
    network=Mbf,
    names=NameMap(
        layers={"norm": "batch_norm2d_{count}", "slope": "p_re_lu_{count}"},
        leaves={
            **_VARIABLES,
            "conv.weight": "create_parameter_{parameter}.w_0",
            "norm.weight": "create_parameter_{parameter}.w_0",
            "norm.bias": "create_parameter_{parameter}.w_0",
            "linear.weight": "create_parameter_{parameter}.w_0",
        },
    ),
    linear="convolution",
    builds=("mbf with scale 1",),
)

# Those that have arcface_torch's names, and so need no translation.
ARCFACE_TORCH_FAMILIES = (TORCH_IRESNET, TORCH_MBF, TORCH_VIT)
TORCH_FAMILIES = (TORCH_IRESNET, TORCH_MBF, TORCH_VIT, IR)
PADDLE_FAMILIES = (
    PLSC_IRESNET,
    PLSC_MBF,
    PLSC_23,
    PLSC_22,
    PLSC_22_STATIC,
    PLSC_22_STATIC_NCHW,
    ARCFACE_PADDLE,
    ARCFACE_PADDLE_STATIC,
    MOBILEFACENET_128,
)

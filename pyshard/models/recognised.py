"""A backbone from its stored weights alone."""

from typing import Any

import torch
from torch import nn

from pyshard.checkpoint.backbones import networks
from pyshard.checkpoint.backbones.matching import is_nncf_key
from pyshard.checkpoint.backbones.recognition import Recognition
from pyshard.checkpoint.backbones.select import UnknownNetworkError
from pyshard.checkpoint.consistency import KeepOpen, read_consistently
from pyshard.errors import warn
from pyshard.models.iresnet import IResNet
from pyshard.models.loading import fill, float_part
from pyshard.models.mbf import Mbf
from pyshard.models.stored import reading_network


def build(found: Recognition) -> nn.Module:
    """The network, with no values yet: it is ready to be filled."""
    network = found.network
    model: nn.Module
    # Initial values would take longer than the loading, and move the caller's random stream.
    with torch.device("meta"):
        if isinstance(network, networks.IResNet):
            model = IResNet(network)
        else:
            assert isinstance(network, networks.Mbf)
            model = Mbf(network)
    model.to_empty(device="cpu")
    for name, buffer in model.named_buffers():
        if name.endswith("num_batches_tracked"):
            buffer.zero_()
    return model.eval()


def load_backbone(src: Any, *, key: str | None = None, trust: bool = False) -> nn.Module:
    """Recognise the network in a run or a weights file, and return it loaded, in eval mode.

    It is on the CPU, in float32, and has arcface_torch's key names, whichever trainer saved it.
    A PyshardWarning says if the source declares an unusual input, such as BGR images.

    Args:
        src: A file, a checkpoint's folder, an fsspec URL, or an opened Checkpoint.
        key: The part that holds it, such as "state_dict.ema", if there are several networks.
        trust: Also read TorchScript and pickled modules, which can run any code.
    """

    def attempt(_: KeepOpen) -> nn.Module:
        with reading_network(src, key=key, trust=trust) as (stored, found):
            if any(map(is_nncf_key, stored.state)):
                warn(
                    f"{stored.name} is quantized, and only its float weights are loaded. For the "
                    "quantizers, use restore_quantized."
                )
            for note in stored.input.notes:
                warn(note)
            model = build(found)
            fill(model, float_part(stored.state), stored, strict=True)
            return model

    try:
        return read_consistently([src], attempt)
    except UnknownNetworkError as error:
        error.args = (f"{error} Build the model yourself, and fill it with load_checkpoint.",)
        raise

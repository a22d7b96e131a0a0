"""A torch module as an embedder."""

from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from pyshard.errors import ArgumentError, ModelError
from pyshard.models import modules
from pyshard.models.blame import blaming
from pyshard.models.evaluation.embedder import Embedder
from pyshard.models.inputs import ImageInput


def device_named(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ArgumentError(f"{name!r} is not a device on this machine.") from error


def _run(model: nn.Module, device: torch.device, batch: NDArray[Any]) -> NDArray[Any]:
    images = torch.from_numpy(batch).to(device)
    # The model is built in float32, whatever it was trained in.
    output = modules.run(model, (images.float() if images.is_floating_point() else images,))
    if isinstance(output, tuple | list) and output:  # AdaFace's also gives the norms.
        output = output[0]
    if not isinstance(output, torch.Tensor):
        raise ModelError(f"The model must return embeddings, not a {type(output).__name__}.")
    with blaming(f"The output of {type(model).__name__} cannot be read"):
        return output.detach().float().cpu().numpy()


def embedder(
    model: nn.Module, input: ImageInput, batch_size: int, device: torch.device
) -> Embedder:
    """The model is moved to the device, and put in eval mode."""
    with blaming(f"{type(model).__name__} cannot be put on {device} in eval mode"):
        model.to(device)
        model.eval()
    return Embedder(run=partial(_run, model, device), input=input, batch_size=batch_size)

"""A torch module as an embedder."""

from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from pyshard.errors import ArgumentError, ModelError
from pyshard.models import modules
from pyshard.models.evaluation.embedder import Embedder
from pyshard.models.inputs import Floats, Input


def device_named(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ArgumentError(f"{name!r} is not a device on this machine.") from error


def _run(model: nn.Module, device: torch.device, batch: Floats) -> NDArray[Any]:
    output = modules.run(model, (torch.from_numpy(batch).to(device),))
    if isinstance(output, tuple | list):  # AdaFace's also gives the norms.
        output = output[0]
    if not isinstance(output, torch.Tensor):
        raise ModelError(f"The model must return embeddings, not a {type(output).__name__}.")
    return output.float().cpu().numpy()


def embedder(model: nn.Module, input: Input, batch_size: int, device: torch.device) -> Embedder:
    """The model is moved to the device, and put in eval mode."""
    run = partial(_run, model.to(device).eval(), device)
    return Embedder(run=run, input=input, batch_size=batch_size)

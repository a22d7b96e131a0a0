"""Bytes to trees of lazy arrays, and back. A container knows nothing of trainers or ranks."""

from typing import Any

from pyshard.checkpoint.containers import (
    mxnet_file,
    numpy_file,
    paddle_binary,
    paddle_file,
    safetensors_file,
    torch_file,
)
from pyshard.checkpoint.streaming.source import SourceFile

# In the order in which their first bytes tell them apart.
_CONTAINERS = (safetensors_file, numpy_file, torch_file, mxnet_file, paddle_binary, paddle_file)


def load(file: SourceFile) -> Any:
    """The tree in a file of any container that we read."""
    start = file.start(64)
    for container in _CONTAINERS:
        if container.recognises(file, start):
            return container.load(file)
    raise file.error("is damaged, or not a torch, Paddle, MXNet, NumPy or safetensors file.")

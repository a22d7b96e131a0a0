"""File formats that hold one tree of arrays. A container knows nothing of trainers or ranks."""

from typing import Any

from pyshard.checkpoint.io.containers import (
    mxnet_file,
    numpy_file,
    paddle_binary,
    paddle_file,
    safetensors_file,
    torch_file,
    unsupported,
)
from pyshard.checkpoint.io.source import SourceFile
from pyshard.errors import CheckpointError

# In the order in which their first bytes tell them apart.
_CONTAINERS = (safetensors_file, numpy_file, torch_file, mxnet_file, paddle_binary, paddle_file)


def load(file: SourceFile) -> Any:
    """Read the tree in a file of any supported container."""
    start = file.start(64)
    for container in _CONTAINERS:
        if container.recognises(file, start):
            return _load_torch(file) if container is torch_file else container.load(file)
    raise unsupported.explain(file)


def _load_torch(file: SourceFile) -> Any:
    """Read a torch file, or another zip archive that begins with the same bytes."""
    try:
        return torch_file.load(file)
    except CheckpointError:
        names = unsupported.zip_names(file)
        if names and all(name.endswith(".npy") for name in names):
            return numpy_file.load(file)
        if error := unsupported.explain_zip(file, names):
            raise error from None
        raise

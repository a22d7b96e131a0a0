"""Writing one module to its `save_path`."""

from pathlib import Path

import torch
from torch import nn

from pyshard.checkpoint.containers import numpy_file, safetensors_file
from pyshard.checkpoint.streaming.sink import Meter, Save, filling
from pyshard.checkpoint.streaming.tensors import lazy
from pyshard.errors import ArgumentError, StorageError, storage_errors
from pyshard.models.modules import is_quantized, summary
from pyshard.storage.local.staging import FileStaging
from pyshard.storage.paths import locate
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.head import PartialFC
from pyshard.training.state.inventory import device_of
from pyshard.training.state.saving import save_training_state

_FLAT: dict[str, Save] = {".safetensors": safetensors_file.save, ".npz": numpy_file.save}


def save_module(module: nn.Module, path: Path) -> None:
    """A collective call."""
    if isinstance(module, PartialFC):
        save_training_state(path, {"head": module})
    else:
        ranks = TorchCommunicator.from_group().on_device(device_of(module))
        ranks.run_on_rank0(lambda: _write(module, path))


def _write(module: nn.Module, path: Path) -> None:
    state = module.state_dict()
    staging = FileStaging(locate(path, "save_path"), overwrite=True)
    if path.suffix in _FLAT:
        if is_quantized(module) or not all(isinstance(v, torch.Tensor) for v in state.values()):
            raise ArgumentError(
                f"{path} can hold only tensors, but {type(module).__name__} has quantizers or "
                "other state as well. Give it a save_path that ends in .pt."
            )
        arrays = {key: lazy(tensor) for key, tensor in state.items()}
        with filling(staging, Meter()) as sink:
            sink.save(staging.name, arrays, _FLAT[path.suffix])
        return
    with staging as draft, storage_errors("write", path):
        try:
            torch.save(state, draft.folder / staging.name)
        except RuntimeError as error:  # How torch reports a full disk.
            raise StorageError(f"Cannot write {path}: {summary(error)}") from error
        draft.sync_file(staging.name)
        staging.commit()

"""Writes a head's shards as whole tensors in one file."""

from typing import Any

import numpy as np

from pyshard.checkpoint.consistency import KeepOpen, read_consistently
from pyshard.checkpoint.contents import SUB_CENTRES, describe_convention
from pyshard.checkpoint.io.arrays import Converted, InMemory
from pyshard.checkpoint.io.containers import numpy_file, safetensors_file, torch_file
from pyshard.checkpoint.io.sink import Progress, ProgressMeter, Save, staged_output
from pyshard.checkpoint.opening import CheckpointReader, Source, open_reader
from pyshard.checkpoint.operations.adapt import cast, float_dtype
from pyshard.checkpoint.operations.output import bytes_in, require_apart
from pyshard.checkpoint.operations.per_class import require_declared
from pyshard.errors import ArgumentError, listed, warn
from pyshard.storage.paths import PathLike, locate
from pyshard.storage.store import Location

_CONTAINERS: dict[str, Save] = {
    ".npz": numpy_file.save,
    ".safetensors": safetensors_file.save,
    ".pt": torch_file.save,
    ".pth": torch_file.save,
}


def merge(
    src: Source,
    dst: PathLike,
    *,
    dtype: Any = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a head's whole tensors, classes first, to a `.npz`, `.safetensors` or `.pt` file.

    The suffix of `dst` chooses the file's format. The other arguments are those of `convert`.
    """
    destination = locate(dst, "dst")
    dtype = float_dtype(dtype)
    if destination.suffix not in _CONTAINERS:
        raise ArgumentError(f"{destination} must end in one of {listed(_CONTAINERS)}.")

    def attempt(hold: KeepOpen) -> None:
        source = open_reader(src)
        hold(source.files)
        _write(source, destination, dtype, overwrite, progress)

    read_consistently([src], attempt)


def _write(
    source: CheckpointReader,
    destination: Location,
    dtype: np.dtype[Any] | None,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    head = source.head
    require_apart(destination, [source.result], is_folder=False)
    staging = destination.stage_file(overwrite=overwrite)
    staging.check()
    require_declared(source)
    source.report_losses(strict=False)  # No training goes on from this file.
    if head.convention and head.optimizer_state:
        convention = describe_convention(head.convention)
        warn(f"The {listed(head.optimizer_state)} is written as stored: {convention}.")
    tensors = dict(cast(head.tensors, dtype))
    if dtype is None and destination.suffix == ".npz":
        for name, array in tensors.items():
            if array.dtype.name == "bfloat16":  # NumPy lacks it. Widening is exact.
                tensors[name] = Converted(array, np.dtype(np.float32))
    if head.sub_centres > 1:
        tensors[SUB_CENTRES] = InMemory(np.array(head.sub_centres, np.int64))
    with staged_output(staging, ProgressMeter(progress, bytes_in(tensors))) as sink:
        sink.save(staging.name, tensors, _CONTAINERS[destination.suffix])

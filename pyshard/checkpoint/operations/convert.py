"""Resharding, converting and merging: one pipeline from opened contents to committed files."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pyshard import events
from pyshard.checkpoint import formats
from pyshard.checkpoint.containers import numpy_file, safetensors_file, torch_file
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.detection import PathLike, as_path
from pyshard.checkpoint.formats.common.format import WritableFormat
from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.opened import Source, opened, warn_of_losses
from pyshard.checkpoint.operations.adapt import Adaptation, cast, describe, float_dtype
from pyshard.checkpoint.streaming.lazy import Converted, LazyArray
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.sink import Meter, OutputFile, Progress, Sink
from pyshard.checkpoint.streaming.source import MAX_SHARDS
from pyshard.errors import ArgumentError, integer, listed, warn
from pyshard.storage.local.staging import FolderStaging, Staging

_MERGED: dict[str, Callable[[Any, OutputFile], None]] = {
    ".npz": numpy_file.save,
    ".safetensors": safetensors_file.save,
    ".pt": torch_file.save,
    ".pth": torch_file.save,
}


def require_apart(destination: Path, sources: Sequence[Contents], is_folder: bool) -> None:
    real = Path(os.path.realpath(destination))
    for source in sources:
        files = [file.path for file in source.files]
        # Both a link and what it points to belong to the source.
        places = [Path(os.path.realpath(f)) for f in files] + [
            f.parent.resolve() / f.name for f in files
        ]
        is_inside = (
            is_folder and source.format != "plain" and real.is_relative_to(source.path.resolve())
        )
        if is_inside or any(place.is_relative_to(real) for place in places):
            raise ArgumentError(
                f"The destination {destination} overlaps {source.path}, which is being read. "
                "Write to another place."
            )


@contextmanager
def filling(staging: Staging, meter: Meter) -> Iterator[Sink]:
    """Commits at the end, once every checksum of what was read has held."""
    with staging, Reader() as reader:
        yield (sink := Sink(staging.folder, staging.shown, reader, meter))
        sink.finish()
        staging.commit()


def _size(node: Any) -> int:
    return sum(array.nbytes for array in tree.walk(node) if isinstance(array, LazyArray))


def publish(
    contents: Contents,
    target: WritableFormat,
    staging: FolderStaging,
    gpus_per_node: int | None,
    progress: Progress | None,
    prepare: Callable[[Sink], None] = lambda sink: None,
) -> None:
    copies = contents.world_size if target.repeats_state else int(target.roles is None)
    total = _size([[head.tensors for head in contents.heads.values()], contents.companions])
    with filling(staging, Meter(progress, total + copies * _size(contents.state))) as sink:
        for payload in contents.companion_payloads:
            sink.reader.require(payload)
        prepare(sink)
        target.write(contents, sink, gpus_per_node)
        target.write_companions(contents, sink)


def count(value: int | None, name: str) -> int | None:
    if value is not None and (value := integer(value, name, 1)) > MAX_SHARDS:
        raise ArgumentError(f"{name} must be at most {MAX_SHARDS}, got {value}.")
    return value


def convert(
    src: Source,
    dst: PathLike,
    *,
    format: str | None = None,
    world_size: int | None = None,
    dtype: Any = None,
    template: Source | None = None,
    momentum_scale: float | None = None,
    gpus_per_node: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a checkpoint again, in any format and for any number of ranks.

    Whatever cannot be carried over is named in a PyshardWarning before anything is written.

    Args:
        format: By default the template's, or else the source's.
        world_size: Likewise.
        dtype: Casts the per-class tensors, except `master_weight`.
        template: A checkpoint of the target trainer, which supplies all but the head.
        momentum_scale: Multiplies the head's momentum, between trainers that store it differently.
        gpus_per_node: For trainers that load each shard onto the GPU that its file names.
        overwrite: Replace the one checkpoint in `dst`. Other files there are kept.
        progress: Called with the bytes done and the bytes expected.
    """
    destination, dtype = as_path(dst, "dst"), float_dtype(dtype)
    world_size, gpus_per_node = (
        count(world_size, "world_size"),
        count(gpus_per_node, "gpus_per_node"),
    )
    options = {"format": format, "world_size": world_size, "dtype": dtype and dtype.name}
    options |= {"momentum_scale": momentum_scale, "template": template is not None}
    with events.job("convert", **options, gpus_per_node=gpus_per_node, overwrite=overwrite) as job:
        checkpoint, model = opened(src), None if template is None else opened(template)
        source, base = checkpoint._contents, (model or checkpoint)._contents
        shapes = {k: {n: x.shape for n, x in h.tensors.items()} for k, h in source.heads.items()}
        job.emit(
            "source",
            format=source.format,
            framework=source.framework,
            world_size=source.world_size,
            shapes=shapes,
        )
        target = formats.writable(format or base.format)
        require_apart(destination, [source, base], is_folder=True)
        staging = FolderStaging(destination, overwrite, target.manifest).checked()
        adaptation = Adaptation(target, world_size or base.world_size, dtype, momentum_scale)
        warn_of_losses(source)
        if model:
            if len(model._heads) > 1:
                raise ArgumentError(
                    f"The template has the heads {listed(model._heads)}. Open it with head "
                    "(--template-head) to choose."
                )
            name = next(name for name, head in base.heads.items() if head is model._head)
            contents = adaptation.into(checkpoint._head, base, name)
        else:
            contents = adaptation.of(source, checkpoint._heads)
        job.emit("route", route=f"{source.format} to {target.name}", world_size=contents.world_size)
        publish(contents, target, staging, gpus_per_node, progress)


def merge(
    src: Source,
    dst: PathLike,
    *,
    dtype: Any = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a head's whole tensors, classes first, to a `.npz`, `.safetensors` or `.pt` file."""
    destination, dtype = as_path(dst, "dst"), float_dtype(dtype)
    if destination.suffix not in _MERGED:
        raise ArgumentError(f"{destination} must end in one of {listed(_MERGED)}.")
    checkpoint = opened(src)
    head = checkpoint._head
    require_apart(destination, [checkpoint._contents], is_folder=False)
    staging = Staging(destination, overwrite).checked()
    warn_of_losses(checkpoint._contents)
    if head.convention and head.optimizer_state:
        warn(
            f"The {listed(head.optimizer_state)} is written as stored: {describe(head.convention)}."
        )
    tensors = dict(cast(head.tensors, dtype))
    for name, array in tensors.items():
        if dtype is None and destination.suffix == ".npz" and array.dtype.name == "bfloat16":
            tensors[name] = Converted(array, np.dtype(np.float32))  # NumPy lacks it. This is exact.
    with (
        filling(staging, Meter(progress, _size(tensors))) as sink,
        sink.create(staging.destination.name) as file,
    ):
        _MERGED[destination.suffix](tensors, file)

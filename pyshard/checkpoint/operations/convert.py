"""Writes a checkpoint again, in another format or for another number of ranks."""

from functools import partial
from typing import Any

from pyshard import events
from pyshard.checkpoint import formats
from pyshard.checkpoint.consistency import KeepOpen, read_consistently
from pyshard.checkpoint.contents import ReadResult
from pyshard.checkpoint.formats.common.format import WriteOptions
from pyshard.checkpoint.io.sink import Progress
from pyshard.checkpoint.opening import Source, open_reader
from pyshard.checkpoint.operations.adapt import Adaptation, float_dtype
from pyshard.checkpoint.operations.output import (
    rank_count,
    require_apart,
    stage_checkpoint,
    write_checkpoint,
)
from pyshard.checkpoint.operations.per_class import require_declared
from pyshard.storage.paths import PathLike, locate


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
    strict: bool = True,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a checkpoint again, in any format and for any number of ranks.

    What the target has no place for is named in a PyshardWarning before anything is written.

    Args:
        src: A checkpoint's path or URL, a list of plain shards, or an open `Checkpoint`.
        dst: The folder to write. It appears only once it is complete.
        format: The format to write. By default it is the template's, or else the source's.
        world_size: The number of ranks. By default it is the template's, or else the source's.
        dtype: Casts the per-class tensors, except `master_weight`.
        template: A checkpoint of the target trainer, which supplies all but the head.
        momentum_scale: Multiplies the head's momentum, between trainers that store it differently.
        gpus_per_node: For trainers that load each shard onto the GPU that its file names.
        strict: False lets optimizer state or a schedule that cannot be carried start afresh.
        overwrite: Replace the one checkpoint in `dst`. Other files there are kept.
        progress: Called with the bytes done and the bytes expected.
    """
    destination = locate(dst, "dst")
    dtype = float_dtype(dtype)
    world_size = rank_count(world_size, "world_size")
    gpus_per_node = rank_count(gpus_per_node, "gpus_per_node")

    def attempt(job: events.Job, hold: KeepOpen) -> None:
        source = open_reader(src)
        hold(source.files)
        # What supplies all but the head.
        base = source if template is None else open_reader(template)
        if template is not None:
            hold(base.files)
        _emit_source(job, source.result)
        target = formats.writable(format or base.format)
        require_apart(destination, [source.result, base.result], is_folder=True)
        staging = stage_checkpoint(destination, target, overwrite=overwrite)
        staging.check()
        adaptation = Adaptation(
            target=target,
            world_size=world_size or base.contents.world_size,
            dtype=dtype,
            momentum_scale=momentum_scale,
            strict=strict,
        )
        source.report_losses(strict)
        if template is None:
            require_declared(source, format=target.name, world_size=adaptation.world_size)
            contents = adaptation.of(source.result, source.heads)
        else:
            contents = adaptation.into(base, source)

        route = f"{source.format} to {target.name}"
        job.emit("route", route=route, world_size=contents.world_size)
        options = WriteOptions(
            source=base.format,
            provenance=base.result.provenance,
            gpus_per_node=gpus_per_node,
            strict=strict,
        )
        write_checkpoint(contents, target, staging, options=options, progress=progress)

    with events.job(
        "convert",
        format=format,
        world_size=world_size,
        dtype=None if dtype is None else dtype.name,
        momentum_scale=momentum_scale,
        template=template is not None,
        gpus_per_node=gpus_per_node,
        overwrite=overwrite,
    ) as job:
        read_consistently([src, template], partial(attempt, job))


def _emit_source(job: events.Job, source: ReadResult) -> None:
    shapes = {}
    for name, head in source.contents.heads.items():
        shapes[name] = {tensor: array.shape for tensor, array in head.tensors.items()}
    job.emit(
        "source",
        format=source.format,
        framework=source.contents.framework,
        world_size=source.contents.world_size,
        shapes=shapes,
    )

"""The commands. Their docstrings are the help text."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import pyshard
from pyshard.cli import display
from pyshard.cli.audit import audit
from pyshard.cli.bench import bench
from pyshard.cli.embed import embed
from pyshard.cli.evaluate import evaluate
from pyshard.cli.export import export
from pyshard.cli.info import info
from pyshard.cli.options import (
    Destination,
    Dtype,
    Events,
    GpusPerNode,
    MomentumScale,
    Overwrite,
    Quiet,
    Strict,
    WorldSize,
    reads_checkpoint,
)
from pyshard.cli.pack import pack
from pyshard.cli.remap import remap
from pyshard.cli.train import train
from pyshard.errors import AmbiguousError

if TYPE_CHECKING:
    from pyshard.checkpoint.opening import CheckpointSource

app = typer.Typer(
    help="Train face models, and score and export them. Reshard, convert and check their "
    "class-sharded (Partial FC) checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_TARGETS = (
    "pyshard, arcface-torch (insightface's), arcface-paddle, plsc, dcp, cvlface or tface. "
    "`pyshard info` also lists their older versions."
)


def _print_version(wanted: bool) -> None:
    if wanted:
        display.show(f"pyshard {pyshard.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
@reads_checkpoint
def inspect(
    source: "CheckpointSource",
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a checkpoint holds, from its headers.

    Example: pyshard inspect run
    """
    from pyshard.checkpoint.operations.summary import summarise, summarise_weights

    try:
        summary = summarise(source.opened)
    except AmbiguousError as error:
        lacks_centres = error.option == "key" and source.options.key is None
        if not lacks_centres or (weights := summarise_weights(source.path, str(error))) is None:
            raise
        summary = weights
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        display.checkpoint(summary)


def _convert(
    source: "CheckpointSource", dst: str, quiet: bool, events: str | None, **options: Any
) -> None:
    with display.events(events), display.writing(dst, quiet) as progress:
        pyshard.convert(source, dst, progress=progress, **options)
    if not quiet:
        from pyshard.checkpoint.operations.summary import provenance

        display.show(*provenance(source.opened))
        if options["world_size"] is not None:
            display.show(f"The output's world size is {options['world_size']}.")


@app.command()
@reads_checkpoint
def reshard(
    source: "CheckpointSource",
    dst: Destination,
    world_size: Annotated[int, Option(min=1, metavar="N", help="Ranks to write for.")],
    momentum_scale: MomentumScale = None,
    gpus_per_node: GpusPerNode = None,
    strict: Strict = True,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    events: Events = None,
) -> None:
    """Write the same format for another number of ranks.

    To change the format as well, use convert.

    Example: pyshard reshard run run6 --world-size 6
    """
    _convert(
        source,
        dst,
        quiet,
        events,
        world_size=world_size,
        momentum_scale=momentum_scale,
        gpus_per_node=gpus_per_node,
        strict=strict,
        overwrite=overwrite,
    )


@app.command()
@reads_checkpoint
def convert(
    source: "CheckpointSource",
    dst: Destination,
    to: Annotated[str | None, Option(metavar="FORMAT", help=_TARGETS)] = None,
    world_size: WorldSize = None,
    dtype: Dtype = None,
    template: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="A checkpoint of the target trainer, to supply all but the head.",
        ),
    ] = None,
    template_head: Annotated[
        str | None, Option(metavar="NAME", help="Which of the template's heads to replace.")
    ] = None,
    momentum_scale: MomentumScale = None,
    gpus_per_node: GpusPerNode = None,
    strict: Strict = True,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    events: Events = None,
) -> None:
    """Write a checkpoint in another trainer's format.

    Example: pyshard convert run for-insightface --to arcface-torch --world-size 4
    """
    from pyshard.checkpoint.formats.common.format import ReadOptions
    from pyshard.checkpoint.opening import CheckpointSource

    if not (to or template):
        raise typer.BadParameter("pass --to, or --template.")
    shared, sub_centres = source.options.shared, source.options.sub_centres
    options = ReadOptions(head=template_head, shared=shared, sub_centres=sub_centres)
    _convert(
        source,
        dst,
        quiet,
        events,
        format=to,
        world_size=world_size,
        dtype=dtype,
        template=None if template is None else CheckpointSource(template, options),
        momentum_scale=momentum_scale,
        gpus_per_node=gpus_per_node,
        strict=strict,
        overwrite=overwrite,
    )


@app.command()
@reads_checkpoint
def merge(
    source: "CheckpointSource",
    out: Annotated[str, Argument(metavar="OUT", help="A .npz, .safetensors or .pt file.")],
    dtype: Dtype = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Write a head's whole tensors, classes first, into one file.

    Example: pyshard merge run centres.npz
    """
    with display.writing(out, quiet) as progress:
        pyshard.merge(source, out, dtype=dtype, overwrite=overwrite, progress=progress)


@app.command()
@reads_checkpoint
def verify(
    source: "CheckpointSource",
    other: Annotated[
        str | None,
        Argument(metavar="OTHER", help="A checkpoint to compare with."),
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Check that a checkpoint is whole, or compare two.

    Exits with 1 on a missing rank, a failed checksum, a non-finite value or a difference.

    Example: pyshard verify run run6
    """
    with display.progress("Checking", quiet) as progress:
        report = pyshard.verify(source, other, progress=progress)
    for problem in report.problems:
        display.say("error", problem)
    if not quiet:
        if not report.ok:
            display.show("FAILED")
        elif other:
            display.show("OK: both are whole, and agree in every per-class tensor that both hold.")
        else:
            display.show("OK: it is whole.")
        display.show(*(f"Note: {note}" for note in report.notes))
    raise typer.Exit(0 if report.ok else 1)


app.command()(remap)
app.command()(pack)
app.command()(train)
app.command()(export)
app.command()(evaluate)
app.command()(embed)
app.command()(audit)
app.command()(bench)
app.command()(info)

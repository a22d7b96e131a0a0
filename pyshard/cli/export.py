"""The export command. Its docstring is the help text."""

from contextlib import nullcontext
from typing import Annotated

import typer
from typer import Argument, Option

from pyshard.cli import display, options
from pyshard.cli.options import Bgr, Events, InputSize, Key, Quiet, Rgb, Trust, input_file
from pyshard.extras import import_optional

# Of accuracy. A larger drop is more likely to have been meant in percent.
_LARGE_DROP = 0.1


def _drop(text: str | None) -> float | None:
    if text is None:
        return None
    drop = options.fraction(text, "--max-drop")
    if drop > _LARGE_DROP and "%" not in text:
        problem = f"{drop:g} would let accuracy fall by {drop:.0%}. Write {drop:g}% or {drop:.0%}."
        raise typer.BadParameter(problem, param_hint="--max-drop")
    return drop


def _paths(*arguments: str | None) -> tuple[str | None, str, str]:
    """Sort the arguments into CONFIG, CHECKPOINT and OUT, of which the first is optional."""
    paths = [each for each in arguments if each is not None]
    if len(paths) == 3:
        return paths[0], paths[1], paths[2]
    # Two are also what is left when OUT is forgotten.
    if len(paths) == 2 and not paths[0].lower().endswith((".yaml", ".yml", ".json")):
        return None, paths[0], paths[1]
    raise typer.BadParameter("expected CHECKPOINT OUT, or CONFIG CHECKPOINT OUT.")


def export(
    config: Annotated[
        str | None,
        Argument(
            metavar="CONFIG",
            help="YAML or JSON, with backbone and input_size, for a network that is unknown.",
        ),
    ] = None,
    checkpoint: Annotated[
        str | None,
        Argument(metavar="CHECKPOINT", help="A file, a checkpoint, a run's folder or a URL."),
    ] = None,
    out: Annotated[
        str | None, Argument(metavar="OUT", help="An .xml (OpenVINO) or .onnx file.")
    ] = None,
    input_size: InputSize = None,
    images: Annotated[
        str | None,
        input_file("To check and calibrate on: a .rec, its folder, or a normalised .npy."),
    ] = None,
    int8: Annotated[
        bool, Option("--int8", help="Quantize a float checkpoint, calibrating on --images.")
    ] = False,
    as_float: Annotated[
        bool, Option("--float", help="Leave out a quantized checkpoint's quantizers.")
    ] = False,
    fp16: Annotated[bool, Option("--fp16", help="Store float weights in half the space.")] = False,
    mean: Annotated[
        str | None, Option(metavar="X[,X,X]", help="Have the model subtract this from its input.")
    ] = None,
    scale: Annotated[
        str | None, Option(metavar="X[,X,X]", help="Have the model then divide by this.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(min=0, metavar="X", help="The largest relative error against torch.")
    ] = None,
    trust: Trust = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
    quiet: Quiet = False,
    events: Events = None,
    key: Key = None,
    pairs: Annotated[
        list[str] | None, input_file("Score the export on a file such as lfw.bin. Repeatable.")
    ] = None,
    max_drop: Annotated[
        str | None,
        Option(metavar="X", help="Refuse an export that loses more accuracy: 0.005, or 0.5%."),
    ] = None,
    rgb: Rgb = False,
    bgr: Bgr = False,
    consumer: Annotated[
        str | None,
        Option("--for", metavar="NAME", help="Take the input that insightface or opencv feeds."),
    ] = None,
    opset: Annotated[
        int | None, Option(metavar="N", help="The ONNX opset to write, from 11.")
    ] = None,
) -> None:
    """Write a backbone as OpenVINO IR or ONNX.

    CHECKPOINT and OUT are required. The file is checked against torch, and is int8 if the
    checkpoint is quantized.

    Example: pyshard export run face.onnx
    """
    config, checkpoint, out = _paths(config, checkpoint, out)
    if int8 and (as_float or fp16):
        raise typer.BadParameter(f"pass --int8 or {'--float' if as_float else '--fp16'}, not both.")
    if max_drop is not None and not pairs:
        raise typer.BadParameter("--max-drop needs --pairs to measure the accuracy on.")
    drop = _drop(max_drop)
    given = options.input_options(input_size, rgb, bgr)
    means = options.per_channel(mean, "--mean")
    scales = options.per_channel(scale, "--scale")
    import_optional("torch", "Export")
    from pyshard.models.evaluation.modules import AccuracyGate
    from pyshard.models.exporting.builder import ModelBuilder
    from pyshard.models.exporting.pipeline import Export

    precision = None
    if int8:
        precision = "int8"
    elif as_float:
        precision = "float"
    with display.events(events), options.quiet_libraries():
        job = Export(
            out,
            fp16=fp16,
            mean=means,
            scale=scales,
            tolerance=tolerance,
            overwrite=overwrite,
            consumer=consumer,
            opset=opset,
        )
        if int8:
            job.require_int8()
        given |= job.normalisation
        checkpoint = options.step_to_use(checkpoint, quiet)
        builder = ModelBuilder(config, checkpoint, given, key=key, trust=trust, images=images)
        if pairs:
            with display.progress("Scoring", quiet, in_bytes=False) as progress:
                gate = AccuracyGate(pairs, drop, progress)
                report = job.run(lambda: builder.build(precision, gate.measure_source), gate.check)
            comparisons = gate.comparisons
        else:
            with nullcontext() if quiet else display.status("Exporting, which can take minutes"):
                report, comparisons = job.run(lambda: builder.build(precision), validate=None), []
    if not quiet:
        display.show(
            f"Wrote {' and '.join(map(str, report.files))}: {report.precision}, "
            f"{display.size(report.size)}.",
            f"Input: {report.input or 'not an image'}.",
            f"Against torch: cosine {report.cosine:.5f} or more, relative error "
            f"{report.error:.2g} or less.",
            *comparisons,
        )

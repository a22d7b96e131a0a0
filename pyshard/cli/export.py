"""The export command. Its docstring is the help text."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pyshard.cli import display
from pyshard.cli.options import Events, Quiet, input_file
from pyshard.extras import import_optional


def _numbers(text: str | None, kind: type, option: str, example: str) -> list[Any] | None:
    if text is None:
        return None
    try:
        numbers = [kind(part) for part in re.split(r"\s*[,x]\s*|\s+", text.strip("[]() "))]
        if kind is int and min(numbers) < 1:
            raise ValueError
    except ValueError:
        raise typer.BadParameter(f"expected {example}, got {text!r}.", param_hint=option) from None
    return numbers


def _paths(*arguments: str | None) -> tuple[str | None, str, str]:
    """It is the first that may be left out."""
    paths = [each for each in arguments if each is not None]
    if len(paths) == 3:
        return paths[0], paths[1], paths[2]
    # Two are also what is left when OUT is forgotten.
    if len(paths) == 2 and not paths[0].lower().endswith((".yaml", ".yml", ".json")):
        return None, paths[0], paths[1]
    raise typer.BadParameter("expected CHECKPOINT OUT, or CONFIG CHECKPOINT OUT.")


@contextmanager
def _libraries_hushed() -> Iterator[None]:
    """NNCF and the converters print progress to standard output, and log each route's failure."""
    logger = logging.getLogger("torch")
    loggers = [logger, *(logger.getChild(name) for name in ("onnx", "_dynamo", "export", "fx"))]
    levels = [each.level for each in loggers]
    for each in loggers:
        each.setLevel(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)


def export(
    config: Annotated[
        str | None,
        Argument(
            metavar="CONFIG",
            help="YAML or JSON, with backbone and input_size. Leave it out for a stock network.",
        ),
    ] = None,
    checkpoint: Annotated[
        str | None, Argument(metavar="CHECKPOINT", help="A file, a checkpoint's folder or a URL.")
    ] = None,
    out: Annotated[
        str | None, Argument(metavar="OUT", help="An .xml (OpenVINO) or .onnx file.")
    ] = None,
    input_size: Annotated[
        str | None,
        Option(metavar="C,H,W", help="The size of one image, in place of the usual one."),
    ] = None,
    images: Annotated[
        str | None, input_file("A .npy of normalised images, to check and calibrate on.")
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
    trust: Annotated[
        bool, Option("--trust", help="Read TorchScript and pickled modules, which can run code.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
    quiet: Quiet = False,
    events: Events = None,
    key: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The part of CHECKPOINT, such as state_dict.ema, if several fit."
        ),
    ] = None,
) -> None:
    """Write a backbone as OpenVINO IR or ONNX, checked against torch.

    It is int8 if the checkpoint is quantized.
    """
    config, checkpoint, out = _paths(config, checkpoint, out)
    if int8 and (as_float or fp16):
        raise typer.BadParameter(f"pass --int8 or {'--float' if as_float else '--fp16'}, not both.")
    size = _numbers(input_size, int, "--input-size", "sizes such as 3,112,112")
    per_channel = "one number, or one for each channel"
    means = _numbers(mean, float, "--mean", per_channel)
    scales = _numbers(scale, float, "--scale", per_channel)
    import_optional("torch", "Export")
    from pyshard.models.exporting.pipeline import Export
    from pyshard.models.exporting.recipe import Recipe

    precision = None
    if int8:
        precision = "int8"
    elif as_float:
        precision = "float"
    with display.events(events), _libraries_hushed():
        recipe = Recipe(config, checkpoint, input_size=size, images=images, key=key, trust=trust)
        report = Export(
            out,
            recipe.example,
            fp16=fp16,
            mean=means,
            scale=scales,
            tolerance=tolerance,
            overwrite=overwrite,
        ).run(lambda: recipe.build(precision), validate=None)
    if not quiet:
        display.show(
            f"Wrote {' and '.join(map(str, report.files))}: {report.precision}, "
            f"{display.size(report.size)}, by the {report.route} route.",
            f"Against torch: cosine {report.cosine:.5f} or more, relative error "
            f"{report.error:.2g} or less.",
        )

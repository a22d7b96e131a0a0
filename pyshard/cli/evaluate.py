"""The evaluate command. Its docstring is the help text."""

import json
import math
import os
from dataclasses import asdict
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from pyshard.cli import display, options
from pyshard.cli.options import Bgr, InputSize, Key, Quiet, Rgb, Trust, input_file
from pyshard.extras import import_optional

if TYPE_CHECKING:
    from pyshard.data.scores import Scores
    from pyshard.models.evaluation.embedder import Embedder, Pairs

_USUAL_FARS = [0.01, 0.001]


def _of_checkpoint(
    model: str, given: dict[str, Any], batch_size: int, device: str | None, **builder_options: Any
) -> "Embedder":
    import_optional("torch", "Evaluating a checkpoint")
    from pyshard.models.evaluation import modules
    from pyshard.models.exporting.builder import ModelBuilder
    from pyshard.models.inputs import ImageInput

    place = modules.device_named(device or "cpu")
    source = ModelBuilder(checkpoint=model, options=given, **builder_options).build(precision=None)
    return modules.embedder(source.model, ImageInput(**source.input), batch_size, place)


def _result(pairs: "Pairs", scores: "Scores", fars: list[float]) -> dict[str, Any]:
    rates = {f"{far:g}": scores.tar(far) for far in fars}
    return {
        "file": pairs.name,
        "pairs": len(pairs.same),
        "accuracy": scores.accuracy,
        "std": scores.std,
        "tar": {far: None if math.isnan(rate) else rate for far, rate in rates.items()},
    }


def _show_table(results: list[dict[str, Any]]) -> None:
    rows = [("File", "Pairs", "Accuracy", *(f"TAR at FAR {far}" for far in results[0]["tar"]))]
    for result in results:
        accuracy = f"{result['accuracy']:.2%} +- {result['std']:.2%}"
        rates = ("-" if rate is None else f"{rate:.2%}" for rate in result["tar"].values())
        rows.append((result["file"], f"{result['pairs']:,}", accuracy, *rates))
    display.table(rows)


def evaluate(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run, a checkpoint, an .onnx or an .xml file.")
    ],
    pairs: Annotated[list[str], Argument(metavar="PAIRS", help="Files such as lfw.bin.")],
    config: Annotated[
        str | None, input_file("YAML or JSON, with backbone and input_size, as for export.")
    ] = None,
    far: Annotated[
        list[str] | None,
        Option(metavar="X", help="A false-accept rate to give the TAR at. Repeatable."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, in place of the table.")] = False,
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Draw the ROC curves, as .png, .svg or .pdf.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the plot.")] = False,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Images at a time.")] = 64,
    device: Annotated[
        str | None, Option(metavar="DEV", help="For a checkpoint, such as cuda. By default cpu.")
    ] = None,
    input_size: InputSize = None,
    mean: Annotated[
        str | None, Option(metavar="X[,X,X]", help="Subtract this from the pixels, not 127.5.")
    ] = None,
    scale: Annotated[
        str | None, Option(metavar="X[,X,X]", help="Then divide by this, not by 127.5.")
    ] = None,
    bgr: Bgr = False,
    key: Key = None,
    trust: Trust = False,
    quiet: Quiet = False,
    rgb: Rgb = False,
    images: Annotated[
        str | None, Option(metavar="DIR", help="The aligned images, if PAIRS is LFW's pairs.txt.")
    ] = None,
) -> None:
    """Score a model on verification pairs.

    The accuracy is insightface's mean over ten folds. TAR at FAR is the share of true pairs that
    are accepted, at a threshold that accepts the given share of false pairs.

    Example: pyshard evaluate face.onnx lfw.bin
    """
    from pyshard.models import inputs, runtimes
    from pyshard.models.evaluation import files
    from pyshard.models.evaluation.embedder import Pairs
    from pyshard.models.evaluation.roc import RocPlot
    from pyshard.storage.paths import as_path, shown

    given = options.input_options(input_size, rgb, bgr)
    for name, text in (("mean", mean), ("scale", scale)):
        if numbers := options.per_channel(text, f"--{name}"):
            given[name] = inputs.per_channel(numbers, name)
    is_file = PurePath(model).suffix.lower() in runtimes.LOADERS
    if is_file and (config or key or device not in (None, "cpu")):
        raise typer.BadParameter("--config, --key and --device are for a checkpoint.")
    if folder := next(filter(os.path.isdir, pairs), None):
        raise typer.BadParameter(
            f"{folder!r} is a folder. Give one MODEL, and after it only files such as lfw.bin."
        )
    fars = [options.fraction(each, "--far") for each in far or ()] or _USUAL_FARS
    drawing = None if plot is None else RocPlot(plot, overwrite=overwrite)
    sets = [Pairs(path, images) for path in pairs]

    with options.quiet_libraries():
        if is_file:
            embedder = files.embedder(as_path(model, "MODEL", is_read=True), batch_size, given)
        else:
            model = options.step_to_use(model, quiet)
            embedder = _of_checkpoint(
                model, given, batch_size, device, config=config, key=key, trust=trust
            )
        scores = []
        for each in sets:
            with display.progress(display.printable(each.name), quiet, in_bytes=False) as progress:
                scores.append(embedder.score(each, progress))

    results = [_result(*pair, fars) for pair in zip(sets, scores, strict=True)]
    if as_json:
        input = {"input_size": embedder.input.size, "input": asdict(embedder.input)}
        print(json.dumps({"model": shown(model), **input, "results": results}, indent=2))
    else:
        _show_table(results)
        display.show(f"Input: {embedder.input}.")
    if drawing is not None:
        drawing.write({display.printable(p.name): s for p, s in zip(sets, scores, strict=True)})

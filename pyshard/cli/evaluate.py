"""The evaluate command. Its docstring is the help text."""

import json
import os
from dataclasses import asdict, replace
from typing import Annotated

from typer import Argument, Option

from pyshard.cli import display, options
from pyshard.cli.networks import ModelOptions, runs_model
from pyshard.cli.options import Model, Quiet
from pyshard.errors import printable


@runs_model
def evaluate(
    network: ModelOptions,
    model: Model,
    pairs: Annotated[
        list[str],
        Argument(metavar="PAIRS", help="Files such as lfw.bin, or the folder of IJB-B or IJB-C."),
    ],
    far: Annotated[
        list[str] | None,
        Option(metavar="X", help="A false-accept rate for the TAR and the threshold. Repeatable."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, in place of the tables.")] = False,
    plot: Annotated[
        str | None,
        Option(metavar="FILE", help="Draw the ROC curves and the scores, as .png, .svg or .pdf."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the plot.")] = False,
    images: Annotated[
        str | None, Option(metavar="DIR", help="The aligned images, if PAIRS is LFW's pairs.txt.")
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Score a model on verification pairs, and give thresholds.

    The accuracy is insightface's mean over ten folds. TAR at FAR is the share of true pairs that
    are accepted, at a threshold that accepts the given share of false pairs.

    Example: pyshard evaluate face.onnx lfw.bin
    """
    from pyshard.cli import results
    from pyshard.data.ijb import Ijb
    from pyshard.models.evaluation.embedder import Pairs
    from pyshard.models.evaluation.roc import RocPlot
    from pyshard.storage.paths import as_path, shown

    network.check(model)
    fars = [options.fraction(each, "--far") for each in far or ()]
    drawing = None if plot is None else RocPlot(plot, overwrite=overwrite)
    sets = [Ijb(as_path(x, "PAIRS")) if os.path.isdir(x) else Pairs(x, images) for x in pairs]

    found, curves = [], {}
    with options.quiet_libraries():
        model = options.step_to_use(model, quiet)
        embedder = replace(network, device=network.device or "cpu").embedder(model)
        for each in sets:
            label = printable(each.name)
            with display.progress(label, quiet, in_bytes=False) as progress:
                if isinstance(each, Ijb):
                    scores = each.score(embedder.embed(len(each), each.picture, progress))
                    curves[label] = scores.verification
                    found.append(results.of_ijb(each.name, scores, fars))
                else:
                    curves[label] = of_pairs = embedder.score(each, progress)
                    found.append(results.of_pairs(each.name, of_pairs, fars))

    if as_json:
        input = {"input_size": embedder.input.size, "input": asdict(embedder.input)}
        print(json.dumps({"model": shown(model), **input, "results": found}, indent=2))
    else:
        results.show(found)
        display.show(f"Input: {embedder.input}.")
    if drawing is not None:
        drawing.write(curves)

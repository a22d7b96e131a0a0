"""The train command. Its docstring is the help text."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from pyshard.cli import display
from pyshard.cli.options import input_file
from pyshard.extras import import_optional


def _say(line: str) -> None:
    display.show(line)
    sys.stdout.flush()


def train(
    config: Annotated[
        str,
        Argument(
            metavar="CONFIG", help="A recipe in YAML, or a shipped one's name, such as small."
        ),
    ],
    data: Annotated[
        list[str], Option(metavar="PATH", help="A .rec file or its folder. Repeatable.")
    ],
    output: Annotated[str, Option(metavar="PLACE", help="The run's folder, or its URL.")],
    init: Annotated[
        str | None, Option(metavar="SOURCE", help="Start from the weights of a run or a backbone.")
    ] = None,
    resume: Annotated[
        str | None,
        Option(
            metavar="SOURCE", help="Continue another trainer's run, with its optimizer and step."
        ),
    ] = None,
    pairs: Annotated[
        list[str] | None,
        input_file("Score a file such as lfw.bin, and keep the best step. Repeatable."),
    ] = None,
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe. Repeatable."),
    ] = None,
    device: Annotated[
        str | None, Option(metavar="DEV", help="cpu or cuda. By default cuda, if there is a GPU.")
    ] = None,
    log_dir: Annotated[
        str | None, Option(metavar="DIR", help="For TensorBoard. By default PLACE/tensorboard.")
    ] = None,
) -> None:
    """Train a face model. Run it again to resume.

    For several ranks, start it as `torchrun --nproc-per-node N -m pyshard train`.

    Example: pyshard train small --data faces --output run
    """
    if init is not None and resume is not None:
        raise typer.BadParameter("pass --init or --resume, not both.")
    for package in ("torch", "PIL", "simplejpeg", "tensorboard"):
        import_optional(package, "Training", extra="train")
    from pyshard.trainer.loop import Paths, Trainer
    from pyshard.trainer.ranks import connect
    from pyshard.trainer.recipe import read_recipe

    recipe = read_recipe(config, changes or ())
    paths = Paths(
        data=data, output=output, pairs=pairs or (), init=init, resume=resume, log_dir=log_dir
    )
    with connect(device) as ranks:
        Trainer(recipe, paths, ranks, _say).run()

"""The arguments and options that several commands share, and their parsing."""

import functools
import inspect
import io
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pyshard.cli import display

# Paths are taken as strings, since pathlib would turn s3://bucket into the folder s3:/bucket.
Destination = Annotated[str, Argument(metavar="DST", help="The folder to write, or its URL.")]
WorldSize = Annotated[int | None, Option(min=1, metavar="N", help="Ranks to write for.")]
Dtype = Annotated[
    str | None, Option(metavar="T", help="Cast to float32, float16, bfloat16 or float64.")
]
MomentumScale = Annotated[
    float | None, Option(metavar="X", help="Multiply the head's momentum by this.")
]
GpusPerNode = Annotated[
    int | None,
    Option(min=1, metavar="N", help="GPUs on each node, for tface and arcface-torch-2021."),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace what is at the destination. Other files there stay.")
]
Strict = Annotated[
    bool, Option(help="Refuse to drop optimizer state or a schedule that cannot be carried.")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")]
Events = Annotated[
    str | None,
    Option(metavar="FILE", help="Append run events to this file, as JSON lines."),
]

InputSize = Annotated[
    str | None, Option(metavar="C,H,W", help="The size of one image, if it is not recorded.")
]
Rgb = Annotated[bool, Option("--rgb", help="The model takes RGB images.")]
Bgr = Annotated[bool, Option("--bgr", help="The model takes BGR images.")]
Key = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The part of the checkpoint, such as state_dict.ema, if several fit."
    ),
]
Trust = Annotated[
    bool, Option("--trust", help="Read TorchScript and pickled modules, which can run code.")
]


def input_file(description: str) -> Any:
    return Option(metavar="FILE", help=description)


Model = Annotated[
    str, Argument(metavar="MODEL", help="A run, a checkpoint, an .onnx or an .xml file.")
]
Skip = Annotated[
    str | None, input_file("The images to leave out, by the index that begins each line.")
]
Landmarks = Annotated[
    str | None, input_file("A line for each image: its name and five points, to align it by.")
]

_SOURCE = Annotated[
    str,
    Argument(
        metavar="SRC",
        help="A checkpoint's folder or file, or a pattern such as 'fc_*.npy', by path or URL.",
    ),
]
_READER = {
    "format": Annotated[
        str | None, Option(metavar="NAME", help="Which format to read, if SRC holds several.")
    ],
    "num_classes": Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="The true class count of SRC, to remove padding or to confirm it.",
        ),
    ],
    "sub_centres": Annotated[
        int | None,
        Option(min=1, metavar="K", help="In a trainer's SRC, K adjacent rows are one class."),
    ],
    "head": Annotated[
        str | None, Option(metavar="NAME", help="Which head to read, if SRC holds several.")
    ],
    "prefix": Annotated[
        str | None, Option(metavar="NAME", help="Which checkpoint, if SRC holds several.")
    ],
    "key": Annotated[
        str | None,
        Option(metavar="NAME", help="The key of the centres, if the files of SRC leave that open."),
    ],
    "class_axis": Annotated[
        int | None,
        Option(min=0, max=1, metavar="0|1", help="0 if a row of SRC is a class, 1 if a column is."),
    ],
    "backbone": Annotated[
        str | None, Option(metavar="NAME", help="Which module of SRC is the backbone.")
    ],
    "per_class": Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Another tensor that has a row for each class. Repeatable."),
    ],
    "shared": Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A tensor that has that length only by chance. Repeatable."),
    ],
}


def with_parameters(
    command: Callable[..., None], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    """Have typer see these parameters in a wrapper that takes keywords."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def reads_checkpoint(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, the source, by SRC and the reader's options."""

    @functools.wraps(command)
    def wrapper(src: str, **arguments: Any) -> None:

        from pyshard.checkpoint.formats.common.format import ReadOptions
        from pyshard.checkpoint.opening import CheckpointSource

        given = {name: arguments.pop(name) for name in _READER}
        options = ReadOptions(**{name: value for name, value in given.items() if value is not None})
        command(CheckpointSource(src, options), **arguments)

    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    _, *own = inspect.signature(command).parameters.values()
    reader = [parameter(name, default=None, annotation=kind) for name, kind in _READER.items()]
    return with_parameters(wrapper, [parameter("src", annotation=_SOURCE), *own, *reader])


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


def input_options(size: str | None, rgb: bool, bgr: bool) -> dict[str, Any]:
    """Return the fields of an ImageInput that these options give."""
    if rgb and bgr:
        raise typer.BadParameter("pass --rgb or --bgr, not both.")
    fields: dict[str, Any] = {"order": "rgb" if rgb else "bgr"} if rgb or bgr else {}
    if sizes := _numbers(size, int, "--input-size", "sizes such as 3,112,112"):
        fields["size"] = tuple(sizes)
    return fields


def step_to_use(path: str, quiet: bool) -> str:
    """Return the best or newest step if `path` is a run's folder, and say which that is."""
    from pyshard import find_checkpoint
    from pyshard.storage.paths import shown

    found = find_checkpoint(path, best=True)
    if found != path and not quiet:
        display.say("note", f"Using {shown(found)}.")
    return found


def per_channel(text: str | None, option: str) -> list[float] | None:
    return _numbers(text, float, option, "one number, or one for each channel")


def fraction(text: str, option: str) -> float:
    number, percent, rest = text.strip().partition("%")
    try:
        value = float(number) / (100 if percent else 1)
    except ValueError:
        value = -1
    if rest or not 0 <= value <= 1:
        problem = f"expected a fraction such as 0.005, or 0.5%, got {text!r}."
        raise typer.BadParameter(problem, param_hint=option)
    return value


@contextmanager
def _quiet_native_code() -> Iterator[None]:
    """Hide the whole graph that torch's C++ prints when it cannot export an operator."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(1), "wb") as original:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 1)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide what NNCF and the converters print, and their logs of each route's failure."""
    logger = logging.getLogger("torch")
    loggers = [logger, *(logger.getChild(name) for name in ("onnx", "_dynamo", "export", "fx"))]
    loggers.append(logging.getLogger("onnxscript"))
    levels = [each.level for each in loggers]
    for each in loggers:
        each.setLevel(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()), _quiet_native_code():
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)

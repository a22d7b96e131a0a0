"""What the commands that run a backbone share."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer
from typer import Option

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
    """The fields of an ImageInput that these options give."""
    if rgb and bgr:
        raise typer.BadParameter("pass --rgb or --bgr, not both.")
    fields: dict[str, Any] = {"order": "rgb" if rgb else "bgr"} if rgb or bgr else {}
    if sizes := _numbers(size, int, "--input-size", "sizes such as 3,112,112"):
        fields["size"] = tuple(sizes)
    return fields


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
def libraries_hushed() -> Iterator[None]:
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

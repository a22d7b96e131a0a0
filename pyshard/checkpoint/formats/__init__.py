"""The checkpoint formats. Each module or folder here registers its own in a list, `FORMATS`."""

import pkgutil
from functools import cache
from importlib import import_module

from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.formats.common import torch_run
from pyshard.checkpoint.formats.common.format import Format, WritableFormat
from pyshard.checkpoint.run import Run, Tensors
from pyshard.errors import ArgumentError


@cache
def everything() -> dict[str, Format]:
    formats = {}
    for module in pkgutil.iter_modules(__path__):
        if module.name != "common":
            for format in import_module(f"{__name__}.{module.name}").FORMATS:
                formats[format.name] = format
    return formats


def named(name: str) -> Format:
    if not isinstance(name, str) or name not in everything():
        raise ArgumentError(
            f"There is no format {name!r}. There are: {', '.join(everything())}. insightface's "
            "trainers use arcface-torch and arcface-paddle."
        )
    return everything()[name]


def writable(name: str) -> WritableFormat:
    format = named(name)
    if not isinstance(format, WritableFormat):
        others = [name for name, f in everything().items() if isinstance(f, WritableFormat)]
        raise ArgumentError(
            f"The {name} format is only read, since no trainer loads it back. Pass another as "
            f"format (pyshard convert --to): {', '.join(others)}."
        )
    return format


def read_run(contents: Contents, weights: Tensors) -> Run:
    """Read the run as its original trainer means it, whichever format it was found in."""
    if contents.origin in everything():
        return everything()[contents.origin].read_run(contents, weights)
    return torch_run.read_run(contents, weights)

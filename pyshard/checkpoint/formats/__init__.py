"""One module for each family of trainers. Each lists its formats in `FORMATS`."""

import pkgutil
from functools import cache
from importlib import import_module

from pyshard.checkpoint.format import Format, WritableFormat
from pyshard.errors import ArgumentError


@cache
def everything() -> dict[str, Format]:
    modules = (import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
    return {format.name: format for module in modules for format in module.FORMATS}


def named(name: str) -> Format:
    if not isinstance(name, str) or name not in everything():
        raise ArgumentError(f"There is no format {name!r}. There are: {', '.join(everything())}.")
    return everything()[name]


def writable(name: str) -> WritableFormat:
    if not isinstance(format := named(name), WritableFormat):
        others = [name for name, f in everything().items() if isinstance(f, WritableFormat)]
        raise ArgumentError(
            f"The {name} format is only read, since no trainer loads it back. Pass another as "
            f"format (pyshard convert --to): {', '.join(others)}."
        )
    return format

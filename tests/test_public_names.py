"""Programs depend on these. A release may add to the file, but never change or drop a line."""

import inspect
import re
from pathlib import Path

import typer.main

import pyshard
from pyshard.cli.commands import app
from pyshard.integrations import lightning

PINNED = Path(__file__).with_name("data") / "public-names.txt"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub(r" at 0x\w+", "", str(bare))


def describe(name, value):
    if isinstance(value, type) and (
        issubclass(value, BaseException) or value is pyshard.Checkpoint
    ):
        yield name
    else:
        yield name + signature(value)
    ours = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("pyshard")]
    for member in sorted({key for kind in ours for key in vars(kind) if key[0] != "_"}):
        inner = getattr(value, member)
        yield f"{name}.{member}{signature(inner) if callable(inner) else ''}"


def public_names():
    for module in (
        pyshard,
        pyshard.optim,
        pyshard.compat,
        pyshard.data,
        pyshard.models,
        pyshard.paddle,
        lightning,
    ):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(["pyshard", name, *(x for each in command.params for x in each.opts)])


def test_the_public_names_are_those_that_are_pinned():
    assert list(public_names()) == PINNED.read_text().splitlines()

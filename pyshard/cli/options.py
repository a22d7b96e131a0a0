"""Arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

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
    Option(
        min=1, metavar="N", help="For trainers that load each shard onto the GPU that it names."
    ),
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


def input_file(description: str) -> Any:
    return Option(metavar="FILE", help=description)


_SOURCE = Annotated[
    str,
    Argument(
        metavar="SRC",
        help="A checkpoint's folder or file, or a pattern such as 'fc_*.npy', by path or URL.",
    ),
]
_READER = {
    "format": Annotated[
        str | None, Option(metavar="NAME", help="Source: its format, if the folder holds several.")
    ],
    "num_classes": Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Source: its class count. Padded formats need it; others check it.",
        ),
    ],
    "head": Annotated[
        str | None, Option(metavar="NAME", help="Source: which head, if there are several.")
    ],
    "prefix": Annotated[
        str | None, Option(metavar="NAME", help="Source: which checkpoint, if there are several.")
    ],
    "key": Annotated[
        str | None,
        Option(metavar="NAME", help="Source: the centres' name, in plain shards or DCP."),
    ],
    "class_axis": Annotated[
        int | None,
        Option(
            min=0, max=1, metavar="0|1", help="Source: 0 if a row is a class, 1 if a column is."
        ),
    ],
    "backbone": Annotated[
        str | None, Option(metavar="NAME", help="Source: which module is the backbone.")
    ],
    "per_class": Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Source: a tensor with an entry for each class. Repeatable."),
    ],
    "shared": Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Source: a tensor that only looks per class. Repeatable."),
    ],
}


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
    parameters = [parameter("src", annotation=_SOURCE), *own, *reader]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper

"""The pack command. Its docstring is the help text."""

from typing import Annotated

import typer
from typer import Argument, Option

from pyshard.cli import display
from pyshard.cli.options import Landmarks, Quiet, Skip, input_file


def pack(
    source: Annotated[
        list[str],
        Argument(
            metavar="SOURCE... OUT",
            help="Folders with a folder for each person, list files or RecordIO sets, and then "
            "the new folder to write.",
        ),
    ],
    held_out: Annotated[
        int, Option(min=0, metavar="N", help="Keep N people out of training, as pairs.bin.")
    ] = 0,
    label_map: Annotated[
        str | None, input_file("A line for each class: its new class, or -1 to drop it.")
    ] = None,
    join: Annotated[
        str | None, input_file("Lines that begin with two classes to join, as an audit writes.")
    ] = None,
    skip: Skip = None,
    landmarks: Landmarks = None,
    decode: Annotated[
        bool, Option("--decode", help="Check each JPEG by decoding it, which is slower.")
    ] = False,
    quiet: Quiet = False,
) -> None:
    """Pack labelled images as a RecordIO training set.

    Example: pyshard pack photographs faces --held-out 10
    """
    if len(source) < 2:
        raise typer.BadParameter("expected one or more sources, and then OUT.")
    if join is not None and label_map is not None:
        raise typer.BadParameter("pass --join or --label-map, not both.")
    from pyshard.data import packing
    from pyshard.storage.paths import as_path, locate

    sources = [as_path(path, "SOURCE", is_read=True) for path in source[:-1]]
    options = packing.PackOptions(
        held_out=held_out,
        label_map=None if label_map is None else locate(label_map, "--label-map"),
        join=None if join is None else locate(join, "--join"),
        skip=None if skip is None else locate(skip, "--skip"),
        landmarks=None if landmarks is None else locate(landmarks, "--landmarks"),
        decodes=decode,
    )
    with display.progress("Packing", quiet, in_bytes=False) as progress:
        out = as_path(source[-1], "OUT")
        report = packing.pack(sources, out, options, progress or (lambda *_: None))
    if quiet:
        return
    display.show(f"Wrote {out}: {report.images:,} images in {report.classes:,} classes.")
    if report.pairs:
        display.show(
            f"{packing.PAIRS_FILE} has {report.pairs:,} pairs of {held_out:,} other people."
        )
    display.left_out(report.left_out)
    if report.repeated_names:
        display.show(
            f"{report.repeated_names:,} names are in several sources. Each is a class of its own, "
            "unless --label-map joins them."
        )

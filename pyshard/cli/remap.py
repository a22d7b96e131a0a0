"""The remap command. Its docstring is the help text."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import pyshard
from pyshard.cli import display
from pyshard.cli.options import (
    Destination,
    Overwrite,
    Quiet,
    Strict,
    WorldSize,
    input_file,
    reads_checkpoint,
    step_to_use,
)
from pyshard.errors import ArgumentError

if TYPE_CHECKING:
    from pyshard.checkpoint.opening import CheckpointReader, CheckpointSource
    from pyshard.storage.output import Staging
    from pyshard.storage.store import Location


@reads_checkpoint
def remap(
    source: "CheckpointSource",
    dst: Destination,
    old_names: Annotated[
        str | None, input_file("The identities of the old classes, one a line, in order.")
    ] = None,
    new_names: Annotated[
        str | None, input_file("The same for the new classes. Unknown names are added.")
    ] = None,
    join: Annotated[
        str | None,
        input_file("Lines of two classes to join, as an audit writes. With names, 'old, new'."),
    ] = None,
    column: Annotated[
        list[int] | None,
        Option(min=0, metavar="N", help="The names' column, from 1; 0 takes whole lines."),
    ] = None,
    skip_lines: Annotated[
        list[int] | None, Option(min=0, metavar="N", help="The lines of a title above a list.")
    ] = None,
    different_people: Annotated[
        bool, Option("--different-people", help="Confirm that no dropped name is an added one.")
    ] = False,
    keep: Annotated[
        str | None, input_file("The old classes to keep, one a line, in their new order.")
    ] = None,
    drop: Annotated[str | None, input_file("The old classes to drop, one a line.")] = None,
    mapping: Annotated[
        str | None, input_file("A line for each old class: its new class, or -1.")
    ] = None,
    append: Annotated[
        int, Option(min=0, metavar="N", help="Add this many classes at the end.")
    ] = 0,
    new_centres: Annotated[
        str | None, input_file("A .npy with a row for each added class.")
    ] = None,
    seed: Annotated[
        int, Option(min=0, metavar="N", help="For random centres of added classes.")
    ] = 0,
    label_map: Annotated[
        str | None, input_file("Write each old class's new one here, as for --mapping.")
    ] = None,
    to: Annotated[str | None, Option(metavar="FORMAT", help="By default the source's.")] = None,
    world_size: WorldSize = None,
    strict: Strict = True,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Keep, drop, reorder, join and add classes.

    Say which by --old-names with --new-names, or by --keep, --drop, --mapping or --join.
    Give --column or --skip-lines twice if the old and the new list need different values.

    Example: pyshard remap run grown --old-names old.txt --new-names new.txt
    """
    import numpy as np

    from pyshard.checkpoint.operations.remap import MAX_ADDED
    from pyshard.data.joins import joining_mapping, read_groups
    from pyshard.data.lists import read_rows
    from pyshard.data.mappings import read_mapping, read_selection
    from pyshard.data.names import match_names
    from pyshard.storage.paths import as_path, locate
    from pyshard.storage.text import write_text

    has_names = old_names is not None
    ways = [
        way for way in (old_names if has_names else join, keep, drop, mapping) if way is not None
    ]
    has_one_way = len(ways) == 1 or (not ways and append > 0)
    needs_names = column or different_people
    if not has_one_way or has_names != (new_names is not None) or (needs_names and not has_names):
        raise typer.BadParameter(
            "pass --old-names with --new-names (and --join, --column or --different-people), or "
            "one of --keep, --drop, --mapping and --join, or --append."
        )
    column, skip_lines = column or [], skip_lines or []
    if max(len(column), len(skip_lines)) > len(ways) + has_names:
        raise typer.BadParameter("pass --column and --skip-lines at most once for each list.")
    source = replace(source, path=step_to_use(os.fsdecode(source.path), quiet))
    old_count = source.opened.head.num_classes
    added: list[str] = []
    if has_names:
        targets, count, added = match_names(
            locate(old_names, "--old-names"),
            locate(new_names, "--new-names"),
            None if join is None else locate(join, "--join"),
            old_count,
            columns=column,
            skip_lines=skip_lines,
            different_people=different_people,
        )
    else:
        if mapping is not None:
            targets = read_mapping(locate(mapping, "--mapping"), old_count, MAX_ADDED, *skip_lines)
        elif join is not None:
            rows = read_rows(locate(join, "--join"))
            targets = joining_mapping(read_groups(rows, old_count, (), *skip_lines))
        elif ways:
            selection = locate(ways[0], "--drop" if keep is None else "--keep")
            targets = read_selection(selection, old_count, keep is not None, *skip_lines)
        else:
            targets = np.arange(old_count)
        count = int(targets.max()) + 1
    centres = None if new_centres is None else _read_centres(locate(new_centres, "--new-centres"))
    staging = None
    if label_map is not None:
        path = as_path(label_map, "--label-map")
        staging = _stage_label_map(path, locate(dst, "DST"), source.opened, overwrite)
    with display.writing(dst, quiet) as progress:
        pyshard.remap(
            source,
            dst,
            targets,
            num_classes=count + append,
            new_centres=centres,
            seed=seed,
            format=to,
            world_size=world_size,
            strict=strict,
            overwrite=overwrite,
            progress=progress,
        )
    if staging is not None:
        write_text(staging, "".join(f"{new}\n" for new in targets.tolist()))
    if not quiet:
        display.show(_outcome(targets, count + append))
        if added:
            display.show(f"The first added name is {added[0]!r}, and the last {added[-1]!r}.")


def _read_centres(path: "Location") -> Any:
    from pyshard.checkpoint.io import containers
    from pyshard.checkpoint.io.arrays import LazyArray
    from pyshard.checkpoint.io.source import SourceFile

    file = SourceFile(path)
    array = containers.load(file)
    if not isinstance(array, LazyArray):
        raise file.error("must hold one array, with a row for each new class.")
    return array.load()


def _stage_label_map(
    path: Path, output: "Location", source: "CheckpointReader", overwrite: bool
) -> "Staging":
    """Check that the label map can be written, before the checkpoint is."""
    from pyshard.checkpoint.operations.output import require_apart
    from pyshard.storage.paths import locate

    destination = locate(path, "label_map")
    require_apart(destination, [source.result], is_folder=False)
    if destination.resolved().is_within(output.resolved()) and path.suffix not in (".txt", ".csv"):
        raise ArgumentError(f"{path} could replace part of the new checkpoint. Name a .txt file.")
    if not next(parent for parent in path.resolve().parents if parent.exists()).is_dir():
        raise ArgumentError(f"{path} cannot be written: part of it is a file, not a folder.")
    staging = destination.stage_file(overwrite=overwrite)
    staging.check()
    return staging


def _outcome(targets: Any, new_count: int) -> str:
    import numpy as np

    _, uses = np.unique(targets[targets >= 0], return_counts=True)
    joined = uses[uses > 1]
    joins = f"{joined.sum():,} joined into {len(joined):,}, " if len(joined) else ""
    return (
        f"{len(targets):,} classes became {new_count:,}: {(uses == 1).sum():,} kept, "
        f"{(targets < 0).sum():,} dropped, {joins}{new_count - len(uses):,} added."
    )

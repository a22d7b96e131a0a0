"""The remap command. Its docstring is the help text."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import pyshard
from pyshard.cli import display
from pyshard.cli.options import (
    Destination,
    Overwrite,
    Quiet,
    WorldSize,
    input_file,
    reads_checkpoint,
)

if TYPE_CHECKING:
    from pyshard.checkpoint.opened import Unopened


@reads_checkpoint
def remap(
    source: "Unopened",
    dst: Destination,
    old_names: Annotated[
        str | None, input_file("The identities of the old classes, one a line, in order.")
    ] = None,
    new_names: Annotated[
        str | None, input_file("The same for the new classes. Unknown names are added.")
    ] = None,
    join: Annotated[
        str | None, input_file("With names: lines of 'old name, new name' for duplicates.")
    ] = None,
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
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Keep, drop, reorder, join and add classes.

    Say which by --old-names with --new-names, or by --keep, --drop or --mapping.
    """
    import numpy as np

    from pyshard.cli import class_lists
    from pyshard.cli.lists.names import match_names
    from pyshard.storage.paths import as_path, locate

    ways = [way for way in (old_names, keep, drop, mapping) if way is not None]
    has_one_way = len(ways) == 1 or (not ways and append > 0)
    has_names = old_names is not None
    names_are_paired = has_names == (new_names is not None) and (has_names or join is None)
    if not has_one_way or not names_are_paired:
        raise typer.BadParameter(
            "pass --old-names with --new-names (and --join), or one of --keep, --drop and "
            "--mapping, or --append."
        )
    old_count = source.opened.head.num_classes
    if has_names:
        old, new = locate(old_names, "--old-names"), locate(new_names, "--new-names")
        joins = None if join is None else locate(join, "--join")
        targets, count = match_names(old, new, joins, old_count)
    else:
        if mapping is not None:
            targets = class_lists.read_mapping(locate(mapping, "--mapping"), old_count)
        elif ways:
            selection = locate(ways[0], "--drop" if keep is None else "--keep")
            targets = class_lists.read_selection(selection, old_count, keep=keep is not None)
        else:
            targets = np.arange(old_count)
        count = int(targets.max()) + 1
    centres = None
    if new_centres is not None:
        centres = class_lists.read_centres(locate(new_centres, "--new-centres"))
    map_path = None if label_map is None else as_path(label_map, "--label-map")
    output = locate(dst, "DST")
    with (
        class_lists.writing_label_map(targets, map_path, output, source.opened, overwrite),
        display.writing(dst, quiet) as progress,
    ):
        pyshard.remap(
            source,
            dst,
            targets,
            num_classes=count + append,
            new_centres=centres,
            seed=seed,
            format=to,
            world_size=world_size,
            overwrite=overwrite,
            progress=progress,
        )
    if not quiet:
        display.show(_outcome(targets, count + append))


def _outcome(targets: Any, new_count: int) -> str:
    import numpy as np

    _, uses = np.unique(targets[targets >= 0], return_counts=True)
    return (
        f"{len(targets):,} classes became {new_count:,}: {(uses == 1).sum():,} kept, "
        f"{(targets < 0).sum():,} dropped, {uses[uses > 1].sum():,} joined into "
        f"{(uses > 1).sum():,}, {new_count - len(uses):,} added."
    )

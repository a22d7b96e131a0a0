"""Checks an operation's destination, streams the output there, and commits it."""

from collections.abc import Callable, Sequence
from typing import Any

from pyshard.checkpoint import detection, sub_centres
from pyshard.checkpoint.contents import Contents, ReadResult
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import WritableFormat, WriteOptions
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.sink import Progress, ProgressMeter, Sink, staged_output
from pyshard.checkpoint.io.source import MAX_SHARDS
from pyshard.errors import ArgumentError, ExistsError, integer, listed
from pyshard.storage.output import Replacement, Staging
from pyshard.storage.store import Location


def rank_count(value: int | None, name: str) -> int | None:
    if value is None:
        return None
    count = integer(value, name, 1)
    if count > MAX_SHARDS:
        raise ArgumentError(f"{name} must be at most {MAX_SHARDS}, got {count}.")
    return count


def require_apart(destination: Location, sources: Sequence[ReadResult], *, is_folder: bool) -> None:
    """Refuse a destination that overlaps a source, so that no source is ever modified."""
    target = destination.resolved()
    for source in sources:
        # Plain shards may lie in any folder, which is then not theirs alone.
        has_own_folder = source.format != PLAIN.name
        is_inside = is_folder and has_own_folder and target.is_within(source.location.resolved())
        if is_inside or _holds_a_file_of(target, source):
            raise ArgumentError(
                f"The destination {destination} overlaps {source.location}, which is being read. "
                "Write to another place."
            )


def _holds_a_file_of(target: Location, source: ReadResult) -> bool:
    for file in source.files:
        # Both a link and what it points to belong to the source.
        link = file.location.parent.resolved() / file.name
        if link.is_within(target) or file.location.resolved().is_within(target):
            return True
    return False


def stage_checkpoint(
    destination: Location, format: WritableFormat, *, overwrite: bool, is_shared: bool = False
) -> Staging:
    """Stage a folder that replaces at most one checkpoint, or none if `is_shared`."""

    def find_obsolete(folder: Location) -> list[str]:
        found = detection.list_checkpoints(Folder(folder))
        if len(found) == 1:
            return found[0].names
        if is_shared and not found:
            return []
        raise ExistsError(
            f"{destination} holds {listed(found) or 'no checkpoint that pyshard knows'}, and only "
            "a single checkpoint is ever replaced. Choose another destination."
        )

    replacement = Replacement(
        overwrite=overwrite,
        find_obsolete=find_obsolete,
        manifest=format.manifest,
        unique_names=format.unique_names,
        is_shared=is_shared,
    )
    return destination.stage_folder(replacement)


def bytes_in(node: Any) -> int:
    return sum(array.nbytes for array in tree.all_nodes(node) if isinstance(array, LazyArray))


def _expected_bytes(contents: Contents, target: WritableFormat) -> int:
    total = bytes_in([[head.tensors for head in contents.heads.values()], contents.sidecars])
    if contents.run is not None:
        return total + bytes_in([contents.run.weights, contents.run.moments])
    if target.repeats_state:
        return total + contents.world_size * bytes_in(contents.state)
    if target.roles is None:
        return total + bytes_in(contents.state)
    return total  # The state is in the sidecars.


def write_checkpoint(
    contents: Contents,
    target: WritableFormat,
    staging: Staging,
    *,
    options: WriteOptions,
    progress: Progress | None,
    prepare: Callable[[Sink], None] | None = None,
) -> None:
    """Write contents that have been adapted to the target, and commit them."""
    with staged_output(staging, ProgressMeter(progress, _expected_bytes(contents, target))) as sink:
        if contents.format_extras:
            for payload in contents.format_extras.sidecar_payloads:
                sink.reader.require(payload)
        if prepare:
            prepare(sink)
        sub_centres.write_count(contents, sink)
        target.write(contents, sink, options)
        target.write_sidecars(contents, sink)

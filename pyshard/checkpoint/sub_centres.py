"""Records how many sub-centres a head has, in formats that have no place for that.

Our own head keeps a class's sub-centres side by side in one row, and counts them in an entry of its
state dict. Trainers keep a row for each sub-centre and no count, so a file beside theirs has it.
"""

import json
from collections.abc import Callable
from dataclasses import replace

from pyshard.checkpoint.contents import SUB_CENTRES, Contents, ReadResult, StoredHead
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import Format, ReadOptions
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.io.tree import checked
from pyshard.errors import ArgumentError, CheckpointError, listed, probing

FILE = "sub_centres.json"


def write_count(contents: Contents, sink: Sink) -> None:
    """Write the count beside a trainer's files, if they have a row for each sub-centre."""
    heads = contents.heads.values()
    counts = {head.sub_centres if head.is_stacked else 1 for head in heads}
    if len(counts) > 1:
        raise ArgumentError(
            "The heads differ in sub_centres, which only the pyshard format can record. Write that "
            "format, or choose one head (--head)."
        )
    if (count := counts.pop()) > 1:
        record = {SUB_CENTRES: count, "num_classes": sorted(head.num_classes for head in heads)}
        sink.write(FILE, json.dumps(record).encode() + b"\n")


def read_with_count(
    format: Format, folder: Folder, prefix: str, options: ReadOptions
) -> ReadResult:
    """Read a checkpoint, with the count that `write_count` has left in its folder."""
    if FILE not in folder or format in (PLAIN, PYSHARD):
        return format.read(folder, prefix, options)
    record, file = folder.json(FILE), folder.file(FILE)
    with file.parsing("a count of sub-centres"):
        count, classes = checked(record[SUB_CENTRES], int), list(record["num_classes"])
        if count < 1:
            raise ValueError("the count is not positive")
    remedy = f"If {FILE} is left over from another run, delete it."
    try:
        result = format.read(folder, prefix, replace(options, sub_centres=count))
    except CheckpointError as error:
        error.args = (f"{error} {remedy}",)
        raise
    found = sorted(head.num_classes for head in result.contents.heads.values())
    if any(each not in classes for each in found):
        raise file.error(
            f"is for {listed(classes)} classes, but the checkpoint has {listed(found)}. Is a "
            f"rank's file missing? {remedy}"
        )
    return replace(result, next_file=None)


def _with_entry(head: StoredHead, result: ReadResult) -> StoredHead:
    """Apply the count in our own head's state dict."""
    entry = head.buffers.get(SUB_CENTRES)
    if head.sub_centres > 1 or not isinstance(entry, LazyArray) or entry.shape not in ((), (1,)):
        return head
    count, width = entry.load().item(), head.embedding_size
    if not count >= 1 or count % 1 or width % count:
        raise CheckpointError(
            f"{result.location} is damaged: it has sub_centres={count}, and rows of {width}."
        )
    return replace(head, sub_centres=int(count))


def _with_entries(result: ReadResult) -> ReadResult:
    heads = {name: _with_entry(head, result) for name, head in result.contents.heads.items()}
    return replace(result, contents=replace(result.contents, heads=heads))


def _is_recorded(result: ReadResult) -> bool:
    # Only our own head has a count of draws, and with one centre a class it has no entry.
    heads = result.contents.heads.values()
    return result.format == PYSHARD.name or any(
        head.sub_centres > 1 or "draw" in head.buffers for head in heads
    )


def read_as_declared(read: Callable[[ReadOptions], ReadResult], options: ReadOptions) -> ReadResult:
    """Read a checkpoint. A declared count applies if it records none, and otherwise must agree."""
    if options.sub_centres == 1:
        return _with_entries(read(options))
    undeclared = None
    with probing():  # Without the count, a trainer's shards may not fit its split.
        undeclared = _with_entries(read(replace(options, sub_centres=1)))
    if undeclared is None or not _is_recorded(undeclared):
        return read(options)
    counts = sorted({head.sub_centres for head in undeclared.contents.heads.values()})
    if options.sub_centres not in counts:
        remedy = "Build the head, or open the checkpoint, with that count."
        if counts == [1]:
            remedy += (
                " If it is a copy of a trainer's files that have several rows for each class, "
                "convert those again with sub_centres (--sub-centres)."
            )
        raise CheckpointError(
            f"{undeclared.location} was written with sub_centres={listed(counts)}, not "
            f"sub_centres={options.sub_centres}. {remedy}"
        )
    return undeclared


def sub_centres_hint(head: StoredHead, num_classes: int) -> str:
    """Return a sentence for an error, if the head's rows could be those of so many classes."""
    count, rest = divmod(head.num_classes, num_classes)
    if head.sub_centres > 1 or "draw" in head.buffers or rest or count < 2:
        return ""
    return f" If each class has {count} of these rows, pass sub_centres={count} (--sub-centres)."

"""Per-class tensors that a fork saves in files of its own, beside a known trainer's."""

from collections.abc import Collection, Sequence

from pyshard.checkpoint.contents import Reading
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.loose_file import LooseFile
from pyshard.checkpoint.formats.common.numbered import NUMBER
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import listed, probing

# How many families of files are looked into.
_MAX_FAMILIES = 16


def _is_per_class(folder: Folder, names: Sequence[str], reading: Reading) -> bool:
    lengths = {head.partition.sizes[0] for head in reading.contents.heads.values()}
    with probing():
        arrays = LooseFile(SourceFile(folder.location / names[0])).arrays
        return any(lengths.intersection(array.shape[:2]) for array in arrays.values())
    return False


def left_out(folder: Folder, reading: Reading, known: Collection[str]) -> list[str]:
    """A sentence, unless there are none. `known` files belong to this checkpoint or another."""
    read = [file.location.name for file in reading.files]
    # Names that differ from these in numbers alone are other saves.
    patterns = {NUMBER.sub("0", name) for name in (*known, *read)}
    families = {}
    for pattern, names in PLAIN.detect(folder).items():
        if len(names) == reading.contents.world_size and NUMBER.sub("0", names[0]) not in patterns:
            families[pattern] = names
    candidates = list(families)[:_MAX_FAMILIES]
    found = [each for each in candidates if _is_per_class(folder, families[each], reading)]
    if not found:
        return []
    return [
        f"These files hold tensors as long as a shard, but are no part of the {reading.format} "
        f"format, and are left out: {listed(found)}. Convert them by themselves, as plain shards."
    ]

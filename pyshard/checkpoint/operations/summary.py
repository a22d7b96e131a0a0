"""What `pyshard inspect` shows, as plain data."""

from typing import Any

from pyshard.checkpoint.backbones import image_input, parts, select
from pyshard.checkpoint.contents import StoredHead, describe_convention
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.opening import CheckpointReader
from pyshard.errors import probing
from pyshard.storage.paths import PathLike, locate


def provenance(source: CheckpointReader) -> list[str]:
    """Describe the source's classes and ranks, so that a missing last rank is noticed."""
    counts = " and ".join(f"{head.num_classes:,}" for head in source.heads.values())
    size = source.contents.world_size
    ranks = "1 rank" if size == 1 else f"{size} ranks"
    line = f"The source has {counts} classes on {ranks}."
    if any(head.is_unconfirmed for head in source.heads.values()):
        line += " That count is unconfirmed: pass --num-classes to check that no rank is missing."
    return [line]


def summarise(source: CheckpointReader) -> dict[str, Any]:
    contents, files = source.contents, source.files
    heads = {name: _summarise_head(head) for name, head in source.heads.items()}
    summary: dict[str, Any] = {
        "path": str(source.location),
        "format": source.format,
        "world_size": contents.world_size,
    }
    if len(heads) == 1:  # Its entries are repeated here, where scripts look first.
        summary |= heads[source.head_name]
    summary["heads"] = heads
    summary["backbone_tensors"] = len(source.backbone)
    network, notes = _network(contents)
    summary["network"] = network
    summary["state"] = [str(key) for key in contents.state]
    summary |= contents.counters()
    summary["files"] = len(files)
    summary["bytes"] = sum(file.size for file in files)
    summary["notes"] = _notes(source) + notes
    return summary


def summarise_weights(path: PathLike, question: str) -> dict[str, Any] | None:
    """Summarise a file whose centres are unknown, or return None if it has no weights."""
    location = locate(path, "The source")
    with probing():
        tree = containers.load(SourceFile(location))
        network, notes = _network(tree)
        if network is None:
            notes = [
                f"It may be a backbone alone, of a network that pyshard does not know. {question}"
            ]
        if any(parts.state_dicts(parts.Part(tree))):
            return {"path": str(location), "heads": {}, "network": network, "notes": notes}
    return None


def _network(source: Any) -> tuple[dict[str, Any] | None, list[str]]:
    """Describe the only recognised network, if there is one, and return notes on its input."""
    located = select.try_find_network(source)
    if located is None:
        return None, []
    network = located.found.network
    described = {
        "name": network.name,
        "embedding_size": network.embedding_size,
        "stored_as": located.found.family.title,
    }
    return described, image_input.DeclaredInput(source, located.part.state).notes


def _summarise_head(head: StoredHead) -> dict[str, Any]:
    tensors = {}
    for name, array in head.tensors.items():
        tensors[name] = {"shape": list(array.shape), "dtype": array.dtype.name}
    return {
        "num_classes": head.num_classes,
        "is_unconfirmed": head.is_unconfirmed,
        "embedding_size": head.embedding_size,
        "sub_centres": head.sub_centres,
        "partition": list(head.partition.sizes),
        "tensors": tensors,
        "momentum_convention": sorted(head.convention),
    }


def _notes(source: CheckpointReader) -> list[str]:
    notes = source.notes
    for head in source.heads.values():
        if head.convention and head.optimizer_state:
            notes.append(f"The optimizer state is stored {describe_convention(head.convention)}.")
    if source.contents.rank_differences:
        notes.append(f"Ranks differ in {source.contents.rank_differences}.")
    return notes

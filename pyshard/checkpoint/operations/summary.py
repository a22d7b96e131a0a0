"""What `pyshard inspect` shows, as plain data."""

from typing import Any

from pyshard.checkpoint.opened import Checkpoint
from pyshard.checkpoint.operations.adapt import describe
from pyshard.checkpoint.operations.verify import last_rank_doubt


def provenance(checkpoint: Checkpoint) -> list[str]:
    """What a source turned out to hold, so that a missing last rank does not pass unseen."""
    contents = checkpoint._contents
    counts = " and ".join(f"{head.num_classes:,}" for head in checkpoint._heads.values())
    doubt = None if checkpoint._is_counted else last_rank_doubt(contents)
    return [
        f"The source has {counts} classes on {contents.world_size} ranks.",
        *([f"Note: {doubt}"] if doubt else []),
    ]


def summarise(checkpoint: Checkpoint) -> dict[str, Any]:
    contents, notes = checkpoint._contents, list(checkpoint._contents.lost)
    heads = {}
    for name, head in checkpoint._heads.items():
        heads[name] = {
            "num_classes": head.num_classes,
            "embedding_size": head.embedding_size,
            "partition": list(head.partition.sizes),
            "tensors": {
                k: {"shape": list(x.shape), "dtype": x.dtype.name} for k, x in head.tensors.items()
            },
            "momentum_convention": sorted(head.convention),
        }
        if head.convention and head.optimizer_state:
            notes.append(f"The optimizer state is stored {describe(head.convention)}.")
    if contents.rank_differences:
        notes.append(f"Ranks differ in {contents.rank_differences}.")
    if not checkpoint._is_counted and (doubt := last_rank_doubt(contents)):
        notes.append(doubt)
    counters = {role: contents.role(role) for role in ("epoch", "global_step")}
    return {
        "path": str(contents.path),
        "format": contents.format,
        "world_size": contents.world_size,
        # A lone head's entries are repeated here, where scripts look first.
        **(next(iter(heads.values())) if len(heads) == 1 else {}),
        "heads": heads,
        "backbone_tensors": len(checkpoint.model_state),
        "state": [str(key) for key in contents.state],
        **{role: value for role, value in counters.items() if type(value) is int},
        "files": len(contents.files),
        "bytes": sum(file.size for file in contents.files),
        "notes": notes,
    }

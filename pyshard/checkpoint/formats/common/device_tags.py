"""For trainers that leave a loaded shard on whichever device its file names."""

from collections.abc import Sequence
from typing import Any

from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.errors import warn

_USUAL_NODE = 8


def gpus_seen(shards: Sequence[Shard]) -> dict[str, Any]:
    """For `Contents.native`. `gpus` is 0 if the shards were on the CPU."""
    devices = {getattr(shard.array, "device", "cpu") for shard in shards} - {"cpu"}
    return {"gpus": len(devices), "one_node": len(devices) == len(shards)}


def rank_devices(contents: Contents, gpus_per_node: int | None) -> list[str]:
    ranks, seen = range(contents.world_size), contents.native or {"gpus": 1, "one_node": True}
    if gpus_per_node is None:
        if not seen["gpus"]:
            return ["cpu" for _ in ranks]
        gpus_per_node = max(seen["gpus"], _USUAL_NODE if seen["one_node"] else 1)
        if len(ranks) > gpus_per_node:
            warn(
                f"The trainer loads each shard onto the GPU that its file names, and these assume "
                f"{gpus_per_node} GPUs per node. Pass gpus_per_node (--gpus-per-node) if not."
            )
    return [f"cuda:{rank % gpus_per_node}" for rank in ranks]

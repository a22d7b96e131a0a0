"""The device names in torch files, for trainers that load each shard onto the GPU it names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from typing_extensions import Self

from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.io.containers import torch_file
from pyshard.checkpoint.io.sink import OutputFile
from pyshard.checkpoint.io.tree import checked
from pyshard.errors import ambiguous

_USUAL_NODE = 8


@dataclass(frozen=True, kw_only=True)
class DeviceTags:
    """What a checkpoint's device names show of its machines. The defaults are for none."""

    # How many different ones they name. 0 if the shards were on the CPU.
    gpus: int = 1
    is_one_node: bool = True

    @classmethod
    def of(cls, shards: Sequence[StoredShard]) -> Self:
        devices = {getattr(shard.array, "device", "cpu") for shard in shards} - {"cpu"}
        return cls(gpus=len(devices), is_one_node=len(devices) == len(shards))

    def to_tree(self) -> dict[str, Any]:
        return {"gpus": self.gpus, "one_node": self.is_one_node}

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        return cls(gpus=max(0, checked(tree["gpus"], int)), is_one_node=bool(tree["one_node"]))

    def devices(self, world_size: int, gpus_per_node: int | None) -> list[str]:
        """Return the device name for each new rank."""
        if gpus_per_node is None:
            if self.gpus == 0:
                return ["cpu"] * world_size
            # A run on one node may not have used all of its GPUs.
            gpus_per_node = max(self.gpus, _USUAL_NODE) if self.is_one_node else self.gpus
            if self.is_one_node and world_size > gpus_per_node:
                problem = (
                    "The trainer loads each shard onto the GPU that its file names, and the source "
                    f"does not show how {world_size} ranks are spread over nodes."
                )
                raise ambiguous(problem, "gpus_per_node", "to say")
        return [f"cuda:{rank % gpus_per_node}" for rank in range(world_size)]


class Tagged(NamedTuple):
    tree: Any
    device: str


def save(tagged: Tagged, file: OutputFile) -> None:
    torch_file.save(tagged.tree, file, tagged.device)

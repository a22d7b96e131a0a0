"""A checkpoint, apart from any format: what readers produce and writers consume."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.streaming.lazy import LazyArray, Slice
from pyshard.checkpoint.streaming.source import Payload, SourceFile
from pyshard.partition import Partition

DEFAULT_HEAD = "head"
PARAMETERS = ("weight", "master_weight", "bias")
STANDARD_TENSORS = (*PARAMETERS, "momentum", "exp_avg", "exp_avg_sq", "bias_momentum")

# What a trainer may fold into its optimizer's buffers, beyond what torch's would hold.
FACTORS = {
    "negative_lr": "minus the learning rate",
    "loss_scale": "the loss scale",
    "inverse_world_size": "1 / world size",
}
Convention = frozenset[str]


@dataclass(frozen=True)
class Head:
    partition: Partition
    # Whole and classes first, whatever their layout in the files.
    tensors: dict[str, LazyArray]
    convention: Convention = frozenset()
    # Adam's count of updates.
    step: int | None = None
    # The optimizer's plain settings for this head, under torch's names.
    settings: dict[str, Any] = field(default_factory=dict)
    # State that is not per class, such as AdaFace's statistics.
    buffers: dict[str, Any] = field(default_factory=dict)
    # The centres' index in the checkpoint's optimizer, if that lists them.
    parameter: int | None = None

    @property
    def num_classes(self) -> int:
        return self.partition.num_classes

    @property
    def embedding_size(self) -> int:
        return self.tensors["weight"].shape[1]

    @property
    def optimizer_state(self) -> list[str]:
        return [name for name in self.tensors if name not in PARAMETERS]

    def shard(self, rank: int) -> dict[str, LazyArray]:
        rows = self.partition.range(rank)
        return {name: Slice(array, rows) for name, array in self.tensors.items()}


@dataclass(frozen=True)
class Contents:
    format: str
    heads: dict[str, Head]
    # Whose conventions `state` follows: "torch", "paddle", "mxnet", or "" if there is none.
    framework: str = ""
    # Everything else, as inert trees. The roles "model", "optimizer", "scheduler", "epoch" and
    # "global_step" carry between formats. The optimizer is in torch's form, by index.
    state: dict[str, Any] = field(default_factory=dict)
    # Where a role has another key in `state`.
    roles: dict[str, str] = field(default_factory=dict)

    # The trainer that `native` and `companions` belong to. They outlast a stay in our own format.
    origin: str = ""
    # What that trainer's writer needs to give the files their old form, as an inert tree.
    native: Any = None
    # Files that do not depend on the ranks or the classes, as bytes.
    companions: dict[str, LazyArray] = field(default_factory=dict)

    # The rest describes the files that were read.
    path: Path = Path()
    files: Sequence[SourceFile] = ()
    # Checksummed ranges inside the companions.
    companion_payloads: Sequence[Payload] = ()
    # Reads an old rank's own tree again, for a new rank. Keeping them all would take too much.
    rank_tree: Callable[[int], Any] | None = None
    # What differs between those trees, in words.
    rank_differences: str = ""
    # The file that one more rank would have, if nothing shows whether it is missing.
    next_file: str | None = None
    # What the files hold but cannot be carried, as sentences.
    lost: Sequence[str] = ()
    provenance: Sequence[Any] = ()

    @property
    def head(self) -> Head:
        (head,) = self.heads.values()
        return head

    @property
    def world_size(self) -> int:
        return next(iter(self.heads.values())).partition.world_size

    def role(self, name: str, default: Any = None) -> Any:
        return self.state.get(self.roles.get(name, name), default)

    def payloads(self) -> Iterator[Payload]:
        heads = [(head.tensors, head.buffers) for head in self.heads.values()]
        yield from tree.payloads([heads, self.state, self.native, self.companions])
        yield from self.companion_payloads

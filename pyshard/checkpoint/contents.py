"""A checkpoint, apart from any format: what readers produce and writers consume."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.leftovers import Leftovers, Record
from pyshard.checkpoint.run import Run
from pyshard.checkpoint.streaming.lazy import LazyArray, Slice
from pyshard.checkpoint.streaming.source import Payload, SourceFile
from pyshard.errors import CheckpointError
from pyshard.partition import Partition
from pyshard.storage.store import Location

AnyRecord = TypeVar("AnyRecord", bound=Record)

DEFAULT_HEAD = "head"
PARAMETERS = ("weight", "master_weight", "bias")
STANDARD_TENSORS = (*PARAMETERS, "momentum", "exp_avg", "exp_avg_sq", "bias_momentum")
# How the names of other per-class tensors begin: those in the head's state dict, and those from
# anywhere else. They may have any dtype and any shape after the classes, and are never cast.
BUFFER = "buffer."
EXTRA = "extra."
# The statistics of AdaFace and CurricularFace, whichever module held them.
STATISTICS = ("batch_mean", "batch_std", "t")

# What a trainer may fold into its optimizer's buffers, beyond what torch's would hold.
FACTORS = {
    "negative_lr": "minus the learning rate",
    "loss_scale": "the loss scale",
    "inverse_world_size": "1 / world size",
}
Convention = frozenset[str]


def is_extra(tensor: str) -> bool:
    """Whether it is neither a parameter nor the centres' optimizer state."""
    return tensor.startswith((BUFFER, EXTRA))


def describe(convention: Convention) -> str:
    factors = " and ".join(FACTORS[factor] for factor in sorted(convention))
    return f"multiplied by {factors}" if factors else "as torch keeps it"


@dataclass(frozen=True, kw_only=True)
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
    # Whether it may lack its last ranks, since its source did not record the class count.
    is_unconfirmed: bool = False

    @property
    def num_classes(self) -> int:
        return self.partition.num_classes

    @property
    def embedding_size(self) -> int:
        return self.tensors["weight"].shape[1]

    @property
    def optimizer_state(self) -> list[str]:
        return [name for name in self.tensors if name not in PARAMETERS and not is_extra(name)]

    def shard(self, rank: int) -> dict[str, LazyArray]:
        rows = self.partition.range(rank)
        return {name: Slice(array, rows) for name, array in self.tensors.items()}


@dataclass(frozen=True, kw_only=True)
class Contents:
    heads: dict[str, Head]
    # Whose conventions `state` follows: "torch", "paddle", "mxnet", or "" if there is none.
    framework: str = ""
    # Everything else, as inert trees. The roles "model", "optimizer", "scheduler", "epoch" and
    # "global_step" carry between formats. The optimizer is in torch's form, by index.
    state: dict[str, Any] = field(default_factory=dict)
    # Where a role has another key in `state`.
    roles: dict[str, str] = field(default_factory=dict)
    leftovers: Leftovers | None = None
    # On the way to a Paddle format, in place of both: another trainer's run, in its names.
    run: Run | None = None

    @property
    def head(self) -> Head:
        (head,) = self.heads.values()
        return head

    @property
    def world_size(self) -> int:
        return next(iter(self.heads.values())).partition.world_size

    def key_of(self, role: str) -> str:
        return self.roles.get(role, role)

    def role(self, name: str, default: Any = None) -> Any:
        return self.state.get(self.key_of(name), default)

    def counters(self) -> dict[str, int]:
        """The epoch and the global step, where they are known."""
        values = {name: self.role(name) for name in ("epoch", "global_step")}
        return {name: n for name, n in values.items() if type(n) is int and abs(n) < 2**63}

    @property
    def origin(self) -> str:
        return self.leftovers.origin if self.leftovers else ""

    @property
    def companions(self) -> dict[str, LazyArray]:
        return self.leftovers.companions if self.leftovers else {}

    @property
    def rank_differences(self) -> str:
        if self.leftovers is None or self.leftovers.per_rank is None:
            return ""
        return self.leftovers.per_rank.differences

    def record(self, kind: type[AnyRecord]) -> AnyRecord | None:
        """The record of the leftovers, whose origin must be the format that defines `kind`."""
        record = self.leftovers.record if self.leftovers else None
        if record is None or isinstance(record, kind):
            return record
        try:
            return kind.from_tree(record.to_tree())
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The checkpoint's record of its {self.origin} files is damaged: {error!r:.200}."
            ) from error

    def for_rank(self, rank: int) -> "Contents":
        """With that rank's own state and buffers, where the ranks have their own."""
        if self.leftovers is None or self.leftovers.per_rank is None:
            return self
        own = self.leftovers.per_rank.read(rank)
        heads = {}
        for name, head in self.heads.items():
            heads[name] = replace(head, buffers=own.buffers.get(name, head.buffers))
        return replace(self, heads=heads, state=self.state if own.state is None else own.state)

    def with_ranks_alike(self) -> "Contents":
        """Every rank gets `state` and the heads' `buffers`, which are rank 0's."""
        if self.leftovers is None:
            return self
        return replace(self, leftovers=replace(self.leftovers, per_rank=None))

    def payloads(self) -> Iterator[Payload]:
        """The ranges of source files that hold any of it."""
        heads = [(head.tensors, head.buffers) for head in self.heads.values()]
        record = self.leftovers.record if self.leftovers else None
        record_tree = record.to_tree() if record else None
        yield from tree.payloads([heads, self.state, record_tree, self.companions])
        if self.leftovers:
            yield from self.leftovers.companion_payloads


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Contents, with a report of the files that they came from."""

    contents: Contents
    format: str
    # The folder.
    location: Location
    files: Sequence[SourceFile]
    # The file that one more rank would have, if nothing shows whether it is missing.
    next_file: str | None = None
    # The state of training that the files hold but that cannot be read, as sentences.
    lost: Sequence[str] = ()
    # Likewise what no trainer could use, or what is no part of the checkpoint.
    left_out: Sequence[str] = ()
    # An entry for each time that pyshard has written it, if the format keeps them.
    provenance: Sequence[Any] = ()

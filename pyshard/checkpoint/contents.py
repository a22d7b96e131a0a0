"""The neutral model of a checkpoint, which every format's reader produces and writer consumes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from typing_extensions import Self

from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.arrays import LazyArray, Slice, reshaped
from pyshard.checkpoint.io.source import Payload, SourceFile
from pyshard.checkpoint.run import Run
from pyshard.errors import CheckpointError
from pyshard.partition import Partition
from pyshard.storage.store import Location

DEFAULT_HEAD = "head"
PARAMETERS = ("weight", "master_weight", "bias")
STANDARD_TENSORS = (*PARAMETERS, "momentum", "exp_avg", "exp_avg_sq", "bias_momentum")
# How the names of other per-class tensors begin: those in the head's state dict, and those from
# anywhere else. They may have any dtype and any shape after the classes, and are never cast.
BUFFER = "buffer."
EXTRA = "extra."
# The statistics of AdaFace and CurricularFace, whichever module held them.
STATISTICS = ("batch_mean", "batch_std", "t")
# The entry of our own head's state dict that counts its sub-centres, if it has several.
SUB_CENTRES = "sub_centres"

# What a trainer may fold into its optimizer's buffers, beyond what torch's would hold.
FACTORS = {
    "negative_lr": "minus the learning rate",
    "loss_scale": "the loss scale",
    "inverse_world_size": "1 / world size",
}
Convention = frozenset[str]

# The key in `Contents.state` of a list with each rank's random streams.
RNG = "_rng"


class FormatRecord(ABC):
    """What a format's writer must remember in order to give the files their old form.

    Our own format stores the tree, so its keys are part of that format and may never change.
    """

    @abstractmethod
    def to_tree(self) -> Any: ...

    @classmethod
    @abstractmethod
    def from_tree(cls, tree: Any) -> Self: ...


@dataclass(frozen=True)
class UndecodedRecord(FormatRecord):
    """Another format's record, as the pyshard format stores it without looking inside."""

    tree: Any

    def to_tree(self) -> Any:
        return self.tree

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        return cls(tree)


@dataclass(frozen=True, kw_only=True)
class RankState:
    """One rank's own copy of the state that every rank stores."""

    # In place of `Contents.state`.
    state: dict[str, Any] | None = None
    # In place of each head's buffers, by the head's name.
    buffers: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PerRankState:
    """Access to the state that differs between the ranks' files."""

    # Given a new rank, reads an old one's. Keeping them all would take too much memory.
    read: Callable[[int], RankState]
    # What differs between the ranks, in words. Empty if nothing is known to.
    differences: str


@dataclass(frozen=True, kw_only=True)
class FormatExtras:
    """What only one trainer's files hold, and only that trainer's format can write back."""

    # The trainer that they belong to. Empty if none can take them back.
    origin: str
    record: FormatRecord | None = None
    # Files that do not depend on the ranks or the classes, as bytes.
    sidecars: dict[str, LazyArray] = field(default_factory=dict)
    # Checksummed ranges inside the sidecars.
    sidecar_payloads: Sequence[Payload] = ()
    # Unlike the rest, these two do not outlast a stay in our own format.
    sidecar_trees: dict[str, Any] = field(default_factory=dict)
    per_rank: PerRankState | None = None


AnyRecord = TypeVar("AnyRecord", bound=FormatRecord)


def is_extra(tensor: str) -> bool:
    """Whether a per-class tensor is neither a parameter nor the centres' optimizer state."""
    return tensor.startswith((BUFFER, EXTRA))


def describe_convention(convention: Convention) -> str:
    factors = " and ".join(FACTORS[factor] for factor in sorted(convention))
    return f"multiplied by {factors}" if factors else "as torch keeps it"


@dataclass(frozen=True, kw_only=True)
class StoredHead:
    """A checkpoint's head: its per-class tensors, their partition, and its optimizer's settings."""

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
    # How many centres lie side by side in a row of the weight and of its optimizer state.
    sub_centres: int = 1
    # Whether its shards are to be written with a row for each sub-centre, as trainers keep them.
    is_stacked: bool = False

    @property
    def num_classes(self) -> int:
        return self.partition.num_classes

    @property
    def embedding_size(self) -> int:
        return self.tensors["weight"].shape[1] // self.sub_centres

    @property
    def optimizer_state(self) -> list[str]:
        return [name for name in self.tensors if name not in PARAMETERS and not is_extra(name)]

    def shard(self, rank: int) -> dict[str, LazyArray]:
        """Return one rank's rows of each per-class tensor, in the form to write."""
        rows = self.partition.range(rank)
        shard: dict[str, LazyArray] = {}
        for name, array in self.tensors.items():
            shard[name] = Slice(array, rows)
            if self.is_stacked and not is_extra(name):
                shape = len(rows) * self.sub_centres, self.embedding_size
                shard[name] = reshaped(shard[name], shape)
        return shard


@dataclass(frozen=True, kw_only=True)
class Contents:
    """Everything that a checkpoint holds, independent of its format."""

    heads: dict[str, StoredHead]
    # Whose conventions `state` follows: "torch", "paddle", "mxnet", or "" if there is none.
    framework: str = ""
    # Everything else, as inert trees. The roles "model", "optimizer", "scheduler", "epoch" and
    # "global_step" carry between formats. The optimizer is in torch's form, by index.
    state: dict[str, Any] = field(default_factory=dict)
    # Where a role has another key in `state`.
    roles: dict[str, str] = field(default_factory=dict)
    format_extras: FormatExtras | None = None
    # On the way to a Paddle format, in place of both: another trainer's run, in its names.
    run: Run | None = None

    @property
    def head(self) -> StoredHead:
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
        """Return the epoch and the global step, where they are known."""
        values = {name: self.role(name) for name in ("epoch", "global_step")}
        return {name: n for name, n in values.items() if type(n) is int and abs(n) < 2**63}

    @property
    def origin(self) -> str:
        return self.format_extras.origin if self.format_extras else ""

    @property
    def sidecars(self) -> dict[str, LazyArray]:
        return self.format_extras.sidecars if self.format_extras else {}

    @property
    def rank_differences(self) -> str:
        if self.format_extras is None or self.format_extras.per_rank is None:
            return ""
        return self.format_extras.per_rank.differences

    def record(self, kind: type[AnyRecord]) -> AnyRecord | None:
        """Decode the format's record. `origin` must be the format that defines `kind`."""
        record = self.format_extras.record if self.format_extras else None
        if record is None or isinstance(record, kind):
            return record
        try:
            return kind.from_tree(record.to_tree())
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The checkpoint's record of its {self.origin} files is damaged: {error!r:.200}."
            ) from error

    def for_rank(self, rank: int) -> "Contents":
        """Return the contents with one rank's own state and buffers, where ranks differ."""
        if self.format_extras is None or self.format_extras.per_rank is None:
            return self
        own = self.format_extras.per_rank.read(rank)
        heads = {}
        for name, head in self.heads.items():
            heads[name] = replace(head, buffers=own.buffers.get(name, head.buffers))
        return replace(self, heads=heads, state=self.state if own.state is None else own.state)

    def with_ranks_alike(self) -> "Contents":
        """Return the contents with rank 0's state and buffers for every rank."""
        if self.format_extras is None:
            return self
        return replace(self, format_extras=replace(self.format_extras, per_rank=None))

    def payloads(self) -> Iterator[Payload]:
        """Yield the byte ranges of the source files that hold the contents."""
        heads = [(head.tensors, head.buffers) for head in self.heads.values()]
        record = self.format_extras.record if self.format_extras else None
        record_tree = record.to_tree() if record else None
        yield from tree.payloads([heads, self.state, record_tree, self.sidecars])
        if self.format_extras:
            yield from self.format_extras.sidecar_payloads


@dataclass(frozen=True, kw_only=True)
class ReadResult:
    """What a format's reader returns: the contents, and a report on their files."""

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

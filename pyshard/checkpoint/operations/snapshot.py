"""Saving a live run: every rank writes its own shard, and rank 0 commits them all.

A framework captures a `Snapshot`. Nothing here knows which one did.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

from typing_extensions import Self

from pyshard.checkpoint import detection
from pyshard.checkpoint.contents import RNG, Contents, FormatRecord, StoredHead
from pyshard.checkpoint.formats import pyshard_format
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import WriteOptions
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.io.arrays import LazyArray, zeros
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.sink import ProgressMeter, Sink
from pyshard.checkpoint.io.tree import checked
from pyshard.checkpoint.operations.output import stage_checkpoint
from pyshard.errors import ArgumentError, ExistsError, StorageError
from pyshard.partition import Partition
from pyshard.storage.output import Draft, Staging
from pyshard.storage.store import Location

Result = TypeVar("Result")


class Team(Protocol):
    """The ranks that save together."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def run_on_all_ranks(self, work: Callable[[], Result], /) -> list[Result]:
        """Every rank's result. If the work fails anywhere, the same error is raised everywhere."""


@dataclass(frozen=True, kw_only=True)
class ResumeRecord(FormatRecord):
    """What a run that we saved needs besides its state, to go on as if unbroken."""

    # The keys of the state that are plain values, and not some object's state dict.
    plain_keys: list[str]
    # Of each head, by its name.
    seeds: dict[str, int]
    # For each optimizer's key, the index in it of each head that it trains.
    head_indices: dict[str, dict[str, int]]
    # Each head's sample rate and margin, as plain values. 0.1.0 did not record them.
    head_settings: dict[str, dict[str, Any]]
    # For each optimizer's key, its parameters' names in the state. Nor did it record these.
    names: dict[str, list[str]]

    def to_tree(self) -> Any:
        return {
            "values": self.plain_keys,
            "seeds": self.seeds,
            "optimizers": self.head_indices,
            "settings": self.head_settings,
            "parameters": self.names,
        }

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        indices = {}
        for key, heads in tree["optimizers"].items():
            indices[key] = {name: checked(index, int) for name, index in heads.items()}
        return cls(
            plain_keys=[checked(key, str) for key in tree["values"]],
            seeds={name: checked(seed, int) for name, seed in tree["seeds"].items()},
            head_indices=indices,
            names={k: [checked(x, str) for x in v] for k, v in tree.get("parameters", {}).items()},
            head_settings={k: checked(v, dict) for k, v in tree.get("settings", {}).items()},
        )


class OwnShard(NamedTuple):
    """One rank's classes of a head."""

    partition: Partition
    tensors: dict[str, LazyArray]

    def outline(self) -> StoredHead:
        """The whole head, with tensors of the right shapes but no values."""
        tensors = {}
        for name, array in self.tensors.items():
            tensors[name] = zeros((self.partition.num_classes, *array.shape[1:]), array.dtype)
        return StoredHead(partition=self.partition, tensors=tensors)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """One rank's part of a run. Its arrays may share memory with the live tensors."""

    # By the head's name.
    shards: dict[str, OwnShard]
    # An inert tree.
    random_streams: Any
    # What all ranks have alike, with outlines for heads. Only rank 0 has it.
    shared: Contents | None

    def layout(self) -> str:
        """What all ranks' snapshots must agree on."""
        heads = {}
        for name, (partition, tensors) in self.shards.items():
            heads[name] = partition.num_classes, tensors["weight"].shape[1], *tensors
        return str(heads)


class _Receipt(NamedTuple):
    """What a rank tells the others once its files are durable."""

    files: dict[str, pyshard_format.FileEntry]
    random_streams: Any


@dataclass(frozen=True, kw_only=True)
class Written:
    """Every rank's shards, in a draft that no reader sees yet."""

    staging: Staging
    draft: Draft
    token: str
    receipts: list[_Receipt]
    # Lets other jobs write to the destination again.
    release: Callable[[], None]


@contextmanager
def write(snapshot: Snapshot, destination: Location, team: Team) -> Iterator[Written]:
    """A collective call. Unless it is committed inside the block, what it wrote is discarded."""
    staging = stage_checkpoint(destination, PYSHARD, overwrite=True, is_shared=True)
    with ExitStack() as stack:
        # Not sent to the others: each rank reaches the draft by its own path.
        drafts: list[Draft] = []

        def begin() -> tuple[str, str]:
            token = pyshard_format.new_token()
            if team.rank == 0:
                _require_ours(destination.resolved())
                drafts.append(stack.enter_context(staging))
                staging.invite(token)
            return token, snapshot.layout()

        beginnings = team.run_on_all_ranks(begin)
        _require_alike([layout for _, layout in beginnings])
        token, _ = beginnings[0]

        def join() -> None:
            if team.rank != 0:
                drafts.append(_join(staging, token))

        team.run_on_all_ranks(join)
        receipts = team.run_on_all_ranks(lambda: _write_shards(snapshot, drafts[0], token, team))
        yield Written(
            staging=staging, draft=drafts[0], token=token, receipts=receipts, release=stack.close
        )


def commit(
    snapshot: Snapshot, written: Written, team: Team, run: Mapping[str, Any] | None = None
) -> None:
    """A collective call. Once it returns on any rank, the checkpoint is in place and durable.

    `run` is what a Checkpointer's step records.
    """

    def commit_on_first_rank() -> None:
        if snapshot.shared is not None:
            _write_manifest(snapshot.shared, written, run)
            entries = [entry for each in written.receipts for entry in each.files.values()]
            written.staging.commit({entry["file"]: entry["size"] for entry in entries})
            written.release()

    team.run_on_all_ranks(commit_on_first_rank)


def rehearse(destination: Location, team: Team) -> None:
    """A collective call, in which every rank writes a few bytes, and nothing is committed."""
    shard = OwnShard(
        Partition.balanced(team.world_size, team.world_size), {"weight": zeros((1, 1), "float32")}
    )
    snapshot = Snapshot(shards={"head": shard}, random_streams=None, shared=None)
    with write(snapshot, destination, team) as written:
        team.run_on_all_ranks(written.release)


def _require_ours(location: Location) -> None:
    if not location.is_folder():
        return
    for found in detection.list_checkpoints(Folder(location)):
        if found.format is not PYSHARD:
            raise ExistsError(
                f"{location} holds a checkpoint of {found}, which is not replaced. Save to another "
                "folder."
            )


def _require_alike(layouts: list[str]) -> None:
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ArgumentError(
                f"Rank 0 saves the heads {layouts[0]}, but rank {rank} saves {layout}."
            )


def _join(staging: Staging, token: str) -> Draft:
    draft = staging.join(token)
    if draft is None:
        raise StorageError(
            f"{staging.destination} is not the folder that rank 0 writes to. Every rank must pass "
            "the same path, on a file system that they share."
        )
    return draft


def _write_shards(snapshot: Snapshot, draft: Draft, token: str, team: Team) -> _Receipt:
    files = {}
    for index, shard in enumerate(snapshot.shards.values()):
        files[pyshard_format.shard_name(index, team.rank, team.world_size, token)] = shard.tensors
    with Reader() as reader:
        sink = Sink(draft, reader, ProgressMeter())
        entries = pyshard_format.write_files(files, sink)
        sink.finish()
    return _Receipt(dict(zip(snapshot.shards, entries, strict=True)), snapshot.random_streams)


def _write_manifest(shared: Contents, written: Written, run: Mapping[str, Any] | None) -> None:
    streams = [receipt.random_streams for receipt in written.receipts]
    contents = replace(shared, state=shared.state | {RNG: streams})
    entries = {}
    for name in contents.heads:
        entries[name] = [receipt.files[name] for receipt in written.receipts]
    with Reader() as reader:
        sink = Sink(written.draft, reader, ProgressMeter())
        options = WriteOptions(source="training", run=run)
        state = pyshard_format.write_manifest(contents, entries, written.token, sink, options)
        sink.finish()
    pyshard_format.require_readable(written.draft.location(state["file"]), state)

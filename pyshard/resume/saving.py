"""Saves a snapshot: every rank writes its own shard, and rank 0 commits them all."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pyshard.checkpoint import detection
from pyshard.checkpoint.contents import RNG, Contents
from pyshard.checkpoint.formats import pyshard_format
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import WriteOptions
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.io.arrays import zeros
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.sink import ProgressMeter, Sink
from pyshard.checkpoint.operations.output import stage_checkpoint
from pyshard.communicator import Communicator
from pyshard.errors import ArgumentError, ExistsError, StorageError
from pyshard.partition import Partition
from pyshard.resume.snapshot import OwnShard, Snapshot, capture
from pyshard.resume.state import TrainingState
from pyshard.storage.output import Draft, Staging
from pyshard.storage.paths import PathLike, locate
from pyshard.storage.store import Location


class _Receipt(NamedTuple):
    """What a rank tells the others once its files are durable."""

    files: dict[str, pyshard_format.FileEntry]
    random_streams: Any


@dataclass(frozen=True, kw_only=True)
class UncommittedSave:
    """Every rank's shards, in a draft that no reader sees yet."""

    staging: Staging
    draft: Draft
    token: str
    receipts: list[_Receipt]
    # Lets other jobs write to the destination again.
    release: Callable[[], None]


@contextmanager
def write(
    snapshot: Snapshot, destination: Location, comm: Communicator
) -> Iterator[UncommittedSave]:
    """Write every rank's shards into a draft, which is discarded unless the block commits it."""
    staging = stage_checkpoint(destination, PYSHARD, overwrite=True, is_shared=True)
    with ExitStack() as stack:
        # Not sent to the others: each rank reaches the draft by its own path.
        drafts: list[Draft] = []

        def begin() -> tuple[str, str]:
            token = pyshard_format.new_token()
            if comm.rank == 0:
                _require_ours(destination.resolved())
                drafts.append(stack.enter_context(staging))
                staging.invite(token)
            return token, snapshot.layout()

        beginnings = comm.run_on_all_ranks(begin)
        _require_alike([layout for _, layout in beginnings])
        token, _ = beginnings[0]

        def join() -> None:
            if comm.rank != 0:
                drafts.append(_join(staging, token))

        comm.run_on_all_ranks(join)
        receipts = comm.run_on_all_ranks(lambda: _write_shards(snapshot, drafts[0], token, comm))
        yield UncommittedSave(
            staging=staging, draft=drafts[0], token=token, receipts=receipts, release=stack.close
        )


def commit(
    snapshot: Snapshot,
    written: UncommittedSave,
    comm: Communicator,
    run: Mapping[str, Any] | None = None,
) -> None:
    """Commit a draft. Once this returns on any rank, the checkpoint is in place and durable.

    `run` is what a Checkpointer's step records.
    """

    def commit_on_first_rank() -> None:
        if snapshot.shared is not None:
            _write_manifest(snapshot.shared, written, run)
            entries = [entry for each in written.receipts for entry in each.files.values()]
            written.staging.commit({entry["file"]: entry["size"] for entry in entries})
            written.release()

    comm.run_on_all_ranks(commit_on_first_rank)


def rehearse(destination: Location, comm: Communicator) -> None:
    """Check that every rank can write to the destination. Nothing is committed."""
    shard = OwnShard(
        Partition.balanced(comm.world_size, comm.world_size), {"weight": zeros((1, 1), "float32")}
    )
    snapshot = Snapshot(shards={"head": shard}, random_streams=None, shared=None)
    with write(snapshot, destination, comm) as written:
        comm.run_on_all_ranks(written.release)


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


def _write_shards(snapshot: Snapshot, draft: Draft, token: str, comm: Communicator) -> _Receipt:
    files = {}
    for index, shard in enumerate(snapshot.shards.values()):
        files[pyshard_format.shard_name(index, comm.rank, comm.world_size, token)] = shard.tensors
    with Reader() as reader:
        sink = Sink(draft, reader, ProgressMeter())
        entries = pyshard_format.write_files(files, sink)
        sink.finish()
    return _Receipt(dict(zip(snapshot.shards, entries, strict=True)), snapshot.random_streams)


def _write_manifest(
    shared: Contents, written: UncommittedSave, run: Mapping[str, Any] | None
) -> None:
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


def save(path: PathLike, training: TrainingState) -> None:
    """Capture, write and commit a run. This is a collective call."""
    comm = training.comm
    destination = comm.run_locally(lambda: locate(path, "path"))
    snapshot = capture(training)
    with write(snapshot, destination, comm) as written:
        commit(snapshot, written, comm)

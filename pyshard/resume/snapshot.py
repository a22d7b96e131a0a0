"""Captures a framework's live objects as a snapshot that holds nothing of that framework's.

A framework captures a `Snapshot`. Nothing here knows which one did.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from typing_extensions import Self

from pyshard.checkpoint.contents import (
    BUFFER,
    RNG,
    Contents,
    FormatExtras,
    FormatRecord,
    StoredHead,
)
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.io.arrays import LazyArray, zeros
from pyshard.checkpoint.io.tree import checked
from pyshard.checkpoint.optimizer_state import HeadState, OptimizerState, our_name
from pyshard.errors import ArgumentError, listed
from pyshard.head.base import BaseHead, class_buffers, own_shard
from pyshard.partition import Partition
from pyshard.resume import matching
from pyshard.resume.state import TrainingState


@dataclass(frozen=True, kw_only=True)
class ResumeRecord(FormatRecord):
    """What a saved run needs besides its state, in order to go on as if unbroken."""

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
        """Return the whole head, with tensors of the right shapes but no values."""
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
        """Describe the heads, on which all ranks' snapshots must agree."""
        heads = {}
        for name, (partition, tensors) in self.shards.items():
            heads[name] = partition.num_classes, tensors["weight"].shape[1], *tensors
        return str(heads)


def capture(training: TrainingState) -> Snapshot:
    """Capture a run on all ranks together. Tensors on the host are not copied."""
    comm = training.comm
    comm.run_locally(training.check_for_saving)
    training.require_no_stray_shards()
    gathered = training.gather_sharded()

    def snapshot() -> Snapshot:
        shards = {name: _shard(head, training) for name, head in training.heads.items()}
        return Snapshot(
            shards=shards,
            shared=_shared(training, shards, gathered) if comm.rank == 0 else None,
            random_streams=training.codec.to_inert(training.random_streams(), RNG),
        )

    return comm.run_locally(snapshot)


def _shard(head: BaseHead, training: TrainingState) -> OwnShard:
    key, codec = training.optimizer_of(head), training.codec
    state = {} if key is None else training.optimizer_entry(training.optimizers[key], head.weight)
    rows = {name: value for name, value in state.items() if codec.is_tensor(value) and value.ndim}
    if odd := [name for name, value in rows.items() if value.shape != head.weight.shape]:
        raise ArgumentError(
            f"The optimizer {key!r} keeps {listed(odd)} for the head, which has another shape than "
            "the centres, and so cannot be resharded."
        )
    tensors = {"weight": codec.lazy(head.weight)}
    for name in sorted(rows):
        tensors[our_name(name)] = codec.lazy(rows[name])
    for name in class_buffers(head):
        tensors[BUFFER + name] = codec.lazy(getattr(head, name))
    return OwnShard(head.partition, tensors)


def _shared(
    training: TrainingState, shards: dict[str, OwnShard], gathered: Mapping[str, Any]
) -> Contents:
    to_inert = training.codec.to_inert
    state = {key: to_inert(value, f"state[{key!r}]") for key, value in training.values.items()}
    for key in training.objects:
        live = gathered[key] if key in gathered else training.state_of(key)
        state[key] = to_inert(live, f"state[{key!r}]")

    head_indices = {}
    head_states: dict[str, HeadState] = {}
    for key, live_optimizer in training.optimizers.items():
        head_indices[key] = training.head_indices(live_optimizer)
        optimizer = OptimizerState(state[key])
        for name, index in head_indices[key].items():
            optimizer, head_states[name] = optimizer.take_head(index)
        state[key] = optimizer.tree

    roles = training.roles
    outlines = {}
    for name, live_head in training.heads.items():
        head = _with_buffers(shards[name].outline(), live_head, training)
        if name in head_states:
            head = replace(head, step=head_states[name].step, settings=head_states[name].settings)
        if training.optimizer_of(live_head) == roles["optimizer"]:
            head = replace(head, parameter=head_indices[roles["optimizer"]][name])
        outlines[name] = head

    record = ResumeRecord(
        plain_keys=list(training.values),
        seeds={name: own_shard(head).seed for name, head in training.heads.items()},
        head_indices=head_indices,
        names={k: training.parameter_names(each) for k, each in training.optimizers.items()},
        head_settings={name: matching.head_settings(head) for name, head in training.heads.items()},
    )
    return Contents(
        heads=outlines,
        framework=training.framework,
        state=state,
        roles=roles,
        format_extras=FormatExtras(origin=PYSHARD.origin, record=record),
    )


def _with_buffers(head: StoredHead, live: BaseHead, training: TrainingState) -> StoredHead:
    buffers = training.head_entries(live)
    for name in ("weight", *class_buffers(live)):
        buffers.pop(name, None)
    buffers = training.codec.to_inert(buffers, "The head")
    return replace(head, buffers=buffers, sub_centres=live.sub_centres)

"""From a framework's live objects to a snapshot, which holds nothing of that framework's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyshard.checkpoint.contents import BUFFER, RNG, Contents, FormatExtras, StoredHead
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.operations.snapshot import OwnShard, ResumeRecord, Snapshot, commit, write
from pyshard.checkpoint.optimizer_state import HeadState, OptimizerState, our_name
from pyshard.errors import ArgumentError, listed
from pyshard.head.base import BaseHead, class_buffers, own_shard
from pyshard.head.state import heads
from pyshard.head.state.inventory import Inventory
from pyshard.storage.paths import PathLike, locate


def save(path: PathLike, inventory: Inventory) -> None:
    """A collective call."""
    ranks = inventory.ranks
    destination = ranks.run_locally(lambda: locate(path, "path"))
    snapshot = capture(inventory)
    with write(snapshot, destination, ranks) as written:
        commit(snapshot, written, ranks)


def capture(inventory: Inventory) -> Snapshot:
    """A collective call. Tensors on the host are not copied."""
    ranks = inventory.ranks
    ranks.run_locally(inventory.check_for_saving)
    inventory.require_no_stray_shards()
    gathered = inventory.gather_sharded()

    def snapshot() -> Snapshot:
        shards = {name: _shard(head, inventory) for name, head in inventory.heads.items()}
        return Snapshot(
            shards=shards,
            shared=_shared(inventory, shards, gathered) if ranks.rank == 0 else None,
            random_streams=inventory.trees.inert(inventory.random_streams(), RNG),
        )

    return ranks.run_locally(snapshot)


def _shard(head: BaseHead, inventory: Inventory) -> OwnShard:
    key, trees = inventory.optimizer_of(head), inventory.trees
    state = {} if key is None else inventory.optimizer_entry(inventory.optimizers[key], head.weight)
    rows = {name: value for name, value in state.items() if trees.is_tensor(value) and value.ndim}
    if odd := [name for name, value in rows.items() if value.shape != head.weight.shape]:
        raise ArgumentError(
            f"The optimizer {key!r} keeps {listed(odd)} for the head, which has another shape than "
            "the centres, and so cannot be resharded."
        )
    tensors = {"weight": trees.lazy(head.weight)}
    for name in sorted(rows):
        tensors[our_name(name)] = trees.lazy(rows[name])
    for name in class_buffers(head):
        tensors[BUFFER + name] = trees.lazy(getattr(head, name))
    return OwnShard(head.partition, tensors)


def _shared(
    inventory: Inventory, shards: dict[str, OwnShard], gathered: Mapping[str, Any]
) -> Contents:
    inert = inventory.trees.inert
    state = {key: inert(value, f"state[{key!r}]") for key, value in inventory.values.items()}
    for key in inventory.objects:
        live = gathered[key] if key in gathered else inventory.state_of(key)
        state[key] = inert(live, f"state[{key!r}]")

    head_indices = {}
    head_states: dict[str, HeadState] = {}
    for key, live_optimizer in inventory.optimizers.items():
        head_indices[key] = inventory.head_indices(live_optimizer)
        optimizer = OptimizerState(state[key])
        for name, index in head_indices[key].items():
            optimizer, head_states[name] = optimizer.take_head(index)
        state[key] = optimizer.tree

    roles = inventory.roles
    outlines = {}
    for name, live_head in inventory.heads.items():
        head = _with_buffers(shards[name].outline(), live_head, inventory)
        if name in head_states:
            head = replace(head, step=head_states[name].step, settings=head_states[name].settings)
        if inventory.optimizer_of(live_head) == roles["optimizer"]:
            head = replace(head, parameter=head_indices[roles["optimizer"]][name])
        outlines[name] = head

    record = ResumeRecord(
        plain_keys=list(inventory.values),
        seeds={name: own_shard(head).seed for name, head in inventory.heads.items()},
        head_indices=head_indices,
        names={k: inventory.parameter_names(each) for k, each in inventory.optimizers.items()},
        head_settings={name: heads.settings_of(head) for name, head in inventory.heads.items()},
    )
    return Contents(
        heads=outlines,
        framework=inventory.framework,
        state=state,
        roles=roles,
        format_extras=FormatExtras(origin=PYSHARD.origin, record=record),
    )


def _with_buffers(head: StoredHead, live: BaseHead, inventory: Inventory) -> StoredHead:
    buffers = inventory.head_entries(live)
    for name in ("weight", *class_buffers(live)):
        buffers.pop(name, None)
    return replace(head, buffers=inventory.trees.inert(buffers, "The head"))

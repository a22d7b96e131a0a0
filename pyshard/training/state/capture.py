"""From torch's live objects to a snapshot, which holds nothing of torch's."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pyshard.checkpoint.contents import BUFFER, Contents, Head
from pyshard.checkpoint.formats.native import PYSHARD
from pyshard.checkpoint.leftovers import Leftovers
from pyshard.checkpoint.operations.snapshot import RNG, OwnShard, ResumeRecord, Snapshot
from pyshard.checkpoint.optimizer_state import HeadState, OptimizerState, our_name
from pyshard.checkpoint.streaming.tensors import lazy
from pyshard.errors import ArgumentError, listed, warn
from pyshard.head.layer import own_shard
from pyshard.training import dtensors
from pyshard.training.head import PartialFC, resumable_state
from pyshard.training.rng import capture_streams
from pyshard.training.state.heads import settings_of
from pyshard.training.state.inventory import Inventory, parameters_of, state_without_heads
from pyshard.training.state.trees import inert


def capture(inventory: Inventory) -> Snapshot:
    """A collective call. No tensor is copied, but for those that FSDP2 has sharded."""
    ranks = inventory.ranks
    ranks.each(inventory.check)
    gathered = {}
    for key, value in inventory.objects.items():
        if _is_sharded_by_torch(value):
            state = _state_of(key, inventory)
            gathered[key] = dtensors.gathered(state, is_wanted=ranks.rank == 0)

    def snapshot() -> Snapshot:
        shards = {name: _shard(head, inventory) for name, head in inventory.heads.items()}
        return Snapshot(
            shards=shards,
            shared=_shared(inventory, shards, gathered) if ranks.rank == 0 else None,
            random_streams=inert(capture_streams(inventory.device), RNG),
        )

    return ranks.each(snapshot)


def _is_sharded_by_torch(value: Any) -> bool:
    if isinstance(value, Optimizer):
        return any(map(dtensors.is_dtensor, parameters_of(value)))
    return isinstance(value, nn.Module) and dtensors.is_sharded(value)


def _state_of(key: str, inventory: Inventory) -> Any:
    value = inventory.objects[key]
    return state_without_heads(value) if key in inventory.modules else value.state_dict()


def _shard(head: PartialFC, inventory: Inventory) -> OwnShard:
    key = inventory.optimizer_of(head)
    state = {} if key is None else inventory.optimizers[key].state.get(head.weight, {})
    rows = {
        name: value for name, value in state.items() if isinstance(value, Tensor) and value.ndim
    }
    if odd := [name for name, value in rows.items() if value.shape != head.weight.shape]:
        raise ArgumentError(
            f"The optimizer {key!r} keeps {listed(odd)} for the head, which has another shape than "
            "the centres, and so cannot be resharded."
        )
    tensors = {"weight": lazy(head.weight)}
    for name in sorted(rows):
        tensors[our_name(name)] = lazy(rows[name])
    for name, value in per_class_entries(head).items():
        tensors[BUFFER + name] = lazy(value)
    return OwnShard(head.partition, tensors)


def per_class_entries(head: PartialFC) -> dict[str, Tensor]:
    """What a subclass or a margin keeps for each of this rank's classes, besides the centres."""
    # Such lengths would be met by chance. All ranks must decide alike.
    if {1, head.embedding_size} & set(head.partition.sizes):
        return {}
    entries = {}
    for name, value in resumable_state(head).items():
        is_filled = isinstance(value, Tensor) and value.numel() > 0
        if name != "weight" and is_filled and value.shape[:1] == head.weight.shape[:1]:
            entries[name] = value
    return entries


def _without_other_rows(
    optimizer: OptimizerState, key: str, inventory: Inventory
) -> OptimizerState:
    """A head's other per-class parameters have rank 0's rows there, which no other rank may get."""
    names = {}
    for head_name, head in inventory.heads.items():
        if head.partition.world_size > 1:
            entries = per_class_entries(head)
            for name, parameter in head.named_parameters():
                if name in entries:
                    names[parameter] = f"{head_name}.{name}"
    parameters = parameters_of(inventory.optimizers[key])
    lost = {index: names[each] for index, each in enumerate(parameters) if each in names}
    if not lost or not any(optimizer.entries.get(index) for index in lost):
        return optimizer
    warn(
        f"The state that {key!r} keeps for {listed(lost.values())} is not saved, and will start "
        "afresh: of a head's parameters, only the centres have theirs resharded."
    )
    return optimizer.without_entries(lost)


def _shared(
    inventory: Inventory, shards: dict[str, OwnShard], gathered: dict[str, Any]
) -> Contents:
    state = {key: inert(value, f"state[{key!r}]") for key, value in inventory.values.items()}
    for key in inventory.objects:
        live = gathered[key] if key in gathered else _state_of(key, inventory)
        state[key] = inert(live, f"state[{key!r}]")

    head_indices = {}
    head_states: dict[str, HeadState] = {}
    for key, live_optimizer in inventory.optimizers.items():
        head_indices[key] = inventory.head_indices(live_optimizer)
        optimizer = OptimizerState(state[key])
        for name, index in head_indices[key].items():
            optimizer, head_state = optimizer.take_head(index)
            if name in head_states and head_state.per_class:
                warn(
                    f"Two optimizers train the head {name!r}. The state that the second, {key!r}, "
                    "keeps for its classes is not saved."
                )
                optimizer = optimizer.without_entries([index])
            head_states.setdefault(name, head_state)
        state[key] = _without_other_rows(optimizer, key, inventory).tree

    roles = inventory.roles
    heads = {}
    for name, live_head in inventory.heads.items():
        head = _with_buffers(shards[name].outline(), live_head)
        if name in head_states:
            head = replace(head, step=head_states[name].step, settings=head_states[name].settings)
        if inventory.optimizer_of(live_head) == roles["optimizer"]:
            head = replace(head, parameter=head_indices[roles["optimizer"]][name])
        heads[name] = head

    record = ResumeRecord(
        plain_keys=list(inventory.values),
        seeds={name: own_shard(head).seed for name, head in inventory.heads.items()},
        head_indices=head_indices,
        head_settings={name: settings_of(head) for name, head in inventory.heads.items()},
    )
    return Contents(
        heads=heads,
        framework="torch",
        state=state,
        roles=roles,
        leftovers=Leftovers(origin=PYSHARD.origin, record=record),
    )


def _with_buffers(head: Head, live: PartialFC) -> Head:
    buffers: dict[str, Any] = resumable_state(live)
    for name in ("weight", *per_class_entries(live)):
        del buffers[name]
    return replace(head, buffers=inert(buffers, "The head"))

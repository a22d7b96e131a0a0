"""Restores training from any format and world size. Each rank reads only its own classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pyshard.checkpoint import detection
from pyshard.checkpoint.contents import Head
from pyshard.checkpoint.detection import as_path
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.native import PYSHARD
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.opened import Checkpoint, Source, opened_expecting, warn_of_losses
from pyshard.checkpoint.operations.adapt import rescaled
from pyshard.checkpoint.streaming.lazy import LazyArray, Slice
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.tensors import read_into
from pyshard.errors import CheckpointError, listed, warn
from pyshard.head import keys
from pyshard.training.head import PartialFC
from pyshard.training.rng import restore_streams, seed_all
from pyshard.training.state import optimizer_state
from pyshard.training.state.inventory import RNG, Inventory, head_prefixes
from pyshard.training.state.trees import materialise

_COUNTERS = ("epoch", "global_step")


def _is_absent(source: Source) -> bool:
    """A damaged checkpoint is not absent: starting afresh would soon overwrite it."""
    if isinstance(source, Checkpoint | list | tuple):
        return False
    if not (path := as_path(source, "path")).is_dir():
        return not path.exists()
    folder = Folder(path)
    has_plain_shards = any(len(names) > 1 for names in PLAIN.detect(folder).values())
    return not (detection.survey(folder) or has_plain_shards)


class _Restoration:
    """Making one checks that the checkpoint fits, and changes nothing."""

    def __init__(self, checkpoint: Checkpoint, inventory: Inventory, scale: float | None) -> None:
        self._contents, self._inventory = checkpoint._contents, inventory
        # Whether `save_training_state` chose its keys.
        self._is_ours = self._contents.origin == PYSHARD.origin
        warn_of_losses(self._contents)
        self._heads, self._names = {}, {}
        self._loaded: list[Optimizer] = []
        for name, live in inventory.heads.items():
            is_lone = len(checkpoint._heads) == len(inventory.heads) == 1
            self._names[live] = next(iter(checkpoint._heads)) if is_lone else name
            head = self._match(checkpoint, self._names[live], live)
            is_trained = inventory.optimizer_of(live) is not None
            self._heads[live] = rescaled(head, frozenset(), scale, "torch") if is_trained else head
        self._keys = {key: self._stored_key(key) for key in inventory.objects}
        if absent := [key for key, stored in self._keys.items() if stored is None]:
            warn(
                f"{checkpoint.path} has nothing that torch can load for {listed(absent)}, except "
                "for the head."
            )
        for key, stored in self._keys.items():
            if stored is not None and isinstance(module := inventory.objects[key], nn.Module):
                self._check_module(key, module, self._contents.state[stored])

    def _match(self, checkpoint: Checkpoint, name: str, live: PartialFC) -> Head:
        head = (stored := checkpoint._heads).get(name)
        if head is None:
            raise CheckpointError(
                f"{checkpoint.path} has no head {name!r}. Give each head in state one of its "
                f"names: {listed(stored)}."
            )
        if (head.num_classes, head.embedding_size) != (live.num_classes, live.embedding_size):
            raise CheckpointError(
                f"{checkpoint.path} has {head.num_classes} classes of embedding size "
                f"{head.embedding_size}, but the head has {live.num_classes} of size "
                f"{live.embedding_size}. `pyshard remap` adds, drops and reorders classes; nothing "
                "can change their size."
            )
        if "bias" in head.tensors:
            warn("The checkpoint's bias is left out: a cosine head has none.")
        return replace(
            head, tensors={k: v for k, v in head.tensors.items() if not k.startswith("bias")}
        )

    def _stored_key(self, key: str) -> str | None:
        contents = self._contents
        if self._is_ours and key in contents.state:
            return key
        roles = [role for role, own in self._inventory.roles.items() if own == key]
        if isinstance(self._inventory.objects[key], Optimizer):
            roles = ["optimizer"]
        stored = contents.roles.get(roles[0], roles[0]) if roles else key
        if contents.framework != "torch" or not contents.state.get(stored):
            return None
        if self._is_ours:
            warn(f"{contents.path} has no {key!r}, so that is loaded from its {stored!r}.")
        return stored

    def _check_module(self, key: str, module: nn.Module, stored: Any) -> None:
        prefixes = head_prefixes(module)
        live = {k: v for k, v in module.state_dict().items() if not k.startswith(prefixes)}
        stored = stored if isinstance(stored, dict) else {}
        problems = [f"{k} is missing" for k in live if k not in stored]
        problems += [f"{k} is unexpected" for k in stored if k not in live]
        for name, array in stored.items():
            if (
                isinstance(array, LazyArray)
                and isinstance(live.get(name), Tensor)
                and array.shape != live[name].shape
            ):
                problems.append(f"{name} has shape {array.shape}, not {tuple(live[name].shape)}")
        if problems:
            raise CheckpointError(
                f"{self._contents.path} does not fit state[{key!r}]: {listed(problems, 4)}."
            )

    def apply(self) -> dict[str, Any]:
        contents, inventory = self._contents, self._inventory
        for key, stored in self._keys.items():
            if stored is not None:
                self._load_object(
                    key, materialise(contents.state[stored], f"{stored} in {contents.path}")
                )
        with Reader() as reader:
            for live, head in self._heads.items():
                self._load_head(live, head, reader)
        if not self._is_ours:
            counters = {name: contents.role(name) for name in _COUNTERS}
            return {name: value for name, value in counters.items() if type(value) is int}
        streams, ranks = contents.state[RNG], inventory.ranks
        if len(streams) == ranks.size:
            restore_streams(materialise(streams[ranks.rank]), inventory.device)
        else:
            old = materialise(streams[0])
            seed_all(
                keys.key(old["torch"].tolist(), old["python"][1].tolist(), ranks.size, ranks.rank)
            )
        return {key: materialise(contents.state[key]) for key in contents.native["values"]}

    def _load_object(self, key: str, state: Any) -> None:
        live, is_own_key = self._inventory.objects[key], self._is_ours and self._keys[key] == key
        if isinstance(live, nn.Module):
            live.load_state_dict(state, strict=False)  # Its keys were checked, heads apart.
        elif isinstance(live, Optimizer):
            self._load_optimizer(live, state, str(self._keys[key]))
        elif is_own_key or _is_same_kind(live.state_dict(), state):
            live.load_state_dict(state)
        else:
            warn(
                f"The stored {self._keys[key]} is of another kind than this {type(live).__name__}, "
                "which starts afresh."
            )

    def _load_optimizer(self, live: Optimizer, state: Any, stored_key: str) -> None:
        indices = {name: head.parameter for name, head in self._contents.heads.items()}
        if self._is_ours:
            indices = self._contents.native["optimizers"][stored_key]
        heads = {head.weight: indices.get(name) for head, name in self._names.items()}
        if optimizer_state.load_shared(live, state, heads, set(indices.values())):
            self._loaded.append(live)

    def _load_head(self, live: PartialFC, head: Head, reader: Reader) -> None:
        rows, centres = live.partition.range(live.rank), head.tensors["weight"]
        if live.weight.itemsize > centres.dtype.itemsize:
            centres = head.tensors.get("master_weight", centres)
        read_into(Slice(centres, rows), live.weight, reader)
        own = {"draw": live._draw, **live.state_dict()}
        stored = {
            k if k in own else f"margin.{k}": v for k, v in materialise(dict(head.buffers)).items()
        }
        if unused := [name for name in stored if name not in own]:
            warn(f"The head has no place for the checkpoint's {listed(unused)}, which is left out.")
        live.load_state_dict({k: v for k, v in stored.items() if k in own}, strict=False)
        if self._is_ours:  # So that the samples go on as they would have.
            live._shard = replace(
                live._shard, seed=self._contents.native["seeds"][self._names[live]]
            )
            live._mark()
        if (key := self._inventory.optimizer_of(live)) is not None:
            optimizer = self._inventory.optimizers[key]
            if optimizer in self._loaded or isinstance(optimizer, optimizer_state.PORTABLE):
                optimizer_state.load_rows(optimizer, live.weight, head, rows, reader)


def _is_same_kind(live: Any, stored: Any) -> bool:
    """For a scheduler, say, from another trainer."""
    names = {name for name in live if not name.startswith("_")} - {"verbose"}
    return names <= stored.keys() and len(live.get("base_lrs", ())) == len(
        stored.get("base_lrs", ())
    )


def load_training_state(
    path: Source,
    state: Mapping[str, Any],
    *,
    missing_ok: bool = False,
    momentum_scale: float | None = None,
    group: Any = None,
) -> dict[str, Any] | None:
    """Restore the objects in `state` in place, and return the stored plain values.

    A collective call. From another trainer's checkpoint, the first module that is not a head gets
    the backbone, and the values are `epoch` and `global_step` where it has them.

    Args:
        path: In any format that pyshard reads, or opened with `open_checkpoint`.
        missing_ok: Return None if there is no checkpoint yet. A damaged one still raises.
        momentum_scale: As in `convert`.
    """
    inventory = Inventory(state, group)
    ranks, plans = inventory.ranks, []

    def prepare() -> bool:
        inventory.check()
        if not (missing_ok and _is_absent(path)):
            first = next(iter(inventory.heads.values()))
            checkpoint = opened_expecting(path, lambda: first.num_classes)
            plans.append(_Restoration(checkpoint, inventory, momentum_scale))
        return bool(plans)

    if not all(found := ranks.together(prepare)):
        if any(found):
            raise CheckpointError(
                f"Rank {found.index(True)} finds a checkpoint, but rank {found.index(False)} does "
                "not. They must share the folder."
            )
        return None
    return ranks.each(plans[0].apply)

"""Restores training from any format and world size. Each rank reads only its own classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch.optim import Optimizer

from pyshard.checkpoint import detection
from pyshard.checkpoint.backbones.matching import Match
from pyshard.checkpoint.contents import Head
from pyshard.checkpoint.formats.native import PYSHARD
from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.opened import Checkpoint, Opened, Source, opened_expecting
from pyshard.checkpoint.operations import steps
from pyshard.checkpoint.operations.adapt import rescaled
from pyshard.checkpoint.operations.one_save import Hold, identity, on_one_save
from pyshard.checkpoint.operations.snapshot import RNG, ResumeRecord
from pyshard.checkpoint.optimizer_state import OptimizerState
from pyshard.checkpoint.streaming.lazy import Slice
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.tensors import read_into
from pyshard.errors import (
    AmbiguousError,
    ArgumentError,
    ChangedError,
    CheckpointError,
    PyshardError,
    listed,
    warn,
)
from pyshard.head import keys
from pyshard.storage.paths import locate
from pyshard.training.head import PartialFC, reseed
from pyshard.training.rng import restore_streams, seed_all
from pyshard.training.state import heads, module_parts, modules, optimizer_state
from pyshard.training.state.inventory import Inventory, state_without_heads
from pyshard.training.state.trees import materialise


class _Options(NamedTuple):
    momentum_scale: float | None
    key: str | None


class _HeadPair(NamedTuple):
    live: PartialFC
    stored: Head
    stored_name: str


class _Restoration:
    """Making one checks that the checkpoint fits, and changes nothing."""

    def __init__(self, source: Opened, inventory: Inventory, options: _Options) -> None:
        self.identity = identity(source)
        self._source = source
        self._contents = source.contents
        self._inventory = inventory
        # Only if `save_training_state` wrote it, and so the user chose its keys.
        self._resume: ResumeRecord | None = None
        if self._contents.origin == PYSHARD.origin:
            self._resume = self._contents.record(ResumeRecord)
        self._heads = [self._pair_head(name, options.momentum_scale) for name in inventory.heads]

        # The stored key for each live object that has one.
        self._keys: dict[str, str] = {}
        for key in inventory.objects:
            if options.key is not None and key == inventory.roles["model"]:
                continue
            if (stored_key := self._stored_key(key)) is not None:
                self._keys[key] = stored_key
        self._matches: dict[str, Match] = {}
        for key in inventory.modules:
            if (found := self._match_module(key, options.key)) is not None:
                self._matches[key] = found
        source.warn_of_losses()
        self._warn_of_absent_objects()
        self._warn_of_dropped_values()
        self._loaded_optimizers: list[Optimizer] = []

    def _warn_of_absent_objects(self) -> None:
        loaded = self._keys.keys() | self._matches.keys()
        absent = [repr(key) for key in self._inventory.objects if key not in loaded]
        if not absent:
            return
        location, framework = self._source.location, self._contents.framework
        if framework in ("torch", ""):
            reason = f"{location} holds no state for {listed(absent)}"
        else:
            reason = f"{location} is from {framework}, so its head alone is loaded, and not "
            reason += listed(absent)
        outcome = "That starts" if len(absent) == 1 else "Those start"
        warn(f"{reason}. {outcome} afresh.")

    def _warn_of_dropped_values(self) -> None:
        """Of another trainer's plain values, only the counters are returned."""
        if self._resume:
            return
        contents = self._contents
        roles = ["model", "optimizer", "scheduler", *contents.counters()]
        used = {RNG, *self._keys.values(), *map(contents.key_of, roles)}
        dropped = []
        for key, value in contents.state.items():
            is_state_dict = isinstance(value, dict) and any(tree.payloads(value))
            if key not in used and not is_state_dict:
                dropped.append(repr(key))
        if dropped:
            warn(
                f"{self._source.location} also holds {listed(dropped)}. From another trainer's "
                "checkpoint, only the integers epoch and global_step are returned."
            )

    def _pair_head(self, name: str, momentum_scale: float | None) -> _HeadPair:
        source, live = self._source, self._inventory.heads[name]
        if len(source.heads) == len(self._inventory.heads) == 1:
            name = source.head_name
        if name not in source.heads:
            raise CheckpointError(
                f"{source.location} has no head {name!r}. Give each head in state one of its "
                f"names: {listed(source.heads)}."
            )
        head = source.heads[name]
        if (head.num_classes, head.embedding_size) != (live.num_classes, live.embedding_size):
            raise CheckpointError(
                f"{source.location} has {head.num_classes} classes of embedding size "
                f"{head.embedding_size}, but the head has {live.num_classes} of size "
                f"{live.embedding_size}. `pyshard remap` adds, drops and reorders classes; nothing "
                "can change their size."
            )
        if self._resume:
            heads.warn_of_other_settings(name, live, self._resume.head_settings.get(name, {}))
        if "bias" in head.tensors:
            warn("The checkpoint's bias is left out: a cosine head has none.")
        tensors = {k: array for k, array in head.tensors.items() if not k.startswith("bias")}
        head = replace(head, tensors=tensors)
        if self._inventory.optimizer_of(live) is not None:
            head = rescaled(head, frozenset(), momentum_scale, "torch")
        return _HeadPair(live, head, name)

    def _stored_key(self, key: str) -> str | None:
        contents = self._contents
        if self._resume and key in contents.state:
            return key
        role_by_key = {own: role for role, own in self._inventory.roles.items()}
        role = "optimizer" if key in self._inventory.optimizers else role_by_key.get(key)
        stored = key if role is None else contents.key_of(role)
        if contents.framework != "torch" or not contents.state.get(stored):
            return None
        if self._resume:
            warn(f"{self._source.location} has no {key!r}, so that is loaded from its {stored!r}.")
        return stored

    def _match_module(self, name: str, backbone_key: str | None) -> Match | None:
        own = state_without_heads(self._inventory.modules[name])
        stored_key = self._keys.get(name)
        is_backbone = name == self._inventory.roles["model"]
        if is_backbone and backbone_key is not None:
            return module_parts.chosen(own, self._source, backbone_key, name)
        # What we saved under the module's own name is its state, whether or not it fits.
        is_own_key = self._resume is not None and stored_key == name
        if is_backbone and not is_own_key and self._contents.framework in ("torch", ""):
            taken = [stored for key, stored in self._keys.items() if key != name]
            return module_parts.anywhere(own, self._source, stored_key, name, taken)
        if stored_key is None:
            return None
        return module_parts.under_key(own, self._source, stored_key, name)

    def apply(self) -> dict[str, Any]:
        """Returns the plain values."""
        try:
            return self._apply()
        except PyshardError as error:
            error.args = (f"{error} The objects in state are now loaded in part.",)
            raise

    def _apply(self) -> dict[str, Any]:
        for key in self._inventory.objects:
            if key in self._matches:
                self._load_module(key)
            elif key in self._keys:
                self._load_object(key)
        with Reader() as reader:
            for pair in self._heads:
                self._load_head(pair, reader)
        if self._resume is None:
            return self._contents.counters()
        self._load_random_streams()
        return {key: materialise(self._contents.state[key]) for key in self._resume.plain_keys}

    def _load_module(self, key: str) -> None:
        live = self._inventory.modules[key]
        name = f"{key} in {self._source.location}"
        state = modules.read_state(live.state_dict(), self._matches[key], name, in_place=False)
        live.load_state_dict(state, strict=False)  # Its keys were checked, heads apart.

    def _load_object(self, key: str) -> None:
        live, stored_key = self._inventory.objects[key], self._keys[key]
        name = f"{stored_key} in {self._source.location}"
        state = materialise(self._contents.state[stored_key], name)
        is_own_key = self._resume is not None and stored_key == key
        if isinstance(live, Optimizer):
            self._load_optimizer(live, OptimizerState(state), stored_key)
        elif is_own_key or _is_same_kind(live.state_dict(), state):
            live.load_state_dict(state)
        else:
            warn(
                f"The stored {stored_key} is of another kind than this {type(live).__name__}, "
                "which starts afresh."
            )

    def _load_optimizer(self, live: Optimizer, stored: OptimizerState, stored_key: str) -> None:
        indices: Mapping[str, int | None]
        if self._resume:
            indices = self._resume.head_indices[stored_key]
        else:
            indices = {name: head.parameter for name, head in self._contents.heads.items()}
        places = {pair.live.weight: indices.get(pair.stored_name) for pair in self._heads}
        if optimizer_state.load_shared(live, stored, places, set(indices.values())):
            self._loaded_optimizers.append(live)

    def _load_head(self, pair: _HeadPair, reader: Reader) -> None:
        live, stored, stored_name = pair
        rows = live.partition.range(live.rank)
        centres = stored.tensors["weight"]
        if live.weight.itemsize > centres.dtype.itemsize:
            centres = stored.tensors.get("master_weight", centres)
        read_into(Slice(centres, rows), live.weight, reader)
        heads.load_buffers(live, stored.buffers)
        heads.load_extras(live, stored, reader)
        if self._resume:  # So that the samples go on as they would have.
            reseed(live, self._resume.seeds[stored_name])
        if (key := self._inventory.optimizer_of(live)) is not None:
            optimizer = self._inventory.optimizers[key]
            is_loaded = optimizer in self._loaded_optimizers
            if is_loaded or isinstance(optimizer, optimizer_state.PORTABLE):
                optimizer_state.load_rows(optimizer, live.weight, stored, rows, reader)

    def _load_random_streams(self) -> None:
        streams, ranks = self._contents.state[RNG], self._inventory.ranks
        if len(streams) == ranks.size:
            restore_streams(materialise(streams[ranks.rank]), self._inventory.device)
            return
        # New streams, which follow from rank 0's old ones.
        old = materialise(streams[0])
        _, python_words, _ = old["python"]
        seed_all(keys.key(old["torch"].tolist(), python_words.tolist(), ranks.size, ranks.rank))


def _is_same_kind(live: Any, stored: Any) -> bool:
    """For a scheduler, say, from another trainer."""
    names = {name for name in live if not name.startswith("_")} - {"verbose"}
    if not names <= stored.keys():
        return False
    return len(live.get("base_lrs", ())) == len(stored.get("base_lrs", ()))


def _is_absent(source: Source, head: PartialFC) -> bool:
    if isinstance(source, Checkpoint | list | tuple):
        return False
    location = locate(source, "path")
    if not detection.is_absent(location, (head.num_classes, head.embedding_size)):
        return False
    if saved := steps.committed(location):
        raise CheckpointError(
            f"{location} holds a Checkpointer's steps. Load them with Checkpointer.load, or name "
            f"one, such as {steps.folder_of(location, saved[-1])}."
        )
    return True


def _prepare(
    path: Source, inventory: Inventory, missing_ok: bool, options: _Options, hold: Hold
) -> _Restoration | None:
    inventory.check()
    if options.key is not None and not inventory.modules:
        raise ArgumentError("key chooses the backbone's weights, but state has no backbone.")
    first = next(iter(inventory.heads.values()))
    if missing_ok and _is_absent(path, first):
        return None
    try:
        source = opened_expecting(path, lambda: first.num_classes)
    except AmbiguousError as error:
        error.args = (f"{error} Give it to open_checkpoint, and load what that returns.",)
        raise
    hold(source.reading.files)
    return _Restoration(source, inventory, options)


def _require_one_save(identities: list[str | None]) -> None:
    for rank, found in enumerate(identities):
        if found == identities[0]:
            continue
        if None in (found, identities[0]):
            has, lacks = (0, rank) if found is None else (rank, 0)
            problem = f"Rank {has} finds a checkpoint, but rank {lacks} does not."
        else:
            problem = f"Ranks 0 and {rank} find different saves."
        raise ChangedError(f"{problem} They must share the folder, or have copies of one save.")


def load_training_state(
    path: Source,
    state: Mapping[str, Any],
    *,
    missing_ok: bool = False,
    momentum_scale: float | None = None,
    group: Any = None,
    key: str | None = None,
) -> dict[str, Any] | None:
    """Restore the objects in `state` in place, and return the stored plain values.

    A collective call. From another trainer's checkpoint, the first module that is not a head gets
    the backbone, and the values are `epoch` and `global_step` where it has them.

    Args:
        path: In any format that pyshard reads, or opened with `open_checkpoint`.
        missing_ok: Return None if there is no checkpoint yet. A damaged one still raises.
        momentum_scale: As in `convert`.
        key: The part of the checkpoint for the backbone, as in `models.load_checkpoint`.
    """
    inventory = Inventory(state, group)
    ranks = inventory.ranks
    options = _Options(momentum_scale, key)

    def attempt(hold: Hold) -> dict[str, Any] | None:
        nonlocal missing_ok
        plan = ranks.each(lambda: _prepare(path, inventory, missing_ok, options, hold))
        _require_one_save(ranks.gather_objects(None if plan is None else plan.identity))
        if plan is None:
            return None
        missing_ok = False  # If this fails part of the way, the run cannot start afresh.
        return ranks.each(plan.apply)

    return on_one_save([path], attempt, lambda flag: any(ranks.gather_objects(flag)))

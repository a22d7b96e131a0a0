"""Restores training from any format and world size. Each rank reads only its own classes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from pyshard.checkpoint.backbones.matching import Match
from pyshard.checkpoint.contents import Head
from pyshard.checkpoint.formats.native import PYSHARD
from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.opened import Opened
from pyshard.checkpoint.operations.adapt import rescaled
from pyshard.checkpoint.operations.one_save import identity
from pyshard.checkpoint.operations.snapshot import RNG, ResumeRecord
from pyshard.checkpoint.optimizer_state import OptimizerState
from pyshard.checkpoint.streaming.lazy import Slice
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.errors import CheckpointError, PyshardError, listed, warn
from pyshard.head import keys, streams
from pyshard.head.layer import reseed
from pyshard.head.softmax import ITEMSIZE
from pyshard.head.state import heads, module_parts, optimizers
from pyshard.head.state.inventory import Inventory
from pyshard.head.state.module_parts import Shapes
from pyshard.resharding.dtypes import dtype_name

AnyInventory = TypeVar("AnyInventory", bound=Inventory)

# Those that have a head of ours. Their modules' entries have like names, but not like layouts.
_FRAMEWORKS = ("torch", "paddle")


class Options(NamedTuple):
    momentum_scale: float | None
    key: str | None


class HeadPair(NamedTuple):
    live: Any
    stored: Head
    stored_name: str


class Restoration(ABC, Generic[AnyInventory]):
    """Making one checks that the checkpoint fits, and changes nothing."""

    # Why another framework's backbone could not be translated, as sentences.
    _obstacle = ""

    def __init__(self, source: Opened, inventory: AnyInventory, options: Options) -> None:
        self.identity = identity(source)
        self._source = source
        self._contents = source.contents
        self._inventory = inventory
        self._trees = inventory.trees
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
        # The keys of the optimizers that have taken the stored ones' state.
        self._loaded_optimizers: list[str] = []
        source.warn_of_losses()
        self._warn_of_absent_objects()
        self._warn_of_dropped_values()

    @abstractmethod
    def _has_own_form(self) -> bool:
        """Whether the stored modules, optimizers and schedulers are as the live ones want them."""

    @abstractmethod
    def _shapes(self, key: str) -> Shapes:
        """Of a module's entries, without its heads'."""

    @abstractmethod
    def _load_module(self, key: str, found: Match) -> None: ...

    @abstractmethod
    def _load_state_dict(self, live: Any, state: Any) -> None: ...

    @abstractmethod
    def _load_head_entries(self, head: Any, state: dict[str, Any]) -> None:
        """Some of those of `Inventory.head_entries`."""

    @abstractmethod
    def _load_optimizer(self, key: str, stored: OptimizerState) -> bool:
        """All but the heads' per-class tensors. False if the optimizer is of another kind."""

    @abstractmethod
    def _is_portable(self, optimizer: Any) -> bool:
        """Whether it takes a head's state from any trainer. Others need one of their own kind."""

    @abstractmethod
    def _load_rows(self, optimizer: Any, pair: HeadPair, rows: range, reader: Reader) -> None:
        """A head's per-class state in the optimizer."""

    @abstractmethod
    def _seed_framework(self, seed: int) -> None: ...

    @abstractmethod
    def _restore_streams(self, state: dict[str, Any]) -> None:
        """From `Inventory.random_streams`."""

    def _needs_only_heads(self, key: str) -> bool:
        """Whether an object has all of its state once the heads have theirs."""
        inventory, live = self._inventory, self._inventory.objects[key]
        if key in inventory.optimizers:
            return self._is_portable(live) and inventory.trains_only_heads(live)
        return key in inventory.modules and not self._shapes(key)

    def _warn_of_absent_objects(self) -> None:
        inventory, loaded = self._inventory, self._keys.keys() | self._matches.keys()
        absent = [key for key in inventory.objects if key not in loaded]
        if not self._has_own_form():
            absent = [key for key in absent if not self._needs_only_heads(key)]
        if not absent:
            return
        location, framework = self._source.location, self._contents.framework
        names = listed(map(repr, absent))
        if self._has_own_form() or not framework:
            reason = f"{location} holds no state for {names}"
        elif framework == inventory.framework or loaded:
            reason = f"{location} holds no state that fits {names}"
        else:
            reason = f"{location} is from {framework}, so its head alone is loaded, and not {names}"
        outcome = "That starts afresh" if len(absent) == 1 else "Those start afresh"
        for live, stored, _ in self._heads:
            key = inventory.optimizer_of(live)
            if key in absent and stored.optimizer_state and self._takes_rows(key):
                outcome += ", but for the optimizer's state of the centres"
                break
        warn(f"{reason}. {outcome}. {self._obstacle}".rstrip())

    def _takes_rows(self, key: str) -> bool:
        return key in self._loaded_optimizers or self._is_portable(self._inventory.optimizers[key])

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

    def _pair_head(self, name: str, momentum_scale: float | None) -> HeadPair:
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
            head = rescaled(head, frozenset(), momentum_scale, self._inventory.framework)
        return HeadPair(live, head, name)

    def _stored_key(self, key: str) -> str | None:
        contents, inventory = self._contents, self._inventory
        is_frameworks = key in inventory.modules | inventory.optimizers | inventory.schedulers
        if self._resume and key in contents.state and (self._has_own_form() or not is_frameworks):
            return key
        role_by_key = {own: role for role, own in inventory.roles.items()}
        role = "optimizer" if key in inventory.optimizers else role_by_key.get(key)
        stored = key if role is None else contents.key_of(role)
        if not self._has_own_form() or not contents.state.get(stored):
            return None
        if self._resume:
            warn(f"{self._source.location} has no {key!r}, so that is loaded from its {stored!r}.")
        return stored

    def _match_module(self, name: str, backbone_key: str | None) -> Match | None:
        source, framework = self._source, self._contents.framework
        own, stored_key = self._shapes(name), self._keys.get(name)
        is_backbone = name == self._inventory.roles["model"]
        if is_backbone and backbone_key is not None:
            found = module_parts.chosen(own, source, backbone_key, name)
            if framework in _FRAMEWORKS and framework != self._inventory.framework:
                warn(
                    f"{source.location} is from {framework}, and {backbone_key!r} is loaded as it "
                    "is stored. A square Linear weight is then the transpose of the right one."
                )
            return found
        # What we saved under the module's own name is its state, whether or not it fits.
        is_own_key = self._resume is not None and stored_key == name
        if is_backbone and not is_own_key and self._has_own_form():
            taken = [stored for key, stored in self._keys.items() if key != name]
            return module_parts.anywhere(own, source, stored_key, name, taken)
        if stored_key is None:
            return None
        return module_parts.under_key(own, source, stored_key, name)

    def apply(self) -> dict[str, Any]:
        """Returns the plain values."""
        try:
            return self._apply()
        except PyshardError as error:
            error.args = (f"{error} The objects in state are now loaded in part.",)
            raise

    def _apply(self) -> dict[str, Any]:
        # An optimizer may copy from its parameters, so they come first.
        for key, found in self._matches.items():
            self._load_module(key, found)
        for key in self._keys:
            if key not in self._matches:
                self._load_object(key)
        with Reader() as reader:
            for pair in self._heads:
                self._load_head(pair, reader)
        if self._resume is None:
            return self._contents.counters()
        self._load_random_streams()
        state = self._contents.state
        return {key: self._trees.materialise(state[key]) for key in self._resume.plain_keys}

    def _load_object(self, key: str) -> None:
        live, stored_key = self._inventory.objects[key], self._keys[key]
        name = f"{stored_key} in {self._source.location}"
        state = self._trees.materialise(self._contents.state[stored_key], name)
        is_own_key = self._resume is not None and stored_key == key and self._has_own_form()
        if key in self._inventory.optimizers:
            if self._load_optimizer(key, OptimizerState(state)):
                self._loaded_optimizers.append(key)
        elif is_own_key or _is_same_kind(live.state_dict(), state):
            self._load_state_dict(live, state)
        else:
            warn(
                f"The stored {stored_key} is of another kind than this {type(live).__name__}, "
                "which starts afresh."
            )

    def _head_places(self, key: str) -> tuple[dict[int, int | None], set[int | None]]:
        """For an optimizer, the last two arguments of `optimizers.pair_up`."""
        indices: Mapping[str, int | None]
        if self._resume:
            indices = self._resume.head_indices[self._keys[key]]
        else:
            indices = {name: head.parameter for name, head in self._contents.heads.items()}
        places = {id(pair.live.weight): indices.get(pair.stored_name) for pair in self._heads}
        return places, set(indices.values())

    def _load_head(self, pair: HeadPair, reader: Reader) -> None:
        inventory, trees = self._inventory, self._trees
        live, stored, stored_name = pair
        rows = live.partition.range(live.rank)
        centres = stored.tensors["weight"]
        if ITEMSIZE[dtype_name(live.weight.dtype)] > centres.dtype.itemsize:
            centres = stored.tensors.get("master_weight", centres)
        trees.read_into(Slice(centres, rows), live.weight, reader)
        own = inventory.head_entries(live)
        entries = heads.read_buffers(stored, own, trees)
        self._load_head_entries(live, entries | heads.read_extras(stored, rows, own, trees, reader))
        if self._resume:  # So that the samples go on as they would have.
            reseed(live, self._resume.seeds[stored_name])
        if (key := inventory.optimizer_of(live)) is None or not self._takes_rows(key):
            return
        optimizer = inventory.optimizers[key]
        self._load_rows(optimizer, pair, rows, reader)
        if self._resume and not self._has_own_form():
            index = inventory.places_in(optimizer)[id(live.weight)]
            settings = OptimizerState(inventory.optimizer_state(optimizer)).group_of(index)
            optimizers.warn_of_other_settings(key, [(stored.settings, settings)])

    def _load_random_streams(self) -> None:
        stored, ranks = self._contents.state[RNG], self._inventory.ranks
        is_same_size = len(stored) == ranks.size
        old = self._trees.materialise(stored[ranks.rank if is_same_size else 0])
        if is_same_size and self._inventory.framework in old:
            self._restore_streams(old)
            return
        # New streams, which follow from the old ones.
        generator = next(old[name] for name in _FRAMEWORKS if name in old)
        _, python_words, _ = old["python"]
        seed = keys.key(generator.tolist(), python_words.tolist(), ranks.size, ranks.rank)
        self._seed_framework(seed)
        if is_same_size:
            streams.restore(old)
        else:
            streams.seed(seed)


def _is_same_kind(live: Any, stored: Any) -> bool:
    """For a scheduler, say, from another trainer."""
    if not isinstance(live, Mapping) or not isinstance(stored, Mapping):
        return type(live) is type(stored)
    names = {name for name in live if not name.startswith("_")} - {"verbose"}
    if not names <= stored.keys():
        return False
    return len(live.get("base_lrs", ())) == len(stored.get("base_lrs", ()))

"""Restores training from any format and world size. Each rank reads only its own classes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from pyshard.checkpoint.backbones import image_input, translation
from pyshard.checkpoint.backbones.matching import Match
from pyshard.checkpoint.consistency import fingerprint
from pyshard.checkpoint.contents import RNG, StoredHead
from pyshard.checkpoint.formats.common.tensor_names import arrays_by_path
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.io import tree
from pyshard.checkpoint.io.arrays import LazyArray, Slice
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.tree import KeyPath, dotted
from pyshard.checkpoint.opening import CheckpointReader
from pyshard.checkpoint.operations.adapt import rescaled
from pyshard.checkpoint.optimizer_state import OptimizerState
from pyshard.checkpoint.sub_centres import sub_centres_hint
from pyshard.errors import CheckpointError, PyshardError, listed, require_allowed, warn
from pyshard.head import keys
from pyshard.head.base import reseed
from pyshard.head.forward import ITEMSIZE
from pyshard.head.updates import state_names
from pyshard.resharding.dtypes import dtype_name
from pyshard.resume import matching, random_streams
from pyshard.resume.matching import Shapes
from pyshard.resume.snapshot import ResumeRecord
from pyshard.resume.state import TrainingState

AnyState = TypeVar("AnyState", bound=TrainingState)

# Those that have a head of ours. Their modules' entries have like names, but not like layouts.
_FRAMEWORKS = ("torch", "paddle")


class LoadOptions(NamedTuple):
    momentum_scale: float | None
    key: str | None
    strict: bool


class HeadPair(NamedTuple):
    live: Any
    stored: StoredHead
    stored_name: str
    # The stored values for the head's other entries.
    entries: dict[str, Any]


class LoadPlan(ABC, Generic[AnyState]):
    """Which stored value goes to which live object. Making a plan changes nothing.

    The constructor raises unless the checkpoint fits, and `apply` then loads it. A framework's
    subclass fills its own objects.
    """

    # Why another framework's backbone could not be translated, as sentences.
    _obstacle = ""
    # The optimizers that take a head's state from any trainer. Others need one of their own kind.
    _portable: Any

    def __init__(
        self,
        source: CheckpointReader,
        training: AnyState,
        options: LoadOptions,
        losses: Sequence[str] = (),
    ) -> None:
        self.identity = fingerprint(source)
        self._source = source
        self._contents = source.contents
        self._training = training
        self._codec = training.codec
        # Sentences on the state that would be dropped, or would start afresh.
        self._losses = [*losses, *(source.result.lost if training.optimizers else ())]
        # Only if `save_training_state` wrote it, and so the user chose its keys.
        self._resume: ResumeRecord | None = None
        if self._contents.origin == PYSHARD.origin:
            self._resume = self._contents.record(ResumeRecord)
        self._heads = [self._pair_head(name, options.momentum_scale) for name in training.heads]

        # The stored key for each live object that has one.
        self._keys: dict[str, str] = {}
        for key in training.objects:
            if options.key is not None and key == training.roles["model"]:
                continue
            if (stored_key := self._stored_key(key)) is not None:
                self._keys[key] = stored_key
        self._matches: dict[str, Match] = {}
        for key in training.modules:
            if (found := self._match_module(key, options.key)) is not None:
                self._matches[key] = found
        # For each optimizer that takes a stored one's state, the stored index of each live one.
        self._pairs: dict[str, dict[int, Any]] = {}
        self._parameters = self._match_parameters()
        self._plan_objects()
        self._plan_rows()
        self._plan_absent()
        require_allowed(self._losses, options.strict, "strict=False")
        self._warn_of_dropped_values()

    @abstractmethod
    def _has_own_form(self) -> bool:
        """Whether the stored modules, optimizers and schedulers are as the live ones want them."""

    @abstractmethod
    def _shapes(self, key: str) -> Shapes:
        """Return the shapes of a module's entries, without its heads'."""

    @abstractmethod
    def _load_module(self, key: str, found: Match) -> None: ...

    @abstractmethod
    def _load_state_dict(self, live: Any, state: Any) -> None: ...

    @abstractmethod
    def _load_head_entries(self, head: Any, state: dict[str, Any]) -> None:
        """Load some of the entries that `TrainingState.head_entries` lists."""

    @abstractmethod
    def _is_same_kind(self, optimizer: Any, stored: OptimizerState) -> bool: ...

    @abstractmethod
    def _settings_for(self, optimizer: Any, weight: Any) -> dict[str, Any]:
        """Return the optimizer's settings for a head, under torch's names."""

    @abstractmethod
    def _load_optimizer(self, key: str, stored: OptimizerState) -> None:
        """Load an optimizer, except for the heads' per-class tensors."""

    @abstractmethod
    def _load_rows(self, optimizer: Any, pair: HeadPair, rows: range, reader: Reader) -> None:
        """Load a head's per-class state into the optimizer."""

    @abstractmethod
    def _seed_framework(self, seed: int) -> None: ...

    @abstractmethod
    def _restore_streams(self, state: dict[str, Any]) -> None:
        """Restore what `TrainingState.random_streams` returned."""

    def _needs_only_heads(self, key: str) -> bool:
        """Whether an object has all of its state once the heads have theirs."""
        training, live = self._training, self._training.objects[key]
        if key in training.optimizers:
            return isinstance(live, self._portable) and training.trains_only_heads(live)
        state = training.state_of(key)
        # A model's input is a fact to record, and training does not change it.
        return isinstance(state, Mapping) and state.keys() <= {image_input.RECORD}

    def _plan_objects(self) -> None:
        """Forget the stored objects that are of another kind than the live ones."""
        training = self._training
        for key, stored_key in list(self._keys.items()):
            live, stored = training.objects[key], self._contents.state[stored_key]
            if key in training.optimizers:
                self._plan_optimizer(key, OptimizerState(stored))
            elif key not in self._matches and not self._takes(key, live.state_dict(), stored):
                del self._keys[key]

    def _takes(self, key: str, own: Any, stored: Any) -> bool:
        """Whether an object that is no module or optimizer can load the stored state."""
        if self._resume is None or self._keys[key] != key:
            return _is_same_kind(own, stored)
        if key in self._training.schedulers:  # Another version of it may have more entries.
            return _is_same_kind(own, stored) or _is_same_kind(stored, own)
        return bool(stored != {} or own == {})  # As a GradScaler's is, that was disabled.

    def _plan_optimizer(self, key: str, stored: OptimizerState) -> None:
        live, indices = self._training.optimizers[key], self._head_indices(key)
        if not self._is_same_kind(live, stored):
            kind = type(live).__name__
            self._losses.append(
                f"The stored {key!r} is of another kind, so this {kind} starts afresh."
            )
            return
        training = self._training
        places = {id(pair.live.weight): indices.get(pair.stored_name) for pair in self._heads}
        order = self._stored_order(key, stored)
        parameters = training.parameters_of(live)
        self._pairs[key], losses = matching.match_parameters(
            parameters, stored, order, places, indices.values()
        )
        self._losses += losses
        is_alone = len(training.optimizers) == 1 and training.trains_only_heads(live)
        if is_alone and self._resume and self._matches and stored.without(indices.values()).entries:
            self._losses.append(
                f"state[{key!r}] trains only heads, so the rest of its stored state is left out."
            )

    def _stored_order(self, key: str, stored: OptimizerState) -> list[Any]:
        """Return the stored parameters, in the live optimizer's order if their names show it."""
        names = self._training.parameter_names(self._training.optimizers[key])
        saved = self._resume.names.get(self._keys[key], []) if self._resume else []
        by_name = dict(zip(saved, stored.parameters, strict=False))
        is_known = all(names) and sorted(names) == sorted(by_name)
        return [by_name[name] for name in names] if is_known else stored.parameters

    def _head_indices(self, key: str) -> Mapping[str, int | None]:
        """Return the stored heads' indices in the stored optimizer that this live one takes."""
        if self._resume:
            return self._resume.head_indices.get(self._keys[key], {})
        return {name: head.parameter for name, head in self._contents.heads.items()}

    def _plan_rows(self) -> None:
        for live, stored, stored_name, _ in self._heads:
            if (key := self._training.optimizer_of(live)) is None:
                continue
            optimizer = self._training.optimizers[key]
            index = self._head_indices(key).get(stored_name) if key in self._pairs else None
            # What we saved from such an optimizer has all that it had, which may be nothing yet.
            if (self._resume and index is not None) or not isinstance(optimizer, self._portable):
                continue
            settings = self._settings_for(optimizer, live.weight)
            if index is not None:  # The stored settings are about to replace its own.
                saved = OptimizerState(self._contents.state[self._keys[key]])
                settings = settings | saved.group_of(index)
            self._losses += matching.row_losses(optimizer, state_names(settings), stored)

    def _plan_absent(self) -> None:
        training, state = self._training, self._contents.state
        loaded = self._keys.keys() | self._matches.keys()
        absent = [k for k in training.objects if k not in loaded and not self._needs_only_heads(k)]
        absent += [dotted(k) for k in training.parameters.keys() - self._parameters.keys()]
        if not absent:
            return
        location, framework = self._source.location, self._contents.framework
        names = listed(map(repr, absent))
        if self._has_own_form() or framework in ("", training.framework) or loaded:
            loss = f"{location} holds no state that fits {names}, which would start afresh."
        else:
            loss = f"{location} is from {framework}, so its head alone is loaded, and not {names}."
        taken = {RNG, *self._keys.values(), *(self._resume.plain_keys if self._resume else ())}
        unused = [repr(k) for k, v in state.items() if isinstance(v, dict) and k not in taken]
        if unused and self._has_own_form():
            loss += f" Nothing in state takes its {listed(unused)}."
        self._losses.append(f"{loss} {self._obstacle}".rstrip())

    def _match_parameters(self) -> dict[KeyPath, LazyArray]:
        """Return the stored value of each bare parameter that has one."""
        live = self._training.parameters
        stored = arrays_by_path(self._contents.state) if live else {}
        return {k: v for k, v in stored.items() if k in live and v.shape == tuple(live[k].shape)}

    def _warn_of_dropped_values(self) -> None:
        """Name another trainer's plain values, of which only the counters are returned."""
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
        source, live = self._source, self._training.heads[name]
        if len(source.heads) == len(self._training.heads) == 1:
            name = source.head_name
        if name not in source.heads:
            raise CheckpointError(
                f"{source.location} has no head {name!r}. Give each head in state one of its "
                f"names: {listed(source.heads)}."
            )
        head = source.heads[name]
        if head.sub_centres != live.sub_centres:
            raise CheckpointError(
                f"{source.location} has sub_centres={head.sub_centres}, but the head has "
                f"sub_centres={live.sub_centres}. Build the head as it was saved. Its "
                "with_dominant_sub_centres method gives a head with one centre for each class."
            )
        if (head.num_classes, head.embedding_size) != (live.num_classes, live.embedding_size):
            grouping = f", read with sub_centres={head.sub_centres}" if head.sub_centres > 1 else ""
            raise CheckpointError(
                f"{source.location} has {head.num_classes} classes of embedding size "
                f"{head.embedding_size}{grouping}, but the head has {live.num_classes} of size "
                f"{live.embedding_size}. `pyshard remap` adds, drops and reorders classes; nothing "
                f"can change their size.{sub_centres_hint(head, live.num_classes)}"
            )
        if self._resume:
            matching.warn_of_other_head_settings(
                name, live, self._resume.head_settings.get(name, {})
            )
        if "bias" in head.tensors:
            self._losses.append("The checkpoint's bias is left out: a cosine head has none.")
        tensors = {k: array for k, array in head.tensors.items() if not k.startswith("bias")}
        head = replace(head, tensors=tensors)
        if self._training.optimizer_of(live) is not None:
            head, losses = rescaled(head, frozenset(), momentum_scale, self._training.framework)
            self._losses += losses
        values, unfilled, unused = matching.match_head_entries(
            live, self._training.head_entries(live), head
        )
        if unfilled:
            self._losses.append(
                f"{source.location} has nothing that fits the head's {listed(unfilled)}, which "
                "would start afresh."
            )
        if unused:
            loss = f"The head has no place for these, which are left out: {listed(unused)}."
            # A run that goes on would save without them, and prune the steps that have them.
            if self._resume and self._training.optimizer_of(live) is not None:
                self._losses.append(loss)
            else:
                warn(loss)
        return HeadPair(live, head, name, values)

    def _stored_key(self, key: str) -> str | None:
        contents, training = self._contents, self._training
        is_frameworks = key in training.modules | training.optimizers | training.schedulers
        if self._resume and key in contents.state and (self._has_own_form() or not is_frameworks):
            return key
        role = next((role for role, own in training.roles.items() if own == key), None)
        if key in training.optimizers and training.trains_only_heads(training.objects[key]):
            role = "optimizer"
            names = {x.stored_name for x in self._heads if training.optimizer_of(x.live) == key}
            for saved, indices in self._resume.head_indices.items() if self._resume else ():
                if names & indices.keys() and self._has_own_form():
                    return saved
        stored = key if role is None else contents.key_of(role)
        # What was saved under another live object's key is that object's.
        is_taken = self._resume and role != "optimizer" and stored in training.objects
        return (
            stored if self._has_own_form() and contents.state.get(stored) and not is_taken else None
        )

    def _match_module(self, name: str, backbone_key: str | None) -> Match | None:
        source, framework = self._source, self._contents.framework
        own, stored_key = self._shapes(name), self._keys.get(name)
        is_backbone = name == self._training.roles["model"]
        if is_backbone and backbone_key is not None:
            found = matching.match_chosen_module(own, source, backbone_key, name)
            if framework in _FRAMEWORKS and framework != self._training.framework:
                translation.require_no_square(found.values, str(source.location))
            return found
        if stored_key is not None:
            return matching.match_module_under_key(
                own, source, stored_key, name, is_ours=bool(self._resume)
            )
        if is_backbone and self._has_own_form() and not self._resume:
            return matching.match_only_fitting_module(own, source, name)
        return None

    def apply(self) -> dict[str, Any]:
        """Load the live objects, and return the stored plain values."""
        try:
            return self._apply()
        except PyshardError as error:
            error.args = (f"{error} The objects in state are now loaded in part.",)
            raise

    def _apply(self) -> dict[str, Any]:
        # A sampler may still refuse its state, and an optimizer may copy from its parameters.
        for key in self._keys:
            if key not in self._matches and key not in self._training.optimizers:
                self._load_state_dict(self._training.objects[key], self._state_for(key))
        for key, found in self._matches.items():
            self._load_module(key, found)
        with Reader() as reader:
            for path, stored in self._parameters.items():
                self._codec.read_into(stored, self._training.parameters[path], reader)
            for key in self._pairs:
                self._load_optimizer(key, OptimizerState(self._state_for(key)))
            for pair in self._heads:
                self._load_head(pair, reader)
        if self._resume is None:
            return self._contents.counters()
        self._load_random_streams()
        state = self._contents.state
        return {key: self._codec.materialise(state[key]) for key in self._resume.plain_keys}

    def _state_for(self, key: str) -> Any:
        name = f"{self._keys[key]} in {self._source.location}"
        return self._codec.materialise(self._contents.state[self._keys[key]], name)

    def _load_head(self, pair: HeadPair, reader: Reader) -> None:
        training, codec = self._training, self._codec
        live, stored, stored_name, entries = pair
        rows = live.partition.range(live.rank)
        centres = stored.tensors["weight"]
        if ITEMSIZE[dtype_name(live.weight.dtype)] > centres.dtype.itemsize:
            centres = stored.tensors.get("master_weight", centres)
        codec.read_into(Slice(centres, rows), live.weight, reader)
        self._load_head_entries(live, codec.materialise(entries))
        if self._resume:  # So that the samples go on as they would have.
            reseed(live, self._resume.seeds[stored_name])
        if (key := training.optimizer_of(live)) is None:
            return
        optimizer = training.optimizers[key]
        if key not in self._pairs and not isinstance(optimizer, self._portable):
            return
        self._load_rows(optimizer, pair, rows, reader)
        if self._resume and not self._has_own_form():
            settings = self._settings_for(optimizer, live.weight)
            matching.warn_of_other_optimizer_settings(key, [(stored.settings, settings)])

    def _load_random_streams(self) -> None:
        stored, comm = self._contents.state[RNG], self._training.comm
        is_same_size = len(stored) == comm.world_size
        old = self._codec.materialise(stored[comm.rank if is_same_size else 0])
        if is_same_size and self._training.framework in old:
            self._restore_streams(old)
            return
        # New streams, which follow from the old ones.
        generator = next(old[name] for name in _FRAMEWORKS if name in old)
        _, python_words, _ = old["python"]
        seed = keys.key(generator.tolist(), python_words.tolist(), comm.world_size, comm.rank)
        self._seed_framework(seed)
        if is_same_size:
            random_streams.restore(old)
        else:
            random_streams.seed(seed)


def _is_same_kind(live: Any, stored: Any) -> bool:
    """Whether a stored state, such as another trainer's scheduler's, has the live one's keys."""
    if not isinstance(live, Mapping) or not isinstance(stored, Mapping):
        return type(live) is type(stored)
    names = {name for name in live if not name.startswith("_")} - {"verbose"}
    if not names <= stored.keys():
        return False
    return len(live.get("base_lrs", ())) == len(stored.get("base_lrs", ()))

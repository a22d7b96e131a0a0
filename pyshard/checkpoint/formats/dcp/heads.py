"""Finds a head's items in a DCP folder. Users choose the keys, so some must be declared."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pyshard.checkpoint.contents import BUFFER, EXTRA, STANDARD_TENSORS
from pyshard.checkpoint.formats.common import tensor_names
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.containers.dcp_folder import Item
from pyshard.checkpoint.optimizer_state import OptimizerState, our_name
from pyshard.errors import ambiguous, listed
from pyshard.storage.store import Location

_STOCK_KEY = "model.head.weight"
OPTIMIZERS = ("optimizer", "optim", "opt")
# Per-class tensors that may lie beside the centres, under these names.
_BESIDE = {*STANDARD_TENSORS, "max_exp_avg_sq"} - {"weight"}
# Whether the optimizer was nested or flattened, and calls its parameters by name or by index.
_STATE = re.compile(r"(?P<optimizer>(?:.*\.)?)state\.(?P<parameter>.+)\.(?P<name>[^.]+)")


def head_name(key: str) -> str:
    return key.removeprefix("model.").removesuffix(".weight")


def _shape(item: Item) -> tuple[int, ...]:
    """Return a tensor's whole shape, or () for any other item."""
    first = item.chunks[0]
    if not isinstance(first, LazyArray) or not first.shape:
        return ()
    return sum(chunk.rows for chunk in item.chunks), *first.shape[1:]


def _is_ours(key: str, items: Mapping[str, Item]) -> bool:
    """Whether these are the centres in what `dcp_state_dict` gives."""
    is_weight = key.rpartition(".")[2] == "weight" and len(_shape(items[key])) == 2
    return is_weight and f"{tensor_names.stem_of(key)}draw" in items


def _is_optimizer_state(key: str, item: Item) -> bool:
    match = _STATE.fullmatch(key)
    # People also call all that they save "state".
    is_state = match is not None and match["name"] not in ("weight", "bias", "kernel")
    return is_state or item.path[0] in OPTIMIZERS


def _are_heads_beside_backbone(split: list[str], items: Mapping[str, Item]) -> bool:
    """Whether the keys are those that pyshard writes for several heads."""
    others = [k for k in items if k.startswith("model.") and not k.startswith("model.backbone.")]
    stems = tuple(f"model.{head_name(key)}." for key in split)
    is_named = all(re.fullmatch(r"model\.[^.]+\.weight", key) for key in split)
    return is_named and all(key.startswith(stems) for key in others)


def find_heads(items: Mapping[str, Item], options: ReadOptions, location: Location) -> list[str]:
    """Return the keys of the centres of every head."""
    matrices = [key for key, item in items.items() if len(_shape(item)) == 2]
    ours = [key for key in matrices if _is_ours(key, items)]
    matrices = [key for key in matrices if key in ours or not _is_optimizer_state(key, items[key])]
    weights = [key for key in matrices if key.rpartition(".")[2] not in _BESIDE]
    split = [key for key in weights if len(items[key].chunks) > 1]
    if options.key:
        found = [key for key in items if key == options.key and len(_shape(items[key])) == 2]
    elif ours:
        found = ours
    elif split and _are_heads_beside_backbone(split, items):
        found = split
    elif _STOCK_KEY in weights:
        found = [_STOCK_KEY]
    else:
        found = split or weights if len(split or weights) == 1 else []
    if options.head and not options.key and options.head not in map(head_name, found):
        found = [key for key in weights if head_name(key) == options.head] or found
    if not found:
        problem = "does not show which of its matrices is the head"
        if options.key:
            problem = f"has no matrix {options.key!r}. It has"
        names = tensor_names.likeliest_first({key: items[key].whole() for key in matrices})
        raise ambiguous(f"{location} {problem}: {listed(names) or 'none'}.", "key")
    return found


@dataclass(frozen=True)
class OptimizerParameter:
    """A parameter of an optimizer, as the keys spell them."""

    # Up to "state", and so with a dot at its end.
    optimizer: str
    parameter: str


@dataclass
class HeadKeys:
    """The keys of the items that belong to one head."""

    # By their names in a Head.
    tensors: dict[str, str]
    # Where the centres' optimizer state is, unless it lies beside them.
    owner: OptimizerParameter | None = None
    step: str | None = None
    # From a flattened optimizer, which repeats them for each parameter.
    settings: dict[str, Any] = field(default_factory=dict)


class _Search:
    def __init__(self, key: str, items: Mapping[str, Item], options: ReadOptions) -> None:
        self._key, self._items, self._options = key, items, options
        self._shape = _shape(items[key])
        self._stem = tensor_names.stem_of(key)
        # The keys of each parameter's state, by its names.
        self._entries: defaultdict[OptimizerParameter, dict[str, str]] = defaultdict(dict)
        # The tensors that are neither optimizer state nor this head's.
        self._network: dict[str, tuple[int, ...]] = {}
        self._neighbours = []
        for other, item in items.items():
            match = _STATE.fullmatch(other)
            if self._is_neighbour(other):
                self._neighbours.append(other)
            elif match and _is_optimizer_state(other, item):
                self._entries[OptimizerParameter(match["optimizer"], match["parameter"])][
                    match["name"]
                ] = other
            elif shape := _shape(item):
                self._network[other] = shape

    def _is_neighbour(self, key: str) -> bool:
        name = key.removeprefix(self._stem)
        return key.startswith(self._stem) and ("." not in name or name.startswith(EXTRA))

    def _has_class_rows(self, key: str) -> bool:
        return _shape(self._items[key])[:1] == self._shape[:1]

    def _is_per_class(self, key: str) -> bool:
        """Whether a tensor is declared per class, or is split over the ranks beside the centres."""
        is_declared = any(map(self._options.is_per_class, (key, key.removeprefix(self._stem))))
        is_split = len(self._items[key].chunks) > 1 and key.startswith(self._stem)
        return self._has_class_rows(key) and (is_declared or is_split)

    def _is_named(self, owner: OptimizerParameter, key: str) -> bool:
        """Whether an optimizer's parameter is this tensor, which it names by a tail of its key."""
        tail = f".{owner.parameter}"
        if not f".{key}".endswith(tail):
            return False
        shape = _shape(self._items[key])
        alike = [other for other, own in self._network.items() if own == shape]
        rivals = [other for other in alike if f".{other}".endswith(tail)]
        is_nearest = all(other.count(".") > key.count(".") for other in rivals)
        return is_nearest or key == f"model{tail}"

    def _has_state_like_the_centres(self, owner: OptimizerParameter) -> bool:
        return any(_shape(self._items[key]) == self._shape for key in self._entries[owner].values())

    def _owners(self) -> list[OptimizerParameter]:
        """Return the centres' parameter in each optimizer that has them."""
        owners = [owner for owner in self._entries if self._has_state_like_the_centres(owner)]
        # An index does not say whose state it is, so no other tensor may have the centres' shape.
        is_ambiguous = self._shape in self._network.values()
        owners = [
            owner
            for owner in owners
            if (not is_ambiguous if owner.parameter.isdigit() else self._is_named(owner, self._key))
        ]
        return sorted(owners, key=lambda owner: owner.optimizer[:-1] not in OPTIMIZERS)

    def _take_neighbours(self, found: HeadKeys) -> None:
        for key in self._neighbours:
            name = key.removeprefix(self._stem)
            if key == self._key:
                continue
            shape = _shape(self._items[key])
            # Beside a "weight", one that does not fit shows damage. Elsewhere it is another's.
            fits = self._key.endswith("weight") or shape in (self._shape, self._shape[:1])
            if name in _BESIDE and shape and fits:
                found.tensors[name] = key
            elif name == "step":
                found.step = key
            elif self._is_per_class(key):
                found.tensors[name if name.startswith(EXTRA) else BUFFER + name] = key

    def _take_state(self, found: HeadKeys, owner: OptimizerParameter) -> None:
        state = {}
        for name, key in self._entries[owner].items():
            if _shape(self._items[key]) == self._shape:
                state[our_name(name)] = key
        if not state.keys().isdisjoint(found.tensors):
            return
        found.tensors |= state
        found.owner = owner
        found.step = self._entries[owner].get("step", found.step)
        group = f"{owner.optimizer}param_groups.{owner.parameter}."
        if not owner.parameter.isdigit():
            for key, item in self._items.items():
                if key.startswith(group):
                    found.settings[key.removeprefix(group)] = item.whole()

    def find(self) -> HeadKeys:
        found = HeadKeys({"weight": self._key})
        self._take_neighbours(found)
        parameters = list(found.tensors.values())
        owners = self._owners()
        if owners:
            self._take_state(found, owners[0])

        # What is left: a second optimizer's state, that of a bias, and what is declared.
        named = [x for x in self._entries if any(self._is_named(x, key) for key in parameters)]
        theirs = {key for owner in (*owners, *named) for key in self._entries[owner].values()}
        taken = set(found.tensors.values())
        for key in self._items:
            is_wanted = key in theirs or self._options.is_per_class(key)
            if key not in taken and is_wanted and self._has_class_rows(key):
                found.tensors[EXTRA + key] = key
        return found


def by_strings(tree: Any) -> OptimizerState:
    """Return the optimizer with its parameters named by strings, as DCP's keys are."""
    optimizer = OptimizerState.of(tree.get("state", {}), [])
    for group in tree["param_groups"]:
        optimizer = optimizer.with_group(group, map(str, group["params"]))
    return optimizer


def find_keys(key: str, items: Mapping[str, Item], options: ReadOptions) -> HeadKeys:
    """Return the keys of all that belongs to these centres."""
    return _Search(key, items, options).find()

"""Which items of a DCP folder are a head's. Users choose the keys, so shapes decide as well."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pyshard.checkpoint.containers import dcp_folder
from pyshard.checkpoint.containers.dcp_folder import Item
from pyshard.checkpoint.contents import BUFFER, EXTRA, STANDARD_TENSORS
from pyshard.checkpoint.formats.common import keys, torch_state
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.optimizer_state import OptimizerState, is_optimizer, our_name
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.errors import ambiguous, listed
from pyshard.storage.store import Location

OPTIMIZERS = ("optimizer", "optim", "opt")
# Per-class tensors that may lie beside the centres, under these names.
_BESIDE = {*STANDARD_TENSORS, "max_exp_avg_sq"} - {"weight"}
# Whether the optimizer was nested or flattened, and calls its parameters by name or by index.
_STATE = re.compile(r"(?P<optimizer>(?:.*\.)?)state\.(?P<parameter>.+)\.(?P<name>[^.]+)")


def head_name(key: str) -> str:
    return key.removeprefix("model.").removesuffix(".weight")


def _shape(item: Item) -> tuple[int, ...]:
    """Empty for all but tensors."""
    first = item.chunks[0]
    if not isinstance(first, LazyArray) or not first.shape:
        return ()
    return sum(chunk.rows for chunk in item.chunks), *first.shape[1:]


def _is_ours(key: str, items: Mapping[str, Item]) -> bool:
    """Whether these are the centres in what `dcp_state_dict` gives."""
    is_weight = key.rpartition(".")[2] == "weight" and len(_shape(items[key])) == 2
    return is_weight and f"{keys.stem_of(key)}draw" in items


def _is_optimizer_state(key: str, item: Item) -> bool:
    match = _STATE.fullmatch(key)
    # People also call all that they save "state".
    is_state = match is not None and match["name"] not in ("weight", "bias", "kernel")
    return is_state or item.path[0] in OPTIMIZERS


def _belongs_to_another(key: str, items: Mapping[str, Item]) -> bool:
    """Whether it lies beside a weight that has as many rows."""
    stem, dot, name = key.partition(f".{EXTRA}") if f".{EXTRA}" in key else key.rpartition(".")
    weight = items.get(f"{stem}{dot and '.'}weight")
    if name == "weight" or weight is None:
        return name in _BESIDE
    return name in _BESIDE or _shape(weight)[:1] == _shape(items[key])[:1]


def _outside_the_backbone(weights: list[str], items: Mapping[str, Item]) -> list[str]:
    """Without the layers of a second copy of it, such as a moving average."""
    layers = {key.partition(".backbone.")[2]: key for key in weights if ".backbone." in key}

    def is_copy(key: str) -> bool:
        ends = (key[dot + 1 :] for dot, mark in enumerate(key) if mark == ".")
        return any(
            _shape(items[layers[end]]) == _shape(items[key]) for end in ends if end in layers
        )

    outside = [key for key in weights if ".backbone." not in key]
    return [key for key in outside if not is_copy(key)] or outside


def find_heads(items: Mapping[str, Item], options: ReadOptions, location: Location) -> list[str]:
    """The keys of the centres."""
    ours = [key for key in items if _is_ours(key, items)]
    others = [key for key in items if key in ours or not _is_optimizer_state(key, items[key])]
    matrices = [key for key in others if len(_shape(items[key])) == 2]
    weights = [key for key in matrices if not _belongs_to_another(key, items)]
    sharded = [key for key in others if len(items[key].chunks) > 1]
    if options.key:
        found = [key for key in items if key == options.key and len(_shape(items[key])) == 2]
    elif ours:
        found = ours
    elif sharded:
        # If anything else is sharded, as under FSDP, then being sharded does not mark a head.
        are_heads = all(key in matrices or _belongs_to_another(key, items) for key in sharded)
        found = [key for key in weights if key in sharded] if are_heads else []
    elif len(weights) == 1 or any(".backbone." in key for key in items):
        found = _outside_the_backbone(weights, items)
    else:
        tops = ("model.", "optimizer.")
        is_usual = all(key.startswith(tops) and key.count(".") >= 2 for key in weights)
        found = [key for key in weights if key == "model.head.weight"] if is_usual else []
    if options.head and not options.key and options.head not in map(head_name, found):
        found = [key for key in weights if head_name(key) == options.head] or found
    if not found:
        problem = "does not show which of its matrices is the head"
        if options.key:
            problem = f"has no matrix {options.key!r}. It has"
        names = keys.likeliest_first({key: items[key].whole() for key in matrices})
        raise ambiguous(f"{location} {problem}: {listed(names) or 'none'}.", "key")
    return found


@dataclass(frozen=True)
class Owner:
    """A parameter of an optimizer, as the keys spell them."""

    # Up to "state", and so with a dot at its end.
    optimizer: str
    parameter: str


@dataclass
class HeadKeys:
    # By their names in a Head.
    tensors: dict[str, str]
    # Where the centres' optimizer state is, unless it lies beside them.
    owner: Owner | None = None
    step: str | None = None
    # From a flattened optimizer, which repeats them for each parameter.
    settings: dict[str, Any] = field(default_factory=dict)


class _Search:
    def __init__(self, key: str, items: Mapping[str, Item]) -> None:
        self._key, self._items = key, items
        self._shape = _shape(items[key])
        self._stem = keys.stem_of(key)
        # The keys of each parameter's state, by its names.
        self._entries: defaultdict[Owner, dict[str, str]] = defaultdict(dict)
        # The tensors that are neither optimizer state nor this head's.
        self._network: dict[str, tuple[int, ...]] = {}
        self._neighbours = []
        for other, item in items.items():
            match = _STATE.fullmatch(other)
            if self._is_neighbour(other):
                self._neighbours.append(other)
            elif match and _is_optimizer_state(other, item):
                self._entries[Owner(match["optimizer"], match["parameter"])][match["name"]] = other
            elif (shape := _shape(item)) and not keys.sounds_like_state(other):
                self._network[other] = shape

    def _is_neighbour(self, key: str) -> bool:
        name = key.removeprefix(self._stem)
        return key.startswith(self._stem) and ("." not in name or name.startswith(EXTRA))

    def _is_per_class(self, key: str) -> bool:
        """False if its length may as well be the embedding size, or that of a single number."""
        shape, (classes, width) = _shape(self._items[key]), self._shape
        is_telling = shape == self._shape or classes not in (1, width)
        is_sharded = len(self._items[key].chunks) > 1
        return shape[:1] == (classes,) and 0 not in shape and (is_telling or is_sharded)

    def _is_named(self, owner: Owner, key: str) -> bool:
        """An optimizer names a parameter by some tail of its key."""
        tail = f".{owner.parameter}"
        if not f".{key}".endswith(tail):
            return False
        shape = _shape(self._items[key])
        alike = [other for other, own in self._network.items() if own == shape]
        rivals = [other for other in alike if f".{other}".endswith(tail)]
        is_nearest = all(other.count(".") > key.count(".") for other in rivals)
        return is_nearest or key == f"model{tail}"

    def _has_state_like_the_centres(self, owner: Owner) -> bool:
        return any(_shape(self._items[key]) == self._shape for key in self._entries[owner].values())

    def _by_index(self, owners: list[Owner]) -> list[Owner]:
        """Those of one optimizer's parameters with the centres' shape that are the head's."""
        twins = [key for key, shape in self._network.items() if shape == self._shape]
        if not twins:
            return owners
        chunks = len(self._items[self._key].chunks)
        if all(len(self._items[key].chunks) != chunks for key in twins):
            sharded_alike = []
            for owner in owners:
                if any(len(self._items[k].chunks) > 1 for k in self._entries[owner].values()):
                    sharded_alike.append(owner)
            return sharded_alike

        # Position can tell the centres from a layer that feeds another, but not from a second head.
        inputs = {shape[1] for shape in self._network.values() if len(shape) > 1}
        if self._shape[0] not in inputs:
            return []
        prefix = owners[0].optimizer
        values = {i.path: i.whole() for k, i in self._items.items() if k.startswith(prefix)}
        trees = [node for _, node in keys.nodes(dcp_folder.nested(values)) if is_optimizer(node)]
        if len(trees) != 1:
            return []
        optimizer = by_strings(trees[0])
        backbone = [self._network[name] for name in torch_state.parameter_names(self._network)]
        if len(optimizer.parameters) == 1 and len(backbone) > 1:
            return owners
        head = optimizer.find_head(self._shape, backbone)
        return [owner for owner in owners if owner.parameter == head]

    def _owners(self) -> list[Owner]:
        """Of the centres, in each optimizer that has them."""
        named = []
        numbered = defaultdict(list)
        for owner in self._entries:
            if not self._has_state_like_the_centres(owner):
                continue
            if owner.parameter.isdigit():
                numbered[owner.optimizer].append(owner)
            elif self._is_named(owner, self._key):
                named.append(owner)
        owners = named + [owner for each in numbered.values() for owner in self._by_index(each)]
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

    def _take_state(self, found: HeadKeys, owner: Owner) -> None:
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

        # What is left: a second optimizer's state, a factored one's, and that of a bias.
        taken = set(found.tensors.values())
        layers = {shape[0] for shape in self._network.values()}
        for owner, entry in self._entries.items():
            if owner.parameter.isdigit():
                is_the_heads = self._shape[0] not in layers
            else:
                is_the_heads = any(self._is_named(owner, key) for key in parameters)
            for key in entry.values():
                if (
                    key not in taken
                    and (is_the_heads or owner in owners)
                    and self._is_per_class(key)
                ):
                    found.tensors[EXTRA + key] = key
        return found


def by_strings(tree: Any) -> OptimizerState:
    """With its parameters called by strings, as the keys of DCP are."""
    optimizer = OptimizerState.of(tree.get("state", {}), [])
    for group in tree["param_groups"]:
        optimizer = optimizer.with_group(group, map(str, group["params"]))
    return optimizer


def find_keys(key: str, items: Mapping[str, Item]) -> HeadKeys:
    """Of all that belongs to these centres."""
    return _Search(key, items).find()

"""Recognises the network in a state dict by names and shapes alone. Every tensor has to fit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from pyshard.checkpoint.backbones.families import PADDLE_FAMILIES, TORCH_FAMILIES, Family
from pyshard.checkpoint.backbones.matching import is_batch_counter, is_nncf_key, plain_names
from pyshard.checkpoint.backbones.networks import Network, Shape
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.containers.paddle_file import NAME_TABLE
from pyshard.errors import listed

# Each takes a pass over the state dict.
_MAX_PREFIXES = 8
_MAX_CHANNELS = 16
# No network has this many, and listing the layers of one that did would take long.
_MAX_TENSORS = 20_000


@dataclass(frozen=True, kw_only=True)
class Recognition:
    """A known network in a state dict, or the nearest miss, with the reasons why it misses."""

    network: Network
    family: Family
    # What the names begin with, wrappers apart. It ends in a dot, or is empty.
    prefix: str
    # The stored key for each of arcface_torch's that the family has.
    keys: dict[str, str]
    # Why it is not that network after all. Empty if it is.
    misfits: list[str]

    @property
    def lacking(self) -> list[str]:
        """arcface_torch's keys for which the family has no tensor."""
        return [tensor.key for tensor in self.network.tensors if tensor.key not in self.keys]

    @property
    def lacks_shortcut(self) -> bool:
        """Whether it is an IR net, which equals iresnet only in eval mode."""
        return any(".downsample." in key for key in self.lacking)

    def why_not(self) -> str:
        return f"It resembles {self.family.title}, but {listed(self.misfits, 3)}."


@cache
def _stem_name(family: Family) -> str:
    network = family.network()
    key = next(tensor.key for tensor in network.tensors if tensor.layer.kind == "conv")
    return family.names.of(network)[key]


def _stems(family: Family, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Shape]]:
    """Yield the prefix and shape of each tensor that may be the network's first convolution."""
    stem = _stem_name(family)
    for name, shape in shapes.items():
        is_named = name == stem or name.endswith(f".{stem}")
        if is_named and len(shape) == 4 and 0 < shape[1] <= _MAX_CHANNELS:
            yield name.removesuffix(stem), shape


def _network(family: Family, stem: Shape, shapes: Mapping[str, Shape]) -> Network:
    network = family.network.guess(stem, shapes)
    key = next(tensor.key for tensor in network.tensors if tensor.layer.kind == "linear")
    linear = shapes.get(family.names.of(network)[key], ())
    if len(linear) < 2 or 0 in linear:
        return network
    outputs, inputs = linear[1::-1] if family.linear == "columns" else linear[:2]
    return network.with_linear(outputs, inputs)


def _names(family: Family, network: Network, shapes: Mapping[str, Shape]) -> dict[str, str]:
    """Return the family's names for the network, without the optional groups that are absent."""
    names = family.names.of(network)
    for group in family.optional:
        keys = [key for key in names if key.startswith(group)]
        if not any(names[key] in shapes for key in keys):
            names = {key: name for key, name in names.items() if key not in keys}
    return names


def _misfits(
    family: Family, network: Network, names: Mapping[str, str], shapes: Mapping[str, Shape]
) -> list[str]:
    misfits = []
    for tensor in network.tensors:
        if (name := names.get(tensor.key)) is None:
            continue
        if name not in shapes:
            misfits.append(f"{name} is missing")
        elif shapes[name] != family.shape(tensor):
            misfits.append(f"{name} has shape {shapes[name]}, not {family.shape(tensor)}")
    known = set(names.values())
    return misfits + [f"{name} is unexpected" for name in shapes if name not in known]


def _is_part_of_network(name: str, family: Family) -> bool:
    return not (family.is_copy(name) or name.startswith("head."))


def _candidates(arrays: Mapping[str, LazyArray], keys: Mapping[str, str]) -> Iterator[Recognition]:
    """Try every family at every prefix. `keys` has the stored key for each name."""
    all_shapes = {name: arrays[key].shape for name, key in keys.items()}
    for family in (*TORCH_FAMILIES, *PADDLE_FAMILIES):
        for prefix, stem in islice(_stems(family, all_shapes), _MAX_PREFIXES):
            shapes = {}
            for name, shape in all_shapes.items():
                if name.startswith(prefix) and _is_part_of_network(name[len(prefix) :], family):
                    shapes[name[len(prefix) :]] = shape
            if len(shapes) > _MAX_TENSORS:
                continue
            network = _network(family, stem, shapes)
            names = _names(family, network, shapes)
            yield Recognition(
                network=network,
                family=family,
                prefix=prefix,
                keys={k: keys[prefix + name] for k, name in names.items() if name in shapes},
                misfits=_misfits(family, network, names, shapes),
            )


def _by_variable(state: Mapping[Any, Any], arrays: Mapping[str, LazyArray]) -> dict[str, str]:
    """Return the keys by their Paddle variable names, which some families go by."""
    table = state.get(NAME_TABLE)
    if not isinstance(table, dict):
        return {}
    return {table[key]: key for key in arrays if type(table.get(key)) is str}


def recognise(state: Mapping[Any, Any]) -> list[Recognition]:
    """Return the networks in a state dict, or else the one that it most resembles, if any."""
    arrays = {}
    for key, value in state.items():
        is_tensor = type(key) is str and isinstance(value, LazyArray)
        if is_tensor and not is_batch_counter(key) and not is_nncf_key(key):
            arrays[key] = value
    by_name = {name: key for key, name in plain_names(arrays).items()}
    near = []
    for keys in (by_name, _by_variable(state, arrays)):
        candidates = list(_candidates(arrays, keys))
        if whole := [found for found in candidates if not found.misfits]:
            return whole
        near += [found for found in candidates if len(found.keys) > len(found.misfits) / 2]
    return sorted(near, key=lambda found: len(found.misfits))[:1]

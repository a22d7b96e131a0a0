"""Matches stored keys to a model's, whatever DDP, torch.compile or NNCF did to their names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.tree import module_metadata
from pyshard.private_api import COMPILED_CHILD, NNCF_HOOKS

# Of DDP, and of NNCF before 2.5.
_OUTER_WRAPPERS = ("module.", "nncf_module.")
_MXNET_KINDS = ("arg:", "aux:")

# None for what is not a tensor, or takes any shape.
Shape = tuple[int, ...] | None


# What a wrapper, on a model or on any submodule, calls the module inside it.
WRAPPERS = ("module", "nncf_module", COMPILED_CHILD)


def is_nncf_key(key: str) -> bool:
    """Whether NNCF, of any version, added this entry to a state dict."""
    return (
        NNCF_HOOKS in key
        or ".pre_ops." in key
        or key.startswith(("_nncf.", "external_quantizers."))
        or key.endswith(".nncf_padding_value")
    )


def plain_names(keys: Iterable[str]) -> dict[str, str]:
    """Map each key to its name without what DDP, torch.compile, NNCF 2.4 and MXNet add."""
    names = {}
    for key in keys:
        name = key.replace(f"{COMPILED_CHILD}.", "")
        names[key] = name.partition(":")[2] if name.startswith(_MXNET_KINDS) else name
    while wrapper := _common_wrapper(names.values()):
        names = {key: name.removeprefix(wrapper) for key, name in names.items()}
    return names


def without_wrappers(name: str) -> str:
    """Remove wrappers at any depth. A real submodule may be called "module", so names may merge."""
    *modules, leaf = name.split(".")
    return ".".join([*(module for module in modules if module not in WRAPPERS), leaf])


def _common_wrapper(names: Iterable[str]) -> str | None:
    own = [name for name in names if not is_nncf_key(name)]
    for wrapper in _OUTER_WRAPPERS:
        if own and all(name.startswith(wrapper) for name in own):
            return wrapper
    return None


class Mismatch(NamedTuple):
    name: str
    stored: Shape
    wanted: Shape


@dataclass(kw_only=True)
class Match:
    """The stored value for each of a model's entries, and exactly what does not fit."""

    # The stored value, still inert, for each of the model's keys that has one that fits.
    values: dict[str, Any] = field(default_factory=dict)
    # What torch stored beside them, by module.
    metadata: dict[str, dict[str, Any]]
    missing: list[Mismatch] = field(default_factory=list)
    unexpected: list[Mismatch] = field(default_factory=list)
    misshapen: list[Mismatch] = field(default_factory=list)
    # Those of the unexpected that are another module's, as a head's are, or a counter.
    beside: list[Mismatch] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        """Whether all of the model's tensors are stored, and no more layers than NNCF's."""
        others = {each.name for each in self.unexpected} - {each.name for each in self.beside}
        return not self.missing and not self.misshapen and all(map(is_nncf_key, others))

    @property
    def has_weights(self) -> bool:
        return not all(map(is_batch_counter, self.values))


def is_batch_counter(name: str) -> bool:
    """Whether this is BatchNorm's counter, which other frameworks and old torch lack."""
    return name.endswith("num_batches_tracked")


def _shape(value: Any) -> Shape:
    return value.shape if isinstance(value, LazyArray) else None


def fits(stored: Shape, wanted: Shape) -> bool:
    is_old_scalar = stored == (1,) and wanted == ()  # torch before 0.4 had no scalars.
    return wanted is None or stored == wanted or is_old_scalar


def _by_unwrapped_name(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names by what they are without the wrappers of submodules."""
    grouped: dict[str, list[str]] = {}
    for name in names:
        child, dot, rest = name.partition(".")
        grouped.setdefault(child + dot + without_wrappers(rest), []).append(name)
    return grouped


def _with_own_names(stored: dict[str, Any], own: Mapping[str, str]) -> dict[str, Any]:
    """Rename the leftover stored names that differ from the model's only by a wrapper."""
    missing = _by_unwrapped_name(name for name in own if name not in stored)
    renamed = {}
    for plain, names in _by_unwrapped_name(name for name in stored if name not in own).items():
        if len(names) == len(missing.get(plain, ())) == 1:
            renamed[names[0]] = missing[plain][0]
    return {renamed.get(name, name): value for name, value in stored.items()}


def match(wanted: Mapping[str, Shape], state: Mapping[str, Any]) -> Match:
    """Match a state dict to the shapes that a model wants. Wrappers make no difference."""
    own_keys = {name: key for key, name in plain_names(wanted).items()}
    # What is not a tensor may be no model's, as Paddle's table of names is not.
    stored_keys = []
    for key, value in state.items():
        if isinstance(value, LazyArray) or key in wanted or key.endswith("_extra_state"):
            stored_keys.append(key)
    stored = {name: state[key] for key, name in plain_names(stored_keys).items()}
    stored = _with_own_names(stored, own_keys)

    result = Match(metadata=module_metadata(state))
    for name, value in stored.items():
        if name not in own_keys:
            result.unexpected.append(Mismatch(name, _shape(value), None))
        elif fits(_shape(value), wanted[own_keys[name]]):
            result.values[own_keys[name]] = value
        else:
            result.misshapen.append(Mismatch(name, _shape(value), wanted[own_keys[name]]))
    for name, key in own_keys.items():
        if name not in stored and not is_batch_counter(name):
            result.missing.append(Mismatch(name, None, wanted[key]))
    modules = {name.partition(".")[0] for name in own_keys}
    for each in result.unexpected:
        module, dot, _ = each.name.partition(".")
        if module not in modules and not is_nncf_key(each.name) and (dot or not each.stored):
            result.beside.append(each)
    return result

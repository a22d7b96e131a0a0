"""The parts of a checkpoint: each dict in it, and the entries of one that share a prefix."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pyshard.checkpoint.backbones.matching import (
    WRAPPERS,
    is_nncf_key,
    plain_names,
    without_wrappers,
)
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.source import MAX_NESTING
from pyshard.checkpoint.io.tree import KeyPath, StateDict, module_metadata, walk

# A longer key is no module's, and would only cost time.
_MAX_KEY_LENGTH = 1024
# The keys under which trainers keep a model's state dict.
ENVELOPES = ("state_dict", "model", "state_dict_backbone", "model_state_dict", "model_state")


@dataclass(frozen=True, eq=False, repr=False)
class Part:
    """A dict in a checkpoint, or the entries of one that share a prefix."""

    # For weights, a state dict of lazy tensors.
    state: Any
    # The keys that lead to it, and last its prefix, if it has one.
    path: tuple[str, ...] = ()
    # The dicts that it lies in, the innermost first.
    envelopes: tuple[dict[Any, Any], ...] = ()
    # What was taken off the stored names, and what was put in its place. Each ends in a dot.
    prefix: str = ""
    model_prefix: str = ""

    @property
    def key(self) -> str:
        """The dotted key that a user passes to choose this part."""
        return ".".join(self.path)

    def child(self, name: str, value: Any) -> "Part":
        envelopes = self.envelopes
        if isinstance(self.state, dict):
            envelopes = (self.state, *envelopes)
        return Part(value, (*self.path, name), envelopes)

    def under(self, prefix: str) -> "Part":
        """Return the entries whose names begin with `prefix`, without that prefix."""
        if not prefix:
            return self
        names = {}
        for name, _ in named_entries(self.state):
            if name.startswith(prefix) and name in self.state:
                names[name] = name.removeprefix(prefix)
        metadata = {}
        for module, entry in module_metadata(self.state).items():
            if f"{module}.".startswith(prefix):
                metadata[module[len(prefix) :]] = entry
        return replace(
            self,
            state=renamed(self.state, names, metadata),
            path=(*self.path, prefix.removesuffix(".")),
            prefix=self.prefix + prefix,
        )

    def as_child(self, model_prefix: str) -> "Part":
        """Return the part with the names that it has as a submodule of a model."""
        if not model_prefix:
            return self
        names = {key: model_prefix + name for key, name in plain_names(self.state).items()}
        metadata = {}
        for module, entry in module_metadata(self.state).items():
            metadata[(model_prefix + module).removesuffix(".")] = entry
        return replace(self, state=renamed(self.state, names, metadata), model_prefix=model_prefix)

    def same_part_of(self, other: dict[str, Any]) -> dict[str, Any]:
        """Return the same entries of another state dict, whose wrappers may differ."""
        prefix = _stored_prefix(other, self.prefix.removesuffix(".")) if self.prefix else None
        state: dict[str, Any] = Part(other).under(prefix or "").as_child(self.model_prefix).state
        return state


def renamed(state: Any, names: Mapping[str, str], metadata: Any = None) -> StateDict:
    """Return these entries under their new names, by default with the old metadata."""
    result = StateDict((new, state[old]) for old, new in names.items())
    result.attributes = {"_metadata": module_metadata(state) if metadata is None else metadata}
    return result


def is_state_dict(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and all(type(key) is str for key in node)
        and any(isinstance(value, LazyArray) for value in node.values())
    )


def unwrapped(part: Part) -> Part:
    """Descend through the keys under which trainers keep a model's state dict."""
    while isinstance(node := part.state, dict) and len(part.path) <= MAX_NESTING:
        key = next((key for key in ENVELOPES if isinstance(node.get(key), dict)), None)
        # A pickled dict can contain itself.
        if key is None or any(node is outer for outer in part.envelopes):
            break
        part = part.child(key, node[key])
    return part


def named_entries(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield the entries of a dict, list or tuple that a dotted key can name."""
    if isinstance(node, list | tuple):
        for index, value in enumerate(node):
            yield str(index), value
    elif isinstance(node, dict):
        for key, value in node.items():
            is_name = type(key) is str and len(key) <= _MAX_KEY_LENGTH
            if is_name or (type(key) is int and key.bit_length() < 64):
                yield str(key), value


def _branches(node: Any) -> Iterator[tuple[str, Any]]:
    return (pair for pair in named_entries(node) if isinstance(pair[1], dict | list | tuple))


def state_dicts(root: Part) -> Iterator[Part]:
    """Yield each state dict under `root` once, the outer ones first."""
    parts: dict[KeyPath, Part] = {}
    for path, node, is_repeat in walk(root.state, _branches):
        parts[path] = parts[path[:-1]].child(path[-1], node) if path else root
        if not is_repeat and is_state_dict(node):
            yield parts[path]


def at_key(root: Part, key: str) -> Part | None:
    """Follow a dotted key through the dicts, and take the rest of it as a prefix."""
    part, rest = root, f"{key}."
    while rest and len(part.path) <= MAX_NESTING:
        # A dict's own key may have dots in it, as "ema_0.999" does.
        steps = {
            name: value for name, value in named_entries(part.state) if rest.startswith(f"{name}.")
        }
        if not steps:
            prefix = _stored_prefix(part.state, rest.removesuffix("."))
            return None if prefix is None else part.under(prefix)
        name = max(steps, key=len)
        part, rest = part.child(name, steps[name]), rest.removeprefix(f"{name}.")
    return None if rest else part


def _stored_prefix(state: Any, key: str) -> str | None:
    """Return the prefix as it is stored, with any wrappers that `key` leaves out."""
    names = [name for name, _ in named_entries(state)] if isinstance(state, dict) else []
    if any(name.startswith(f"{key}.") for name in names):
        return f"{key}."
    plain = without_wrappers(f"{key}.")
    for name in names:
        if plain and without_wrappers(name).startswith(plain):
            prefix = ""
            for word in name.split("."):
                prefix += f"{word}."
                if without_wrappers(prefix) == plain:
                    return prefix
    return None


def shortest_prefix(state: dict[str, Any], prefix: str) -> str:
    """Strip trailing wrappers from a prefix, if only NNCF's quantizers lie beside them."""
    words = prefix.split(".")[:-1]
    while words and words.pop() in WRAPPERS:
        outer = "".join(f"{word}." for word in words)
        beside = (name for name in state if name.startswith(outer) and not name.startswith(prefix))
        if not all(is_nncf_key(name.removeprefix(outer)) for name in beside):
            break
        prefix = outer
    return prefix

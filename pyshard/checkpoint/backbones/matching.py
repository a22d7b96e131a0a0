"""Which stored value goes to which of a model's entries, and exactly what does not fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyshard.checkpoint.backbones.names import plain_names
from pyshard.checkpoint.inert.tree import module_metadata
from pyshard.checkpoint.streaming.lazy import LazyArray

# None for what is not a tensor, or takes any shape.
Shape = tuple[int, ...] | None


class Misfit(NamedTuple):
    name: str
    stored: Shape
    wanted: Shape


@dataclass(kw_only=True)
class Match:
    # The stored value, still inert, for each of the model's keys that has one that fits.
    values: dict[str, Any] = field(default_factory=dict)
    # What torch stored beside them, by module.
    metadata: dict[str, dict[str, Any]]
    missing: list[Misfit] = field(default_factory=list)
    unexpected: list[Misfit] = field(default_factory=list)
    misshapen: list[Misfit] = field(default_factory=list)

    @property
    def has_weights(self) -> bool:
        return not all(map(_is_batch_counter, self.values))


def _is_batch_counter(name: str) -> bool:
    """Other frameworks, and torch before 0.4.1, have none."""
    return name.endswith("num_batches_tracked")


def _shape(value: Any) -> Shape:
    return value.shape if isinstance(value, LazyArray) else None


def _fits(stored: Shape, wanted: Shape) -> bool:
    is_old_scalar = stored == (1,) and wanted == ()  # torch before 0.4 had no scalars.
    return wanted is None or stored == wanted or is_old_scalar


def match(wanted: Mapping[str, Shape], state: Mapping[str, Any]) -> Match:
    """`wanted` has the model's keys. Wrappers on either side make no difference."""
    own_keys = {name: key for key, name in plain_names(wanted).items()}
    # What is not a tensor may be no model's, as Paddle's table of names is not.
    stored_keys = []
    for key, value in state.items():
        if isinstance(value, LazyArray) or key in wanted or key.endswith("_extra_state"):
            stored_keys.append(key)
    stored = {name: state[key] for key, name in plain_names(stored_keys).items()}

    result = Match(metadata=module_metadata(state))
    for name, value in stored.items():
        if name not in own_keys:
            result.unexpected.append(Misfit(name, _shape(value), None))
        elif _fits(_shape(value), wanted[own_keys[name]]):
            result.values[own_keys[name]] = value
        else:
            result.misshapen.append(Misfit(name, _shape(value), wanted[own_keys[name]]))
    for name, key in own_keys.items():
        if name not in stored and not _is_batch_counter(name):
            result.missing.append(Misfit(name, None, wanted[key]))
    return result

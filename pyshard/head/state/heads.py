"""What a head has besides its centres: its settings, and its margin's statistics."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pyshard.checkpoint.contents import BUFFER, STATISTICS, StoredHead, is_extra
from pyshard.checkpoint.io.arrays import LazyArray, Slice, reshaped
from pyshard.errors import ArgumentError, listed, warn
from pyshard.head import margins
from pyshard.head.base import BaseHead, class_buffers, shared_entries

_PLAIN = (bool, int, float, str)


def settings_of(head: BaseHead) -> dict[str, Any]:
    """What decides its loss, and is chosen by the user's code and not by the checkpoint."""
    # ArcFace and CosFace are CombinedMargin with particular numbers.
    kind = next(kind for kind in type(head.margin).__mro__ if "forward" in vars(kind))
    settings = {"sample_rate": float(head.sample_rate), "margin": kind.__name__}
    settings["label_smoothing"] = head.label_smoothing
    for name, value in margins.settings_of(head.margin).items():
        if type(value) in _PLAIN:
            settings[f"margin.{name}"] = value
    return settings


def warn_of_other_settings(name: str, head: BaseHead, saved: Mapping[str, Any]) -> None:
    own = settings_of(head)
    names = [key for key in own if type(saved.get(key)) in _PLAIN and saved[key] != own[key]]
    if "margin" in names:  # Then its numbers mean other things.
        names = [key for key in names if not key.startswith("margin.")]
    warn_of_changes(f"The head {name!r}", {key: (saved[key], own[key]) for key in names})


def warn_of_changes(subject: str, changes: Mapping[str, tuple[Any, Any]]) -> None:
    if changes:
        each = listed(f"{key} was {old} and is now {new}" for key, (old, new) in changes.items())
        warn(
            f"{subject} is not set up as it was when it was saved: {each}. Training goes on with "
            "the new settings."
        )


def require_declared(head: BaseHead, entries: Mapping[str, Any]) -> None:
    """Of the head's `entries`, one that is as long as its shard may be per class, or may not."""
    declared = {"weight", *class_buffers(head), *shared_entries(head)}
    for name, value in entries.items():
        is_long = tuple(getattr(value, "shape", ()))[:1] == (head.weight.shape[0],)
        if is_long and name not in declared and name.rpartition(".")[2] not in STATISTICS:
            raise ArgumentError(
                f"The head's {name} is as long as this rank's classes. If it has a row for each, "
                "make it with head.register_class_buffer. If it is the same on all ranks, call "
                f"head.mark_shared({name!r})."
            )


class Entries(NamedTuple):
    """What a stored head has for a live head's other entries."""

    # Still inert, by the live head's names.
    values: dict[str, Any]
    unfilled: list[str]
    unused: list[str]


def match_entries(head: BaseHead, own: Mapping[str, Any], stored: StoredHead) -> Entries:
    """`own` is from `Inventory.head_entries`."""
    places = [name for name in own if name != "weight"]
    rows, per_class = head.partition.range(head.rank), class_buffers(head)
    extras = {name: array for name, array in stored.tensors.items() if is_extra(name)}
    available = dict(stored.buffers) | {k.removeprefix(BUFFER): v for k, v in extras.items()}
    values, unused = {}, []
    for name, value in available.items():
        key = _own_key(str(name), available, places)
        if key is not None and hasattr(own[key], "shape"):
            if key in per_class:
                is_whole = isinstance(value, LazyArray) and value.rows == head.num_classes
                value = Slice(value, rows) if is_whole and value.shape else None
            value = _shaped(value, tuple(own[key].shape))
            key = None if value is None else key
        if key is None:
            unused.append(name)
        else:
            values[key] = value
    # Other trainers' heads have no count of draws, and need none.
    return Entries(values, [key for key in places if key not in (*values, "draw")], unused)


def _shaped(value: Any, shape: tuple[int, ...]) -> LazyArray | None:
    """Trainers keep a single number with or without an axis."""
    if not isinstance(value, LazyArray):
        return None
    if value.shape == shape:
        return value
    return reshaped(value, shape) if math.prod(value.shape) == math.prod(shape) == 1 else None


def _own_key(name: str, stored: Collection[Any], own: Collection[str]) -> str | None:
    """Other trainers keep a margin's statistics in the head itself, or in a module of any name."""
    if name in own:
        return name
    leaf = _leaf(name)
    places = [key for key in own if key.startswith("margin.") and _leaf(key) == leaf]
    rivals = [other for other in stored if _leaf(str(other)) == leaf]
    return places[0] if len(places) == len(rivals) == 1 else None


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]

"""What a head has besides its centres: its settings, and its margin's statistics."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from pyshard.checkpoint.contents import BUFFER, Head, is_extra
from pyshard.checkpoint.streaming.lazy import Slice
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.errors import listed, warn
from pyshard.head import margins
from pyshard.head.layer import HeadLayer
from pyshard.head.passes import Array
from pyshard.head.state.trees import Trees

_PLAIN = (bool, int, float, str)


def settings_of(head: HeadLayer) -> dict[str, Any]:
    """What decides its loss, and is chosen by the user's code and not by the checkpoint."""
    # ArcFace and CosFace are CombinedMargin with particular numbers.
    kind = next(kind for kind in type(head.margin).__mro__ if "forward" in vars(kind))
    settings = {"sample_rate": float(head.sample_rate), "margin": kind.__name__}
    settings["label_smoothing"] = head.label_smoothing
    for name, value in margins.settings_of(head.margin).items():
        if type(value) in _PLAIN:
            settings[f"margin.{name}"] = value
    return settings


def warn_of_other_settings(name: str, head: HeadLayer, saved: Mapping[str, Any]) -> None:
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


def per_class_entries(head: HeadLayer, own: Mapping[str, Any], trees: Trees) -> dict[str, Array]:
    """What a subclass or a margin keeps for each of this rank's classes, of the entries `own`."""
    # Such lengths would be met by chance. All ranks must decide alike.
    if {1, head.embedding_size} & set(head.partition.sizes):
        return {}
    entries = {}
    for name, value in own.items():
        is_filled = trees.is_tensor(value) and 0 not in value.shape
        if name != "weight" and is_filled and value.shape[:1] == head.weight.shape[:1]:
            entries[name] = value
    return entries


def read_buffers(stored: Head, own: Mapping[str, Any], trees: Trees) -> dict[str, Any]:
    """New values for some of a head's entries, `own`."""
    places = [name for name in own if name != "weight"]
    state, unused = {}, []
    for name, value in trees.materialise(dict(stored.buffers)).items():
        key = _own_key(str(name), stored.buffers, places)
        if key is not None and not trees.is_tensor(own[key]):
            state[key] = value
        elif key is not None and trees.is_tensor(value) and _size(value) == _size(own[key]):
            state[key] = value.reshape(own[key].shape)
        else:
            unused.append(name)
    _warn_of_unused(unused)
    return state


def read_extras(
    stored: Head, rows: range, own: Mapping[str, Any], trees: Trees, reader: Reader
) -> dict[str, Any]:
    """A fork's other per-class tensors, for entries of the same name and a fitting shape."""
    state, unused = {}, []
    for name, array in stored.tensors.items():
        if not is_extra(name):
            continue
        key = _own_key(name.removeprefix(BUFFER), [name], own) if name.startswith(BUFFER) else None
        shape = tuple(own[key].shape) if key and trees.is_tensor(own[key]) else None
        fitting = [each for each in (Slice(array, rows), array) if each.shape == shape]
        if key and fitting:
            state[key] = trees.read_tensor(fitting[0], reader)
        else:
            unused.append(name)
    _warn_of_unused(unused)
    return state


def _size(tensor: Array) -> int:
    return int(math.prod(tensor.shape))


def _warn_of_unused(names: list[str]) -> None:
    if names:
        warn(f"The head has no place for these, which are left out: {listed(names)}.")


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

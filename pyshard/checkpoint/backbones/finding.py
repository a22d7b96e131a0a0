"""The usual place of a model's state dict, which the names of the keys alone decide."""

from typing import Any

from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.inert.tree import Instance
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.source import MAX_NESTING

_ENVELOPES = ("state_dict", "model", "state_dict_backbone", "model_state_dict", "model_state")


def is_state_dict(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and all(type(key) is str for key in node)
        and any(isinstance(value, LazyArray) for value in node.values())
    )


def usual_place(part: Part) -> Part:
    """What lies inside all the envelopes, whether or not that is a state dict."""
    while isinstance(node := part.state, dict) and len(part.path) <= MAX_NESTING:
        key = next((key for key in _ENVELOPES if isinstance(node.get(key), dict)), None)
        # A pickled dict can contain itself.
        if key is None or any(node is outer for outer in part.envelopes):
            break
        part = part.child(key, node[key])
    return part


def has_object_as_model(tree: Any) -> bool:
    """Whether the usual place holds a pickled object, such as a whole module."""
    node = usual_place(Part(tree)).state
    if isinstance(node, dict) and not is_state_dict(node):
        return any(isinstance(node.get(key), Instance) for key in _ENVELOPES)
    return isinstance(node, Instance)


def in_tree(tree: Any) -> Part | None:
    part = usual_place(Part(tree))
    return part if is_state_dict(part.state) else None


def in_contents(contents: Contents, key: str) -> Part | None:
    """Under that key of a run's state."""
    part = usual_place(Part(contents.state).child(key, contents.state.get(key)))
    return part if is_state_dict(part.state) else None

"""Finds a model's state dict in the many shapes that checkpoints have."""

from typing import Any, NamedTuple

from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.streaming.lazy import LazyArray

_ENVELOPES = ("state_dict", "model", "state_dict_backbone", "model_state_dict", "model_state")


class Weights(NamedTuple):
    # Tensors are lazy, and their names are as in the file.
    state: dict[str, Any]
    # The dicts that it lies in, the innermost first.
    envelopes: list[dict[str, Any]]


def is_state_dict(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and all(type(key) is str for key in node)
        and any(isinstance(value, LazyArray) for value in node.values())
    )


def in_tree(node: Any) -> Weights | None:
    envelopes: list[dict[str, Any]] = []
    # A pickled dict can contain itself.
    while isinstance(node, dict) and not any(node is seen for seen in envelopes):
        inner = next((node[key] for key in _ENVELOPES if isinstance(node.get(key), dict)), None)
        if inner is None:
            break
        envelopes.insert(0, node)
        node = inner
    return Weights(node, envelopes) if is_state_dict(node) else None


def in_contents(contents: Contents, key: str) -> Weights | None:
    """Under that key of a run's state."""
    found = in_tree(contents.state.get(key))
    if found is None:
        return None
    return Weights(found.state, [*found.envelopes, contents.state])

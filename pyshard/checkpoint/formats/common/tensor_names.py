"""Names a file's tensors by their paths, and finds or asks which of them is the centres."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.containers.paddle_file import unwrap
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.tree import KeyPath, items_of, walk
from pyshard.errors import ambiguous, listed

_HEAD_WORDS = re.compile(r"head|cent(re|er)|class|softmax|partial|pfc|proto|kernel|logit|margin")
_STATE_WORDS = re.compile(r"optim|momentum|_mom\b|exp_avg|velocity|master|(^|[._])ema([._]|$)")


def walk_unwrapped(tree: Any) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each node with its path, and a plain array in place of each of Paddle's tensors."""
    for path, node, _ in walk(tree, lambda node: () if unwrap(node) else items_of(node)):
        yield path, unwrap(node) or node


def arrays_by_path(tree: Any) -> dict[KeyPath, LazyArray]:
    return {path: node for path, node in walk_unwrapped(tree) if isinstance(node, LazyArray)}


def stem_of(key: str) -> str:
    """Return the prefix that the dotted keys beside the centres share."""
    return key.removesuffix("weight") if key.endswith("weight") else key[: key.rfind(".") + 1]


def likeliest_first(found: Mapping[str, LazyArray]) -> list[str]:
    """Order the candidates for an error that asks which is the centres. It never chooses."""

    def unlikeliness(name: str) -> tuple[bool, bool, bool, int]:
        shape = found[name].shape
        # A transformer's attention has heads too, and a backbone can have a large last layer.
        is_backbone = "backbone" in name or "att" in name
        is_named = bool(_HEAD_WORDS.search(name.lower())) and not is_backbone
        is_state = bool(_STATE_WORDS.search(name.lower()))
        return len(shape) != 2, is_state, not is_named, -math.prod(shape)

    return sorted(found, key=unlikeliness)


def likeliest_matrices(arrays: Mapping[str, LazyArray]) -> list[str]:
    """Return the matrices among the arrays, ordered as by `likeliest_first`."""
    return [name for name in likeliest_first(arrays) if len(arrays[name].shape) == 2]


def centres_key(file: SourceFile, values: Mapping[Any, Any], usual: str, key: str | None) -> str:
    """Return the key of the centres among a head's entries. `key` is the user's choice."""
    arrays = {k: v for k, v in values.items() if type(k) is str and isinstance(v, LazyArray)}
    if key in arrays:
        return key
    matrices = likeliest_matrices(arrays)
    if key is None:
        if usual in values:
            return usual
        last_word = usual.rpartition(".")[2]
        alike = [name for name in matrices if name.rpartition(".")[2] == last_word]
        if len(alike or matrices) == 1:
            return (alike or matrices)[0]
    if not matrices:
        raise file.error(f"has no {key or usual}, and no other matrix that could be the centres.")
    problem = f"{file.location} has no {key or usual}. Its matrices are: {listed(matrices)}."
    raise ambiguous(problem, "key", "to name the centres")

"""Which part of a stored optimizer is for which live parameter."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pyshard.checkpoint.contents import StoredHead
from pyshard.checkpoint.optimizer_state import OptimizerState, our_name, plain_settings
from pyshard.errors import listed
from pyshard.head.ops import Array
from pyshard.head.state.heads import warn_of_changes


def pair_up(
    parameters: Sequence[Array],
    stored: OptimizerState,
    order: Sequence[Any],
    heads: Mapping[int, int | None],
    stored_heads: Collection[int | None],
) -> tuple[dict[int, Any], list[str]]:
    """The stored index for each live one that has one, and a sentence if any has none.

    `order` has the stored indices, in the order to pair them. `heads` has the stored index for the
    `id` of each live head's weight, and `stored_heads` those of all heads, loaded or not.
    """
    pairs = {}
    ours = []
    for index, parameter in enumerate(parameters):
        if id(parameter) not in heads:
            ours.append(index)
        elif heads[id(parameter)] is not None:
            pairs[index] = heads[id(parameter)]
    theirs = [index for index in order if index not in stored_heads]
    others = dict(zip(ours, theirs, strict=False))
    shapes_fit = all(_fits(stored.entries.get(old, {}), parameters[i]) for i, old in others.items())
    if len(ours) == len(theirs) and shapes_fit:
        return pairs | others, []
    loss = (
        f"The optimizer has {len(ours)} parameters besides heads, which do not match the "
        f"{len(theirs)} of the stored one. Their state starts afresh."
    )
    return pairs, [loss] if ours else []


def _fits(entry: Mapping[str, Any], parameter: Array) -> bool:
    buffers = [entry.get("momentum_buffer"), entry.get("exp_avg")]
    shapes = [tuple(each.shape) for each in buffers if hasattr(each, "shape")]  # type: ignore[union-attr]
    return all(shape == tuple(parameter.shape) for shape in shapes)


def usable_names(torch_names: Sequence[str], head: StoredHead) -> list[str]:
    """Of the head's stored tensors, those that an optimizer which keeps `torch_names` can take."""
    return [name for name in head.optimizer_state if name in map(our_name, torch_names)]


def row_losses(optimizer: Any, torch_names: Sequence[str], head: StoredHead) -> list[str]:
    """Sentences on the per-class state that such an optimizer would drop or start afresh."""
    wanted, losses = [our_name(name) for name in torch_names], []
    if unused := [name for name in head.optimizer_state if name not in wanted]:
        losses.append(f"This {type(optimizer).__name__} would drop the head's {listed(unused)}.")
    if missing := [name for name in wanted if name not in head.optimizer_state]:
        losses.append(
            f"The checkpoint has no {listed(missing)} for the head, so that starts from zero."
        )
    return losses


def warn_of_other_settings(
    key: str, groups: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]
) -> None:
    """`groups` are pairs of the stored settings and the live ones."""
    changes = {}
    for saved, live in groups:
        for name, old in plain_settings(saved).items():
            if name in plain_settings(live) and not _is_close(old, live[name]):
                changes[name] = old, live[name]
    warn_of_changes(f"The optimizer {key!r}", changes)


def _is_close(old: Any, new: Any) -> bool:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) == len(new) and all(map(_is_close, old, new))
    if isinstance(old, int | float) and isinstance(new, int | float):
        return math.isclose(old, new, rel_tol=1e-6)
    return False

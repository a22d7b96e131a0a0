"""Matches what a checkpoint stores to the live heads, modules and optimizers."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pyshard.checkpoint.backbones import parts, select
from pyshard.checkpoint.backbones.matching import Match, Shape, match
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.contents import BUFFER, STATISTICS, SUB_CENTRES, StoredHead, is_extra
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.arrays import LazyArray, Slice, reshaped
from pyshard.checkpoint.opening import CheckpointReader
from pyshard.checkpoint.optimizer_state import OptimizerState, our_name, plain_settings
from pyshard.errors import ArgumentError, CheckpointError, listed, warn
from pyshard.head import margins
from pyshard.head.base import BaseHead, class_buffers, shared_entries
from pyshard.head.ops import Array

_PLAIN = (bool, int, float, str)

# Of each entry in a live module's state dict.
Shapes = Mapping[str, Shape]


def head_settings(head: BaseHead) -> dict[str, Any]:
    """Return the settings that decide a head's loss, and that the user's code chooses."""
    # ArcFace and CosFace are CombinedMargin with particular numbers.
    kind = next(kind for kind in type(head.margin).__mro__ if "forward" in vars(kind))
    settings = {"sample_rate": float(head.sample_rate), "margin": kind.__name__}
    settings["label_smoothing"] = head.label_smoothing
    for name, value in margins.settings_of(head.margin).items():
        if type(value) in _PLAIN:
            settings[f"margin.{name}"] = value
    return settings


def warn_of_other_head_settings(name: str, head: BaseHead, saved: Mapping[str, Any]) -> None:
    own = head_settings(head)
    names = [key for key in own if type(saved.get(key)) in _PLAIN and saved[key] != own[key]]
    if "margin" in names:  # Then its numbers mean other things.
        names = [key for key in names if not key.startswith("margin.")]
    _warn_of_changes(f"The head {name!r}", {key: (saved[key], own[key]) for key in names})


def _warn_of_changes(subject: str, changes: Mapping[str, tuple[Any, Any]]) -> None:
    if changes:
        each = listed(f"{key} was {old} and is now {new}" for key, (old, new) in changes.items())
        warn(
            f"{subject} is not set up as it was when it was saved: {each}. Training goes on with "
            "the new settings."
        )


def require_declared(head: BaseHead, entries: Mapping[str, Any]) -> None:
    """Refuse an undeclared entry of the head that is as long as its shard."""
    declared = {"weight", *class_buffers(head), *shared_entries(head)}
    for name, value in entries.items():
        is_long = tuple(getattr(value, "shape", ()))[:1] == (head.weight.shape[0],)
        if is_long and name not in declared and name.rpartition(".")[2] not in STATISTICS:
            raise ArgumentError(
                f"The head's {name} is as long as this rank's classes. If it has a row for each, "
                "make it with head.register_class_buffer. If it is the same on all ranks, call "
                f"head.mark_shared({name!r})."
            )


class MatchedEntries(NamedTuple):
    """What a stored head has for a live head's entries besides the centres."""

    # Still inert, by the live head's names.
    values: dict[str, Any]
    unfilled: list[str]
    unused: list[str]


def match_head_entries(
    head: BaseHead, own: Mapping[str, Any], stored: StoredHead
) -> MatchedEntries:
    """Match a stored head's entries to `own`, which is from `TrainingState.head_entries`."""
    places = [name for name in own if name not in ("weight", SUB_CENTRES)]
    rows, per_class = head.partition.range(head.rank), class_buffers(head)
    extras = {name: array for name, array in stored.tensors.items() if is_extra(name)}
    available = dict(stored.buffers) | {k.removeprefix(BUFFER): v for k, v in extras.items()}
    available.pop(SUB_CENTRES, None)  # The plan has compared the counts.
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
    return MatchedEntries(values, [key for key in places if key not in (*values, "draw")], unused)


def _shaped(value: Any, shape: tuple[int, ...]) -> LazyArray | None:
    """Return a value if it has this shape. A single number may gain or lose an axis."""
    if not isinstance(value, LazyArray):
        return None
    if value.shape == shape:
        return value
    return reshaped(value, shape) if math.prod(value.shape) == math.prod(shape) == 1 else None


def _own_key(name: str, stored: Collection[Any], own: Collection[str]) -> str | None:
    """Find a stored entry's live key. Other trainers keep a margin's statistics elsewhere."""
    if name in own:
        return name
    leaf = _leaf(name)
    places = [key for key in own if key.startswith("margin.") and _leaf(key) == leaf]
    rivals = [other for other in stored if _leaf(str(other)) == leaf]
    return places[0] if len(places) == len(rivals) == 1 else None


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def match_module_under_key(
    own: Shapes, source: CheckpointReader, stored_key: str, name: str, *, is_ours: bool
) -> Match:
    """Match a module to what is stored under a key, or to the part of that which fits.

    Errors speak of state[name]. What `is_ours` was saved from this very module, and so may hold
    nothing else.
    """
    place = select.root_of(source.contents).child(stored_key, source.contents.state[stored_key])
    return _match_module(own, parts.unwrapped(place), source, name, is_ours=is_ours)


def match_chosen_module(own: Shapes, source: CheckpointReader, key: str, name: str) -> Match:
    """Match a module to the part that the user has named."""
    return _match_module(own, _scope(source, key), source, name, is_ours=False)


def match_only_fitting_module(own: Shapes, source: CheckpointReader, name: str) -> Match | None:
    """Match a module to the only part that fits it, or return None if none does."""
    part = select.find_weights(own, _scope(source, None), str(source.location)) if own else None
    return None if part is None else _match_module(own, part, source, name, is_ours=False)


def _scope(source: CheckpointReader, key: str | None) -> Part:
    # Plain files, such as Lightning's, may hold more than their contents do.
    is_plain = source.format == PLAIN.name
    tree = containers.load(source.files[0]) if is_plain else source.contents
    return select.search_root(tree, str(source.location), key)


def _match_module(
    own: Shapes, place: Part, source: CheckpointReader, name: str, *, is_ours: bool
) -> Match:
    # A module may have no tensors, and still have a state dict.
    part = select.find_weights(own, place, str(source.location)) or place
    found = match(own, part.state if isinstance(part.state, dict) else {})
    beside = [] if is_ours else found.beside
    problems = [f"{each.name} is missing" for each in found.missing]
    problems += [f"{each.name} is unexpected" for each in found.unexpected if each not in beside]
    for each in found.misshapen:
        problems.append(f"{each.name} has shape {each.stored}, not {each.wanted}")
    if problems:
        raise CheckpointError(
            f"{source.location} does not fit state[{name!r}]: {listed(problems, 4)}."
            + select.similar_parts_hint(own, source.contents, place)
        )
    if beside:
        names = listed(each.name for each in beside)
        warn(f"state[{name!r}] has no place for these, which are left out: {names}.")
    return found


def match_parameters(
    parameters: Sequence[Array],
    stored: OptimizerState,
    order: Sequence[Any],
    heads: Mapping[int, int | None],
    stored_heads: Collection[int | None],
) -> tuple[dict[int, Any], list[str]]:
    """Return the stored index for each live parameter, and a sentence if some have none.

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
    """Return the head's stored tensors that an optimizer which keeps `torch_names` can take."""
    return [name for name in head.optimizer_state if name in map(our_name, torch_names)]


def row_losses(optimizer: Any, torch_names: Sequence[str], head: StoredHead) -> list[str]:
    """Describe the per-class state that such an optimizer would drop or start afresh."""
    wanted, losses = [our_name(name) for name in torch_names], []
    if unused := [name for name in head.optimizer_state if name not in wanted]:
        losses.append(f"This {type(optimizer).__name__} would drop the head's {listed(unused)}.")
    if missing := [name for name in wanted if name not in head.optimizer_state]:
        losses.append(
            f"The checkpoint has no {listed(missing)} for the head, so that starts from zero."
        )
    return losses


def warn_of_other_optimizer_settings(
    key: str, groups: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]
) -> None:
    """Warn of differences in `groups`, which are pairs of stored and live settings."""
    changes = {}
    for saved, live in groups:
        for name, old in plain_settings(saved).items():
            if name in plain_settings(live) and not _is_close(old, live[name]):
                changes[name] = old, live[name]
    _warn_of_changes(f"The optimizer {key!r}", changes)


def _is_close(old: Any, new: Any) -> bool:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) == len(new) and all(map(_is_close, old, new))
    if isinstance(old, int | float) and isinstance(new, int | float):
        return math.isclose(old, new, rel_tol=1e-6)
    return False

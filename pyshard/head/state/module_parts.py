"""Which part of a run each live module gets, by the rules of `models.load_checkpoint`."""

from collections.abc import Mapping

from pyshard.checkpoint.backbones import parts, select
from pyshard.checkpoint.backbones.matching import Match, Shape, match
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.opening import CheckpointReader
from pyshard.errors import CheckpointError, listed, warn

# Of each entry in a live module's state dict.
Shapes = Mapping[str, Shape]


def under_key(
    own: Shapes, source: CheckpointReader, stored_key: str, name: str, *, is_ours: bool
) -> Match:
    """What is stored under that key, or the part of it that fits. Errors speak of state[name].

    What `is_ours` was saved from this very module, and so may hold nothing else.
    """
    place = select.root_of(source.contents).child(stored_key, source.contents.state[stored_key])
    return _match(own, parts.unwrapped(place), source, name, is_ours=is_ours)


def chosen(own: Shapes, source: CheckpointReader, key: str, name: str) -> Match:
    """The part that the user has named."""
    return _match(own, _scope(source, key), source, name, is_ours=False)


def only_fit(own: Shapes, source: CheckpointReader, name: str) -> Match | None:
    """For a source that does not say where its backbone is. None if no part fits."""
    part = select.find_weights(own, _scope(source, None), str(source.location)) if own else None
    return None if part is None else _match(own, part, source, name, is_ours=False)


def _scope(source: CheckpointReader, key: str | None) -> Part:
    # Plain files, such as Lightning's, may hold more than their contents do.
    is_plain = source.format == PLAIN.name
    tree = containers.load(source.files[0]) if is_plain else source.contents
    return select.search_root(tree, str(source.location), key)


def _match(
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

"""Which part of a run each live module gets, by the rules of `models.load_checkpoint`."""

from collections.abc import Collection, Mapping
from typing import Any

from pyshard.checkpoint import containers
from pyshard.checkpoint.backbones import choosing
from pyshard.checkpoint.backbones.choosing import Choice, SeveralFitError
from pyshard.checkpoint.backbones.matching import Match, Shape, match
from pyshard.checkpoint.formats.plain import PLAIN
from pyshard.checkpoint.opened import Opened
from pyshard.errors import CheckpointError, WeightsError, listed, warn

# Of each entry in a live module's state dict.
Shapes = Mapping[str, Shape]


def under_key(own: Shapes, source: Opened, stored_key: str, name: str) -> Match:
    """What is stored under that key, or the part of it that fits. Errors speak of state[name]."""
    others = [key for key in source.contents.state if key != stored_key]
    return _match(own, _choose(own, source, stored_key, others), source, stored_key, name)


def anywhere(
    own: Shapes,
    source: Opened,
    stored_key: str | None,
    name: str,
    taken: Collection[str],
) -> Match | None:
    """The backbone, which is usually under `stored_key`. None if there is none.

    What is stored under the `taken` keys belongs to other objects.
    """
    if stored_key is None:
        try:
            choice = _choose(own, source, None, taken)
        except SeveralFitError:
            raise
        except WeightsError:
            return None
        return match(own, choice.part.state) if choice and choice.is_exact else None
    choice = _choose(own, source, stored_key, taken)
    found = _match(own, choice, source, stored_key, name)
    if choice is not None and choice.part.path[0] != stored_key:
        warn(
            f"The {stored_key!r} in {source.location} does not fit state[{name!r}], which is "
            f"loaded from {choice.part.key!r} instead."
        )
    return found


def chosen(own: Shapes, source: Opened, key: str, name: str) -> Match:
    """The part that the user has named."""
    choice = choosing.choose(own, _tree(source), str(source.location), key=key)
    return _match(own, choice, source, key, name)


def _tree(source: Opened) -> Any:
    # Plain files, such as Lightning's, are read for their head alone.
    if source.reading.format == PLAIN.name:
        return containers.load(source.reading.files[0])
    return source.contents


def _choose(
    own: Shapes, source: Opened, stored_key: str | None, without: Collection[str]
) -> Choice | None:
    if not own:
        return None
    return choosing.choose(
        own,
        _tree(source),
        str(source.location),
        usual_key=stored_key,
        without=without,
    )


def _match(own: Shapes, choice: Choice | None, source: Opened, stored_key: str, name: str) -> Match:
    # A module may have no tensors, and still have a state dict.
    stored = choice.part.state if choice else source.contents.state.get(stored_key)
    found = match(own, stored if isinstance(stored, dict) else {})
    problems = [f"{each.name} is missing" for each in found.missing]
    problems += [f"{each.name} is unexpected" for each in found.unexpected]
    for each in found.misshapen:
        problems.append(f"{each.name} has shape {each.stored}, not {each.wanted}")
    if problems:
        raise CheckpointError(
            f"{source.location} does not fit state[{name!r}]: {listed(problems, 4)}."
        )
    return found

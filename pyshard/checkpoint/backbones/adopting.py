"""Chooses weights as `choosing` does, and translates those of a network that we recognise."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyshard.checkpoint.backbones import (
    choosing,
    families,
    image_input,
    locating,
    matching,
    parts,
    translation,
)
from pyshard.checkpoint.backbones.choosing import Choice, SeveralFitError
from pyshard.checkpoint.backbones.image_input import Beside
from pyshard.checkpoint.backbones.locating import Located, UnknownNetworkError
from pyshard.checkpoint.backbones.matching import Shape
from pyshard.checkpoint.backbones.names import plain_names
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.containers.paddle_file import NAME_TABLE
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.inert.tree import StateDict, updated
from pyshard.checkpoint.run import Run
from pyshard.errors import WeightsError

_OWN_NAMES = (families.TORCH_IRESNET, families.TORCH_MBF)


def _as_torch(located: Located) -> Part:
    """The network alone, under arcface_torch's names."""
    part, found = located
    if found.family not in _OWN_NAMES:
        run = translation.to_torch(Run(weights=part.state), found)
        return replace(part, state=StateDict(run.weights))
    # It keeps what NNCF has added.
    if found.prefix:
        part = parts.at_key(part, found.prefix.removesuffix(".")) or part
    state = updated(part.state, {})
    for key, name in plain_names(part.state).items():
        if name.startswith("head."):
            del state[key]
    return replace(part, state=state)


def network(source: Any, name: str, *, key: str | None, beside: Beside) -> Choice | None:
    """The weights of the one network that we recognise in `source`. As `locating.locate`."""
    located = locating.locate(source, name, key)
    if located is None:
        return None
    _, place, _ = choosing.start(source, None)
    return Choice(
        _as_torch(located),
        is_usual=located.part.state is place.state and not located.found.prefix,
        is_exact=True,
        better=[],
        found=located.found,
        input=image_input.declared(source, located.part.state, beside),
    )


def _count(wanted: Mapping[str, Shape], choice: Choice | None) -> int:
    values = matching.match(wanted, choice.part.state).values if choice else {}
    return sum(not matching.is_batch_counter(key) for key in values)


def _is_paddles(source: Any, choice: Choice) -> bool:
    is_run = isinstance(source, Contents) and source.framework == "paddle"
    return is_run or NAME_TABLE in choice.part.state


def _translated(
    wanted: Mapping[str, Shape], source: Any, name: str, key: str | None, beside: Beside
) -> Choice | None:
    located = locating.locate(source, name, key)
    if located is None or located.found.family in _OWN_NAMES:
        return None
    part = _as_torch(located)
    inner = choosing.choose(wanted, part.state, name)
    assert inner is not None
    notes = []
    input = image_input.declared(source, located.part.state, beside)
    if located.found.lacks_shortcut:
        notes.append(
            f"{name} holds an IR net, whose first shortcut only subsamples. The model has a "
            "BatchNorm there, so it gives the same embeddings in eval mode only. load_backbone "
            "gives one that can also be trained."
        )
    part = replace(part, state=inner.part.state)
    return Choice(part, True, inner.is_exact, [], found=located.found, notes=notes, input=input)


def choose(
    wanted: Mapping[str, Shape],
    source: Any,
    name: str,
    *,
    key: str | None,
    strict: bool,
    beside: Beside,
) -> Choice | None:
    """As `choosing.choose`. A translation is taken if it has more of the model's tensors."""
    choice = problem = None
    try:
        choice = choosing.choose(wanted, source, name, key=key, strict=strict)
    except SeveralFitError:
        raise
    except WeightsError as error:
        problem = error
    if choice is not None:
        choice = choice._replace(input=image_input.declared(source, choice.part.state, beside))
    if choice is not None and choice.is_exact:
        return choice

    try:
        translated = _translated(wanted, source, name, key, beside)
        if _count(wanted, translated) > _count(wanted, choice):
            return translated
    except SeveralFitError:
        if not _count(wanted, choice):
            raise
    except UnknownNetworkError as error:
        if choice is not None and _count(wanted, choice) and _is_paddles(source, choice):
            note = f"{error} So it is not translated, though Paddle's linear layers are transposed."
            return choice._replace(notes=[note])
    except WeightsError:
        pass  # The key is wrong, which `problem` says too.
    if problem is not None:
        raise problem
    return choice

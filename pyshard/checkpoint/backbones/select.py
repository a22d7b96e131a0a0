"""Selects the part of a checkpoint that is a model's weights.

The search is under the user's key, or else in the usual place. It takes the only part that has all
of the model's names and shapes, or the only network that is recognised. Otherwise it asks.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from pyshard.checkpoint.backbones import matching, parts
from pyshard.checkpoint.backbones.matching import (
    WRAPPERS,
    Shape,
    is_batch_counter,
    is_nncf_key,
    plain_names,
    without_wrappers,
)
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.backbones.recognition import Recognition, recognise
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.io.arrays import LazyArray, StoredArray
from pyshard.errors import AmbiguousError, ArgumentTypeError, WeightsError, listed

KNOWN = "insightface's iresnet, mbf and ViTs, and AdaFace's IR nets, as other trainers save them"
_MAX_LISTED = 8
# What arcface_torch's files call the part that is read as the "model" role.
_ARCFACE_KEY = "state_dict_backbone"


class SeveralFitError(AmbiguousError, WeightsError):
    """Several parts fit. `problem` is the message for a caller that takes no `key`."""

    option = "key"
    problem = ""


class UnknownNetworkError(WeightsError):
    """No network is recognised. The caller adds the remedy to the message."""


class StoredNetwork(NamedTuple):
    """A recognised network, and the state dict that holds it."""

    part: Part
    found: Recognition

    @property
    def key(self) -> str:
        return ".".join(filter(None, [self.part.key, self.found.prefix.removesuffix(".")]))


def _quoted(keys: Iterable[str]) -> str:
    return listed((repr(key) if key else "its top level" for key in keys), _MAX_LISTED)


def _several_fit(problem: str, keys: Collection[str]) -> SeveralFitError:
    problem = f"{problem}: {_quoted(keys)}."
    error = SeveralFitError(f"{problem} Pass key (--key) to choose one.")
    error.problem = problem
    return error


def _identity(tensors: Iterable[Any]) -> Hashable:
    """Return a value that is equal for a module that was stored once under two names."""
    return frozenset(
        (each.payload, each.offset, each.strides) if isinstance(each, StoredArray) else id(each)
        for each in tensors
    )


def root_of(source: Any) -> Part:
    """Return the whole of an inert tree, or of a run's Contents, as a Part."""
    return Part(source.state if isinstance(source, Contents) else source)


def default_part(source: Any) -> Part:
    """Return a run's recorded backbone, or what lies under a trainer's usual key, or else all."""
    root = root_of(source)
    if isinstance(source, Contents):
        key = source.key_of("model")
        return parts.unwrapped(root.child(key, source.state[key])) if source.role("model") else root
    return parts.unwrapped(root)


def search_root(
    source: Any, name: str, key: str | None, wanted: Mapping[str, Shape] | None = None
) -> Part:
    """Return the part of `source` to search. Errors say `name`, and list parts like `wanted`."""
    if key is not None and not isinstance(key, str):
        raise ArgumentTypeError(f"key must be a dotted name such as 'state_dict.ema', got {key!r}.")
    place = default_part(source)
    # A prefix is as likely to be given with its dot as without.
    if not (key := (key or "").removesuffix(".")):
        return place
    first, dot, rest = key.partition(".")
    if isinstance(source, Contents) and first == _ARCFACE_KEY and first not in source.state:
        key = source.key_of("model") + dot + rest
    # People leave out the envelope, and say "ema" for "state_dict.ema".
    part = parts.at_key(root_of(source), key) or parts.at_key(place, key)
    if part is None:
        hint = similar_parts_hint(wanted or {}, source, place) or state_dicts_hint(source)
        raise WeightsError(f"{name} has no part {key!r}.{hint}")
    return parts.unwrapped(part)


def state_dicts_hint(source: Any) -> str:
    """Return a sentence for an error that lists the source's state dicts, if it has any."""
    found = (part.key for part in parts.state_dicts(root_of(source)))
    # Private keys, such as that of a run's random streams, would not help.
    keys = list(islice((key for key in found if not key.startswith("_")), _MAX_LISTED))
    return f" It has tensors under {_quoted(keys)}." if keys else ""


def _model_prefixes(names: Collection[str]) -> Iterator[str]:
    """Yield the prefixes that all names share: a model may be stored as its one submodule."""
    yield (prefix := "")
    for word in min(names).split(".")[:-1]:
        prefix += f"{word}."
        if not all(name.startswith(prefix) for name in names):
            return
        # A lone layer, with only a weight and a bias, would fit too much.
        if any("." in name.removeprefix(prefix) for name in names):
            yield prefix


def _prefix_before(ending: str, key: str) -> str | None:
    """Return what a stored key has before `ending`, ignoring wrappers within the ending."""
    words = key.split(".")
    for word in reversed(ending.split(".")):
        while words and words[-1] in WRAPPERS and words[-1] != word:
            words.pop()
        if not words or words.pop() != word:
            return None
    return ".".join([*words, ""])


def _candidates(wanted: Mapping[str, Shape], place: Part, *, is_whole: bool) -> Iterator[Part]:
    """Yield the parts that have all of the model's tensors, or just its longest-named one."""
    shapes = {}
    for key, name in plain_names(wanted).items():
        if wanted[key] is not None and not is_nncf_key(name) and not is_batch_counter(name):
            shapes[without_wrappers(name)] = wanted[key]
    for model_prefix in _model_prefixes(shapes) if shapes else ():
        own = {name.removeprefix(model_prefix): shape for name, shape in shapes.items()}
        longest = max(own, key=len)
        for holder in parts.state_dicts(place):
            arrays = {
                k: v for k, v in parts.named_entries(holder.state) if isinstance(v, LazyArray)
            }
            stored = {without_wrappers(key): array.shape for key, array in arrays.items()}
            for key in arrays:
                if (prefix := _prefix_before(longest, key)) is None:
                    continue
                plain = without_wrappers(prefix)
                if not is_whole or all(
                    matching.fits(stored.get(plain + name), shape) for name, shape in own.items()
                ):
                    part = holder.under(parts.shortest_prefix(holder.state, prefix))
                    yield part.as_child(model_prefix)


def find_weights(wanted: Mapping[str, Shape], place: Part, name: str) -> Part | None:
    """Return the only part of `place` that has all of the model's tensors, and no more layers.

    Raises:
        SeveralFitError: If nothing but a key could decide.
    """
    if parts.is_state_dict(place.state) and matching.match(wanted, place.state).is_whole:
        return place
    fitting: dict[Hashable, Part] = {}
    for part in _candidates(wanted, place, is_whole=True):
        # One that has the model's own names beats one that lacks their beginning.
        is_beaten = any(each.model_prefix != part.model_prefix for each in fitting.values())
        if is_beaten or len(fitting) > _MAX_LISTED:
            break
        if (found := matching.match(wanted, part.state)).is_whole:
            fitting.setdefault(_identity(found.values.values()), part)
    if len(fitting) > 1:
        keys = [part.key for part in fitting.values()]
        raise _several_fit(f"Several parts of {name} fit the model", keys)
    return next(iter(fitting.values()), None)


def similar_parts_hint(wanted: Mapping[str, Shape], source: Any, taken: Part) -> str:
    """Return a sentence for an error that lists other parts that resemble the model."""
    found = islice(_candidates(wanted, root_of(source), is_whole=False), _MAX_LISTED)
    keys = dict.fromkeys(part.key for part in found if part.key != taken.key)
    return f" To load another part, pass it as key (--key): {_quoted(keys)}." if keys else ""


def find_network(source: Any, name: str, key: str | None = None) -> StoredNetwork | None:
    """Return the only recognised network under `key`, or None if there is no state dict.

    Raises:
        SeveralFitError: If nothing but `key` could decide.
        UnknownNetworkError: If none is recognised.
    """
    place = search_root(source, name, key)
    holders = list(parts.state_dicts(place))
    located: list[StoredNetwork] = []
    for part in holders:
        located += [StoredNetwork(part, found) for found in recognise(part.state)]
        # What lies deeper, such as an average, must not stand in for a model that nearly fits.
        if located and part is place:
            break
    distinct: dict[Hashable, StoredNetwork] = {}
    for each in located:
        if not each.found.misfits:
            distinct.setdefault(_identity(map(each.part.state.get, each.found.keys.values())), each)
    if len(distinct) > 1:
        raise _several_fit(f"{name} holds several networks", [x.key for x in distinct.values()])
    if distinct or not holders:
        return next(iter(distinct.values()), None)
    hint = f" {located[0].found.why_not()}" if located else ""
    raise UnknownNetworkError(
        f"The network in {name} is not one that pyshard recognises: those are {KNOWN}.{hint}"
    )


def try_find_network(source: Any) -> StoredNetwork | None:
    """Return what `find_network` does, or None where that would raise."""
    with suppress(WeightsError):
        return find_network(source, "")
    return None


def network_alone(located: StoredNetwork) -> Part:
    """Return the network under its own names, with NNCF's additions and without any head."""
    part, found = located
    if found.prefix:
        part = parts.at_key(part, found.prefix.removesuffix(".")) or part
    names = plain_names(part.state)
    kept = {key: key for key in part.state if not names[key].startswith("head.")}
    return replace(part, state=parts.renamed(part.state, kept))

"""The parts of a checkpoint that resemble a model, in time that is linear in its entries."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pyshard.checkpoint.backbones import matching, parts
from pyshard.checkpoint.backbones.finding import is_state_dict
from pyshard.checkpoint.backbones.matching import Shape
from pyshard.checkpoint.backbones.names import WRAPPERS, is_nncf_key, plain_names, without_wrappers
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.streaming.lazy import LazyArray

# Cutting a part out takes a pass over its dict, so only the likeliest are.
_MAX_PARTS = 32


class _Ending(NamedTuple):
    """One of the model's tensors, whose name is `model_prefix` and the ending of a stored name."""

    model_prefix: str
    shape: Shape


class _Lead(NamedTuple):
    hits: int
    holder: Part
    prefix: str
    model_prefix: str


def _model_prefixes(names: list[str]) -> list[str]:
    """A model whose tensors are all in one submodule may have been stored as that submodule."""
    prefixes = [""]
    for word in min(names, default="").split(".")[:-1]:
        prefix = f"{prefixes[-1]}{word}."
        if not all(name.startswith(prefix) for name in names):
            break
        # A lone layer, with only a weight and a bias, would fit too much.
        if any("." in name.removeprefix(prefix) for name in names):
            prefixes.append(prefix)
    return prefixes


def _endings(wanted: Mapping[str, Shape]) -> dict[str, list[_Ending]]:
    """Every dotted ending of the model's names is a key, so that a search can stop early."""
    shapes = {name: wanted[key] for key, name in plain_names(wanted).items()}
    endings: dict[str, list[_Ending]] = {}
    for model_prefix in _model_prefixes(list(shapes)):
        for name, shape in shapes.items():
            if is_nncf_key(name) or matching.is_batch_counter(name):
                continue
            ending = without_wrappers(name.removeprefix(model_prefix))
            endings.setdefault(ending, []).append(_Ending(model_prefix, shape))
            while ending := ending.partition(".")[2]:
                endings.setdefault(ending, [])
    return endings


def _leads(holder: Part, endings: Mapping[str, list[_Ending]]) -> Iterator[_Lead]:
    """How many of the model's tensors one state dict has under each prefix."""
    hits: Counter[tuple[str, str]] = Counter()
    for name, value in parts.entries(holder.state):
        if not isinstance(value, LazyArray):
            continue
        words = name.split(".")
        ending = words.pop()
        while ending in endings:
            for model_prefix, shape in endings[ending]:
                if matching.fits(value.shape, shape):
                    hits[".".join([*words, ""]), model_prefix] += 1
            while words and words[-1] in WRAPPERS:
                words.pop()
            if not words:
                break
            ending = f"{words.pop()}.{ending}"
    for (prefix, model_prefix), count in hits.items():
        yield _Lead(count, holder, prefix, model_prefix)


def resembling(wanted: Mapping[str, Shape], *roots: Part) -> list[Part]:
    """The parts with most of the model's tensors, renamed to fit. Ties go to the first root."""
    endings = _endings(wanted)
    holders = (part for part in parts.walk(*roots) if is_state_dict(part.state))
    leads = (lead for holder in holders for lead in _leads(holder, endings))
    found = []
    for lead in heapq.nlargest(_MAX_PARTS, leads, key=lambda lead: lead.hits):
        prefix = parts.shortest_prefix(lead.holder.state, lead.prefix)
        found.append(lead.holder.under(prefix).as_child(lead.model_prefix))
    return found

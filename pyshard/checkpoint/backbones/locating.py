"""Finds the one network that we know in a checkpoint, with no model to compare it with."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from pyshard.checkpoint.backbones import choosing, finding, parts
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.backbones.recognition import Found, recognise
from pyshard.errors import WeightsError

KNOWN = "iresnet, MobileFaceNet and the IR nets, as the trainers that it reads save them"


class UnknownNetworkError(WeightsError):
    """Its message has no remedy, since that is the caller's to give."""


class Located(NamedTuple):
    # The state dict, which may hold more than the network.
    part: Part
    found: Found

    @property
    def key(self) -> str:
        return ".".join(filter(None, [self.part.key, self.found.prefix.removesuffix(".")]))

    @property
    def identity(self) -> Hashable:
        """The same for a module that was stored once, and has two names."""
        return tuple(choosing.address(self.part.state[key]) for key in self.found.keys.values())


def _in_parts(candidates: Iterable[Part]) -> list[Located]:
    holders = (part for part in candidates if finding.is_state_dict(part.state))
    return [Located(part, found) for part in holders for found in recognise(part.state)]


def _whole(located: list[Located]) -> list[Located]:
    distinct: dict[Hashable, Located] = {}
    for each in located:
        if not each.found.misfits:
            distinct.setdefault(each.identity, each)
    return list(distinct.values())


def locate(source: Any, name: str, key: str | None = None) -> Located | None:
    """The network in the usual place, or else the only one. None if there is no state dict.

    Args:
        source: An inert tree, or a run's Contents.
        name: What errors call the source.
        key: The dotted path of the network, or of something that holds it.

    Raises:
        SeveralFitError: If nothing but `key` could decide.
        WeightsError: If `key` is wrong, or no network is recognised.
    """
    root, place, key = choosing.start(source, key)
    if key:
        part = parts.at_key(root, key) or parts.at_key(place, key)
        if part is None:
            raise WeightsError(f"{name} has no part {key!r}.{choosing.contents(root)}")
        root, place = part, finding.usual_place(part)

    located = _in_parts([place])
    # Another part, such as an average, must not stand in for a model that nearly fits.
    if not located:
        located = _in_parts(parts.walk(root))
    whole = _whole(located)
    if len(whole) == 1:
        return whole[0]
    if whole:
        raise choosing.several_fit(f"{name} holds several networks", [each.key for each in whole])
    if not any(finding.is_state_dict(part.state) for part in parts.walk(root)):
        return None
    hint = f" {located[0].found.why_not()}" if located else ""
    raise UnknownNetworkError(
        f"The network in {name} is not one that pyshard recognises: those are {KNOWN}.{hint}"
    )

"""Chooses the one part of a checkpoint that is a model's weights, by names and shapes alone."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pyshard.checkpoint.backbones import finding, matching, parts, searching
from pyshard.checkpoint.backbones.matching import Shape, is_batch_counter
from pyshard.checkpoint.backbones.names import is_nncf_key, plain_names
from pyshard.checkpoint.backbones.parts import Part
from pyshard.checkpoint.backbones.recognition import Found
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.streaming.stored import StoredArray
from pyshard.errors import AmbiguousError, ArgumentTypeError, WeightsError, listed

_MAX_LISTED = 8
# What arcface_torch's files call the part that is read as the "model" role.
_ARCFACE_KEY = "state_dict_backbone"


class SeveralFitError(AmbiguousError, WeightsError):
    """`problem` is the message without its remedy, for a caller that takes no `key`."""

    option = "key"
    problem = ""


class Choice(NamedTuple):
    part: Part
    # Whether it is what the usual keys lead to, and not something that was searched or asked for.
    is_usual: bool
    # Whether it has all of the model's tensors, and no others but NNCF's.
    is_exact: bool
    # The keys of parts that have more of them.
    better: list[str]
    # The network, if it was recognised. The part then has arcface_torch's names.
    found: Found | None = None
    # Sentences for whoever loads it.
    notes: Sequence[str] = ()
    input: Any = None


class _Fit:
    """How well one part fits."""

    def __init__(self, part: Part, wanted: Mapping[str, Shape]) -> None:
        self.part = part
        found = matching.match(wanted, part.state)
        self._values = {key: v for key, v in found.values.items() if not is_batch_counter(key)}
        self.count = len(self._values)
        self.total = sum(not is_batch_counter(key) for key in wanted)
        extras = [each.name for each in found.unexpected if not is_nncf_key(each.name)]
        self.is_exact = self.count == self.total and not extras
        # More layers inside the model's own modules mark a deeper network. A head beside them, or
        # an average's counter, does not.
        own = {name.partition(".")[0] for name in plain_names(wanted).values()}
        is_deeper = any(name.partition(".")[0] in own for name in extras)
        self.rank = self.count, not is_deeper

    @property
    def is_convincing(self) -> bool:
        """A name and a shape here and there can agree by chance."""
        return self.count == self.total or self.count >= max(2, self.total / 2)

    @property
    def identity(self) -> Hashable:
        """The same for a module that was stored once, and has two names."""
        return frozenset((key, address(value)) for key, value in self._values.items())


def address(value: Any) -> Hashable:
    if isinstance(value, StoredArray):
        return value.payload, value.offset, value.strides
    return id(value)


def _best(fits: list[_Fit]) -> list[_Fit]:
    top = max((fit.rank for fit in fits), default=None)
    return [fit for fit in fits if fit.rank == top]


def _keys(fits: list[_Fit]) -> list[str]:
    return list(dict.fromkeys(fit.part.key for fit in fits))


def _quoted(keys: Collection[str]) -> str:
    return listed((repr(key) if key else "its top level" for key in keys), _MAX_LISTED)


def several_fit(problem: str, keys: Collection[str]) -> SeveralFitError:
    problem = f"{problem}: {_quoted(keys)}."
    error = SeveralFitError(f"{problem} Pass key (--key) to choose one.")
    error.problem = problem
    return error


def _likeliest(best: list[_Fit], place: Part) -> list[_Fit]:
    """Of parts that fit equally well."""
    best = [fit for fit in best if fit.part.is_within(place)] or best
    # One that has the model's own names beats one that lacks their beginning.
    shortest = min(len(fit.part.model_prefix) for fit in best)
    distinct: dict[Hashable, _Fit] = {}
    for fit in best:
        if len(fit.part.model_prefix) == shortest:
            distinct.setdefault(fit.identity, fit)
    return list(distinct.values())


class _Chooser:
    def __init__(self, wanted: Mapping[str, Shape], name: str, strict: bool) -> None:
        self._wanted = wanted
        self._name = name
        self._strict = strict

    def candidates(self, root: Part, place: Part) -> list[_Fit]:
        found = searching.resembling(self._wanted, place, root)
        fits = [_Fit(part, self._wanted) for part in found]
        return [fit for fit in fits if fit.is_convincing]

    def within(self, root: Part, place: Part) -> _Fit | None:
        """`place` is the usual one. None if nothing in `root` has any of the model's weights."""
        usual = _Fit(place, self._wanted) if finding.is_state_dict(place.state) else None
        if usual is not None and (usual.is_exact or not usual.total):
            return usual
        fits = self.candidates(root, place)
        if usual is not None and usual.count:
            best = _best([usual, *fits])
            if usual in best or self._loads_in_part(usual, best):
                return usual
        if not fits:
            return None
        first, *others = _likeliest(_best(fits), place)
        if others:
            raise several_fit(
                f"Several parts of {self._name} fit the model", _keys([first, *others])
            )
        return first

    def _loads_in_part(self, usual: _Fit, best: list[_Fit]) -> bool:
        """Unless it only shares a few names with the model, which lies deeper inside it."""
        holds_better = any(fit.part.is_within(usual.part) for fit in best)
        return not self._strict and (usual.count > usual.total / 2 or not holds_better)

    def at_key(self, root: Part, place: Part, key: str) -> _Fit:
        # People leave out the envelope, and say "ema" for "state_dict.ema".
        part = parts.at_key(root, key) or parts.at_key(place, key)
        if part is not None and (fit := self.within(part, finding.usual_place(part))):
            return fit
        problem = f"{self._name} has no part {key!r}."
        if part is not None:
            problem = f"Nothing under {key!r} in {self._name} fits the model."
        if keys := _keys(self.candidates(root, place)):
            raise WeightsError(f"{problem} Pass one that fits as key (--key): {_quoted(keys)}.")
        raise WeightsError(f"{problem} No other part fits the model either.{contents(root)}")


def contents(root: Part) -> str:
    """A sentence to append, if there are any state dicts."""
    found = (part.key for part in parts.walk(root) if finding.is_state_dict(part.state))
    # Private keys, such as that of a run's random streams, would not help.
    keys = list(islice((key for key in found if not key.startswith("_")), _MAX_LISTED))
    return f" It has tensors under {_quoted(keys)}." if keys else ""


def start(
    source: Any, key: str | None, usual_key: str | None = None, without: Collection[str] = ()
) -> tuple[Part, Part, str]:
    """From the arguments of `choose`: all that is searched, the usual place, and the key."""
    if key is not None and not isinstance(key, str):
        raise ArgumentTypeError(f"key must be a dotted name such as 'state_dict.ema', got {key!r}.")
    # A prefix is as likely to be given with its dot as without.
    key = (key or "").removesuffix(".")
    if not isinstance(source, Contents):
        return Part(source), finding.usual_place(Part(source)), key

    usual_key = source.key_of("model") if usual_key is None else usual_key
    root = Part({k: v for k, v in source.state.items() if k == usual_key or k not in without})
    first, dot, rest = key.partition(".")
    if first == _ARCFACE_KEY and first not in source.state:
        key = source.key_of("model") + dot + rest
    return root, finding.usual_place(root.child(usual_key, source.state.get(usual_key))), key


def choose(
    wanted: Mapping[str, Shape],
    source: Any,
    name: str,
    *,
    key: str | None = None,
    strict: bool = True,
    usual_key: str | None = None,
    without: Collection[str] = (),
) -> Choice | None:
    """The part of `source` to load. The caller still matches it, and reports what does not fit.

    The usual place is taken unless another part fits better. If nothing fits, the result is the
    usual place where that is a state dict, or else None for a run, or a tree with no state dict.

    Args:
        wanted: The shape of each entry in the model's state dict.
        source: An inert tree, or a run's Contents.
        name: What errors call the source.
        key: The dotted path of the part, or of something that holds it.
        strict: False if a partial fit will be loaded. The usual place then keeps its precedence.
        usual_key: The usual place in a run's state. By default that of its "model" role.
        without: Keys of a run's state that are not searched, since they are other objects'.

    Raises:
        SeveralFitError: If nothing but `key` could decide.
        WeightsError: If `key` is wrong, or a tree has state dicts only elsewhere, and none fits.
    """
    root, place, key = start(source, key, usual_key, without)
    chooser = _Chooser(wanted, name, strict)
    fit = chooser.at_key(root, place, key) if key else chooser.within(root, place)
    if fit is None and finding.is_state_dict(place.state):
        fit = _Fit(place, wanted)
    if fit is None:
        if not isinstance(source, Contents) and (others := contents(root)):
            raise WeightsError(f"Nothing in {name} fits the model. Is it another model's?{others}")
        return None
    better = []
    if fit.count < fit.total:
        better = [each for each in chooser.candidates(root, place) if each.count > fit.count]
    return Choice(fit.part, fit.part.state is place.state, fit.is_exact, _keys(_best(better)))

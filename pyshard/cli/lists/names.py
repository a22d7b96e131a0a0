"""From two lists of identities to a mapping, refusing what would lose a centre by accident."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import compress, repeat

import numpy as np
from numpy.typing import NDArray

from pyshard.cli.lists import near_misses, titles
from pyshard.cli.lists.entries import shown
from pyshard.cli.lists.identities import Identities, read_identities
from pyshard.cli.lists.joins import read_joins
from pyshard.errors import ArgumentError, warn
from pyshard.storage.store import Location

_IF_DISTINCT = "If they are different identities, give the new one another name in its list."


def _by_spacing(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[near_misses.spacing(name)].append(name)
    return groups


def _respaced(dropped: Collection[str], added: Collection[str]) -> dict[str, str]:
    """Old names that look exactly like one new name, and like no other."""
    uneven = {key for name in (*dropped, *added) if (key := near_misses.spacing(name)) != name}
    if not uneven:
        return {}
    old, new = (
        _by_spacing(name for name in names if near_misses.spacing(name) in uneven)
        for names in (dropped, added)
    )
    return {old[key][0]: new[key][0] for key in old if len(old[key]) == len(new.get(key, ())) == 1}


def _loss(old: Identities, old_name: str, new: Identities, new_name: str) -> str:
    return (
        f"{shown(old_name)} ({old.place(old_name)}) loses its trained centre, and "
        f"{shown(new_name)} ({new.place(new_name)}) gets a new one"
    )


def _check_losses(
    old: Identities, dropped: Collection[str], new: Identities, added: Collection[str]
) -> None:
    if miss := near_misses.find(dropped, added):
        raise ArgumentError(
            f"As the lists stand, {_loss(old, miss.old, new, miss.new)}, but {miss.cause}. Spell "
            "them alike (in a spreadsheet, import the column as text), or pair them in --join. "
            f"{_IF_DISTINCT}"
        )
    pairs, is_usual = near_misses.in_other_columns(dropped, added, old.classes, new.classes)
    if not pairs:
        return
    old_name, new_name = pairs[0]
    loss = _loss(old, old_name, new, new_name)
    # One "Apollo 11" for an "Apollo 13" is no pattern, unless a delimiter sets the number apart.
    is_chance = len(pairs) == 1 and all(name.replace(" ", "").isalnum() for name in pairs[0])
    if is_chance or not is_usual:
        more = f" So it is with {len(pairs) - 1} more." if len(pairs) > 1 else ""
        warn(f"{loss}.{more} If what differs is no part of the name, remove it and remap again.")
        return
    raise ArgumentError(
        f"As the lists stand, {loss}, but they differ only in what may be another column. Leave "
        "only the names. An index may stay if every line has one, it counts from 0 or 1 with no "
        f"gaps, and no name is repeated. {_IF_DISTINCT}"
    )


def _check_added(old: Identities, new: Identities, added: Collection[str]) -> None:
    """Lines that are no identities must not become classes."""
    names = list(new.classes)
    for name in filter(titles.is_remark, added):
        raise ArgumentError(
            f"{new.place(name)}: {shown(name)} does not look like a name, but would become class "
            f"{new.classes[name]}. Remove the line."
        )
    if names[0] in added:
        titles.check_first(new.entries, names[0], [*names[1:], *old.classes])
    if names[-1] in added and len(names) > 1:
        titles.check_last(new.entries, names[-1], [*names[:-1], *old.classes])


def match_names(
    old_path: Location, new_path: Location, joins_path: Location | None, num_classes: int
) -> tuple[NDArray[np.int64], int]:
    """The mapping between two lists of identities, and the new count."""
    old, new = read_identities(old_path, new_path, num_classes)
    joins = read_joins(joins_path, old, new) if joins_path else {}
    # Each name is looked up only once: in a dict of millions, every lookup misses the cache.
    mapping = np.fromiter(map(new.classes.get, old.classes, repeat(-1)), np.int64)
    is_new = np.ones(len(new.classes), bool)
    is_new[mapping[mapping >= 0]] = False
    # Dicts, so that a message names the first of its kind.
    dropped = dict.fromkeys(
        n for n in compress(old.classes, (mapping < 0).tolist()) if n not in joins
    )
    unknown = dict.fromkeys(compress(new.classes, is_new.tolist()))
    respaced = _respaced(dropped, unknown) if dropped and unknown else {}
    for old_name, new_name in respaced.items():
        del dropped[old_name], unknown[new_name]

    targets = set(joins.values())
    _check_added(old, new, {name: None for name in unknown if name not in targets})
    _check_losses(old, dropped, new, unknown)
    if len(dropped) == num_classes:
        first_old, first_new = next(iter(old.classes)), next(iter(new.classes))
        raise ArgumentError(
            f"No name in {new_path} is in {old_path}, so nothing would be kept. They begin with "
            f"{shown(first_new)} and {shown(first_old)}. Write the names alike, one on each line."
        )
    for old_name, new_name in (respaced | joins).items():
        mapping[old.classes[old_name]] = new.classes[new_name]
    return mapping, len(new.classes)

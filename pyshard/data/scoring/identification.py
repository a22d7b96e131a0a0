"""Rates for searching a gallery of known people, with strangers among the probes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.data.scoring.arguments import as_embeddings, as_labels, normalized
from pyshard.data.scoring.verification import Floats, Verification, too_few
from pyshard.errors import ArgumentError, integer, number

# Cosines in one block of probes.
_BLOCK_VALUES = 1 << 22
_MIN_BLOCK_ROWS = 16


class Identification:
    """The rates of searches. A probe is *known* if its person is in the gallery.

    Attributes:
        known: How many probes are known.
        strangers: How many are not.
    """

    def __init__(self, ranks: NDArray[np.int64], own: Floats, strangers_best: Floats) -> None:
        self.known, self.strangers = len(ranks), len(strangers_best)
        self._ranks, self._found = ranks, own[ranks == 1]
        self._alarms = Verification(strangers_best, np.zeros(self.strangers, bool))

    def rank(self, k: int) -> float:
        """Return the share of known probes whose person is among the `k` nearest people.

        A tie counts against the probe.
        """
        return float(np.mean(self._ranks <= integer(k, "k", 1)))

    def why_unsupported(self, fpir: float) -> str | None:
        """Return why `tpir` has no answer for this rate, or None if it has one."""
        return too_few(number(fpir, "fpir", 0, 1), self.strangers, "probes of strangers")

    def threshold_at(self, fpir: float) -> float:
        """Return the lowest cosine that at most `fpir` of the strangers exceed with anyone.

        Raises an error if there are fewer than `1 / fpir` probes of strangers.
        """
        if problem := self.why_unsupported(fpir):
            raise ArgumentError(f"{problem} Add probes of people who are not in the gallery.")
        return -1.0 if fpir == 1 else self._alarms.threshold_at(fpir)

    def tpir(self, fpir: float) -> float:
        """Return the share of known probes whose person is first, and above `threshold_at`."""
        return int(np.count_nonzero(self._found > self.threshold_at(fpir))) / self.known

    def __repr__(self) -> str:
        return f"<Identification: rank 1 {self.rank(1):.5f}, {self.strangers:,} strangers>"


def search(
    probes: Any, probe_labels: Any, gallery: Any, gallery_labels: Any
) -> Iterator[tuple[Floats, Floats]]:
    """Yield, for blocks of probes, the cosine with the own person and those with every person.

    A stranger's own cosine is -inf, and so is a known probe's among the others.
    """
    probes, gallery = as_embeddings(probes, "probes"), as_embeddings(gallery, "gallery")
    wanted = as_labels(probe_labels, "probe_labels", len(probes))
    labels = as_labels(gallery_labels, "gallery_labels", len(gallery))
    if probes.shape[1] != gallery.shape[1]:
        raise ArgumentError(
            f"The probes have size {probes.shape[1]}, and the gallery {gallery.shape[1]}. Embed "
            "both with one model."
        )
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    is_nobody = ordered < 0 if ordered.dtype.kind in "if" else np.zeros(len(order), bool)
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]) | is_nobody)
    people = ordered[starts].tolist()
    columns = {person: n for n, person in enumerate(people) if not is_nobody[starts[n]]}
    mates = np.array([columns.get(person, -1) for person in wanted.tolist()])
    if mates.max() < 0:
        raise ArgumentError(
            f"No probe's person is in the gallery. The labels begin with {wanted[0].item()!r} and "
            f"{labels[0].item()!r}."
        )
    units = normalized(gallery[order], "gallery row", order)
    step = max(_MIN_BLOCK_ROWS, _BLOCK_VALUES // len(units))
    for start in range(0, len(probes), step):
        block = slice(start, start + step)
        cosines = normalized(probes[block], "probe", range(len(probes))[block]) @ units.T
        if len(people) < len(units):
            cosines = np.maximum.reduceat(cosines, starts, axis=1)
        rows = np.flatnonzero(mates[block] >= 0)
        own = np.full(len(cosines), -np.inf)
        own[rows] = cosines[rows, mates[block][rows]]
        cosines[rows, mates[block][rows]] = -np.inf
        yield own, cosines


def score_identification(
    probes: Any, probe_labels: Any, gallery: Any, gallery_labels: Any
) -> Identification:
    """Search the gallery for each probe, by cosine, and return the rates as an `Identification`.

    Args:
        probes: An embedding for each search. They are normalised here.
        probe_labels: Each probe's person, as a number or a name. A person who is not in the
            gallery is a stranger, and so is a probe with a negative label.
        gallery: The embeddings to search.
        gallery_labels: Their people. A person with several rows counts once, by the nearest.
            Each row with a negative label is another unknown person.
    """
    parts = [
        (own, 1 + np.count_nonzero(others >= own[:, None], axis=1), others.max(axis=1))
        for own, others in search(probes, probe_labels, gallery, gallery_labels)
    ]
    own, ranks, best = map(np.concatenate, zip(*parts, strict=True))
    is_known = np.isfinite(own)
    return Identification(ranks[is_known], own[is_known], best[~is_known])

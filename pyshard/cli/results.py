"""What `pyshard evaluate` reports: as values for JSON, and as tables of those values."""

import math
from collections.abc import Sequence
from typing import Any

from pyshard.cli import display
from pyshard.data import ijb
from pyshard.data.scoring.identification import Identification
from pyshard.data.scoring.pairs import Scores
from pyshard.data.scoring.verification import Verification

Result = dict[str, Any]

_USUAL_FARS = (0.01, 0.001)


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _rates(name: str, scores: Verification, fars: Sequence[float]) -> Result:
    problems = {far: scores.why_unsupported(far) for far in fars}
    return {
        "file": name,
        "pairs": len(scores.genuine) + len(scores.impostor),
        "threshold": _known(scores.threshold),
        "tar": {f"{far:g}": _known(scores.tar(far)) for far in fars},
        "threshold_at": {
            f"{far:g}": None if problem else scores.threshold_at(far)
            for far, problem in problems.items()
        },
        "notes": list(filter(None, problems.values())),
    }


def of_pairs(name: str, scores: Scores, fars: Sequence[float]) -> Result:
    accuracy = {"accuracy": scores.accuracy, "std": scores.std}
    return _rates(name, scores, fars or _USUAL_FARS) | accuracy


def _of_search(search: Identification) -> Result:
    return {
        "known": search.known,
        "strangers": search.strangers,
        "rank": {f"{k}": search.rank(k) for k in ijb.RANKS},
        "tpir": {
            f"{x:g}": None if search.why_unsupported(x) else search.tpir(x) for x in ijb.FPIRS
        },
    }


def of_ijb(name: str, scores: ijb.IjbScores, fars: Sequence[float]) -> Result:
    fars = sorted({*ijb.FARS, *fars})
    result = _rates(name, scores.verification, fars)
    result["tar_nearest"] = {f"{far:g}": scores.verification.tar_nearest(far) for far in fars}
    result["galleries"] = {name: _of_search(search) for name, search in scores.searches.items()}
    if not scores.searches:
        result["notes"].append("The folder has no lists for 1:N.")
        return result
    joined, *single = scores.searches
    result["galleries"][joined]["tpir"] = {f"{k:g}": v for k, v in scores.joined_tpirs.items()}
    for gallery in single:
        problems = filter(None, map(scores.searches[gallery].why_unsupported, ijb.FPIRS))
        result["notes"] += [f"For {gallery}, {problem}" for problem in problems]
    return result


def _percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.2%}"


def _cosine(threshold: float | None) -> str:
    """Round up, so that the printed threshold does not exceed its rate either."""
    return "-" if threshold is None else f"{math.ceil(threshold * 1e4) / 1e4:.4f}"


def _supported_tars(result: Result) -> list[float | None]:
    # A FAR of 0 asks for the TAR with no false accept, which any number of pairs can show.
    at = result["threshold_at"]
    return [None if at[far] is None and far != "0" else tar for far, tar in result["tar"].items()]


def _show_pairs(results: list[Result]) -> None:
    fars = list(results[0]["tar"])
    rates = [("File", "Pairs", "Accuracy", *(f"TAR at FAR {far}" for far in fars))]
    thresholds = [("Accept above", "Best accuracy", *(f"FAR {far}" for far in fars))]
    for result in results:
        name, at = result["file"], result["threshold_at"]
        accuracy = f"{result['accuracy']:.2%} +- {result['std']:.2%}"
        tars = _supported_tars(result)
        rates.append((name, f"{result['pairs']:,}", accuracy, *map(_percent, tars)))
        thresholds.append((name, *map(_cosine, [result["threshold"], *at.values()])))
    for table in (rates, thresholds):
        display.table(table)
        display.show("")


def _show_ijb(result: Result) -> None:
    display.show(f"{result['file']}, 1:1, on {result['pairs']:,} pairs:")
    display.table(
        [
            ("FAR", *result["tar"]),
            ("TAR, as insightface reads it", *map(_percent, result["tar_nearest"].values())),
            ("Accept above", *map(_cosine, result["threshold_at"].values())),
            ("TAR at that threshold", *map(_percent, _supported_tars(result))),
        ]
    )
    if result["galleries"]:
        ranks, fpirs = (f"Rank {k}" for k in ijb.RANKS), (f"TPIR at FPIR {x}" for x in ijb.FPIRS)
        rows = [("Gallery", "Known", "Strangers", *ranks, *fpirs)]
        for name, search in result["galleries"].items():
            rates = map(_percent, [*search["rank"].values(), *search["tpir"].values()])
            rows.append((name, f"{search['known']:,}", f"{search['strangers']:,}", *rates))
        display.show("", f"{result['file']}, 1:N:")
        display.table(rows)
    display.show("")


def show(results: list[Result]) -> None:
    if of_files := [result for result in results if "accuracy" in result]:
        _show_pairs(of_files)
    for result in results:
        if "galleries" in result:
            _show_ijb(result)
    for result in results:
        display.show(*(f"{result['file']}: {note}" for note in result["notes"]))

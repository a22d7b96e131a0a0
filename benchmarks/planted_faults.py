"""Plants duplicates and wrong labels in a folder of people, trains on it, and scores an audit.

Run `python -m benchmarks.planted_faults orl work`, where `orl` is the tutorial's folder. Further
arguments go to `pyshard train`.
"""

import argparse
import csv
import random
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

DUPLICATES, WRONG_LABELS = 4, 12
# For duplicates and for suspects: the command's defaults, and the manual's for a small set.
THRESHOLDS = (0.5, 0), (0.4, -0.2)


def pyshard(*arguments: object) -> None:
    command = [sys.executable, "-m", "pyshard", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def plant(people: Path, listing: Path, seed: int) -> tuple[set[frozenset[str]], set[int]]:
    """Write a list for `pack`. Return the names of the duplicates, and the mislabelled records."""
    draw = random.Random(seed)
    rows = [[path.resolve(), path.parent.name] for path in sorted(people.glob("*/*.pgm"))]
    names = sorted({name for _, name in rows})
    split = draw.sample(names, DUPLICATES)
    for name in split:
        own = [row for row in rows if row[1] == name]
        for row in draw.sample(own, len(own) // 2):
            row[1] = f"{name}-again"
    others = [name for name in names if name not in split]
    wrong = draw.sample([n for n, row in enumerate(rows) if row[1] in others], WRONG_LABELS)
    for record in wrong:
        rows[record][1] = draw.choice([name for name in others if name != rows[record][1]])
    with listing.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return {frozenset([name, f"{name}-again"]) for name in split}, set(wrong)


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def tally(found: set, planted: set) -> Counter[str]:
    return Counter(planted=len(planted), missed=len(planted - found), false=len(found - planted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("people", type=Path)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--seeds", type=int, default=6)
    options, training = parser.parse_known_args()
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for seed in range(options.seeds):
        work = options.work / f"{seed}"
        work.mkdir(parents=True)
        duplicates, wrong = plant(options.people, work / "list.csv", seed)
        pyshard("pack", work / "list.csv", work / "faces")
        pyshard("train", "small", "--data", work / "faces", "--output", work / "run", *training)
        for number, (cosine, gap) in enumerate(THRESHOLDS):
            out = work / f"audit-{number}"
            thresholds = f"--duplicate-threshold={cosine}", f"--suspect-threshold={gap}"
            pyshard("audit", work / "run", work / "faces", out, "--quiet", *thresholds)
            pairs = read_table(out / "duplicates.csv")
            found = {frozenset([row["class_name"], row["duplicate_name"]]) for row in pairs}
            totals[thresholds[0]].update(tally(found, duplicates))
            records = {int(row["record"]) for row in read_table(out / "suspects.csv")}
            totals[thresholds[1]].update(tally(records, wrong))
    for option, counts in totals.items():
        print(option, *(f"{name}: {count}" for name, count in counts.items()), sep="   ")


if __name__ == "__main__":
    main()

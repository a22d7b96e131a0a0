"""Pack a folder of photographs for each person as train.rec, and some of them as pairs.bin."""

import argparse
import pickle
import random
import struct
from itertools import combinations
from pathlib import Path

from faces import people_in

MAGIC = 0xCED7230A
MAX_PAIRS = 3000  # Of each kind, as in LFW.


def write_records(people: list[list[Path]], path: Path) -> None:
    samples = [(file, label) for label, files in enumerate(people) for file in files]
    with path.open("wb") as records, path.with_suffix(".idx").open("w") as index:
        for key, (file, label) in enumerate(samples):
            index.write(f"{key}\t{records.tell()}\n")
            record = struct.pack("<IfQQ", 0, label, key, 0) + file.read_bytes()
            padding = bytes(-len(record) % 4)
            records.write(struct.pack("<II", MAGIC, len(record)) + record + padding)


def write_pairs(people: list[list[Path]], path: Path) -> None:
    """The two kinds take turns, so that each fold has both."""
    chance = random.Random(0)
    matching = [pair for files in people for pair in combinations(files, 2)]
    images, same = [], []
    for pair in chance.sample(matching, min(len(matching), MAX_PAIRS)):
        strangers = [chance.choice(files) for files in chance.sample(people, 2)]
        images += [file.read_bytes() for file in (*pair, *strangers)]
        same += [True, False]
    path.write_bytes(pickle.dumps((images, same), protocol=4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder for each person")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument(
        "--held-out", type=int, default=3, help="photographs of each person for the pairs alone"
    )
    arguments = parser.parse_args()
    count, output = arguments.held_out, arguments.output
    people = people_in(arguments.photographs)
    # Those with few photographs keep them all for training.
    held = {name: files[:count] for name, files in people.items() if len(files) >= 2 * count}
    if count < 2 or len(held) < 2:
        parser.error("--held-out must be 2 or more, and two people need twice that many images.")
    if output.exists():
        parser.error(f"{output} exists already.")
    training = [files[count:] if name in held else files for name, files in people.items()]

    output.mkdir(parents=True)
    write_records(training, output / "train.rec")
    write_pairs(list(held.values()), output / "pairs.bin")
    (output / "identities.txt").write_text("".join(f"{name}\n" for name in people), "utf-8")


if __name__ == "__main__":
    main()

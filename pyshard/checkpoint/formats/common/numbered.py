"""Files whose names differ in one number. The names cannot say whether that counts ranks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pyshard.checkpoint.formats.common.folder import Series

NUMBER = re.compile(r"[0-9]+")


def numbers(name: str) -> list[int]:
    return [int(digits) for digits in NUMBER.findall(name)]


def varying_fields(names: Sequence[str]) -> list[int]:
    """Which of their numbers differ, in names that are alike in all else."""
    columns = zip(*map(numbers, names), strict=True)
    return [field for field, column in enumerate(columns) if len(set(column)) > 1]


def families(names: Iterable[str]) -> dict[str, list[str]]:
    """The files for each pattern, such as "fc_*.npy", in the order of their numbers.

    A name with several numbers may be in several families. One that is like no other has the
    pattern of its last number.
    """
    found, last_patterns = defaultdict(list), {}
    for name in sorted(names, key=numbers):
        for number in NUMBER.finditer(name):
            last_patterns[name] = f"{name[: number.start()]}*{name[number.end() :]}"
            found[last_patterns[name]].append(name)
    several = {pattern: members for pattern, members in found.items() if len(members) > 1}
    taken = {name for members in several.values() for name in members}
    return several | {each: [name] for name, each in last_patterns.items() if name not in taken}


def series_of(pattern: str, names: Sequence[str]) -> Series:
    before, _, after = pattern.rpartition("*")
    return Series(before, after, digits=min(map(len, names)) - len(before) - len(after))

"""Reads which classes are one person, from pairs of class numbers such as an audit's."""

import numpy as np
from numpy.typing import NDArray

from pyshard.data.lists import MAPPING_WORDS, SEPARATORS, Rows, whole_number, words

Numbers = NDArray[np.int64]

# The columns of duplicates.csv. The last tells if the numbers are for another list of classes.
HEADER = ("class", "duplicate", "cosine", "class_name", "duplicate_name", "num_classes")


def is_from_an_audit(rows: Rows) -> bool:
    return bool(rows) and words(rows.texts[0])[:3] == list(HEADER[:3])


def lowest_of_groups(first: Numbers, second: Numbers, count: int) -> Numbers:
    """Return for each class the lowest class that a chain of the pairs links it to."""
    parents = np.arange(count)
    while (is_apart := parents[first] != parents[second]).any():
        ends = parents[first[is_apart]], parents[second[is_apart]]
        np.minimum.at(parents, np.maximum(*ends), np.minimum(*ends))
        while ((grandparents := parents[parents]) != parents).any():
            parents = grandparents
    return parents


def read_groups(rows: Rows, num_classes: int, skip_lines: int = 0) -> Numbers:
    """Read two classes from the start of each row, and return each class's lowest duplicate."""
    header = rows.texts[0] if is_from_an_audit(rows) else ""
    if header:
        separator = next((each for each in header if each in SEPARATORS), " ")
        rows = rows.below_header()
    else:
        rows = rows.body(MAPPING_WORDS, skip_lines)
        top = "".join(rows.whole()[:1])
        separator = next((each for each in top if each in SEPARATORS), " ")
    titles = [words(cell) for cell in header.split(separator)]
    count_column = titles.index(words(HEADER[-1])) if words(HEADER[-1]) in titles else None

    pairs = np.empty((len(rows), 2), np.int64)
    for row, cells in enumerate(rows.cells(rows.separator or separator)):
        stated = "".join(cells[count_column : count_column + 1]) if count_column else ""
        if whole_number(stated) not in (None, num_classes):
            raise rows.error(
                row,
                f"is for {stated} classes, but there are {num_classes}. Use the file only on the "
                "data and the checkpoint that were audited.",
            )
        pair = [n for n in map(whole_number, cells[:2]) if n is not None and 0 <= n < num_classes]
        if len(pair) < 2:
            raise rows.error(
                row,
                f"does not begin with two classes from 0 to {num_classes - 1}. To join people by "
                "name, give `remap` --old-names and --new-names too.",
            )
        if not header and "".join(cells[2:3]).isdecimal():
            raise rows.error(row, "has a third whole number. Write two classes on each line.")
        pairs[row] = pair
    return lowest_of_groups(pairs[:, 0], pairs[:, 1], num_classes)


def joining_mapping(rows: Rows, num_classes: int, skip_lines: int = 0) -> Numbers:
    """Return each class's new class. A group takes its lowest class's place, and gaps close."""
    return np.unique(read_groups(rows, num_classes, skip_lines), return_inverse=True)[1]

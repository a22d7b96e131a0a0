"""Batches for either framework."""

import numpy as np

WIDTH, CLASSES = 9, 101
# Of a run's global batch.
SIZE = 13


def arrays(step, size=12, width=WIDTH, classes=CLASSES):
    random = np.random.default_rng(step)
    return random.normal(size=(size, width)).astype("f4"), random.integers(classes, size=size)

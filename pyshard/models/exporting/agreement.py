"""Measures how closely an exported file follows torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyshard.errors import ModelError
from pyshard.models.exporting.traced import Probe
from pyshard.models.runtimes import Runner

# In int8, a value that rounds the other way changes the rounding of others, more with each layer.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "int8": 0.3}


class Agreement(NamedTuple):
    """The worst cosine and relative error of any sample. A cosine would miss a wrong length."""

    cosine: float
    error: float


def measure(run: Runner, probes: Sequence[Probe], tolerance: float) -> Agreement:
    cosines, errors = [], []
    for probe in probes:
        outputs = run(probe.input)
        found, expected = ([x.shape for x in each] for each in (outputs, probe.outputs))
        if found != expected:
            raise ModelError(
                f"On a batch of {len(probe.input)} it gives shapes {found}, but torch gives "
                f"{expected}."
            )
        for pair in zip(outputs, probe.outputs, strict=True):
            ours, theirs = (np.atleast_1d(x).astype(np.float64) for x in pair)
            ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1)
            if not np.isfinite(ours).all():
                raise ModelError("It gives NaN or infinity where torch does not.")
            length, reference, distance = np.linalg.norm([ours, theirs, ours - theirs], axis=2)
            tiny = 1e-30
            cosine = (ours * theirs).sum(1) / np.maximum(length * reference, tiny**2)
            cosines.append(np.where(distance == 0, 1, cosine).min())
            errors.append((distance / np.maximum(reference, tiny)).max())
    agreement = Agreement(min(1.0, float(min(cosines))), float(max(errors)))
    if agreement.error > tolerance:
        raise ModelError(
            f"Its output differs from torch's by {agreement.error:.3g} of its length (cosine "
            f"{agreement.cosine:.4f}), and the tolerance is {tolerance:g}."
        )
    return agreement

"""From the few numbers that the softmax gives for each sample, to the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pyshard.head.backend import Backend
from pyshard.head.batch import GlobalBatch
from pyshard.head.margins import Operators
from pyshard.head.passes import Array
from pyshard.resharding.dtypes import dtype_name


class Results(NamedTuple):
    """Of `softmax.forward`, for the global batch, as autograd knows them."""

    others: Array
    cosines: Array
    norms: Array
    # With label smoothing, as in `tally.Smoothing`.
    means: Array | None = None
    share: Array | None = None
    predictions: Array | None = None


class Details(NamedTuple):
    """What the head returns with `details=True`. Only `loss` has a gradient.

    Attributes:
        loss: The mean over all ranks' samples, as without `details`.
        losses: That of each of this rank's samples, before any `weights`. 0 if it is ignored.
        cosines: With each one's own centre, before the margin. 0 if it is ignored.
        predictions: The class of each one's nearest centre, among those that the step looks at.
    """

    loss: Any
    losses: Any
    cosines: Any
    predictions: Any


@dataclass(frozen=True, kw_only=True)
class Loss:
    backend: Backend
    operators: Operators
    # The margin as its settings, and as a function of the cosines and the norms.
    margin: Any
    apply_margin: Callable[[Array, Array], Array]
    label_smoothing: float

    def __call__(self, batch: GlobalBatch, results: Results, *, details: bool) -> Any:
        own = batch.own
        # A margin may change them in place.
        own_cosines = results.cosines.detach()[own].clone() if details else None
        weights, counted = batch.weights, results
        if batch.is_counted is not None:
            # The margin does not see the others either, since it may keep statistics.
            index = self.backend.from_host(np.flatnonzero(batch.is_counted))
            vectors = (None if each is None else self._take(each, index) for each in results[:4])
            counted = Results(*vectors)._replace(share=results.share)
            weights = None if weights is None else self._take(weights, index)

        losses = self._losses(counted)
        loss = self._mean(losses, weights)
        if not details:
            return loss
        losses = self._with_ignored(losses.detach(), batch)
        assert results.predictions is not None
        return Details(loss, losses[own], own_cosines, results.predictions[own])

    def _take(self, vector: Array, index: Array) -> Array:
        return self.backend.take_along(vector, index, 0) if len(index) else vector[:0]

    def _losses(self, results: Results) -> Array:
        cosines, scale = results.cosines, self.margin.scale
        if results.means is None:
            targets = self.apply_margin(cosines, results.norms)
        else:
            targets = self.apply_margin(cosines.clone(), results.norms)
        if self.margin.straight_through:
            targets = cosines + (targets - cosines).detach()
        losses = self.operators.softplus(self.operators.subtract(results.others, targets, scale))
        if results.means is None:
            return losses
        # Smoothing moves part of the target from the sample's own logit to the mean of all.
        means = results.means + (targets - cosines) * results.share
        return losses + self.label_smoothing * scale * (targets - means)

    def _mean(self, losses: Array, weights: Array | None) -> Array:
        """0, with no gradient, if nothing counts."""
        if not len(losses):
            return losses.sum()
        if weights is None:
            return losses.mean()
        total = weights.sum()
        total = total + self.backend.cast(total == 0, dtype_name(total.dtype))
        return (losses * weights).sum() / total

    def _with_ignored(self, losses: Array, batch: GlobalBatch) -> Array:
        if batch.is_counted is None:
            return losses
        padded = self.backend.concatenate(
            [self.backend.zeros([1], dtype_name(losses.dtype)), losses]
        )
        places = np.where(batch.is_counted, batch.is_counted.cumsum(), 0)
        return self._take(padded, self.backend.from_host(places))

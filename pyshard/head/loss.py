"""Joins the softmax and the margin into the loss, in a form that any autograd can wrap."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyshard.errors import ArgumentError
from pyshard.head import backward, forward, ops
from pyshard.head.backend import FaultFlag
from pyshard.head.backward import CentreGradient
from pyshard.head.batch import GlobalBatch
from pyshard.head.forward import SavedTensors, SoftmaxStatistics, Tiling
from pyshard.head.ops import Array

# Maps the positive cosines and the norms to the cosines with their margin.
MarginFunction = Callable[[Array, Array], Array]


class Details(NamedTuple):
    """What the head returns with `details=True`. Only `loss` has a gradient.

    Attributes:
        loss: The mean loss over all ranks' samples, as without `details`.
        losses: The loss of each of this rank's samples, before any `weights`. 0 if it is ignored.
        cosines: Each sample's cosine with its class's centre, before the margin. 0 if it is
            ignored.
        predictions: The class of each sample's nearest centre, among the sampled classes.
    """

    loss: Any
    losses: Any
    cosines: Any
    predictions: Any


class MarginSoftmax:
    """One call of the head. A framework wraps `forward` and `backward` as an autograd function.

    With a built-in margin, that function's one output is the loss. With a user's margin, its
    outputs are a zero that stands for the loss, the positive cosines and the norms, and `finish`
    applies the margin under autograd.

    Args:
        margin: The kernel's form of a built-in margin, or None for a user's margin.
        hard_negatives: What the margin does to the negative cosines, if anything.
        draws: The count of training forward passes, if this call is to add one to it.
    """

    _stats: SoftmaxStatistics

    def __init__(
        self,
        tiling: Tiling,
        batch: GlobalBatch,
        margin: ops.MarginParameters | None,
        hard_negatives: ops.HardNegatives | None,
        *,
        draws: Array | None = None,
        faults: FaultFlag | None = None,
    ) -> None:
        self.tiling, self.batch = tiling, batch
        self._margin, self._draws, self._faults = margin, draws, faults
        self._hard_negatives = hard_negatives
        self._backend = tiling.step.backend

    def forward(self, weight: Array) -> tuple[SavedTensors, tuple[Array, ...]]:
        """Return the tensors to save and the autograd function's outputs. A collective call."""
        saved, self._stats = forward.forward(
            self.tiling, weight, self.batch, self._hard_negatives, self._faults
        )
        if self._margin is not None:
            return saved, (self._cross_entropy(None),)
        zero = self._backend.zeros([], self.tiling.step.accumulate_dtype)
        return saved, (zero, self._copy_of(ops.POSITIVE_COSINE), self._copy_of(ops.NORM))

    def backward(
        self, saved: SavedTensors, d_outputs: Sequence[Array], *, needs_centre_grad: bool
    ) -> tuple[Array | None, CentreGradient | None]:
        """Return the gradients of this rank's embeddings and centres. A collective call."""
        share, d_centres = backward.backward(
            self.tiling,
            saved,
            self._stats,
            backward.OutputGradients(*[each.contiguous() for each in d_outputs]),
            needs_embedding_grad=self.batch.needs_gradient,
            needs_centre_grad=needs_centre_grad,
        )
        return None if share is None else self.batch.return_gradient(share), d_centres

    def finish(self, outputs: Sequence[Array], margin: MarginFunction, *, details: bool) -> Any:
        """Turn the autograd function's outputs into the head's result."""
        loss = outputs[0]
        if self._margin is None:
            targets = self._targets(margin, outputs[1], outputs[2])
            loss = loss + self._cross_entropy(targets.detach().contiguous())
            if not self.tiling.step.straight_through:
                # This term adds zero to the loss, and gives the targets their gradient.
                surrogate = (targets * self._copy_of(ops.TARGET_GRAD)).sum()
                loss = loss + (surrogate - surrogate.detach())
        if not details:
            return loss
        own, results, predictions = (
            self.batch.local_rows,
            self._stats.results,
            self._stats.predictions,
        )
        assert predictions is not None
        if own.start == own.stop:
            nothing = self._backend.empty([0], self.tiling.step.accumulate_dtype)
            return Details(loss, nothing, nothing, self._backend.empty([0], "int64"))
        losses, cosines = results[ops.SAMPLE_LOSS, own], results[ops.POSITIVE_COSINE, own]
        return Details(loss, losses, cosines, predictions[own])

    def _copy_of(self, row: int) -> Array:
        if self.tiling.batch_size == 0:
            return self._backend.empty([0], self.tiling.step.accumulate_dtype)
        return self._stats.results[row].clone()

    def _targets(self, margin: MarginFunction, cosines: Array, norms: Array) -> Array:
        """Apply a user's margin. It may keep statistics, so it is not shown ignored samples."""
        backend, step = self._backend, self.tiling.step
        is_counted = None
        if step.ignore_index is not None:
            is_counted = backend.to_host(self._stats.slots) != ops.IGNORED
        if is_counted is None or is_counted.all():
            return self._checked(margin(cosines, norms), cosines)
        index = backend.from_host(np.flatnonzero(is_counted))
        cosines, norms = self._take(cosines, index), self._take(norms, index)
        targets = self._checked(margin(cosines, norms), cosines)
        padded = backend.concatenate([backend.zeros([1], step.accumulate_dtype), targets])
        return self._take(padded, backend.from_host(np.where(is_counted, is_counted.cumsum(), 0)))

    def _checked(self, targets: Any, cosines: Array) -> Array:
        if (found := tuple(getattr(targets, "shape", ()))) != (expected := tuple(cosines.shape)):
            raise ArgumentError(
                f"The margin must return one cosine for each sample, {expected}, got {found}."
            )
        return self._backend.cast(targets, self.tiling.step.accumulate_dtype)

    def _take(self, vector: Array, index: Array) -> Array:
        return self._backend.take_along(vector, index, 0) if len(index) else vector[:0]

    def _cross_entropy(self, targets: Array | None) -> Array:
        step, batch, stats, faults = self.tiling.step, self.batch, self._stats, self._faults
        loss, own = self._backend.empty([], step.accumulate_dtype), batch.local_rows
        self._backend.run(
            ops.CrossEntropy(
                results=stats.results,
                statistics=stats.per_rank,
                rank=batch.comm.rank,
                own_start=own.start,
                own_stop=own.stop,
                labels=batch.labels,
                slots=stats.slots,
                weights=batch.weights,
                margin=self._margin,
                targets=targets,
                straight_through=step.straight_through,
                scale=step.scale,
                label_smoothing=step.label_smoothing,
                loss=loss,
                max_factor=stats.max_factor,
                fault=None if faults is None else faults.flag,
                cause=None if faults is None else faults.cause,
                draws=self._draws,
            )
        )
        if faults is not None:
            faults.publish()
        return loss

"""What a rank finds out about each sample, tile by tile, and the ranks then tell each other.

It is one array, so that predictions and label smoothing cost no further collective.
"""

import math
from typing import NamedTuple

from pyshard.head import passes
from pyshard.head.backend import Backend
from pyshard.head.passes import Array
from pyshard.head.team import Team


class Smoothing(NamedTuple):
    """Of the classes that a step looks at. Their cosines add up to a product with their sum."""

    # [B]: each sample's mean cosine with them, over all ranks.
    means: Array
    # [1]: one over their number, over all ranks.
    share: Array
    # [D]: the sum of this rank's unit centres among them.
    centre_sum: Array


class Tally:
    def __init__(
        self, backend: Backend, shape: tuple[int, int], real: str, *, predicts: bool, smooths: bool
    ) -> None:
        """`shape` is that of the global batch's embeddings."""
        self._backend, self._real = backend, real
        size, width = shape
        rows = passes.STATISTICS + (passes.NEAREST if predicts else 0) + (2 if smooths else 0)
        allocate = backend.empty if rows == passes.STATISTICS else backend.zeros
        self._all = allocate([rows, size], real)
        self.statistics = self._all[: passes.STATISTICS]
        self.nearest = self._all[passes.STATISTICS :][: passes.NEAREST] if predicts else None
        if self.nearest is not None:
            self.nearest[passes.BEST] = -math.inf
        self._centre_sum = backend.zeros([width], real) if smooths else None

    def add_centres(self, units: Array) -> None:
        if self._centre_sum is not None:
            self._centre_sum = self._centre_sum + self._backend.column_sums(units, self._real)

    def exchange(self, ranks: Team, units: Array, sampled: int) -> None:
        """A collective call. The methods below it give its results."""
        if self._centre_sum is not None:
            self._all[-2] = (units * self._centre_sum).sum(1)
            self._all[-1] = float(sampled)
        self._of_ranks = ranks.gather(self._all)

    def statistics_of_ranks(self) -> Array:
        return self._of_ranks[:, : passes.STATISTICS].contiguous()

    def predictions(self) -> Array | None:
        """Of classes that are equally near, the lowest."""
        if self.nearest is None:
            return None
        backend, first = self._backend, passes.STATISTICS
        winners = self._of_ranks[:, first + passes.BEST].argmax(0)[None]
        high, low = (
            backend.cast(backend.take_along(self._of_ranks[:, first + row], winners, 0), "int64")
            for row in (passes.CLASS_HIGH, passes.CLASS_LOW)
        )
        return (high * passes.CLASS_BASE + low)[0]

    def smoothing(self) -> Smoothing | None:
        if self._centre_sum is None:
            return None
        share = 1 / self._of_ranks[:, -1, :1].sum(0).clip(min=1)
        return Smoothing(self._of_ranks[:, -2].sum(0) * share, share, self._centre_sum)

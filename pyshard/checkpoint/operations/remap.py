"""Keep, drop, reorder, join and append classes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint import formats
from pyshard.checkpoint.detection import PathLike, as_path
from pyshard.checkpoint.formats.common.format import WritableFormat
from pyshard.checkpoint.opened import Source, opened, warn_of_losses
from pyshard.checkpoint.operations.adapt import Adaptation
from pyshard.checkpoint.operations.convert import count, publish, require_apart
from pyshard.checkpoint.streaming.lazy import Converted, InMemory, LazyArray
from pyshard.checkpoint.streaming.reader import Reader
from pyshard.checkpoint.streaming.sink import Progress, Sink
from pyshard.checkpoint.streaming.tensors import lazy
from pyshard.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, integer, warn
from pyshard.partition import Partition
from pyshard.resharding import mover
from pyshard.storage.local.staging import FolderStaging

Index = NDArray[np.int64]
# From the positions of new classes among the new ones, ascending, to their centres.
Centres = Callable[[Index], NDArray[Any]]
_RANDOM_BLOCK = 256


class _ClassMap:
    def __init__(self, mapping: Any, old_count: int, new_count: int | None) -> None:
        if isinstance(mapping, dict):
            raise ArgumentTypeError("mapping must be a sequence with an entry for each old class.")
        try:
            targets = _host_array(mapping)
        except ValueError as error:
            raise ArgumentTypeError(f"mapping must be a sequence of integers: {error}") from error
        if targets.shape != (old_count,):
            raise ArgumentError(
                f"mapping needs an entry for each of the {old_count} classes, but has shape "
                f"{targets.shape}."
            )
        if targets.dtype.kind not in "iu":
            raise ArgumentTypeError(f"mapping must hold integers, not {targets.dtype}.")
        self.size = (
            int(targets.max()) + 1 if new_count is None else integer(new_count, "num_classes", 1)
        )
        if len(wrong := np.flatnonzero((targets < -1) | (targets >= max(self.size, 0)))):
            raise OutOfRangeError(
                f"mapping[{wrong[0]}] is {targets[wrong[0]]}, but must be -1 or a class below "
                f"{self.size}."
            )
        if not 0 < self.size < 2**32:
            raise ArgumentError(f"The mapping leaves {self.size} classes.")
        self.targets = targets.astype(np.int64)
        # The old classes in the order of their new ones, and where each new one's begin.
        self._order = np.argsort(self.targets, kind="stable")
        self._starts = np.cumsum(np.bincount(self.targets + 1, minlength=self.size + 1))
        self.new_classes = np.flatnonzero(np.diff(self._starts) == 0)

    def sources(self, start: int, stop: int) -> tuple[Index, Index]:
        """The old classes of these new ones, ascending, and how many each new one has."""
        edges = self._starts[start : stop + 1]
        return np.sort(self._order[edges[0] : edges[-1]]), np.diff(edges)


class _Remapped(LazyArray):
    """Joined classes get the mean of `blend` of their rows, and new ones `fresh`. Else zero."""

    def __init__(
        self,
        source: LazyArray,
        classes: _ClassMap,
        blend: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
        fresh: Centres | None = None,
    ) -> None:
        self.source, self._classes, self._blend, self._fresh = source, classes, blend, fresh
        self.shape, self.dtype = (classes.size, *source.shape[1:]), source.dtype

    def fill(self, start: int, out: NDArray[Any], reader: Reader) -> None:
        old, counts = self._classes.sources(start, start + len(out))
        values = reader.scratch("remapped", out.shape, self.dtype)
        values[counts != 1] = 0
        joined = np.flatnonzero(counts > 1)
        sums = np.zeros((len(joined), *self.shape[1:]))
        for first in range(0, len(old), self.block_rows):
            index = old[first : first + self.block_rows]
            rows = reader.scratch("taken", (len(index), *self.shape[1:]), self.dtype)
            self.source.take(index, rows, reader)
            new = self._classes.targets[index] - start
            alone = counts[new] == 1
            values[new[alone]] = rows if alone.all() else rows[alone]
            if self._blend:
                blended = self._blend(rows[~alone].astype(np.float64))
                np.add.at(sums, np.searchsorted(joined, new[~alone]), blended)
        values[joined] = (sums.T / counts[joined]).T
        if self._fresh and len(added := np.flatnonzero(counts == 0)):
            values[added] = self._fresh(np.searchsorted(self._classes.new_classes, added + start))
        mover.copy(values, out)


def _host_array(values: Any) -> NDArray[Any]:
    return (
        lazy(values).load() if type(values).__module__.startswith("torch") else np.asarray(values)
    )


def _unit(rows: NDArray[Any]) -> NDArray[Any]:
    unit: NDArray[Any] = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return unit


def _random_centres(weight: LazyArray, seed: int) -> Centres:
    norms = np.empty(weight.rows, np.float32)
    with Reader() as reader:

        def measure(rows: range) -> None:
            chunk = weight.chunk(rows, reader, "output", np.float32)
            norms[rows.start : rows.stop] = np.sqrt(np.einsum("ij,ij->i", chunk, chunk))

        reader.each(measure, weight.chunks())
    norm, shape = np.nanmedian(norms), (_RANDOM_BLOCK, weight.shape[1])

    def centres(positions: Index) -> NDArray[Any]:
        # Seeded by block, so that they do not depend on the world size or the format.
        blocks = range(positions[0] // _RANDOM_BLOCK, positions[-1] // _RANDOM_BLOCK + 1)
        draws = [
            np.random.default_rng([seed, b]).standard_normal(shape, np.float32) for b in blocks
        ]
        result: NDArray[Any] = norm * _unit(np.vstack(draws)[positions - blocks[0] * _RANDOM_BLOCK])
        return result

    return centres


def _given_centres(centres: Any, shape: tuple[int, int], dtype: np.dtype[Any]) -> Centres:
    array = _host_array(centres)
    if array.shape != shape:
        raise ArgumentError(
            f"new_centres must have shape {shape}, a row for each new class, not {array.shape}."
        )
    if array.dtype.kind not in "fiuV" or not np.isfinite(array).all():
        raise ArgumentError("new_centres must be finite numbers.")
    stored = Converted(
        InMemory(array.astype(np.float64 if array.itemsize > 4 else np.float32)), dtype
    )
    stored.load()  # Refuses values that are too large for the centres' dtype.
    return lambda positions: array[positions]


def remap(
    src: Source,
    dst: PathLike,
    mapping: Any,
    *,
    num_classes: int | None = None,
    new_centres: Any = None,
    seed: int = 0,
    format: str | None = None,
    world_size: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a checkpoint with other classes. Optimizer rows follow their class.

    Args:
        mapping: For each old class its new one, or -1 to drop it. Classes that share a new one are
            joined: the centre is the mean of their unit vectors, and optimizer rows are zero.
        num_classes: The new count, by default the highest new class plus one. A class that nothing
            maps to is new.
        new_centres: A row for each new class, in order. By default they are drawn from `seed`, at
            the median norm of the old ones.
        format: By default the source's, or "pyshard" if that is only read.
    """
    destination, seed, checkpoint = as_path(dst, "dst"), integer(seed, "seed", 0), opened(src)
    source, head = checkpoint._contents, checkpoint._head
    classes = _ClassMap(mapping, head.num_classes, num_classes)
    if format is None and not isinstance(formats.named(source.format), WritableFormat):
        warn(f"The {source.format} format is only read, so the output is in the pyshard format.")
        format = "pyshard"
    target = formats.writable(format or source.format)
    adaptation = Adaptation(target, count(world_size, "world_size") or source.world_size)
    require_apart(destination, [source], is_folder=True)
    staging = FolderStaging(destination, overwrite, target.manifest).checked()
    warn_of_losses(source)

    fresh = None
    if new_centres is not None:
        fresh = _given_centres(
            new_centres,
            (len(classes.new_classes), head.embedding_size),
            head.tensors["weight"].dtype,
        )
    elif len(classes.new_classes):
        fresh = _random_centres(head.tensors["weight"], seed)
    rules: dict[str, Any] = {
        "weight": (_unit, fresh),
        "master_weight": (_unit, fresh),
        "bias": (np.asarray,),
    }
    tensors = {
        name: _Remapped(x, classes, *rules.get(name, ())) for name, x in head.tensors.items()
    }
    partition = Partition.balanced(classes.size, source.world_size)
    chosen = dict.fromkeys(
        checkpoint._heads, replace(head, tensors=dict(tensors), partition=partition)
    )
    contents = adaptation.of(replace(source, heads=source.heads | chosen), chosen)

    def spool(sink: Sink) -> None:
        for tensor in tensors.values():
            if not tensor.source.row_major:
                tensor.source = sink.spool(tensor.source)

    publish(contents, target, staging, None, progress, spool)

"""Keeps, drops, reorders, joins and appends classes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint import formats
from pyshard.checkpoint.consistency import KeepOpen, read_consistently
from pyshard.checkpoint.contents import StoredHead
from pyshard.checkpoint.formats.common.format import WritableFormat, WriteOptions
from pyshard.checkpoint.formats.pyshard_format import PYSHARD
from pyshard.checkpoint.io.arrays import Converted, InMemory, LazyArray
from pyshard.checkpoint.io.reader import Reader
from pyshard.checkpoint.io.sink import Progress, Sink
from pyshard.checkpoint.io.torch_tensors import lazy_array
from pyshard.checkpoint.opening import Source, open_reader
from pyshard.checkpoint.operations.adapt import Adaptation
from pyshard.checkpoint.operations.output import (
    rank_count,
    require_apart,
    stage_checkpoint,
    write_checkpoint,
)
from pyshard.checkpoint.operations.per_class import require_declared
from pyshard.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, integer, warn
from pyshard.partition import Partition
from pyshard.resharding import mover
from pyshard.storage.paths import PathLike, locate

Index = NDArray[np.int64]
# From the positions of new classes among the new ones, ascending, to their centres.
Centres = Callable[[Index], NDArray[Any]]
# (sums, places, rows): adds the rows of classes that are joined to those places of their sums.
Blend = Callable[[NDArray[Any], Index, NDArray[Any]], None]
_RANDOM_BLOCK = 256

# More than any face dataset has. A stray number in a mapping would otherwise fill the disk.
MAX_ADDED = 50_000_000
_MAX_CLASSES = 2**32 - 1
# Opening a shard to take some rows costs about as much as copying this many bytes.
_VISIT_BYTES = 64 << 10
# Up to this many visits for each shard and each piece of output are linear work anyway.
_FREE_VISITS = 8


def _as_targets(mapping: Any, old_count: int) -> NDArray[Any]:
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
    return targets


class _ClassMap:
    """A checked mapping from old classes to new. Its memory follows the old count alone."""

    def __init__(self, mapping: Any, old_count: int, new_count: int | None) -> None:
        targets = _as_targets(mapping, old_count)
        if new_count is None:
            self.size = int(targets.max()) + 1
            cause = f"mapping[{targets.argmax()}] is {targets.max()}, which"
        else:
            self.size = integer(new_count, "num_classes", 1)
            cause = "num_classes (--append)"
        if self.size > _MAX_CLASSES:
            raise _too_many(cause, f"more than {_MAX_CLASSES - old_count:,}")
        wrong = np.flatnonzero((targets < -1) | (targets >= max(self.size, 0)))
        if len(wrong):
            raise OutOfRangeError(
                f"mapping[{wrong[0]}] is {targets[wrong[0]]}, but must be -1 or a class below "
                f"{self.size}."
            )
        if self.size == 0:
            raise ArgumentError("The mapping leaves 0 classes.")
        self.targets = targets.astype(np.int64)
        # The old classes in the order of their new ones, and those new ones.
        self._order = np.argsort(self.targets, kind="stable")
        self._sorted = self.targets[self._order]
        # The new classes that have an old one, ascending.
        self._used = self._sorted[np.diff(self._sorted, prepend=-1) > 0]
        self.added = self.size - len(self._used)
        if self.added > MAX_ADDED:
            raise _too_many(cause, f"{self.added:,}")

    def sources(self, start: int, stop: int) -> tuple[Index, Index]:
        """Return the old classes of these new ones, ascending, and how many each new one has."""
        low, high = np.searchsorted(self._sorted, [start, stop])
        counts = np.bincount(self._sorted[low:high] - start, minlength=stop - start)
        return np.sort(self._order[low:high]), counts

    @property
    def is_ordered(self) -> bool:
        """Whether the classes that are kept stay in their order."""
        return bool(np.all(np.diff(self._order[self._sorted >= 0]) > 0))

    def among_added(self, classes: Index) -> Index:
        """Return the positions of these added classes among all that are added."""
        return classes - np.searchsorted(self._used, classes)

    def visits(self, old: Partition, piece_rows: int) -> int:
        """Count how often an old shard is opened, if the output is made in pieces of this size."""
        total = 0
        for rank in range(old.world_size):
            classes = old.range(rank)
            targets = self.targets[classes.start : classes.stop]
            # Dropped classes stay -1, and so are not counted.
            pieces = np.sort(targets // piece_rows)
            total += int(np.count_nonzero(np.diff(pieces, prepend=-1)))
        return total


def _too_many(cause: str, added: str) -> ArgumentError:
    return ArgumentError(
        f"{cause} would add {added} classes, but one remap adds at most {MAX_ADDED:,}. Correct the "
        "number, or add them in several steps."
    )


class _Remapped(LazyArray):
    """A tensor's new rows. Joined classes get the mean of `blend`, new ones `fresh`, or zero."""

    def __init__(
        self,
        source: LazyArray,
        classes: _ClassMap,
        *,
        blend: Blend | None = None,
        fresh: Centres | None = None,
    ) -> None:
        self.source = source
        self.shape, self.dtype = (classes.size, *source.shape[1:]), source.dtype
        self._classes = classes
        self._blend = blend
        self._fresh = fresh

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
                places = np.searchsorted(joined, new[~alone])
                self._blend(sums, places, rows[~alone].astype(np.float64))
        if self._blend:
            values[joined] = (sums.T / counts[joined]).T
        added = np.flatnonzero(counts == 0)
        if self._fresh and len(added):
            values[added] = self._fresh(self._classes.among_added(added + start))
        mover.copy(values, out)


def _host_array(values: Any) -> NDArray[Any]:
    if type(values).__module__.startswith("torch"):
        return lazy_array(values).load()
    return np.asarray(values)


def _unit(rows: NDArray[Any]) -> NDArray[Any]:
    unit: NDArray[Any] = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return unit


def _pairing(cosines: NDArray[Any]) -> Index:
    """Return another column for each row of a square matrix, taking the highest pairs first."""
    cosines, columns = np.nan_to_num(cosines), np.empty(len(cosines), np.int64)
    for _ in range(len(cosines)):
        row, column = divmod(int(cosines.argmax()), len(cosines))
        columns[row] = column
        cosines[row, :] = cosines[:, column] = -np.inf
    return columns


def _add_unit_centres(
    sub_centres: int, sums: NDArray[Any], places: Index, rows: NDArray[Any]
) -> None:
    """A `Blend`. Sub-centres are in no order, so each is added to the one that it is nearest."""
    if sub_centres == 1:
        np.add.at(sums, places, _unit(rows))
        return
    for place, row in zip(places, rows, strict=True):
        total, own = sums[place].reshape(sub_centres, -1), _unit(row.reshape(sub_centres, -1))
        total += own[_pairing(_unit(total) @ own.T)]


def _random_centres(head: StoredHead, seed: int) -> Centres:
    weight, count, width = head.tensors["weight"], head.sub_centres, head.embedding_size
    norms = np.empty(weight.rows * count, np.float32)
    with Reader() as reader:

        def measure(rows: range) -> None:
            chunk = weight.chunk(rows, reader, "output", np.float32).reshape(-1, width)
            squares = np.einsum("ij,ij->i", chunk, chunk)
            norms[rows.start * count : rows.stop * count] = np.sqrt(squares)

        reader.each(measure, weight.chunks())
    norm = np.nanmedian(norms)

    def draw(block: int) -> NDArray[np.float32]:
        """Draw one block. Each has its own seed, so the world size and format do not matter."""
        shape = _RANDOM_BLOCK, weight.shape[1]
        return np.random.default_rng([seed, block]).standard_normal(shape, np.float32)

    def centres(positions: Index) -> NDArray[Any]:
        first, last = positions[0] // _RANDOM_BLOCK, positions[-1] // _RANDOM_BLOCK
        draws = np.vstack([draw(block) for block in range(first, last + 1)])
        units = _unit(draws[positions - first * _RANDOM_BLOCK].reshape(-1, width))
        result: NDArray[Any] = norm * units.reshape(len(positions), -1)
        return result

    return centres


def _given_centres(centres: Any, added: int, head: StoredHead) -> Centres:
    array, weight = _host_array(centres), head.tensors["weight"]
    shape, dtype = (added, weight.shape[1]), weight.dtype
    if head.sub_centres > 1 and array.shape == (added, head.embedding_size):
        array = np.tile(array, head.sub_centres)
    elif array.shape == (added, head.sub_centres, head.embedding_size):
        array = array.reshape(shape)
    if array.shape != shape:
        raise ArgumentError(
            f"new_centres must have shape {shape}, a row for each new class, not {array.shape}."
        )
    if array.dtype.kind not in "fiuV" or not np.isfinite(array).all():
        raise ArgumentError("new_centres must be finite numbers.")
    wide = array.astype(np.float64 if array.itemsize > 4 else np.float32)
    Converted(InMemory(wide), dtype).load()  # Refuses values that are too large for the dtype.
    return lambda positions: array[positions]


def _remapped_tensors(
    head: StoredHead, classes: _ClassMap, new_centres: Any, seed: int
) -> dict[str, _Remapped]:
    fresh = None
    if new_centres is not None:
        fresh = _given_centres(new_centres, classes.added, head)
    elif classes.added:
        fresh = _random_centres(head, seed)
    tensors = {}
    for name, array in head.tensors.items():
        if name in ("weight", "master_weight"):
            blend = partial(_add_unit_centres, head.sub_centres)
            tensors[name] = _Remapped(array, classes, blend=blend, fresh=fresh)
        elif name == "bias":
            tensors[name] = _Remapped(array, classes, blend=np.add.at)
        else:
            tensors[name] = _Remapped(array, classes)
    return tensors


def _needs_spool(array: LazyArray, classes: _ClassMap, old: Partition, world_size: int) -> bool:
    """Whether to copy the shards into one file first, and take the rows from there.

    After a shuffle every piece of output has rows of every old shard, which is ranks squared.
    """
    if array.nbytes == 0:
        return False
    if not array.row_major:
        return True
    if any(payload.file.location.store.is_remote for payload in array.payloads()):
        return not classes.is_ordered  # Or each row would be a request.
    piece_rows = min(array.block_rows, math.ceil(classes.size / world_size))
    pieces = math.ceil(classes.size / piece_rows)
    affordable = max(_FREE_VISITS * (old.world_size + pieces), array.nbytes // _VISIT_BYTES)
    if old.world_size * pieces <= affordable:
        return False
    return classes.visits(old, piece_rows) > affordable


def _spool(
    tensors: Iterable[_Remapped], classes: _ClassMap, old: Partition, world_size: int, sink: Sink
) -> None:
    for tensor in tensors:
        if _needs_spool(tensor.source, classes, old, world_size):
            tensor.source = sink.spool(tensor.source)


def _default_format(source_format: str) -> str:
    if isinstance(formats.named(source_format), WritableFormat):
        return source_format
    warn(f"The {source_format} format is only read, so the output is in the pyshard format.")
    return PYSHARD.name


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
    strict: bool = True,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a checkpoint with other classes. Optimizer rows and buffers follow their class.

    Args:
        src: A checkpoint's path or URL, or an open `Checkpoint`.
        dst: The folder to write. It appears only once it is complete.
        mapping: For each old class its new one, or -1 to drop it. Classes that share a new one are
            joined: the centre is the mean of their unit vectors, and its optimizer state is zero.
        num_classes: The new count, by default the highest new class plus one. A class that nothing
            maps to is new. One call adds at most 50 million.
        new_centres: A row for each new class, in order. By default they are drawn from `seed`, at
            the median norm of the old ones. A row of one centre starts all the sub-centres.
        format: The format to write: by default the source's, or "pyshard" if the source's
            format cannot be written.

    The other arguments are those of `convert`.
    """
    destination = locate(dst, "dst")
    seed = integer(seed, "seed", 0)

    def attempt(hold: KeepOpen) -> None:
        source = open_reader(src)
        result = source.result
        hold(result.files)
        classes = _ClassMap(mapping, source.head.num_classes, num_classes)
        target = formats.writable(format or _default_format(result.format))
        old_world_size = source.contents.world_size
        ranks = rank_count(world_size, "world_size") or old_world_size
        require_apart(destination, [result], is_folder=True)
        staging = stage_checkpoint(destination, target, overwrite=overwrite)
        staging.check()
        require_declared(source, has_new_classes=True)
        source.report_losses(strict)

        tensors = _remapped_tensors(source.head, classes, new_centres, seed)
        partition = Partition.balanced(classes.size, old_world_size)
        chosen = {
            source.head_name: replace(source.head, tensors=dict(tensors), partition=partition)
        }
        remapped = replace(source.contents, heads=source.contents.heads | chosen)
        adaptation = Adaptation(target=target, world_size=ranks, strict=strict)
        contents = adaptation.of(replace(result, contents=remapped), chosen)

        spool = partial(_spool, tensors.values(), classes, source.head.partition, ranks)
        options = WriteOptions(source=result.format, provenance=result.provenance, strict=strict)
        write_checkpoint(
            contents, target, staging, options=options, progress=progress, prepare=spool
        )

    read_consistently([src], attempt)

"""One reshard in memory, by pyshard, NumPy and torch, beside a bare copy of as many bytes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pyshard import _C, Partition, reshard
from pyshard.bench.devices import BenchDevice, numpy_dtype
from pyshard.bench.report import ReshardSizes
from pyshard.bench.timing import Work
from pyshard.errors import WrongResultError
from pyshard.partition import plan

BARE_COPY = "bare copy"
# Values are made and compared this many at a time, so that a check needs little memory.
_CHUNK = 1 << 20
# For less, starting a thread takes longer than it saves.
_BYTES_PER_THREAD = 4 << 20


@dataclass(frozen=True, kw_only=True)
class ShardLayout:
    """The axis that holds the classes, and the dtype, before and after."""

    axis: int
    out_axis: int
    dtype: str = "float32"
    out_dtype: str = "float32"


LAYOUTS = {
    "rows": ShardLayout(axis=0, out_axis=0),
    "columns": ShardLayout(axis=1, out_axis=1),
    "columns to rows": ShardLayout(axis=1, out_axis=0),
    "rows to columns": ShardLayout(axis=0, out_axis=1),
    "rows to bfloat16": ShardLayout(axis=0, out_axis=0, out_dtype="bfloat16"),
}


def concatenated(
    concatenate: Callable[..., Any],
    shards: Sequence[Any],
    old: Partition,
    new: Partition,
    *,
    axis: int,
    out: Sequence[Any] | None = None,
) -> list[Any]:
    """Reshard as a careful user would: by slices, and one concatenation for each new rank."""
    pieces: dict[int, list[Any]] = {}
    for segment in plan(old, new):
        shard = shards[segment.source]
        piece = (
            shard[:, segment.start : segment.stop] if axis else shard[segment.start : segment.stop]
        )
        pieces.setdefault(segment.target, []).append(piece)
    return [
        concatenate(each, axis, out=None if out is None else out[rank])
        for rank, each in pieces.items()
    ]


class ShardBuffers:
    """Memory for the old shards and the new, which serves one layout after another."""

    def __init__(self, sizes: ReshardSizes, device: BenchDevice) -> None:
        self.sizes = sizes
        self.device = device
        size = sizes.classes * sizes.width * np.dtype(np.float32).itemsize
        self.source = device.allocate(size)
        self.target = device.allocate(size)
        random = np.random.default_rng(0)
        self._by_class = device.from_numpy(1 + random.random(sizes.classes, np.float32))
        self._by_column = device.from_numpy(1 + random.random(sizes.width, np.float32))

    def centres(self, classes: range) -> Any:
        """Return what these classes hold, which is never zero.

        A formula lets the check know the answer with no third copy, and without the planner.
        """
        return self._by_class[classes.start : classes.stop, None] * self._by_column

    def shards(self, memory: Any, partition: Partition, axis: int, dtype: str) -> list[Any]:
        """View `memory` as contiguous shards that lie one after another."""
        width = self.sizes.width
        values = memory.view(self.device.dtype(dtype))
        shards = []
        for rank in range(partition.world_size):
            classes = partition.range(rank)
            shape = (width, len(classes)) if axis else (len(classes), width)
            shards.append(values[classes.start * width : classes.stop * width].reshape(shape))
        return shards


class Resharding:
    """A reshard in one layout, into arrays that are already there."""

    def __init__(self, workspace: ShardBuffers, layout: ShardLayout) -> None:
        self._workspace = workspace
        self._device = workspace.device
        self._layout = layout
        self._old = workspace.sizes.old
        self._new = workspace.sizes.new
        self.shards = workspace.shards(workspace.source, self._old, layout.axis, layout.dtype)
        self.out = workspace.shards(workspace.target, self._new, layout.out_axis, layout.out_dtype)

    @property
    def traffic(self) -> int:
        """The bytes that are read, plus those that are written."""
        sizes, layout = self._workspace.sizes, self._layout
        per_value = numpy_dtype(layout.dtype).itemsize + numpy_dtype(layout.out_dtype).itemsize
        return sizes.classes * sizes.width * per_value

    def checked_contenders(self) -> dict[str, Work]:
        """Return each way to reshard on this device, after checking its result."""
        contenders: dict[str, Work] = {"pyshard": self._with_pyshard}
        if not self._device.is_gpu:
            contenders["numpy.concatenate"] = self._with_numpy()
        if self._device.has_torch:
            contenders["torch.cat"] = self._with_torch()

        self._fill()
        for name, work in contenders.items():
            self._workspace.target[:] = 0  # Or the last one's result would pass for this one's.
            work()
            self._check_shards(name)
        self._workspace.target[:] = 0
        self._bare_copy()
        self._check_copy()
        return contenders | {BARE_COPY: self._bare_copy}

    def _with_pyshard(self) -> None:
        reshard(
            self.shards,
            self._new,
            class_axis=self._layout.axis,
            out_class_axis=self._layout.out_axis,
            dtype=self.out[0].dtype,
            out=self.out,
        )

    def _with_numpy(self) -> Work:
        shards = [self._device.as_numpy(shard) for shard in self.shards]
        out = [self._device.as_numpy(shard) for shard in self.out]
        return self._concatenating(partial(np.concatenate, casting="unsafe"), shards, out)

    def _with_torch(self) -> Work:
        import torch

        return self._concatenating(torch.cat, self.shards, self.out)

    def _concatenating(
        self, concatenate: Callable[..., Any], shards: list[Any], out: list[Any]
    ) -> Work:
        axis = self._layout.out_axis
        if self._layout.axis != axis:
            shards = [shard.T for shard in shards]
        return partial(concatenated, concatenate, shards, self._old, self._new, axis=axis, out=out)

    def _bare_copy(self) -> None:
        size = self.traffic // 2
        source, target = self._workspace.source[:size], self._workspace.target[:size]
        if self._device.is_gpu:
            target.copy_(source)
        else:
            _copy_on_threads(self._device.as_numpy(source), self._device.as_numpy(target))

    def _fill(self) -> None:
        for classes, rows in self._chunks(self.shards, self._old, self._layout.axis):
            rows[:] = self._stored(classes)

    def _check_shards(self, name: str) -> None:
        layout = self._layout
        for classes, rows in self._chunks(self.out, self._new, layout.out_axis):
            is_right = rows == self._device.cast(self._stored(classes), layout.out_dtype)
            if not is_right.all():
                first = classes[is_right.all(1).tolist().index(False)]
                shapes = ["[n, D]", "[D, n]"]
                raise WrongResultError(
                    f"{name} gave wrong values for class {first}, resharding {layout.dtype} "
                    f"{shapes[layout.axis]} to {layout.out_dtype} {shapes[layout.out_axis]}."
                )

    def _check_copy(self) -> None:
        size = self.traffic // 2
        for start in range(0, size, _CHUNK):
            part = slice(start, min(start + _CHUNK, size))
            if not (self._workspace.source[part] == self._workspace.target[part]).all():
                raise WrongResultError("The bare copy differs from its source.")

    def _stored(self, classes: range) -> Any:
        return self._device.cast(self._workspace.centres(classes), self._layout.dtype)

    def _chunks(
        self, shards: list[Any], partition: Partition, axis: int
    ) -> Iterator[tuple[range, Any]]:
        """Yield some classes at a time, each with a view that has a row for a class."""
        step = max(1, _CHUNK // self._workspace.sizes.width)
        for rank, shard in enumerate(shards):
            classes = partition.range(rank)
            rows = shard.T if axis else shard
            for start in range(0, len(classes), step):
                yield classes[start : start + step], rows[start : start + step]


def _copy_on_threads(source: Any, target: Any) -> None:
    """Copy on as many threads as pyshard has. One alone cannot use all of the bandwidth."""
    threads = min(_C.thread_limit(), len(source) // _BYTES_PER_THREAD)
    if threads <= 1:
        np.copyto(target, source)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.copyto, np.array_split(target, threads), np.array_split(source, threads)))

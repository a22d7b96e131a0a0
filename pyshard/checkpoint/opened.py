"""The public view of a checkpoint on disk."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint import detection
from pyshard.checkpoint.contents import Contents, Head
from pyshard.checkpoint.detection import PathLike
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.streaming.lazy import LazyArray, Slice
from pyshard.checkpoint.streaming.reader import Block, Reader
from pyshard.checkpoint.streaming.tensors import read_into
from pyshard.errors import (
    AmbiguousError,
    ArgumentError,
    CheckpointError,
    OutOfRangeError,
    UnknownNameError,
    ambiguous,
    integer,
    listed,
    warn,
)
from pyshard.partition import Partition


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _ModelState(Mapping[str, NDArray[Any]]):
    """Reads each array when it is asked for."""

    def __init__(self, model: Any) -> None:
        entries = model.items() if isinstance(model, dict) else ()
        self._arrays = {name: array for name, array in entries if isinstance(array, LazyArray)}

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name].load()

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class Checkpoint:
    """What `open_checkpoint` returns. It holds no file open and no tensor data."""

    def __init__(self, contents: Contents, options: ReadOptions) -> None:
        self._contents, self._chosen = contents, options.head
        self._is_counted = options.num_classes is not None
        self._verified: set[Block] = set()
        if options.head is not None and options.head not in contents.heads:
            problem = f"{contents.path} has no head {options.head!r}."
            raise ambiguous(f"{problem} It has: {listed(contents.heads)}.", "head")
        if options.num_classes not in (None, *(h.num_classes for h in self._heads.values())):
            after = contents.next_file
            raise CheckpointError(
                f"{contents.path} holds {listed(h.num_classes for h in self._heads.values())} "
                f"classes on {contents.world_size} ranks, but num_classes is {options.num_classes}."
                + (f" Is {after} missing?" if after else "")
            )

    @property
    def _heads(self) -> dict[str, Head]:
        """The chosen head, or else all."""
        heads = self._contents.heads
        return heads if self._chosen is None else {self._chosen: heads[self._chosen]}

    @property
    def _head(self) -> Head:
        if len(self._heads) > 1:
            raise ambiguous(f"{self.path} holds several heads: {listed(self._heads)}.", "head")
        return next(iter(self._heads.values()))

    @property
    def path(self) -> Path:
        """The folder that holds the files."""
        return self._contents.path

    @property
    def format(self) -> str:
        return self._contents.format

    @property
    def heads(self) -> tuple[str, ...]:
        """The names of all the heads in the files."""
        return tuple(self._contents.heads)

    @property
    def num_classes(self) -> int:
        return self._head.num_classes

    @property
    def embedding_size(self) -> int:
        return self._head.embedding_size

    @property
    def partition(self) -> Partition:
        """How the files split the classes. Padding is not counted."""
        return self._head.partition

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        """The shape, classes first, and the dtype of each per-class tensor."""
        return {name: TensorInfo(x.shape, x.dtype) for name, x in self._head.tensors.items()}

    @property
    def model_state(self) -> Mapping[str, NDArray[Any]]:
        """The backbone's arrays by name. Empty if the files hold none."""
        return _ModelState(self._contents.role("model"))

    def read(self, name: str, start: int = 0, stop: int | None = None, *, out: Any = None) -> Any:
        """Classes [start, stop) of a per-class tensor, as stored, with their checksums checked.

        `out` is a NumPy array or a torch tensor, of any strides, device and float dtype.
        """
        tensors, count = self._head.tensors, self.num_classes
        if not isinstance(name, str) or name not in tensors:
            raise UnknownNameError(
                f"{self.path} has no tensor {name!r}. It has: {listed(tensors)}."
            )
        start, stop = integer(start, "start"), count if stop is None else integer(stop, "stop")
        if not 0 <= start <= stop <= count:
            raise OutOfRangeError(f"Cannot read classes {start} to {stop} of {count}.")
        rows = Slice(tensors[name], range(start, stop))
        with Reader(self._verified) as reader:
            return rows.read(reader) if out is None else read_into(rows, out, reader)

    def __repr__(self) -> str:
        heads = (f"{k}: {h.num_classes} x {h.embedding_size}" for k, h in self._heads.items())
        ranks = self._contents.world_size
        return f"<Checkpoint {str(self.path)!r}, {self.format}, {ranks} ranks, {listed(heads)}>"


@dataclass(frozen=True)
class Unopened:
    """A path with the reader's options, for a call that reports on the opening too."""

    path: PathLike
    options: ReadOptions

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return opened(self.path, self.options)


Source = Checkpoint | Unopened | PathLike | Sequence[PathLike]


def opened(source: Source, options: ReadOptions | None = None) -> Checkpoint:
    """Unlike `open_checkpoint`, this takes several heads, and leaves warnings to the caller."""
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, Unopened):
        return source.checkpoint
    options = options or ReadOptions()
    if options.num_classes is not None:
        integer(options.num_classes, "num_classes", 1)
    if options.class_axis is not None and integer(options.class_axis, "class_axis") not in (0, 1):
        raise ArgumentError(f"class_axis must be 0 or 1, got {options.class_axis}.")
    return Checkpoint(detection.read(source, options), options)


def opened_expecting(source: Source, num_classes: Callable[[], int]) -> Checkpoint:
    """With a class count known from elsewhere, in case the files need one."""
    try:
        return opened(source)
    except AmbiguousError as error:
        if error.option != "num_classes":
            raise
    return opened(source, ReadOptions(num_classes=num_classes()))


def warn_of_losses(contents: Contents) -> None:
    for sentence in contents.lost:
        warn(sentence)


def open_checkpoint(
    path: PathLike | Sequence[PathLike],
    *,
    format: str | None = None,
    num_classes: int | None = None,
    head: str | None = None,
    prefix: str | None = None,
    key: str | None = None,
    class_axis: int | None = None,
) -> Checkpoint:
    """Open a folder, one of its shards, or a list of plain shards. Only headers are read.

    Args:
        format: Which format to read, if the folder holds several.
        num_classes: The true count, for a padded format. For any other, it is checked.
        head: Which head, if there are several.
        prefix: Which checkpoint, if the folder holds several: "latest", "Epoch_2".
        key: The name of the centres, in plain shards or DCP.
        class_axis: 0 for `[n, D]` shards, 1 for `[D, n]`, if their shapes do not show it.
    """
    num_classes = None if num_classes is None else integer(num_classes, "num_classes", 1)
    checkpoint = opened(path, ReadOptions(format, num_classes, head, prefix, key, class_axis))
    _ = checkpoint._head
    warn_of_losses(checkpoint._contents)
    return checkpoint

"""Opens a checkpoint: `CheckpointReader` for the operations, and `Checkpoint` for users."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint import detection, formats
from pyshard.checkpoint.contents import Contents, ReadResult, StoredHead
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.io.arrays import LazyArray, Slice
from pyshard.checkpoint.io.reader import Block, Reader
from pyshard.checkpoint.io.torch_tensors import read_into
from pyshard.checkpoint.sub_centres import read_as_declared
from pyshard.errors import (
    AmbiguousError,
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    OutOfRangeError,
    UnknownNameError,
    ambiguous,
    integer,
    listed,
    require_allowed,
    warn,
)
from pyshard.partition import Partition
from pyshard.storage.local.store import LOCAL
from pyshard.storage.paths import PathLike
from pyshard.storage.store import Location


class CheckpointReader:
    """An open checkpoint, with the head and the backbone that the user chose from it."""

    def __init__(self, result: ReadResult, options: ReadOptions) -> None:
        self.options = options
        self.location, self.format, self.files = result.location, result.format, result.files
        self.contents = self._as_declared(result, options)
        self.result = replace(result, contents=self.contents)
        # The chosen head, or else all.
        self.heads = self._choose_heads(options.head)
        if options.num_classes is not None:
            self._require_count(options.num_classes)

    @staticmethod
    def _as_declared(result: ReadResult, options: ReadOptions) -> Contents:
        """Apply the backbone's name and the class count that the user has declared."""
        contents, heads = result.contents, {}
        for name, head in contents.heads.items():
            is_open = head.is_unconfirmed or result.next_file is not None
            heads[name] = replace(head, is_unconfirmed=is_open and options.num_classes is None)
        if options.backbone is None:
            return replace(contents, heads=heads)
        if options.backbone not in contents.state:
            raise UnknownNameError(
                f"{result.location} has no backbone {options.backbone!r}. It has: "
                f"{listed(contents.state) or 'only a head'}."
            )
        return replace(contents, heads=heads, roles=contents.roles | {"model": options.backbone})

    def _choose_heads(self, name: str | None) -> dict[str, StoredHead]:
        heads = self.contents.heads
        if name is None:
            return heads
        if name not in heads:
            problem = f"{self.location} has no head {name!r}. It has: {listed(heads)}."
            raise ambiguous(problem, "head")
        return {name: heads[name]}

    def _require_count(self, num_classes: int) -> None:
        counts = [head.num_classes for head in self.heads.values()]
        if num_classes not in counts:
            next_file = self.result.next_file
            question = f" Is {next_file} missing?" if next_file else ""
            if self.options.sub_centres > 1:
                question += " With sub_centres, num_classes counts the classes and not the rows."
            raise CheckpointError(
                f"{self.location} holds {listed(counts)} classes on {self.contents.world_size} "
                f"ranks, but num_classes is {num_classes}.{question}"
            )

    def require_one_head(self) -> None:
        if len(self.heads) > 1:
            raise ambiguous(f"{self.location} holds several heads: {listed(self.heads)}.", "head")

    @property
    def head_name(self) -> str:
        self.require_one_head()
        return next(iter(self.heads))

    @property
    def head(self) -> StoredHead:
        return self.heads[self.head_name]

    @property
    def backbone(self) -> dict[str, LazyArray]:
        model = self.contents.role("model")
        if not isinstance(model, dict):
            return {}
        return {name: array for name, array in model.items() if isinstance(array, LazyArray)}

    @property
    def notes(self) -> list[str]:
        """The sentences that tell a user what was not read, or is not confirmed."""
        notes = [*self.result.lost, *self.result.left_out]
        if any(head.is_unconfirmed for head in self.heads.values()):
            last = self.result.next_file or "a last rank"
            notes.append(
                f"The class count of {self.location} is unconfirmed: its trainer did not record "
                f"it, so {last} may be missing. Pass num_classes (--num-classes) to confirm it."
            )
        return notes

    def report_losses(self, strict: bool) -> None:
        """Raise for state that would be lost if the checkpoint were written again."""
        require_allowed(self.result.lost, strict)
        for sentence in self.result.left_out:
            warn(sentence)


class TensorInfo(NamedTuple):
    """The shape of a per-class tensor, classes first, and its NumPy dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _ModelState(Mapping[str, NDArray[Any]]):
    """A mapping that reads each array when it is asked for."""

    def __init__(self, arrays: dict[str, LazyArray]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name].load()

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class Checkpoint:
    """An open checkpoint, from `open_checkpoint`. It holds no open file and no tensor data."""

    def __init__(self, opened: CheckpointReader) -> None:
        self._opened = opened
        self._verified: set[Block] = set()

    @property
    def path(self) -> Path | str:
        """The folder that holds the files. A URL is a string, without its secrets."""
        location = self._opened.location
        return Path(location.path) if location.store is LOCAL else str(location)

    @property
    def format(self) -> str:
        """The name of the checkpoint's format, such as "arcface-torch"."""
        return self._opened.format

    @property
    def heads(self) -> tuple[str, ...]:
        """The names of all the heads in the files."""
        return tuple(self._opened.contents.heads)

    @property
    def num_classes(self) -> int:
        """The number of classes in the head, without any padding."""
        return self._opened.head.num_classes

    @property
    def embedding_size(self) -> int:
        """The length of a centre."""
        return self._opened.head.embedding_size

    @property
    def sub_centres(self) -> int:
        """How many centres lie side by side in each class's row of the weight."""
        return self._opened.head.sub_centres

    @property
    def partition(self) -> Partition:
        """How the files split the classes. Padding is not counted."""
        return self._opened.head.partition

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        """The shape, classes first, and the dtype of each per-class tensor."""
        tensors = self._opened.head.tensors
        return {name: TensorInfo(array.shape, array.dtype) for name, array in tensors.items()}

    @property
    def model_state(self) -> Mapping[str, NDArray[Any]]:
        """The backbone's arrays by name. Empty if the files hold none."""
        return _ModelState(self._opened.backbone)

    def read(self, name: str, start: int = 0, stop: int | None = None, *, out: Any = None) -> Any:
        """Read a range of classes of a per-class tensor, and check their checksums.

        `name` is a key of `tensors`, and the classes run from `start` up to `stop`. The result is a
        NumPy array of the stored dtype. If `out` is given, the rows are read into that NumPy array
        or torch tensor, which may have any strides, device and float dtype.
        """
        tensors, count = self._opened.head.tensors, self.num_classes
        if not isinstance(name, str) or name not in tensors:
            raise UnknownNameError(
                f"{self.path} has no tensor {name!r}. It has: {listed(tensors)}."
            )
        start = integer(start, "start")
        stop = count if stop is None else integer(stop, "stop")
        if not 0 <= start <= stop <= count:
            raise OutOfRangeError(f"Cannot read classes {start} to {stop} of {count}.")
        rows = Slice(tensors[name], range(start, stop))
        with Reader(self._verified) as reader:
            return rows.read(reader) if out is None else read_into(rows, out, reader)

    def __repr__(self) -> str:
        heads = []
        for name, head in self._opened.heads.items():
            heads.append(f"{name}: {head.num_classes} x {head.embedding_size}")
        ranks = self._opened.contents.world_size
        return f"<Checkpoint {str(self.path)!r}, {self.format}, {ranks} ranks, {listed(heads)}>"


@dataclass(frozen=True)
class CheckpointSource:
    """A path and its read options. It is opened on first use, inside the operation."""

    path: PathLike
    options: ReadOptions

    @cached_property
    def opened(self) -> CheckpointReader:
        return open_reader(self.path, self.options)

    def forget(self) -> None:
        """Discard the open checkpoint, so that the next use opens the files again."""
        vars(self).pop("opened", None)


Source = Checkpoint | CheckpointSource | Location | PathLike | Sequence[PathLike]


def open_reader(source: Source, options: ReadOptions | None = None) -> CheckpointReader:
    """Open any source. Unlike `open_checkpoint`, this accepts several heads."""
    if isinstance(source, Checkpoint):
        return source._opened  # noqa: SLF001 (a method for this would be public)
    if isinstance(source, CheckpointSource):
        return source.opened
    options = options or ReadOptions()
    if options.num_classes is not None:
        integer(options.num_classes, "num_classes", 1)
    if options.class_axis is not None and integer(options.class_axis, "class_axis") not in (0, 1):
        raise ArgumentError(f"class_axis must be 0 or 1, got {options.class_axis}.")
    result = read_as_declared(partial(detection.read, source), options)
    _warn_of_unused_options(result.format, options)
    return CheckpointReader(result, options)


def _warn_of_unused_options(format: str, options: ReadOptions) -> None:
    """Warn of an option that only other formats use."""
    for option in ("key", "class_axis"):
        users = [name for name, each in formats.everything().items() if option in each.options]
        if getattr(options, option) is not None and format not in users:
            warn(
                f"{option} (--{option.replace('_', '-')}) is ignored: it does not apply to the "
                f"{format} format, only to {listed(users)}."
            )


def open_with_class_count(
    source: Source, num_classes: int, per_class: Sequence[str], sub_centres: int
) -> CheckpointReader:
    """Open a source, and supply `num_classes` only if its files do not show the count."""
    options = ReadOptions(per_class=per_class, sub_centres=sub_centres)
    try:
        return open_reader(source, options)
    except AmbiguousError as error:
        if error.option != "num_classes":
            raise
    return open_reader(source, replace(options, num_classes=num_classes))


def _names(names: str | Sequence[str], option: str) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"{option} must be names of tensors, got {names!r}.")
    return tuple(names)


def open_checkpoint(
    path: PathLike | Sequence[PathLike],
    *,
    format: str | None = None,
    num_classes: int | None = None,
    head: str | None = None,
    prefix: str | None = None,
    key: str | None = None,
    class_axis: int | None = None,
    backbone: str | None = None,
    per_class: str | Sequence[str] = (),
    shared: str | Sequence[str] = (),
    sub_centres: int = 1,
) -> Checkpoint:
    """Open a checkpoint of any format. Only its headers are read.

    Args:
        path: A folder, a file in one or a URL, or a list or a pattern of plain shards.
        format: Which format to read, if the folder holds several.
        num_classes: The true count, for a padded format. For any other, it is checked.
        head: Which head, if there are several.
        prefix: Which checkpoint, if the folder holds several: "latest", "Epoch_2".
        key: The name of the centres, in plain shards or DCP.
        class_axis: 0 for `[n, D]` shards, 1 for `[D, n]`, if their shapes do not show it.
        backbone: Which of a training state's modules is the backbone, if that is not recorded.
        per_class: Other tensors that have an entry for each class, and so move with the centres.
            A name may hold a `*`.
        shared: Tensors that are not per class, though they are as long as a shard or the classes.
        sub_centres: K, for a trainer's `[classes * K, D]` matrix in which each class has K adjacent
            rows. What pyshard writes records its own count.
    """
    options = ReadOptions(
        format=format,
        num_classes=None if num_classes is None else integer(num_classes, "num_classes", 1),
        head=head,
        prefix=prefix,
        key=key,
        class_axis=class_axis,
        backbone=backbone,
        per_class=_names(per_class, "per_class"),
        shared=_names(shared, "shared"),
        sub_centres=integer(sub_centres, "sub_centres", 1),
    )
    checkpoint = open_reader(path, options)
    checkpoint.require_one_head()
    return Checkpoint(checkpoint)

"""The entries of a head's state dict besides its centres: buffers, and per-class tensors."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pyshard.checkpoint.contents import BUFFER, STATISTICS, StoredHead
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.io import containers, tree
from pyshard.checkpoint.io.arrays import Columns, Joined, LazyArray, Slice, reversed_axes, zeros
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.tree import KeyPath, checked, dotted
from pyshard.checkpoint.optimizer_state import OWN_CLASSES
from pyshard.errors import ArgumentError, listed
from pyshard.partition import Partition

Entries = dict[KeyPath, Any]


class EntryLayout(NamedTuple):
    """Where a buffer or a per-class tensor lies in a rank's file, and in which form."""

    path: KeyPath
    class_axis: int = 0
    # Whether every rank has all the classes.
    is_whole: bool = False


EntryLayouts = dict[str, EntryLayout]


def layouts_to_tree(places: EntryLayouts) -> Any:
    return {name: [list(path), axis, is_whole] for name, (path, axis, is_whole) in places.items()}


def layouts_from_tree(stored: Any) -> EntryLayouts:
    places = {}
    for name, (path, axis, is_whole) in stored.items():
        if not path or axis not in (0, 1):
            raise ValueError(f"{name} has no valid place")
        places[name] = EntryLayout(tuple(map(_key, path)), axis, bool(is_whole))
    return places


def _key(key: Any) -> str | int:
    return key if type(key) is int and abs(key) < 2**63 else checked(key, str)


def flatten_entries(state: Any) -> Entries:
    """Return the values of nested dicts by their paths. A dict that occurs again stays whole."""
    entries = {}
    visits = tree.walk(checked(state, dict), lambda x: x.items() if isinstance(x, dict) else ())
    for path, node, is_repeat in visits:
        if path and (is_repeat or not isinstance(node, dict) or not node):
            entries[tuple(map(_key, path))] = node
    return entries


def has_length(value: Any, lengths: Collection[int]) -> bool:
    """Whether any tensor in `value` has one of these lengths, along any axis."""
    arrays = (node for node in tree.all_nodes(value) if isinstance(node, LazyArray))
    return any(length in lengths for array in arrays for length in array.shape)


@dataclass(frozen=True, kw_only=True)
class HeadEntries:
    """The result of `split_entries`."""

    # With the per-class tensors, and rank 0's buffers.
    head: StoredHead
    buffers_by_rank: list[dict[str, Any]]
    places: EntryLayouts
    lost: list[str]


def _names(paths: Sequence[KeyPath], prefix: str) -> dict[KeyPath, str]:
    """Give each path a short name that no other has."""
    short = {path: dotted(path).removeprefix(prefix) for path in paths}
    last_words = Counter(name.rpartition(".")[2] for name in short.values())
    for path, name in short.items():
        word = name.rpartition(".")[2]
        if word in STATISTICS and last_words[word] == 1:
            short[path] = word
    counts = Counter(short.values())
    return {
        path: name if name and counts[name] == 1 else repr(path) for path, name in short.items()
    }


def _axis(values: Sequence[Any], lengths: Sequence[int], usual: int) -> int | None:
    """Return the axis along which the ranks' tensors have these lengths, if all else is alike."""
    if not all(isinstance(value, LazyArray) and value.shape for value in values):
        return None
    first = values[0]
    for axis in (usual, 1 - usual) if len(first.shape) == 2 else (0,):
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        expected = [((*before, length, *after), first.dtype) for length in lengths]
        if [(value.shape, value.dtype) for value in values] == expected and 0 not in before + after:
            return axis
    return None


def _per_class_layout(
    path: KeyPath, values: Sequence[Any], head: StoredHead, class_axis: int, num_classes: int
) -> EntryLayout:
    whole = [num_classes] * len(values)
    for lengths, is_whole in ((list(head.partition.sizes), False), (whole, True)):
        if (axis := _axis(values, lengths, class_axis)) is not None:
            return EntryLayout(path, axis, is_whole)
    raise ArgumentError(
        f"{dotted(path)} is declared per class, but does not have a row for each class on every "
        f"rank. The ranks hold {listed(head.partition.sizes)} classes."
    )


def split_entries(
    head: StoredHead,
    ranks: Sequence[Entries],
    options: ReadOptions,
    *,
    prefix: str,
    class_axis: int = 0,
    num_classes: int | None = None,
) -> HeadEntries:
    """Make each rank's entries per-class tensors if they are declared so, or else buffers.

    Names lose `prefix`. If the shards are padded, `num_classes` is the true count.
    """
    paths = list(dict.fromkeys(path for rank in ranks for path in rank))
    paths = [path for path in paths if dotted(path).rpartition(".")[2] != OWN_CLASSES]
    tensors, places, lost = dict(head.tensors), {}, []
    buffers: list[dict[str, Any]] = [{} for _ in ranks]
    for path, name in _names(paths, prefix).items():
        if not options.is_per_class(name):
            places[name] = EntryLayout(path)
            for own, rank in zip(buffers, ranks, strict=True):
                if path in rank:
                    own[name] = rank[path]
            continue
        values: list[Any] = [rank.get(path) for rank in ranks]
        place = _per_class_layout(path, values, head, class_axis, num_classes or head.num_classes)
        parts = values[:1] if place.is_whole else values
        tensors[BUFFER + name] = Joined(
            [reversed_axes(x) if place.class_axis else x for x in parts]
        )
        places[BUFFER + name] = place
        if place.is_whole and len(ranks) > 1:
            lost.append(
                f"Every rank has its own {dotted(path)} for all the classes. Only rank 0's is kept."
            )
    head = replace(head, tensors=tensors, buffers=buffers[0])
    return HeadEntries(head=head, buffers_by_rank=buffers, places=places, lost=lost)


def join_entries(
    head: StoredHead, rank: int, places: EntryLayouts, *, beside: KeyPath, padding: int = 0
) -> Entries:
    """Return one rank's entries to write. Those with no layout go `beside` the centres."""

    def place_of(name: str) -> EntryLayout:
        module, dot, _ = str(beside[-1]).rpartition(".")
        return places.get(name) or EntryLayout(
            (*beside[:-1], module + dot + name.removeprefix(BUFFER))
        )

    entries = {place_of(name).path: value for name, value in head.buffers.items()}
    for name, array in head.tensors.items():
        if not name.startswith(BUFFER):
            continue
        place = place_of(name)
        if not place.is_whole:
            rows = Slice(array, head.partition.range(rank))
            array = Joined([rows, zeros((padding, *array.shape[1:]), array.dtype)])
        is_transposed = place.class_axis == 1 and len(array.shape) == 2
        entries[place.path] = Columns(array) if is_transposed else array
    return entries


class HeadFile(NamedTuple):
    """One rank's torch file, split into the centres, the head's other entries and the rest."""

    weight: StoredShard
    # The head's state dict, without the centres.
    layer: dict[Any, Any]
    # All else, under the names of its roles.
    state: dict[Any, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.weight.array.shape
        return shape


def per_class_buffers(rank: HeadFile, options: ReadOptions) -> list[str]:
    """Return the names of the head's entries that the user has declared per class."""
    return [name for name in rank.layer if type(name) is str and options.is_per_class(name)]


def take_buffers(rank: HeadFile, names: Sequence[str]) -> dict[str, StoredShard]:
    """Remove these entries from the rank's head, and return them by their StoredHead names."""
    return {
        BUFFER + name: StoredShard(rank.weight.file, rank.layer.pop(name, None)) for name in names
    }


def read_head_files(files: Sequence[SourceFile], kind: str, options: ReadOptions) -> StoredHead:
    """Read a head from one state dict for each rank. Errors say that a file is not `kind`."""
    ranks = []
    for file in files:
        with file.parsing(kind):
            layer = dict(shards.without_class_range(containers.load(file)))
            ranks.append(HeadFile(StoredShard(file, layer.pop("weight")), layer, {}))
    weights = [rank.weight for rank in ranks]
    shards.require_matrices(weights)
    names = per_class_buffers(ranks[0], options)
    tensors = [{"weight": rank.weight, **take_buffers(rank, names)} for rank in ranks]
    head = shards.join(shards.collect(tensors), sub_centres=options.sub_centres)
    shards.require_partition_rule(head, weights, Partition.balanced, options.num_classes)
    return replace(head, buffers=ranks[0].layer)

"""What a head's files hold beside the centres. Forks add tensors there, and rename modules."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pyshard.checkpoint.contents import BUFFER, STATISTICS, Head
from pyshard.checkpoint.formats.common import keys
from pyshard.checkpoint.formats.common.format import ReadOptions
from pyshard.checkpoint.formats.common.keys import dotted
from pyshard.checkpoint.inert import tree
from pyshard.checkpoint.inert.tree import StateDict, checked
from pyshard.checkpoint.optimizer_state import OWN_CLASSES
from pyshard.checkpoint.streaming.lazy import Columns, Joined, LazyArray, Slice, zeros
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.checkpoint.streaming.stored import transposed
from pyshard.errors import ArgumentError, ambiguous, listed

# The keys that lead to a value, through nested dicts.
Path = tuple[str | int, ...]
Entries = dict[Path, Any]


class Place(NamedTuple):
    """Where a buffer or a per-class tensor stands in a rank's file, and in which form."""

    path: Path
    class_axis: int = 0
    # Whether every rank has all the classes.
    is_whole: bool = False


Places = dict[str, Place]


def places_to_tree(places: Places) -> Any:
    return {name: [list(path), axis, is_whole] for name, (path, axis, is_whole) in places.items()}


def places_from_tree(stored: Any) -> Places:
    places = {}
    for name, (path, axis, is_whole) in stored.items():
        if not path or axis not in (0, 1):
            raise ValueError(f"{name} has no valid place")
        places[name] = Place(tuple(map(_key, path)), axis, bool(is_whole))
    return places


def _key(key: Any) -> str | int:
    return key if type(key) is int and abs(key) < 2**63 else checked(key, str)


def flattened(branch: Any) -> Entries:
    """A dict's values by their paths. A dict that occurs again stays whole."""
    entries: Entries = {}
    entered = set()

    def enter(node: dict[Any, Any], path: Path) -> None:
        entered.add(id(node))
        for key, value in node.items():
            if isinstance(value, dict) and value and id(value) not in entered:
                enter(value, (*path, _key(key)))
            else:
                entries[(*path, _key(key))] = value

    enter(checked(branch, dict), ())
    return entries


def nested(entries: Entries) -> dict[Any, Any]:
    """The reverse of `flattened`."""
    root = StateDict()
    for (*parents, last), value in entries.items():
        branch = root
        for key in parents:
            if not isinstance(branch.get(key), StateDict):
                branch[key] = StateDict()
            branch = branch[key]
        branch[last] = value
    return root


def likeliest_matrices(arrays: Mapping[str, LazyArray]) -> list[str]:
    """For an error that asks which of them is the centres."""
    return [name for name in keys.likeliest_first(arrays) if len(arrays[name].shape) == 2]


def centres_key(file: SourceFile, values: Mapping[Any, Any], usual: str, key: str | None) -> str:
    """Which of a head's own entries is the centres. `key` is the user's choice."""
    arrays = {k: v for k, v in values.items() if type(k) is str and isinstance(v, LazyArray)}
    if key in arrays:
        return key
    matrices = likeliest_matrices(arrays)
    if key is None:
        if usual in values:
            return usual
        last_word = usual.rpartition(".")[2]
        alike = [name for name in matrices if name.rpartition(".")[2] == last_word]
        if len(alike or matrices) == 1:
            return (alike or matrices)[0]
    if not matrices:
        raise file.error(f"has no {key or usual}, and no other matrix that could be the centres.")
    problem = f"{file.location} has no {key or usual}. Its matrices are: {listed(matrices)}."
    raise ambiguous(problem, "key", "to name the centres")


def has_length(value: Any, lengths: Collection[int]) -> bool:
    """Whether any tensor in it has one of these lengths, along any axis."""
    arrays = (node for node in tree.walk(value) if isinstance(node, LazyArray))
    return any(length in lengths for array in arrays for length in array.shape)


@dataclass(frozen=True, kw_only=True)
class Layer:
    # With the per-class tensors, and rank 0's buffers.
    head: Head
    buffers_by_rank: list[dict[str, Any]]
    places: Places
    lost: list[str]


def _names(paths: Sequence[Path], prefix: str) -> dict[Path, str]:
    """For each path, a name that no other has."""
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
    """Along which the ranks' tensors have these lengths, if they are alike in all else."""
    if not all(isinstance(value, LazyArray) and value.shape for value in values):
        return None
    first = values[0]
    for axis in (usual, 1 - usual) if len(first.shape) == 2 else (0,):
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        expected = [((*before, length, *after), first.dtype) for length in lengths]
        if [(value.shape, value.dtype) for value in values] == expected and 0 not in before + after:
            return axis
    return None


def _per_class_place(
    path: Path, values: Sequence[Any], head: Head, class_axis: int, num_classes: int
) -> Place:
    whole = [num_classes] * len(values)
    for lengths, is_whole in ((list(head.partition.sizes), False), (whole, True)):
        if (axis := _axis(values, lengths, class_axis)) is not None:
            return Place(path, axis, is_whole)
    raise ArgumentError(
        f"{dotted(path)} is declared per class, but does not have a row for each class on every "
        f"rank. The ranks hold {listed(head.partition.sizes)} classes."
    )


def sort_out(
    head: Head,
    ranks: Sequence[Entries],
    options: ReadOptions,
    *,
    prefix: str,
    class_axis: int = 0,
    num_classes: int | None = None,
) -> Layer:
    """Each rank's other entries become per-class tensors if they are declared so, or else buffers.

    Names lose `prefix`. If the shards are padded, `num_classes` is the true count.
    """
    paths = list(dict.fromkeys(path for rank in ranks for path in rank))
    paths = [path for path in paths if dotted(path).rpartition(".")[2] != OWN_CLASSES]
    tensors, places, lost = dict(head.tensors), {}, []
    buffers: list[dict[str, Any]] = [{} for _ in ranks]
    for path, name in _names(paths, prefix).items():
        if not options.is_per_class(name):
            places[name] = Place(path)
            for own, rank in zip(buffers, ranks, strict=True):
                if path in rank:
                    own[name] = rank[path]
            continue
        values: list[Any] = [rank.get(path) for rank in ranks]
        place = _per_class_place(path, values, head, class_axis, num_classes or head.num_classes)
        parts = values[:1] if place.is_whole else values
        tensors[BUFFER + name] = Joined([transposed(x) if place.class_axis else x for x in parts])
        places[BUFFER + name] = place
        if place.is_whole and len(ranks) > 1:
            lost.append(
                f"Every rank has its own {dotted(path)} for all the classes. Only rank 0's is kept."
            )
    head = replace(head, tensors=tensors, buffers=buffers[0])
    return Layer(head=head, buffers_by_rank=buffers, places=places, lost=lost)


def entries_of(head: Head, rank: int, places: Places, *, beside: Path, padding: int = 0) -> Entries:
    """The reverse of `sort_out`. What has no place goes `beside` the centres' path."""

    def place_of(name: str) -> Place:
        module, dot, _ = str(beside[-1]).rpartition(".")
        return places.get(name) or Place((*beside[:-1], module + dot + name.removeprefix(BUFFER)))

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

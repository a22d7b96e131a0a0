"""What `torch.distributed.checkpoint` writes: `.metadata`, and torch archives laid end to end."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pyshard.checkpoint.io.arrays import Joined, LazyArray, zeros
from pyshard.checkpoint.io.containers import torch_file
from pyshard.checkpoint.io.pickles import Pickler, Unpickler
from pyshard.checkpoint.io.sink import OutputFile, Sink
from pyshard.checkpoint.io.source import MAX_SHARDS, LimitError, Payload, SourceFile
from pyshard.checkpoint.io.tree import Global, Instance, KeyPath, unflatten, walk
from pyshard.resharding.dtypes import numpy_dtype

METADATA = ".metadata"
_PACKAGE = "torch.distributed.checkpoint"
Offsets = tuple[int, ...]


class Item(NamedTuple):
    """A tensor's chunks along its first axis, in order, or one value of any other kind."""

    path: KeyPath
    chunks: Sequence[Any]
    files: Sequence[SourceFile] = ()

    def whole(self) -> Any:
        return Joined(self.chunks) if len(self.chunks) > 1 else self.chunks[0]


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    """DCP enters every dict, and each list that holds a tensor or a dict."""
    if isinstance(node, dict):
        return ((str(key), value) for key, value in node.items())
    is_entered = type(node) is list and any(isinstance(item, dict | LazyArray) for item in node)
    return enumerate(node) if is_entered else ()


def flatten_state(state: dict[str, Any]) -> dict[KeyPath, Any]:
    """Return the values that DCP would store as items, by their paths."""
    return {
        path: node
        for path, node, _ in walk(state, _children, reenter=True)
        if not isinstance(node, dict) and not any(_children(node))
    }


class _Branch(dict[Any, Any]):
    """A level of the paths, as opposed to a dict that was stored as one value."""


def unflatten_state(values: Mapping[KeyPath, Any]) -> dict[Any, Any]:
    """Nest values by their paths. This is the reverse of `flatten_state`."""
    return {key: _as_dict_or_list(node) for key, node in unflatten(values, _Branch).items()}


def _as_dict_or_list(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    entries = {key: _as_dict_or_list(value) for key, value in node.items()}
    if entries.keys() == set(range(len(entries))):
        return [entries[index] for index in range(len(entries))]
    return entries


def _numbers(size: Instance) -> tuple[int, ...]:
    """Return the numbers in a pickled torch.Size."""
    return tuple(size.args[0])


class _Loader:
    def __init__(self, metadata: Any, open_file: Callable[[str], SourceFile]) -> None:
        self._open_file = open_file
        self._file = open_file(METADATA)
        self._paths = metadata.get("planner_data") or {}
        self._places: dict[tuple[str, Offsets | None], Any] = {}
        for index, place in metadata["storage_data"].items():
            offset = index.state.get("offset")
            offsets = None if offset is None else _numbers(offset)
            self._places[index.state["fqn"], offsets] = place.state

    def item(self, key: str, entry: Instance) -> Item:
        path = tuple(self._paths.get(key, (key,)))
        if type(key) is not str or not path or any(type(part) not in (str, int) for part in path):
            raise ValueError("a key is malformed")
        is_tensor = bool(entry.state)
        found = self._chunks(key, entry.state) if is_tensor else [self._read(key, None)]
        return Item(path, [chunk for chunk, _ in found], [file for _, file in found])

    def _read(self, key: str, offsets: Offsets | None) -> tuple[Any, SourceFile]:
        place = self._places[key, offsets]
        file = self._open_file(place["relative_path"])
        if place.get("transform_descriptors"):
            raise file.error("is compressed. Save it again without extensions.")
        return torch_file.load_archive(Payload(file, place["offset"], place["length"])), file

    def _chunks(self, key: str, entry: Any) -> list[tuple[Any, SourceFile]]:
        shape = _numbers(entry["size"])
        boxes = []
        for chunk in entry["chunks"]:
            boxes.append((_numbers(chunk.state["offsets"]), _numbers(chunk.state["sizes"])))
        if not boxes:
            raise ValueError(f"{key} has no chunks")
        if len(boxes) > MAX_SHARDS:
            raise LimitError(f"{key} is beyond the limit of {MAX_SHARDS} chunks")

        found = []
        position = 0
        for offsets, sizes in sorted(boxes):
            if not all(type(size) is int for size in (*sizes, *shape)):
                raise ValueError(f"the shape of {key} is malformed")
            if sizes[1:] != shape[1:]:
                raise self._file.error(
                    f"splits {key} along an axis after the first. That is not supported."
                )
            if 0 in sizes:  # Several empty chunks share one offset, and so one place.
                dtype = numpy_dtype(entry["properties"].state[0].name)
                found.append((zeros(sizes, dtype), self._file))
                continue
            array, file = self._read(key, offsets)
            if not isinstance(array, LazyArray) or array.shape != sizes:
                raise file.error(f"is from another run: its {key} is not of shape {sizes}.")
            if shape and offsets[0] != position:
                raise ValueError(f"the chunks of {key} do not meet at row {position}")
            found.append((array, file))
            position += array.rows
        if 0 not in shape and position != (shape[0] if shape else 1):
            raise ValueError(f"the chunks of {key} end at row {position}")
        return found


def load(open_file: Callable[[str], SourceFile]) -> dict[str, Item]:
    file = open_file(METADATA)
    with file.parsing("a DCP index"), file.stream() as stream:
        metadata = Unpickler(stream, file.size).load().state
        loader = _Loader(metadata, open_file)
        entries = metadata["state_dict_metadata"]
        return {key: loader.item(key, entry) for key, entry in entries.items()}


def _object(name: str, module: str = "metadata", **state: Any) -> Instance:
    return Instance(Global(f"{_PACKAGE}.{module}", name), (), "new", state or None)


def _size(numbers: Sequence[int]) -> Instance:
    return Instance(Global("torch", "Size"), (tuple(numbers),))


class _Description(NamedTuple):
    """An item's entry in the index, and where in the item each of its chunks begins."""

    entry: Instance
    offsets: list[Instance | None]


def _describe(chunks: Sequence[Any]) -> _Description:
    first = chunks[0]
    if not isinstance(first, LazyArray):
        return _Description(_object("BytesStorageMetadata"), [None])

    def with_rows(rows: int, others: Sequence[int]) -> Instance:
        return _size([rows, *others] if first.shape else [])

    boxes = []
    position = 0
    for chunk in chunks:
        offsets = with_rows(position, [0] * len(first.shape[1:]))
        boxes.append(_object("ChunkStorageMetadata", offsets=offsets, sizes=_size(chunk.shape)))
        position += chunk.rows
    properties = _object("TensorProperties")
    layout = Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Instance(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    properties.state = Global("torch", first.dtype.name), layout, False, contiguous, False
    size = with_rows(position, first.shape[1:])
    entry = _object("TensorStorageMetadata", properties=properties, size=size, chunks=boxes)
    return _Description(entry, [box.state["offsets"] for box in boxes])


def _rank_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def save(items: Mapping[str, Item], sink: Sink) -> None:
    """Write a DCP folder. Chunk r of each item goes into rank r's file."""
    descriptions = {key: _describe(item.chunks) for key, item in items.items()}

    def save_rank(rank: int, file: OutputFile) -> dict[Instance, Instance]:
        places = {}
        for key, item in items.items():
            if rank >= len(item.chunks):
                continue
            start = file.position
            torch_file.save(item.chunks[rank], file)
            offset = descriptions[key].offsets[rank]
            chunk = None if offset is None else rank
            places[_object("MetadataIndex", fqn=key, index=chunk, offset=offset)] = _object(
                "_StorageInfo",
                "filesystem",
                relative_path=_rank_file(rank),
                offset=start,
                length=file.position - start,
            )
        return places

    world_size = max(len(item.chunks) for item in items.values())
    files = {_rank_file(rank): rank for rank in range(world_size)}
    storage_data = {}
    for places in sink.save_all(files, save_rank).values():
        storage_data.update(places)
    metadata = _object(
        "Metadata",
        state_dict_metadata={key: each.entry for key, each in descriptions.items()},
        planner_data={key: item.path for key, item in items.items()},
        storage_data=storage_data,
        storage_meta=None,
        version="1.0.0",
    )
    with sink.create(METADATA) as file:
        Pickler(file.write, protocol=4).dump(metadata)

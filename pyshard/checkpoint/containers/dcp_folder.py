"""What `torch.distributed.checkpoint` writes: `.metadata`, and torch archives laid end to end."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.inert.pickler import Pickler
from pyshard.checkpoint.inert.tree import Global, Instance
from pyshard.checkpoint.inert.unpickler import Unpickler
from pyshard.checkpoint.streaming.lazy import LazyArray, zeros
from pyshard.checkpoint.streaming.sink import OutputFile, Sink
from pyshard.checkpoint.streaming.source import MAX_SHARDS, Payload, SourceFile
from pyshard.resharding.dtypes import numpy_dtype

METADATA = ".metadata"
_PACKAGE = "torch.distributed.checkpoint"


class Item(NamedTuple):
    """A tensor's chunks along its first axis, in order, or one value of any other kind."""

    path: tuple[str | int, ...]
    chunks: Sequence[Any]
    files: Sequence[SourceFile] = ()


def load(open_file: Callable[[str], SourceFile]) -> dict[str, Item]:
    file = open_file(METADATA)
    with file.parsing("a DCP index"), file.stream() as stream:
        metadata = Unpickler(stream, file.size).load().state
        places = {}
        for index, place in metadata["storage_data"].items():
            offset = index.state.get("offset")
            places[index.state["fqn"], offset and tuple(offset.args[0])] = place.state

        def read(key: str, offset: tuple[int, ...] | None) -> tuple[Any, SourceFile]:
            place = places[key, offset]
            source = open_file(place["relative_path"])
            if place.get("transform_descriptors"):
                raise source.error("is compressed. Save it again without extensions.")
            archive = Payload(source, place["offset"], place["length"])
            return torch_file.load_archive(archive), source

        items = {}
        for key, entry in metadata["state_dict_metadata"].items():
            path = tuple((metadata.get("planner_data") or {}).get(key, (key,)))
            if type(key) is not str or not path or not {*map(type, path)} <= {str, int}:
                raise ValueError("a key is malformed")
            found = _chunks(key, entry.state, read, file) if entry.state else [read(key, None)]
            items[key] = Item(path, *zip(*found, strict=True))
        return items


def _chunks(key: str, entry: Any, read: Callable[[str, Any], Any], file: SourceFile) -> list[Any]:
    shape, found, position = tuple(entry["size"].args[0]), [], 0
    fields = "offsets", "sizes"
    boxes = [tuple(tuple(chunk.state[k].args[0]) for k in fields) for chunk in entry["chunks"]]
    if not 0 < len(boxes) <= MAX_SHARDS:
        raise ValueError(f"{key} must have from 1 to {MAX_SHARDS} chunks")
    for offsets, sizes in sorted(boxes):
        if not all(type(size) is int for size in (*sizes, *shape)):
            raise ValueError(f"the shape of {key} is malformed")
        if sizes[1:] != shape[1:]:
            raise file.error(f"splits {key} along an axis after the first. That is not supported.")
        if 0 in sizes:  # Several empty chunks share one offset, and so one place.
            found.append((zeros(sizes, numpy_dtype(entry["properties"].state[0].name)), file))
            continue
        array, source = read(key, offsets)
        if not isinstance(array, LazyArray) or array.shape != sizes:
            raise source.error(f"is from another run: its {key} is not of shape {sizes}.")
        if shape and offsets[0] != position:
            raise ValueError(f"the chunks of {key} do not meet at row {position}")
        found.append((array, source))
        position += array.rows
    if math.prod(shape) and position != (shape[0] if shape else 1):
        raise ValueError(f"the chunks of {key} end at row {position}")
    return found


def _object(name: str, module: str = "metadata", **state: Any) -> Instance:
    return Instance(Global(f"{_PACKAGE}.{module}", name), (), "new", state or None)


def _size(numbers: Sequence[int]) -> Instance:
    return Instance(Global("torch", "Size"), (tuple(numbers),))


def _describe(chunks: Sequence[Any]) -> tuple[Instance, list[Instance | None]]:
    """An item's entry in the index, and where each of its chunks begins."""
    first = chunks[0]
    if not isinstance(first, LazyArray):
        return _object("BytesStorageMetadata"), [None]
    boxes, position = [], 0
    for chunk in chunks:
        offsets = _size([position, *[0] * len(first.shape)][: len(first.shape)])
        boxes.append(_object("ChunkStorageMetadata", offsets=offsets, sizes=_size(chunk.shape)))
        position += chunk.rows
    properties = _object("TensorProperties")
    layout = Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Instance(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    properties.state = Global("torch", first.dtype.name), layout, False, contiguous, False
    size = _size([position, *first.shape[1:]][: len(first.shape)])
    entry = _object("TensorStorageMetadata", properties=properties, size=size, chunks=boxes)
    return entry, [box.state["offsets"] for box in boxes]


def save(items: Mapping[str, Item], sink: Sink) -> None:
    """Chunk r of each item goes into rank r's file."""
    described = {key: _describe(item.chunks) for key, item in items.items()}
    places = {}
    names = [f"__{rank}_0.distcp" for rank in range(max(len(x.chunks) for x in items.values()))]

    def save_rank(rank: int, file: OutputFile) -> None:
        for key, item in items.items():
            if rank < len(item.chunks):
                start, offset = file.position, described[key][1][rank]
                torch_file.save(item.chunks[rank], file)
                index = _object("MetadataIndex", fqn=key, index=offset and rank, offset=offset)
                span = {
                    "relative_path": names[rank],
                    "offset": start,
                    "length": file.position - start,
                }
                places[index] = _object("_StorageInfo", "filesystem", **span)

    sink.save_all({name: rank for rank, name in enumerate(names)}, save_rank)
    metadata = _object(
        "Metadata",
        state_dict_metadata={key: entry for key, (entry, _) in described.items()},
        planner_data={key: item.path for key, item in items.items()},
        storage_data=places,
        storage_meta=None,
        version="1.0.0",
    )
    with sink.create(METADATA) as file:
        Pickler(file.write, 4).dump(metadata)

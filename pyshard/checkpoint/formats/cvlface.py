"""CVLface: padded shards in `classifier_rank<r>.pt`, with the class count in `config.yaml`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import yaml

from pyshard.checkpoint import containers
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents, Head, Reading
from pyshard.checkpoint.formats.common import shards, torch_state
from pyshard.checkpoint.formats.common.folder import Folder, Series
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import StateDict
from pyshard.checkpoint.leftovers import PerRank, RankState, Record
from pyshard.checkpoint.optimizer_state import OptimizerState
from pyshard.checkpoint.streaming.lazy import InMemory, Joined
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.partition import Partition
from pyshard.storage.text import decode

_SHARDS = Series("classifier_rank", ".pt")
_SETTINGS = Series("classifier_rank", ".yaml")
_MODEL = "model.pt"
_SCHEDULER = "lr_scheduler.pt"
_PIPELINE = "pipeline.pt"
_CONFIG = "config.yaml"
_OPTIMIZER = "optimizer.pt"
_COMPANIONS = (_MODEL, _SCHEDULER, _PIPELINE, "model.yaml", _CONFIG)
_LAYER = "partial_fc."
_MAX_CONFIG_BYTES = 1 << 20


class _ClassCount(NamedTuple):
    """`dataset.num_classes`, and where in the configuration's text it stands."""

    value: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class _Record(Record):
    count: _ClassCount | None
    # Rank 0's classifier_rank0.yaml, which every rank gets.
    settings: bytes | None

    def to_tree(self) -> Any:
        return {
            "count": None if self.count is None else tuple(self.count),
            "settings": [] if self.settings is None else [self.settings],
        }

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        return cls(
            count=None if tree["count"] is None else _ClassCount(*tree["count"]),
            settings=tree["settings"][0] if tree["settings"] else None,
        )


class _Layer(NamedTuple):
    weight: Shard
    buffers: dict[str, Any]


def _read_layer(file: SourceFile) -> _Layer:
    tree = containers.load(file)
    with file.parsing("a CVLface classifier"):
        weight = tree.pop(f"{_LAYER}weight")
        buffers = {key.removeprefix(_LAYER): value for key, value in tree.items()}
    return _Layer(Shard(file, weight), buffers)


def _find_class_count(text: str) -> _ClassCount | None:
    """No YAML object is constructed."""
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(error) from error
    for key in ("dataset", "num_classes"):
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        node = next((value for name, value in pairs if name.value == key), None)
    if isinstance(node, yaml.ScalarNode) and node.value.isdigit():
        return _ClassCount(int(node.value), node.start_mark.index, node.end_mark.index)
    return None


def _read_record(folder: Folder) -> _Record:
    count = settings = None
    if _CONFIG in folder:
        file = folder.file(_CONFIG)
        with file.parsing("YAML"):
            if file.size > _MAX_CONFIG_BYTES:
                raise ValueError(f"it is beyond the limit of {_MAX_CONFIG_BYTES} bytes")
            count = _find_class_count(decode(file.read(0, file.size)))
    if _SETTINGS.name(0) in folder:
        file = folder.file(_SETTINGS.name(0))
        settings = file.read(0, file.size)
    return _Record(count=count, settings=settings)


class _Optimizer(NamedTuple):
    tree: Any
    # With its place and settings in the optimizer.
    head: Head
    lost: list[str]


def _read_optimizer(folder: Folder, head: Head) -> _Optimizer:
    if _OPTIMIZER not in folder:
        return _Optimizer(None, head, [])
    optimizer = OptimizerState(folder.load(_OPTIMIZER))
    with folder.file(_OPTIMIZER).parsing("a torch optimizer"):
        parameter = optimizer.alone_in_last_group()
        if parameter is None or len(optimizer.groups) == 1:
            return _Optimizer(optimizer.tree, head, [])
        optimizer, state = optimizer.take_head(parameter)
        optimizer = optimizer.without_entries([parameter])
    lost = []
    if state.per_class or state.others:
        lost.append(
            f"{_OPTIMIZER} has the head's optimizer state for rank 0 only. It is left out, and "
            "starts again from zero."
        )
    head = replace(head, parameter=parameter, settings=state.settings)
    return _Optimizer(optimizer.tree, head, lost)


class Cvlface(WritableFormat):
    name = "cvlface"
    framework = "torch"
    roles = ("model",)

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return Partition.ceil(num_classes, world_size)

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        if not folder.members(_SHARDS):
            return {}
        return {"": folder.members(_SHARDS, _SETTINGS) + folder.present(*_COMPANIONS, _OPTIMIZER)}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        layers = [_read_layer(file) for file in folder.rank_files(_SHARDS)]
        weights = [layer.weight for layer in layers]
        record = _read_record(folder)
        num_classes = options.num_classes or (record.count.value if record.count else None)
        head = replace(shards.join({"weight": weights}), buffers=layers[0].buffers)
        head = shards.without_padding(head, weights, num_classes)

        trees = {name: folder.companion(name) for name in _COMPANIONS}
        pipeline = trees[_PIPELINE] if isinstance(trees[_PIPELINE], dict) else {}
        optimizer = _read_optimizer(folder, head)
        state = {
            "model": trees[_MODEL],
            "scheduler": trees[_SCHEDULER],
            "epoch": pipeline.get("epoch"),
            "global_step": pipeline.get("step"),
            "optimizer": optimizer.tree,
        }
        per_rank = PerRank(
            read=lambda rank: RankState(buffers={DEFAULT_HEAD: layers[rank % len(layers)].buffers}),
            differences="AdaFace's statistics" if head.buffers else "",
        )
        return self.reading(
            folder,
            {DEFAULT_HEAD: optimizer.head},
            state=state,
            record=record,
            per_rank=per_rank,
            lost=optimizer.lost,
        )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        record = contents.record(_Record) or _Record(count=None, settings=None)
        self._write_layers(contents, sink)
        if record.settings is not None:
            for rank in range(contents.world_size):
                sink.write(_SETTINGS.name(rank), record.settings)
        torch_state.write_foreign_backbone(contents, sink, _MODEL)
        if contents.role("optimizer"):
            sink.save(_OPTIMIZER, contents.role("optimizer"), torch_file.save)

        num_classes = contents.head.num_classes
        if _CONFIG not in contents.companions:
            sink.write(_CONFIG, f"dataset:\n  num_classes: {num_classes}\n".encode())
        elif record.count and record.count.value != num_classes:
            text = decode(contents.companions[_CONFIG].load().tobytes())
            # The recorded place may count a byte order mark, which the text has lost.
            _, start, stop = _find_class_count(text) or record.count
            sink.write(_CONFIG, f"{text[:start]}{num_classes}{text[stop:]}".encode())

    def _write_layers(self, contents: Contents, sink: Sink) -> None:
        rows = contents.head.partition.sizes[0]
        random = np.random.default_rng(0)
        files = {}
        for rank in range(contents.world_size):
            head = contents.for_rank(rank).head
            weight = head.shard(rank)["weight"]
            # Padding rows are trained as negatives, so they start as the trainer's would.
            padding = random.normal(0, 0.01, (rows - weight.rows, head.embedding_size))
            layer = {"weight": Joined([weight, InMemory(padding.astype(weight.dtype))])}
            layer |= head.buffers
            files[_SHARDS.name(rank)] = StateDict({_LAYER + k: v for k, v in layer.items()})
        sink.save_all(files, torch_file.save)


FORMATS = [Cvlface()]

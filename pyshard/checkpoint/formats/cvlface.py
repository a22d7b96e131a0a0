"""CVLface: padded shards in `classifier_rank<r>.pt`, with the class count in `config.yaml`."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import yaml
from typing_extensions import Self

from pyshard.checkpoint.backbones.families import IR, TORCH_IRESNET
from pyshard.checkpoint.contents import (
    DEFAULT_HEAD,
    Contents,
    FormatRecord,
    PerRankState,
    RankState,
    ReadResult,
    StoredHead,
)
from pyshard.checkpoint.formats.common import head_entries, shards, torch_run
from pyshard.checkpoint.formats.common.folder import Folder, RankPattern
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.formats.common.tensor_names import centres_key
from pyshard.checkpoint.io import containers
from pyshard.checkpoint.io.arrays import InMemory, Joined, LazyArray
from pyshard.checkpoint.io.containers import torch_file
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.io.source import LimitError
from pyshard.checkpoint.io.tree import StateDict, checked, unflatten
from pyshard.checkpoint.optimizer_state import OptimizerState, our_name, torch_name
from pyshard.errors import CheckpointError, listed, warn
from pyshard.partition import Partition
from pyshard.storage.text import decode

_SHARDS = RankPattern("classifier_rank", ".pt")
_SETTINGS = RankPattern("classifier_rank", ".yaml")
_MODEL = "model.pt"
_SCHEDULER = "lr_scheduler.pt"
_PIPELINE = "pipeline.pt"
_CONFIG = "config.yaml"
_OPTIMIZER = "optimizer.pt"
_SIDECARS = (_MODEL, _SCHEDULER, _PIPELINE, "model.yaml", _CONFIG)
_KEY = "partial_fc.weight"
# That of the `fc` classifier, which is whole on every rank and saved by rank 0.
_UNSHARDED_KEY = "classifier.weight"
_MAX_CONFIG_BYTES = 1 << 20


class _ClassCount(NamedTuple):
    """`dataset.num_classes`, and where in the configuration's text it stands."""

    value: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class _CvlfaceRecord(FormatRecord):
    count: _ClassCount | None
    # Rank 0's classifier_rank0.yaml, which every rank gets.
    settings: bytes | None
    key: str = _KEY
    places: head_entries.EntryLayouts = field(default_factory=dict)

    def to_tree(self) -> Any:
        return {
            "count": None if self.count is None else tuple(self.count),
            "settings": [] if self.settings is None else [self.settings],
            "key": self.key,
            "places": head_entries.layouts_to_tree(self.places),
        }

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        count = tree["count"]
        return cls(
            count=None if count is None else _ClassCount(*(checked(n, int) for n in count)),
            settings=checked(tree["settings"][0], bytes) if tree["settings"] else None,
            key=checked(tree.get("key", _KEY), str),
            places=head_entries.layouts_from_tree(tree.get("places", {})),
        )


class _RankFiles(NamedTuple):
    key: str
    weights: list[StoredShard]
    others: list[head_entries.Entries]


def _read_ranks(folder: Folder, key: str | None) -> _RankFiles:
    weights, others = [], []
    for file in folder.rank_files(_SHARDS):
        tree = containers.load(file)
        with file.parsing("a CVLface classifier"):
            key = centres_key(file, checked(tree, dict), _KEY, key)
            weights.append(StoredShard(file, tree.pop(key)))
            others.append(head_entries.flatten_entries(tree))
    assert key is not None
    return _RankFiles(key, weights, others)


def _find_class_count(text: str) -> _ClassCount | None:
    """Find `dataset.num_classes` in YAML text, without constructing any object."""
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


def _with_class_count(config: LazyArray, num_classes: int) -> bytes:
    """Return the configuration with a new class count, and all else as it was."""
    count = None
    with suppress(ValueError, RecursionError):
        text = decode(config.load().tobytes())
        count = _find_class_count(text)
    if count is None:
        raise CheckpointError(f"The checkpoint's copy of {_CONFIG} is damaged.")
    return f"{text[: count.start]}{num_classes}{text[count.stop :]}".encode()


def _read_record(folder: Folder) -> _CvlfaceRecord:
    count = settings = None
    if _CONFIG in folder:
        file = folder.file(_CONFIG)
        with file.parsing("YAML"):
            if file.size > _MAX_CONFIG_BYTES:
                raise LimitError(f"it is beyond the limit of {_MAX_CONFIG_BYTES} bytes")
            count = _find_class_count(decode(file.read(0, file.size)))
    if _SETTINGS.name(0) in folder:
        file = folder.file(_SETTINGS.name(0))
        settings = file.read(0, file.size)
    return _CvlfaceRecord(count=count, settings=settings)


class _Optimizer(NamedTuple):
    tree: Any
    # With its place and settings in the optimizer.
    head: StoredHead
    left_out: list[str]


def _read_optimizer(folder: Folder, head: StoredHead, ranks: _RankFiles, model: Any) -> _Optimizer:
    if _OPTIMIZER not in folder:
        return _Optimizer(None, head, [])
    optimizer = OptimizerState(folder.load(_OPTIMIZER))
    shape = ranks.weights[0].array.shape
    with folder.file(_OPTIMIZER).parsing("a torch optimizer"):
        parameter = optimizer.find_head(shape, torch_run.shapes_of(model))
        if parameter is None:
            return _Optimizer(optimizer.tree, head, [])
        optimizer, state = optimizer.take_head(checked(parameter, int))
        per_class = []
        for other in state.group["params"]:
            entry = optimizer.entries.get(other)
            if other != parameter and head_entries.has_length(entry, [shape[0], head.num_classes]):
                per_class.append(other)
        optimizer = optimizer.without_entries([parameter, *per_class])
        tensors = {our_name(checked(name, str)): array for name, array in state.per_class.items()}

    left_out = []
    head = replace(head, parameter=parameter, settings=state.settings)
    is_whole = len(ranks.weights) == 1 and all(each.shape == shape for each in tensors.values())
    if tensors and is_whole:
        file = folder.file(_OPTIMIZER)
        found = {name: [StoredShard(file, array)] for name, array in tensors.items()}
        joined = shards.join(found | {"weight": ranks.weights}, sub_centres=head.sub_centres)
        head = replace(head, tensors=joined.tensors | head.tensors, step=state.step)
    elif tensors or state.others:
        left_out.append(
            f"{_OPTIMIZER} has the head's optimizer state for rank 0 only. It is left out, and "
            "starts again from zero."
        )
    if per_class:
        left_out.append(
            f"The state of the head's other parameters in {_OPTIMIZER} ({listed(per_class)}) is "
            "left out, and starts again from zero."
        )
    return _Optimizer(optimizer.tree, head, left_out)


def _optimizer_tree(contents: Contents) -> Any:
    """Return the optimizer, with the head's state only on one rank: all load the same file."""
    head, tree = contents.head, contents.role("optimizer")
    names = head.optimizer_state
    if not names:
        return tree
    if contents.world_size > 1 or not tree:
        warn(
            f"On several ranks, CVLface has no place for the head's {listed(names)}. It is left "
            "out, and starts again from zero."
        )
        return tree
    entry: dict[str, LazyArray] = {torch_name(name): head.shard(0)[name] for name in names}
    if "exp_avg" in names:
        entry["step"] = InMemory(np.array(head.step or 0, np.float32))
    return torch_run.stored_optimizer(contents).with_entry(head.parameter, entry).tree


def _for_ranks(record: _CvlfaceRecord, world_size: int) -> _CvlfaceRecord:
    """Give shards of the unsharded `fc` classifier the keys of the one that can load them."""
    if world_size == 1 or record.key != _UNSHARDED_KEY:
        return record
    warn(
        "CVLface's fc classifier is not sharded, and loads on any number of GPUs as it is. These "
        "shards are for its partial_fc classifier: resume with classifiers=configs/partial_fc."
    )
    old, new = _UNSHARDED_KEY.removesuffix("weight"), _KEY.removesuffix("weight")
    places = {}
    for name, place in record.places.items():
        first, *rest = place.path
        if isinstance(first, str) and first.startswith(old):
            first = new + first.removeprefix(old)
        places[name] = place._replace(path=(first, *rest))
    return replace(record, key=_KEY, places=places)


class Cvlface(WritableFormat):
    name = "cvlface"
    framework = "torch"
    roles = ("model",)
    families = (TORCH_IRESNET, IR)
    backbone_prefix = "net."
    options = ("key",)

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return Partition.ceil(num_classes, world_size)

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        if not folder.members(_SHARDS):
            return {}
        return {"": folder.members(_SHARDS, _SETTINGS) + folder.present(*_SIDECARS, _OPTIMIZER)}

    def backbone_files(self, prefix: str) -> list[str]:
        return [_MODEL]

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        ranks = _read_ranks(folder, options.key)
        record = _read_record(folder)
        num_classes = options.num_classes or (record.count.value if record.count else None)
        found = head_entries.split_entries(
            shards.join({"weight": ranks.weights}, sub_centres=options.sub_centres),
            ranks.others,
            options,
            prefix=ranks.key[: ranks.key.rfind(".") + 1],
            num_classes=num_classes,
        )
        head = shards.without_padding(found.head, ranks.weights, num_classes)
        record = replace(record, key=ranks.key, places=found.places)
        buffers = found.buffers_by_rank

        trees = {name: folder.sidecar(name) for name in _SIDECARS}
        pipeline = trees[_PIPELINE] if isinstance(trees[_PIPELINE], dict) else {}
        optimizer = _read_optimizer(folder, head, ranks, trees[_MODEL])
        state = {
            "model": trees[_MODEL],
            "scheduler": trees[_SCHEDULER],
            "epoch": pipeline.get("epoch"),
            "global_step": pipeline.get("step"),
            "optimizer": optimizer.tree,
        }
        per_rank = PerRankState(
            read=lambda rank: RankState(buffers={DEFAULT_HEAD: buffers[rank % len(buffers)]}),
            differences="AdaFace's statistics" if head.buffers and len(buffers) > 1 else "",
        )
        return self.read_result(
            folder,
            {DEFAULT_HEAD: optimizer.head},
            state=state,
            record=record,
            per_rank=per_rank,
            lost=found.lost,
            left_out=optimizer.left_out,
        )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        record = contents.record(_CvlfaceRecord) or _CvlfaceRecord(count=None, settings=None)
        optimizer = _optimizer_tree(contents)
        self._write_layers(contents, _for_ranks(record, contents.world_size), sink)
        if record.settings is not None:
            for rank in range(contents.world_size):
                sink.write(_SETTINGS.name(rank), record.settings)
        torch_run.write_foreign_backbone(contents, sink, _MODEL)
        if optimizer:
            sink.save(_OPTIMIZER, optimizer, torch_file.save)

        num_classes = contents.head.num_classes
        if _CONFIG not in contents.sidecars:
            sink.write(_CONFIG, f"dataset:\n  num_classes: {num_classes}\n".encode())
        elif record.count and record.count.value != num_classes:
            sink.write(_CONFIG, _with_class_count(contents.sidecars[_CONFIG], num_classes))

    def _write_layers(self, contents: Contents, record: _CvlfaceRecord, sink: Sink) -> None:
        rows = contents.head.partition.sizes[0]
        random = np.random.default_rng(0)
        files = {}
        for rank in range(contents.world_size):
            head = contents.for_rank(rank).head
            weight = head.shard(rank)["weight"]
            # Padding rows are trained as negatives, so they start as the trainer's would.
            lacking = rows - head.partition.sizes[rank]
            shape = lacking * (head.sub_centres if head.is_stacked else 1), weight.shape[1]
            padding = random.normal(0, 0.01, shape)
            path = (record.key,)
            padded = Joined([weight, InMemory(padding.astype(weight.dtype))])
            others = head_entries.join_entries(
                head, rank, record.places, beside=path, padding=lacking
            )
            files[_SHARDS.name(rank)] = unflatten({path: padded, **others}, StateDict)
        sink.save_all(files, torch_file.save)


FORMATS = [Cvlface()]

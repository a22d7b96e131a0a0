"""CVLface: padded shards in `classifier_rank<r>.pt`, with the class count in `config.yaml`."""

from dataclasses import replace
from typing import Any

import numpy as np
import yaml

from pyshard.checkpoint import containers, torch_state
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, Series
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import StateDict
from pyshard.checkpoint.streaming.lazy import InMemory, Joined
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.partition import Partition

_SHARDS, _SETTINGS = Series("classifier_rank", ".pt"), Series("classifier_rank", ".yaml")
_CONFIG, _OPTIMIZER = "config.yaml", "optimizer.pt"
_SHARED = ("model.pt", "lr_scheduler.pt", "pipeline.pt", "model.yaml", _CONFIG)
_LAYER = "partial_fc."
_MAX_CONFIG_BYTES = 1 << 20


def _layer(file: SourceFile) -> dict[str, Any]:
    tree = containers.load(file)
    with file.parsing("a CVLface classifier"):
        return {"weight": tree[f"{_LAYER}weight"]} | {
            k.removeprefix(_LAYER): v for k, v in tree.items()
        }


def _class_count(file: SourceFile) -> tuple[int, int, int] | None:
    """`dataset.num_classes`, and where in the text it stands. No YAML object is constructed."""
    with file.parsing("YAML"):
        if file.size > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is beyond the limit of {_MAX_CONFIG_BYTES} bytes")
        try:
            node = yaml.compose(file.read(0, file.size).decode(), yaml.SafeLoader)
        except yaml.YAMLError as error:
            raise ValueError(error) from error
        for key in ("dataset", "num_classes"):
            pairs = node.value if isinstance(node, yaml.MappingNode) else []
            node = next((value for name, value in pairs if name.value == key), None)
        if isinstance(node, yaml.ScalarNode) and node.value.isdigit():
            return int(node.value), node.start_mark.index, node.end_mark.index
    return None


class Cvlface(WritableFormat):
    name, framework = "cvlface", "torch"
    roles = ("model",)

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return Partition.ceil(num_classes, world_size)

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        if not folder.members(_SHARDS):
            return {}
        return {"": folder.members(_SHARDS, _SETTINGS) + folder.present(*_SHARED, _OPTIMIZER)}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        files = [folder.file(_SHARDS.name(rank)) for rank in range(folder.world_size(_SHARDS))]
        layers = [_layer(file) for file in files]
        found = [
            Shard(file, layer.pop("weight")) for file, layer in zip(files, layers, strict=True)
        ]
        recorded = _class_count(folder.file(_CONFIG)) if _CONFIG in folder else None
        head = shards.join({"weight": found}, buffers=layers[0])
        head = shards.without_padding(
            head, found, options.num_classes or (recorded and recorded[0])
        )

        model, scheduler, pipeline, *_ = map(folder.companion, _SHARED)
        pipeline = pipeline if isinstance(pipeline, dict) else {}
        state = {"model": model, "scheduler": scheduler}
        state |= {"epoch": pipeline.get("epoch"), "global_step": pipeline.get("step")}
        lost = []
        if _OPTIMIZER in folder:
            state["optimizer"] = optimizer = folder.load(_OPTIMIZER)
            with folder.file(_OPTIMIZER).parsing("a torch optimizer"):
                group = optimizer["param_groups"][-1]
                if len(optimizer["param_groups"]) > 1 and len(group["params"]) == 1:
                    settings, (index,) = torch_state.plain_settings(group), group["params"]
                    head = replace(head, parameter=index, settings=settings)
                    if optimizer["state"].pop(index, None):
                        lost.append(
                            f"{_OPTIMIZER} has the head's optimizer state for rank 0 only. It is "
                            "left out, and starts again from zero."
                        )
        settings_files = map(folder.file, folder.present(_SETTINGS.name(0)))
        return self.contents(
            folder,
            {DEFAULT_HEAD: head},
            state=state,
            native={"count": recorded, "settings": [f.read(0, f.size) for f in settings_files]},
            rank_tree=lambda rank: layers[rank % len(layers)],
            rank_differences="AdaFace's statistics" if head.buffers else "",
            lost=lost,
        )

    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        head, native = contents.head, contents.native
        rows, random = head.partition.sizes[0], np.random.default_rng(0)
        files = {}
        for rank in range(contents.world_size):
            weight = head.shard(rank)["weight"]
            # Padding rows are trained as negatives, so they start as the trainer's would.
            padding = random.normal(0, 0.01, (rows - weight.rows, head.embedding_size))
            layer = {"weight": Joined([weight, InMemory(padding.astype(weight.dtype))])}
            layer |= contents.rank_tree(rank) if contents.rank_tree else head.buffers
            files[_SHARDS.name(rank)] = StateDict({_LAYER + k: v for k, v in layer.items()})
            for text in native["settings"] if native else ():
                sink.write(_SETTINGS.name(rank), text)
        sink.save_all(files, torch_file.save)

        name, role = (_OPTIMIZER, "optimizer") if native else (_SHARED[0], "model")
        if contents.role(role):
            with sink.create(name) as file:
                torch_file.save(contents.role(role), file)
        if _CONFIG not in contents.companions:
            sink.write(_CONFIG, f"dataset:\n  num_classes: {head.num_classes}\n".encode())
        elif native["count"]:
            text, (_, start, stop) = (
                contents.companions[_CONFIG].load().tobytes().decode(),
                native["count"],
            )
            sink.write(_CONFIG, f"{text[:start]}{head.num_classes}{text[stop:]}".encode())


FORMATS = [Cvlface()]

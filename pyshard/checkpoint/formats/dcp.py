"""torch.distributed.checkpoint, with the head sharded along its first axis.

Users choose the keys. We recognise, and write, those of torch's `get_state_dict`:
`model.<name>`, `optimizer.state.<name>.<buffer>` and `optimizer.param_groups.<i>.<setting>`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from pyshard.checkpoint.containers import dcp_folder
from pyshard.checkpoint.containers.dcp_folder import METADATA, Item, KeyPath, key_of
from pyshard.checkpoint.contents import STANDARD_TENSORS, Contents, Head, Reading
from pyshard.checkpoint.formats.common import shards, torch_state
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import StateDict
from pyshard.checkpoint.leftovers import Record
from pyshard.checkpoint.optimizer_state import (
    OptimizerState,
    is_matrix,
    our_name,
    plain_settings,
    step_count,
    torch_name,
)
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.errors import ambiguous, listed, warn
from pyshard.partition import Partition

# Per-class tensors that may lie beside the centres, under these names.
_BESIDE = {*STANDARD_TENSORS, "max_exp_avg_sq"} - {"weight"}
_OPTIMIZERS = ("optimizer", "optim", "opt")


@dataclass(frozen=True, kw_only=True)
class _Record(Record):
    # All that is not per class.
    values: dict[KeyPath, Any]
    # Of the per-class tensors, by head and tensor.
    paths: dict[str, dict[str, KeyPath]]

    def to_tree(self) -> Any:
        return {"values": self.values, "paths": self.paths}

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        return cls(values=tree["values"], paths=tree["paths"])


def _head_name(key: str) -> str:
    return key.removeprefix("model.").removesuffix(".weight")


def _is_optimizer_state(item: Item) -> bool:
    return "state" in item.path[:-1] or item.path[0] in _OPTIMIZERS


def _find_heads(items: Mapping[str, Item], options: ReadOptions, folder: Folder) -> list[str]:
    """The keys of the centres."""
    others = {key: item for key, item in items.items() if not _is_optimizer_state(item)}
    matrices = [key for key, item in others.items() if is_matrix(item.chunks[0])]
    weights = [key for key in matrices if key.rpartition(".")[2] not in _BESIDE]
    sharded = [key for key, item in others.items() if len(item.chunks) > 1]
    if options.key:
        found = [key for key in matrices if key == options.key]
    elif sharded:
        # If anything else is sharded, as under FSDP, then being sharded does not mark a head.
        are_heads = all(k in matrices or k.endswith(("bias", "bias_momentum")) for k in sharded)
        found = [key for key in weights if key in sharded] if are_heads else []
    elif len(weights) == 1 or any(".backbone." in key for key in items):
        found = [key for key in weights if ".backbone." not in key]
    else:
        tops = ("model.", "optimizer.")
        is_usual = all(key.startswith(tops) and key.count(".") >= 2 for key in weights)
        found = [key for key in weights if key == "model.head.weight"] if is_usual else []
    if not found and options.head:
        found = [key for key in weights if _head_name(key) == options.head]
    if not found:
        problem = f"{folder.location} does not show which of its matrices is the head"
        raise ambiguous(f"{problem}: {listed(matrices)}.", "key")
    return found


def _take_head(key: str, items: dict[str, Item]) -> tuple[Head, dict[str, KeyPath]]:
    """Removes the head's per-class tensors from `items`, and returns their paths too."""
    path = items[key].path
    stem = key.removesuffix("weight")
    # An optimizer names the centres by some tail of their path.
    names = {key_of(path[start:]) for start in range(len(path))}
    keys = {"weight": key}
    step = None
    for other, item in items.items():
        if "state" in item.path[:-2] and item.path[-2] in names:
            if is_matrix(item.chunks[0]):
                keys[our_name(str(item.path[-1]))] = other
            elif item.path[-1] == "step":
                step = step_count(item.whole())
        elif other.startswith(stem) and other.removeprefix(stem) in _BESIDE:
            keys[other.removeprefix(stem)] = other
        elif other == f"{stem}step":
            step = step_count(item.whole())
    found, paths = {}, {}
    for tensor, other in keys.items():
        item = items.pop(other)
        found[tensor] = list(map(Shard, item.files, item.chunks))
        paths[tensor] = item.path
    return replace(shards.join(found), step=step), paths


def _take_buffers(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """Removes from `state` what a head holds besides its per-class tensors."""
    buffers = {}
    if isinstance(state.get(name), dict):  # As `dcp_state_dict` lays a head out.
        buffers = {key: value for key, value in state.pop(name).items() if key != "step"}
    model = state.get("model")
    if isinstance(model, dict):
        for key in [key for key in model if str(key).startswith(f"{name}.")]:
            buffers[key.removeprefix(f"{name}.")] = model.pop(key)
    return buffers


def _lone_child(model: dict[Any, Any]) -> dict[Any, Any]:
    """The backbone's own state dict, if it is all that the model has left."""
    children = {str(key).partition(".")[0] for key in model}
    names = [str(key).partition(".")[2] for key in model]
    is_module = children == {"backbone"} or all("." in name for name in names)
    if len(children) == 1 and is_module:
        return StateDict(zip(names, model.values(), strict=True))
    return model


def _take_optimizer(state: dict[str, Any]) -> OptimizerState | None:
    """Removes it from `state`. Its parameters are called by strings, as the keys of DCP are."""
    key = next((key for key in _OPTIMIZERS if isinstance(state.get(key), dict)), None)
    if key is None:
        return None
    tree = state.pop(key)
    if "param_groups" not in tree:
        return None
    optimizer = OptimizerState.of(tree.get("state", {}), [])
    for group in tree["param_groups"]:
        optimizer = optimizer.with_group(group, map(str, group["params"]))
    return optimizer


def _placed(head: Head, weight_path: KeyPath, optimizer: OptimizerState) -> Head:
    """With its index and settings in the optimizer, if that has it."""
    name = key_of(weight_path[1:])
    if name not in optimizer.parameters:
        return head
    settings = plain_settings(optimizer.group_of(name))
    return replace(head, parameter=optimizer.parameters.index(name), settings=settings)


def _laid_out(contents: Contents) -> _Record:
    """For contents from another format."""
    taken = {contents.key_of("model"), contents.key_of("optimizer")}
    tree = {key: value for key, value in contents.state.items() if key not in taken}
    backbone = contents.role("model") or {}
    tree["model"] = {f"backbone.{key}": value for key, value in backbone.items()}
    paths = {}
    for name, head in contents.heads.items():
        tree["model"] |= {f"{name}.{key}": value for key, value in head.buffers.items()}
        paths[name] = {tensor: _usual_path(name, head, tensor) for tensor in head.tensors}
    if contents.role("optimizer") or any(head.optimizer_state for head in contents.heads.values()):
        optimizer = _named_optimizer(contents)
        tree["optimizer"] = OptimizerState.of(optimizer.entries, optimizer.groups).tree
    return _Record(values=dict(dcp_folder.flattened(tree)), paths=paths)


def _usual_path(name: str, head: Head, tensor: str) -> KeyPath:
    if tensor in head.optimizer_state and tensor != "bias_momentum":
        return "optimizer", "state", f"{name}.weight", torch_name(tensor)
    return "model", f"{name}.{tensor}"


def _named_optimizer(contents: Contents) -> OptimizerState:
    optimizer = torch_state.optimizer_with_heads_last(contents)
    count = len(optimizer.parameters) - len(contents.heads)
    backbone_groups = len(optimizer.groups) - len(contents.heads)
    names = [f"backbone.{name}" for name in torch_state.parameter_names(contents.role("model"))]
    if len(names) != count or backbone_groups != 1:
        warn(
            "The backbone's optimizer state cannot be matched to its names, so it keeps its "
            "indices."
        )
        names = [str(index) for index in range(count)]
    names += [f"{name}.weight" for name in contents.heads]
    return optimizer.renamed(dict(enumerate(names))).without_empty_groups()


class Dcp(WritableFormat):
    name = "dcp"
    framework = "torch"
    tensors = roles = dtypes = None
    several_heads = True

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return Partition.ceil(num_classes, world_size)

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = [match[0] for match in folder.matching(r"__\d+_\d+\.distcp")]
        return {"": names + folder.present(METADATA)} if names else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        items = dcp_folder.load(folder.file)
        heads, paths = {}, {}
        with folder.file(METADATA).parsing("a DCP index"):
            for key in _find_heads(items, options, folder):
                name = _head_name(key)
                heads[name], paths[name] = _take_head(key, items)
            values = {item.path: item.whole() for item in items.values()}

            # The backbone and the optimizer take the form that other formats expect.
            state = dcp_folder.nested(values)
            for name, head in heads.items():
                heads[name] = replace(head, buffers=_take_buffers(name, state))
            if isinstance(state.get("model"), dict):
                state["model"] = _lone_child(state["model"])
            if optimizer := _take_optimizer(state):
                state["optimizer"] = optimizer.renumbered().tree
                for name, head in heads.items():
                    heads[name] = _placed(head, paths[name]["weight"], optimizer)
        return self.reading(folder, heads, state=state, record=_Record(values=values, paths=paths))

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        record = contents.record(_Record) or _laid_out(contents)
        items = [Item(path, [value]) for path, value in record.values.items()]
        for name, head in contents.heads.items():
            ranks = [head.shard(rank) for rank in range(contents.world_size)]
            for tensor in head.tensors:
                items.append(Item(record.paths[name][tensor], [shard[tensor] for shard in ranks]))
        dcp_folder.save({key_of(item.path): item for item in items}, sink)


FORMATS = [Dcp()]

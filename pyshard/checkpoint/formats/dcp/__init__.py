"""torch.distributed.checkpoint, with the head sharded along its first axis.

Users choose the keys. We write those of torch's `get_state_dict`:
`model.<name>`, `optimizer.state.<name>.<buffer>` and `optimizer.param_groups.<i>.<setting>`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from pyshard.checkpoint.backbones.families import ARCFACE_TORCH_FAMILIES
from pyshard.checkpoint.contents import (
    BUFFER,
    SUB_CENTRES,
    Contents,
    FormatRecord,
    ReadResult,
    StoredHead,
)
from pyshard.checkpoint.formats.common import shards, tensor_names, torch_run
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.formats.dcp import heads as heads
from pyshard.checkpoint.formats.dcp.heads import (
    OPTIMIZERS,
    HeadKeys,
    OptimizerParameter,
    by_strings,
    find_heads,
    find_keys,
    head_name,
)
from pyshard.checkpoint.io.arrays import Slice
from pyshard.checkpoint.io.containers import dcp_folder
from pyshard.checkpoint.io.containers.dcp_folder import METADATA, Item, key_of
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.io.tree import KeyPath, StateDict
from pyshard.checkpoint.optimizer_state import (
    OptimizerState,
    plain_settings,
    step_count,
    torch_name,
)
from pyshard.errors import CheckpointError, probing, warn
from pyshard.partition import Partition


@dataclass(frozen=True, kw_only=True)
class _DcpRecord(FormatRecord):
    # All that is not per class.
    values: dict[KeyPath, Any]
    # Of the per-class tensors, by head and tensor.
    paths: dict[str, dict[str, KeyPath]]

    def to_tree(self) -> Any:
        return {"values": self.values, "paths": self.paths}

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        values = {_checked_path(path): value for path, value in tree["values"].items()}
        paths = {}
        for head, tensors in tree["paths"].items():
            paths[head] = {tensor: _checked_path(path) for tensor, path in tensors.items()}
        return cls(values=values, paths=paths)


def _checked_path(path: Any) -> KeyPath:
    if type(path) is not tuple or not path or any(type(part) not in (str, int) for part in path):
        raise ValueError("a key is malformed")
    return path


def _take_head(
    found: HeadKeys, items: dict[str, Item], sub_centres: int
) -> tuple[StoredHead, dict[str, KeyPath]]:
    """Remove a head's per-class tensors from `items`, and return the head and their paths."""
    tensors, paths = {}, {}
    weight = items[found.tensors["weight"]]
    for tensor, key in found.tensors.items():
        item = items.pop(key)
        paths[tensor] = item.path
        tensors[tensor] = _split_like(weight, item)
    step = None if found.step is None else step_count(items[found.step].whole())
    head = shards.join(tensors, sub_centres=sub_centres)
    return replace(head, step=step, settings=plain_settings(found.settings)), paths


def _split_like(weight: Item, item: Item) -> list[StoredShard]:
    """Cut a tensor where the centres are cut, if it was stored whole or split otherwise."""
    partition = Partition(chunk.rows for chunk in weight.chunks)
    sizes = tuple(chunk.rows for chunk in item.chunks)
    if sizes == tuple(partition.sizes) or sum(sizes) != partition.num_classes:
        return list(map(StoredShard, item.files, item.chunks))
    whole, ranks = item.whole(), range(partition.world_size)
    return [StoredShard(item.files[0], Slice(whole, partition.range(rank))) for rank in ranks]


def _take_buffers(name: str, weight: KeyPath, values: dict[KeyPath, Any]) -> dict[str, Any]:
    """Remove from `values` what a head holds besides its per-class tensors, and return that."""
    stem = tensor_names.stem_of(key_of(weight))
    buffers = {}
    for path in [path for path in values if key_of(path).startswith(stem)]:
        key = key_of(path).removeprefix(stem)
        is_ours = key in ("draw", SUB_CENTRES) or key.startswith("margin.")
        if is_ours or stem in (f"{name}.", f"model.{name}."):
            buffers[key] = values.pop(path)
    buffers.pop("step", None)
    return buffers


def _lone_child(model: dict[Any, Any]) -> dict[Any, Any]:
    """Return the backbone's own state dict, if it is all that the model has left."""
    children = {str(key).partition(".")[0] for key in model}
    names = [str(key).partition(".")[2] for key in model]
    is_module = children == {"backbone"} or all("." in name for name in names)
    if len(children) == 1 and is_module:
        return StateDict(zip(names, model.values(), strict=True))
    return model


def _take_optimizer(state: dict[str, Any]) -> tuple[str, OptimizerState] | None:
    """Remove the optimizer from `state`, and return it with its key."""
    key = next((key for key in OPTIMIZERS if isinstance(state.get(key), dict)), None)
    if key is None:
        return None
    tree = state.pop(key)
    if "param_groups" in tree:
        return key, by_strings(tree)
    # A flattened one does not record the order of its parameters, so it cannot play the role.
    if any("." in str(name) for name in tree):
        state[f"flattened_{key}"] = tree
    return None


def _placed(head: StoredHead, parameter: str, optimizer: OptimizerState) -> StoredHead:
    """Return the head with its index and settings in the optimizer, if it is there."""
    if parameter not in optimizer.parameters:
        return head
    settings = plain_settings(optimizer.group_of(parameter))
    return replace(head, parameter=optimizer.parameters.index(parameter), settings=settings)


def _laid_out(contents: Contents) -> _DcpRecord:
    """Choose DCP's keys for contents from another format."""
    taken = {contents.key_of("model"), contents.key_of("optimizer")}
    tree = {key: value for key, value in contents.state.items() if key not in taken}
    backbone = torch_run.stored_backbone(contents)
    tree["model"] = {f"backbone.{key}": value for key, value in backbone.items()}
    paths = {}
    for name, head in contents.heads.items():
        tree["model"] |= {f"{name}.{key}": value for key, value in head.buffers.items()}
        paths[name] = {tensor: _usual_path(name, head, tensor) for tensor in head.tensors}
    if contents.role("optimizer") or any(head.optimizer_state for head in contents.heads.values()):
        optimizer = _named_optimizer(contents)
        tree["optimizer"] = OptimizerState.of(optimizer.entries, optimizer.groups).tree
    return _DcpRecord(values=dcp_folder.flatten_state(tree), paths=paths)


def _usual_path(name: str, head: StoredHead, tensor: str) -> KeyPath:
    if tensor in head.optimizer_state and tensor != "bias_momentum":
        return "optimizer", "state", f"{name}.weight", torch_name(tensor)
    return "model", f"{name}.{tensor.removeprefix(BUFFER)}"


def _named_optimizer(contents: Contents) -> OptimizerState:
    optimizer = torch_run.optimizer_with_heads_last(contents)
    count = len(optimizer.parameters) - len(contents.heads)
    backbone_groups = len(optimizer.groups) - len(contents.heads)
    names = [f"backbone.{name}" for name in torch_run.parameter_names(contents.role("model"))]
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
    families = ARCFACE_TORCH_FAMILIES
    options = ("key",)

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return Partition.ceil(num_classes, world_size)

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = [match[0] for match in folder.matching(r"__\d+_\d+\.distcp")]
        return {"": names + folder.present(METADATA)} if names else {}

    def recognise(self, folder: Folder, names: Sequence[str]) -> dict[str, list[str]]:
        """Find an index whose data files are missing or renamed."""
        with probing():
            if METADATA in names and b"torch.distributed" in folder.file(METADATA).start(256):
                return {"": [METADATA]}
        return {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        items = dcp_folder.load(folder.file)
        heads, paths, owners = {}, {}, {}
        with folder.file(METADATA).parsing("a DCP index"):
            centres = find_heads(items, options, folder.location)
            # All are found before any is taken, so that two of one shape know of each other.
            found = {head_name(key): find_keys(key, items, options) for key in centres}
            for name, each in found.items():
                # A neighbour may be another head, or have gone with one.
                free = (items.keys() - set(centres)) | {each.tensors["weight"]}
                each.tensors = {tensor: k for tensor, k in each.tensors.items() if k in free}
                heads[name], paths[name] = _take_head(each, items, options.sub_centres)
                owners[name] = each.owner
            values = {item.path: item.whole() for item in items.values()}

            # The backbone and the optimizer take the form that other formats expect.
            others = dict(values)
            for name, head in heads.items():
                buffers = _take_buffers(name, paths[name]["weight"], others)
                heads[name] = replace(head, buffers=buffers)
            state = dcp_folder.unflatten_state(others)
            if isinstance(state.get("model"), dict):
                state["model"] = _lone_child(state["model"])
            if taken := _take_optimizer(state):
                key, optimizer = taken
                state["optimizer"] = optimizer.renumbered().tree
                for name, head in heads.items():
                    owner = owners[name] or OptimizerParameter(
                        f"{key}.", key_of(paths[name]["weight"][1:])
                    )
                    if owner.optimizer == f"{key}.":
                        heads[name] = _placed(head, owner.parameter, optimizer)
        return self.read_result(
            folder, heads, state=state, record=_DcpRecord(values=values, paths=paths)
        )

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        record = contents.record(_DcpRecord) or _laid_out(contents)
        items = [Item(path, [value]) for path, value in record.values.items()]
        for name, head in contents.heads.items():
            ranks = [head.shard(rank) for rank in range(contents.world_size)]
            for tensor in head.tensors:
                if tensor not in record.paths.get(name, ()):
                    raise CheckpointError(
                        f"The checkpoint's record of its dcp files has no key for {tensor}."
                    )
                items.append(Item(record.paths[name][tensor], [shard[tensor] for shard in ranks]))
        dcp_folder.save({key_of(item.path): item for item in items}, sink)


DCP = Dcp()
FORMATS = [DCP]

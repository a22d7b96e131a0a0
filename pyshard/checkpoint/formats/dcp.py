"""torch.distributed.checkpoint, with the head sharded along its first axis.

Users choose the keys. We recognise, and write, those of torch's `get_state_dict`:
`model.<name>`, `optimizer.state.<name>.<buffer>` and `optimizer.param_groups.<i>.<setting>`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pyshard.checkpoint import torch_state
from pyshard.checkpoint.containers import dcp_folder
from pyshard.checkpoint.containers.dcp_folder import METADATA, Item
from pyshard.checkpoint.contents import STANDARD_TENSORS, Contents, Head
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import StateDict
from pyshard.checkpoint.streaming.lazy import Joined, LazyArray
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.errors import ambiguous, listed, warn
from pyshard.partition import Partition

KeyPath = tuple[Any, ...]
# Per-class tensors that may lie beside the centres, under these names.
_BESIDE = {*STANDARD_TENSORS, "max_exp_avg_sq"} - {"weight"}
_OPTIMIZERS = ("optimizer", "optim", "opt")


def _whole(item: Item) -> Any:
    return Joined(item.chunks) if len(item.chunks) > 1 else item.chunks[0]


def _head_name(key: str) -> str:
    return key.removeprefix("model.").removesuffix(".weight")


def _find_heads(items: Mapping[str, Item], options: ReadOptions, folder: Folder) -> list[str]:
    """The keys of the centres."""
    not_state = {
        k: v
        for k, v in items.items()
        if "state" not in v.path[:-1] and v.path[0] not in _OPTIMIZERS
    }
    matrices = [key for key, item in not_state.items() if torch_state.is_per_class(item.chunks[0])]
    sharded = [key for key, item in not_state.items() if len(item.chunks) > 1]
    weights = [k for k in matrices if k.rpartition(".")[2] not in _BESIDE]
    found = []
    if options.key:
        found = [key for key in matrices if key == options.key]
    elif sharded and all(
        key in matrices or key.endswith(("bias", "bias_momentum")) for key in sharded
    ):
        found = [key for key in weights if key in sharded]
    elif not sharded and (len(weights) == 1 or any(".backbone." in key for key in items)):
        found = [key for key in weights if ".backbone." not in key]
    elif not sharded and all(
        key.startswith(("model.", "optimizer.")) and key.count(".") >= 2 for key in weights
    ):
        found = [key for key in weights if key == "model.head.weight"]
    if not found and options.head:
        found = [key for key in weights if _head_name(key) == options.head]
    if not found:
        problem = (
            f"{folder.path} does not show which of its matrices is the head: {listed(matrices)}."
        )
        raise ambiguous(problem, "key")
    return found


def _take_head(key: str, items: dict[str, Item]) -> tuple[Head, dict[str, KeyPath]]:
    """Removes the head's per-class tensors from `items`, and returns their paths too."""
    path, stem = items[key].path, key.removesuffix("weight")
    names = {".".join(map(str, path[i:])) for i in range(len(path))}
    keys, step = {"weight": key}, None
    for other, item in items.items():
        if "state" in item.path[:-2] and item.path[-2] in names:
            if torch_state.is_per_class(item.chunks[0]):
                keys[torch_state.our_name(str(item.path[-1]))] = other
            elif item.path[-1] == "step":
                step = torch_state.step_count(_whole(item))
        elif other.startswith(stem) and other[len(stem) :] in _BESIDE:
            keys[other[len(stem) :]] = other
        elif other == f"{stem}step":
            step = torch_state.step_count(_whole(item))
    taken = {name: items.pop(other) for name, other in keys.items()}
    found = {name: list(map(Shard, item.files, item.chunks)) for name, item in taken.items()}
    return shards.join(found, step=step), {name: item.path for name, item in taken.items()}


def _nested(values: Mapping[KeyPath, Any]) -> dict[Any, Any]:
    def with_lists(node: Any) -> Any:
        if type(node) is not StateDict or node.attributes is not values:
            return node
        plain = {key: with_lists(value) for key, value in node.items()}
        return (
            [plain[i] for i in range(len(plain))]
            if plain.keys() == set(range(len(plain)))
            else plain
        )

    def branch() -> StateDict:
        node = StateDict()
        node.attributes = values  # Tells our own branches from stored dicts.
        return node

    root = branch()
    for path, value in values.items():
        node = root
        for part in path[:-1]:
            node = node.setdefault(part, branch())
        node[path[-1]] = value
    return {key: with_lists(value) for key, value in root.items()}


def _flattened(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """As DCP does it: mappings always, and lists that hold tensors or mappings."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _flattened(value, (*path, str(key)))
    elif type(node) is list and any(isinstance(item, dict | LazyArray) for item in node):
        for index, value in enumerate(node):
            yield from _flattened(value, (*path, index))
    else:
        yield path, node


def _neutral(state: dict[str, Any], heads: dict[str, Head], paths: Mapping[str, Any]) -> None:
    """Bring the backbone and the optimizer into the form that other formats expect."""
    for name, head in heads.items():
        if isinstance(state.get(name), dict):  # As `dcp_state_dict` lays a head out.
            heads[name] = replace(
                head, buffers={k: v for k, v in state.pop(name).items() if k != "step"}
            )
    model = state.get("model")
    if isinstance(model, dict):
        for name, head in heads.items():
            own = [key for key in model if str(key).startswith(f"{name}.")]
            heads[name] = replace(
                head, buffers=head.buffers | {k[len(name) + 1 :]: model.pop(k) for k in own}
            )
        tops, _, rests = zip(*(str(key).partition(".") for key in model or ["."]), strict=True)
        if len(set(tops)) == 1 and (tops[0] == "backbone" or all("." in rest for rest in rests)):
            state["model"] = StateDict(zip(rests, model.values(), strict=True))
    key = next((key for key in _OPTIMIZERS if isinstance(state.get(key), dict)), None)
    if key is None or "param_groups" not in state[key]:
        state.pop(key, None)  # type: ignore[arg-type]
        return
    optimizer = state.pop(key)
    order = [name for group in optimizer["param_groups"] for name in group["params"]]
    index = {str(name): position for position, name in enumerate(order)}
    groups = [
        {**g, "params": [index[str(name)] for name in g["params"]]}
        for g in optimizer["param_groups"]
    ]
    entries = optimizer.get("state", {})
    state["optimizer"] = {
        "state": {index[k]: v for k, v in entries.items() if k in index},
        "param_groups": groups,
    }
    for name, head in heads.items():
        parameter = index.get(".".join(map(str, paths[name]["weight"][1:])))
        group = next((group for group in groups if parameter in group["params"]), {})
        heads[name] = replace(head, parameter=parameter, settings=torch_state.plain_settings(group))


def _laid_out(contents: Contents) -> dict[str, Any]:
    """`native`, for contents from another format."""
    model = contents.role("model") or {}
    known = {contents.roles.get(role, role) for role in ("model", "optimizer")}
    tree = {key: value for key, value in contents.state.items() if key not in known}
    tree["model"] = {f"backbone.{key}": value for key, value in model.items()}
    paths = {}
    for name, head in contents.heads.items():
        tree["model"] |= {f"{name}.{key}": value for key, value in head.buffers.items()}
        paths[name] = {
            tensor: ("optimizer", "state", f"{name}.weight", torch_state.torch_name(tensor))
            if tensor in head.optimizer_state and tensor != "bias_momentum"
            else ("model", f"{name}.{tensor}")
            for tensor in head.tensors
        }
    if contents.role("optimizer") or any(head.optimizer_state for head in contents.heads.values()):
        optimizer = torch_state.rebuilt_optimizer(contents)
        count = sum(len(group["params"]) for group in optimizer["param_groups"]) - len(paths)
        names = [f"backbone.{name}" for name in torch_state.parameter_names(model)]
        if len(names) != count or len(optimizer["param_groups"]) != 1 + len(paths):
            warn(
                "The backbone's optimizer state cannot be matched to its names, so it keeps its "
                "indices."
            )
            names = [str(index) for index in range(count)]
        names += [f"{name}.weight" for name in paths]
        groups = [
            {**g, "params": [names[i] for i in g["params"]]} for g in optimizer["param_groups"]
        ]
        tree["optimizer"] = {
            "state": {names[index]: entry for index, entry in optimizer["state"].items()},
            "param_groups": [group for group in groups if group["params"]],
        }
    return {"values": dict(_flattened(tree, ())), "paths": paths}


class Dcp(WritableFormat):
    """`native` has the `values` that are not per class, by path, and each head's `paths`."""

    name, framework = "dcp", "torch"
    tensors = roles = dtypes = None
    several_heads = True

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return Partition.ceil(num_classes, world_size)

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = [match[0] for match in folder.matching(r"__\d+_\d+\.distcp")]
        return {"": names + folder.present(METADATA)} if names else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        items = dcp_folder.load(folder.file)
        heads, paths = {}, {}
        with folder.file(METADATA).parsing("a DCP index"):
            for key in _find_heads(items, options, folder):
                heads[_head_name(key)], paths[_head_name(key)] = _take_head(key, items)
            values = {item.path: _whole(item) for item in items.values()}
            state = _nested(values)
            _neutral(state, heads, paths)
        return self.contents(folder, heads, state=state, native={"values": values, "paths": paths})

    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        native = contents.native or _laid_out(contents)
        items = [Item(path, [value]) for path, value in native["values"].items()]
        for name, head in contents.heads.items():
            ranks = [head.shard(rank) for rank in range(contents.world_size)]
            items += [
                Item(native["paths"][name][k], [rank[k] for rank in ranks]) for k in head.tensors
            ]
        dcp_folder.save({".".join(map(str, item.path)): item for item in items}, sink)


FORMATS = [Dcp()]

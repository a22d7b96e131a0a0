"""PLSC 2.3 and later: `<prefix>.pdparams` and `.pdopt`, shared and for each rank.

Two layouts have the same file names. With one rank, the head is in the shared files.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pyshard.checkpoint import torch_state
from pyshard.checkpoint.containers import paddle_file
from pyshard.checkpoint.containers.paddle_file import NAME_TABLE, unwrap
from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents, Convention, Head
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, Series, require_same
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import Instance
from pyshard.checkpoint.streaming.lazy import Columns
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import ambiguous, listed, warn
from pyshard.partition import Partition, require_no_empty_rank

_KEY = "head.weight"
_VARIABLE, _LONE_VARIABLE = "partialfc@dist@rank@00000.w", "partialfc.w"
_SHARED = (".pdparams", ".pdopt", ".pdstates")
# With no backbone to show the layout, what we write says it here. PLSC ignores the entry.
_LAYOUT = "pyshard_class_axis"
_MOMENTUM = {"momentum": 0.9, "weight_decay": 5e-4, "use_master_param": True}
_ADAMW = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "use_master_param": True}


def _series(prefix: str) -> tuple[Series, Series]:
    return Series(f"{prefix}_rank", ".pdparams"), Series(f"{prefix}_rank", ".pdopt")


@dataclass
class _Rank:
    key: str
    variable: str
    tensors: dict[str, Shard]
    group: dict[str, Any] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)

    @property
    def schedule(self) -> dict[str, Any]:
        rate = self.group.get("lr")
        return rate.state if isinstance(rate, Instance) and isinstance(rate.state, dict) else {}


def _take_weight(file: SourceFile, params: Any, key: str | None, alone: bool) -> _Rank:
    """Removes the head from `params`."""
    with file.parsing("a PLSC checkpoint"):
        keys = [name for name in dict.keys(params) if name != NAME_TABLE]
        if alone and len(keys) != 1:
            raise file.error(f"should hold the head alone, but holds: {listed(keys)}.")
        key = keys[0] if alone else key or _KEY
        if key not in keys:
            problem = f"{file.path} has no {key}, and no files for each rank lie beside it."
            raise ambiguous(problem, "key", "if the head has another name")
        variable = str.__str__(params.get(NAME_TABLE, {}).pop(key, _VARIABLE))
        return _Rank(key, variable, {"weight": Shard(file, unwrap(params.pop(key)))})


def _take_state(file: SourceFile, optimizer: Any, rank: _Rank, alone: bool) -> None:
    """Removes the head from `optimizer`."""
    with file.parsing("a PLSC optimizer"):
        entry = optimizer["state"].pop(rank.variable, {})
        if alone and optimizer["state"]:
            raise file.error(
                f"holds the state of {listed(optimizer['state'])}, but its centres are called "
                f"{rank.variable}. It is from another rank or run."
            )
        for group in optimizer["param_groups"]:
            if rank.variable in group["params"]:
                group["params"].remove(rank.variable)
                rank.group = dict(group)
        optimizer["param_groups"] = [
            group for group in optimizer["param_groups"] if group["params"]
        ]
        # Momentum calls its buffer exp_avg too.
        names = {"master_param": "master_weight"} | (
            {} if "exp_avg_sq" in entry else {"exp_avg": "momentum"}
        )
        for name, value in entry.items():
            if torch_state.is_per_class(unwrap(value)):
                rank.tensors[names.get(name, name)] = Shard(file, unwrap(value))
            else:
                rank.scalars[name] = value


class Plsc(WritableFormat):
    """`native` has the names, the head's group, and the shared files' trees without the head."""

    framework = "paddle"
    tensors = ("weight", "master_weight", "momentum", "exp_avg", "exp_avg_sq")
    dtypes = ("float32", "float16", "bfloat16")

    def __init__(self, name: str, class_axis: int, rule: shards.Rule) -> None:
        self.name, self._class_axis, self._rule = name, class_axis, rule
        self.automatic = class_axis == 0

    @property
    def origin(self) -> str:
        return "plsc"

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return require_no_empty_rank(self._rule(num_classes, world_size), self.name)

    def convention(self, base: Contents, head: Head, dtype: np.dtype[Any]) -> Convention:
        # With fp16, PLSC 2.3's configurations leave the head's gradient scaled.
        scaled = (
            self._class_axis == 1 and base.native and base.native["optimizer"].get("scaler_state")
        )
        return frozenset(["loss_scale"] if scaled else [])

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        prefixes = {match[1] for match in folder.matching(r"(.+)\.pdstates")}
        prefixes |= {m[1] for m in folder.matching(r"(.+)_rank\d+\.pdopt")}
        prefixes |= {
            m[1] for m in folder.matching(r"(.+)_rank\d+\.pdparams") if f"{m[1]}.pdparams" in folder
        }
        return {
            prefix: folder.members(*_series(prefix))
            + folder.present(*(prefix + e for e in _SHARED))
            for prefix in sorted(prefixes)
        }

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        weights, states = _series(prefix)
        names = [prefix + extension for extension in _SHARED]
        if is_sharded := bool(folder.members(weights, states)):
            params, optimizer, counters = map(folder.companion, names)
            ranks = self._read_ranks(folder, weights, states)
        else:
            params, counters = folder.load(names[0]), folder.companion(names[2])
            optimizer = folder.load(names[1]) if names[1] in folder else None
            ranks = [_take_weight(folder.file(names[0]), params, options.key, False)]
            if optimizer:
                _take_state(folder.file(names[1]), optimizer, ranks[0], False)
        for name, tree in zip(names, (params, optimizer, counters), strict=True):
            if not isinstance(tree, dict | None):
                raise folder.file(name).error("is not what PLSC saves under that name.")
        model = {k: array for k, v in (params or {}).items() if (array := unwrap(v))}

        first, found = ranks[0], shards.collect([rank.tensors for rank in ranks])
        axis = self._find_axis(found["weight"], model, counters or {}, options)
        format = FORMATS[axis]
        settings = torch_state.plain_settings(
            {**first.group, "lr": first.schedule.get("last_lr", first.group.get("lr"))}
        )
        head = shards.join(
            found, axis, step=torch_state.step_count(first.scalars.get("step")), settings=settings
        )
        shards.require_rule(head, found["weight"], format._rule, options.num_classes)
        native = {
            "prefix": prefix,
            "key": first.key,
            "variable": first.variable,
            "group": first.group,
        }
        native |= {"scalars": first.scalars, "params": params or {}, "optimizer": optimizer or {}}
        lost = []
        if is_sharded and (optimizer or {}).get("state") and not head.optimizer_state:
            lost.append(f"There is no {states.name(0)}, so the head has no optimizer state.")
        # By the ceil rule, only the last rank can be short.
        is_whole = not is_sharded or (axis == 1 and len(set(head.partition.sizes)) > 1)
        contents = format.contents(
            folder,
            {},
            state={"model": model or None},
            native=native,
            lost=lost,
            next_file=None if is_whole else weights.name(len(ranks)),
        )
        if _LAYOUT in (counters or {}):  # It is written afresh, since the layout may change.
            del contents.companions[names[2]]
        convention = format.convention(contents, head, head.tensors["weight"].dtype)
        return replace(contents, heads={DEFAULT_HEAD: replace(head, convention=convention)})

    def _read_ranks(self, folder: Folder, weights: Series, states: Series) -> list[_Rank]:
        has_state, ranks = bool(folder.members(states)), []
        for number in range(folder.world_size(weights, *[states] * has_state)):
            file = folder.file(weights.name(number))
            rank = _take_weight(file, folder.load(file.name), None, True)
            if _renumbered(rank.variable, number) != rank.variable != _VARIABLE:
                raise file.error(f"holds {rank.variable}, which is another rank's shard.")
            if has_state:
                file = folder.file(states.name(number))
                _take_state(file, folder.load(file.name), rank, True)
            ranks.append((file, rank))
        steps = (
            (
                f,
                [
                    torch_state.step_count(x)
                    for x in (r.scalars.get("step"), r.schedule.get("last_epoch"))
                ],
            )
            for f, r in ranks
        )
        require_same(steps, "the optimizer and scheduler steps")
        return [rank for _, rank in ranks]

    def _find_axis(
        self, weights: list[Shard], model: dict[str, Any], counters: Any, options: ReadOptions
    ) -> int:
        if (axis := shards.uneven_axis(weights)) is not None:
            if options.class_axis not in (None, axis):
                raise weights[0].file.error(f"and the other shards show that class_axis is {axis}.")
            return axis
        if options.class_axis is not None:
            return options.class_axis
        if options.format:
            return self._class_axis
        if type(axis := counters.get(_LAYOUT)) is int and axis in (0, 1):
            return axis
        shape, layers = weights[0].array.shape, [array for array in model.values() if array.shape]
        if layers and shape.count(width := layers[-1].shape[-1]) == 1:
            return int(shape[0] == width)
        problem = f"{weights[0].file.path} has shape {shape}, which fits both of PLSC's layouts."
        raise ambiguous(problem, "class_axis", "as 1 for PLSC 2.3, or 0 for later releases")

    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        native = contents.native or self._default_native(contents.head)
        prefix, variable = native["prefix"], native["variable"]
        params, optimizer = (
            native["params"],
            {"state": {}, "param_groups": []} | native["optimizer"],
        )
        files = {}
        if contents.world_size == 1:
            variable = _LONE_VARIABLE if "@rank@" in variable else variable
            params, optimizer = _joined(
                params, optimizer, *self._trees(contents.head, 0, native, variable)
            )
            files = {f"{prefix}.pdparams": params, f"{prefix}.pdopt": optimizer}
            if native["variable"] != variable and contents.native:
                warn(
                    "On one GPU, PLSC fuses the head's optimizer state with the backbone's, and "
                    "will not find it."
                )
        for rank in range(contents.world_size if contents.world_size > 1 else 0):
            name = _renumbered(variable if "@rank@" in variable else _VARIABLE, rank)
            own_params, own_optimizer = self._trees(contents.head, rank, native, name)
            files[_series(prefix)[0].name(rank)] = own_params
            if own_optimizer["state"]:
                files[_series(prefix)[1].name(rank)] = own_optimizer
        counters = {"epoch": 0, "metric": 0.0, "global_step": 0, _LAYOUT: self._class_axis}
        for extension, tree in zip(_SHARED, (params, optimizer, counters), strict=True):
            if prefix + extension not in contents.companions:
                files.setdefault(prefix + extension, tree)
        # Files of a size share the threads best.
        sink.save_all(
            dict(sorted(files.items(), key=lambda x: ("_rank" not in x[0], x[0][-3:]))),
            paddle_file.save,
        )

    def _trees(self, head: Head, rank: int, native: Any, variable: str) -> tuple[Any, Any]:
        shard = {k: Columns(v) if self._class_axis else v for k, v in head.shard(rank).items()}
        params = {native["key"]: shard.pop("weight"), NAME_TABLE: {native["key"]: variable}}
        names = {"momentum": "exp_avg", "master_weight": "master_param"}
        entry = native["scalars"] | ({"step": head.step or 0} if "exp_avg_sq" in shard else {})
        for name, array in shard.items():
            entry[names.get(name, name)] = paddle_file.dynamic(f"{variable}_{name}", array)
        group = {**native["group"], "is_distributed": True, "params": [variable]}
        return params, {"state": {variable: entry} if shard else {}, "param_groups": [group]}

    def _default_native(self, head: Head) -> dict[str, Any]:
        defaults = {"lr": 0.1} | (_ADAMW if "exp_avg_sq" in head.tensors else _MOMENTUM)
        group = defaults | {k: v for k, v in head.settings.items() if k in defaults}
        group |= {"lr_func": None, "grad_clip": None, "exp_avg_force_fp32": False}
        names = {"prefix": "latest", "key": _KEY, "variable": _VARIABLE}
        return names | {"group": group, "scalars": {}, "params": {NAME_TABLE: {}}, "optimizer": {}}


def _renumbered(variable: str, rank: int) -> str:
    return re.sub(r"(?<=@rank@)\d{5}", f"{rank:05}", variable)


def _joined(params: Any, optimizer: Any, head_params: Any, head_optimizer: Any) -> tuple[Any, Any]:
    """The shared files with the head in them, in the backbone's first group."""
    table = params.get(NAME_TABLE, {}) | head_params[NAME_TABLE]
    (group,) = head_optimizer["param_groups"]
    del group["is_distributed"]
    first, *rest = optimizer["param_groups"] or [{**group, "params": []}]
    groups = [{**first, "params": first["params"] + group["params"]}, *rest]
    state = optimizer["state"] | head_optimizer["state"]
    return params | head_params | {NAME_TABLE: table}, optimizer | {
        "state": state,
        "param_groups": groups,
    }


# In the order of their class axis.
FORMATS = [Plsc("plsc", 0, Partition.balanced), Plsc("plsc-2.3", 1, Partition.ceil)]

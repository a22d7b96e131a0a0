"""PLSC 2.3 and later: `<prefix>.pdparams` and `.pdopt`, shared and for each rank.

Two layouts have the same file names. With one rank, the head is in the shared files.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from pyshard.checkpoint.containers import paddle_file
from pyshard.checkpoint.containers.paddle_file import NAME_TABLE, unwrap
from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents, Convention, Head, Reading
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, Series, require_same
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat, WriteOptions
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import Instance, checked
from pyshard.checkpoint.leftovers import Record
from pyshard.checkpoint.optimizer_state import (
    Entry,
    Group,
    OptimizerState,
    is_matrix,
    plain_settings,
    step_count,
)
from pyshard.checkpoint.streaming.lazy import Columns, LazyArray, Writable
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import ambiguous, listed, warn
from pyshard.partition import Partition, require_no_empty_rank

_KEY = "head.weight"
_VARIABLE = "partialfc@dist@rank@00000.w"
_LONE_VARIABLE = "partialfc.w"
# With no backbone to show the layout, what we write says it here. PLSC ignores the entry.
_LAYOUT = "pyshard_class_axis"
_MOMENTUM = {"momentum": 0.9, "weight_decay": 5e-4, "use_master_param": True}
_ADAMW = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "use_master_param": True}
# Momentum calls its buffer exp_avg too.
_PLSC_NAMES = {"momentum": "exp_avg", "master_weight": "master_param"}


class _Names:
    """Of a checkpoint's files."""

    def __init__(self, prefix: str) -> None:
        self.params = f"{prefix}.pdparams"
        self.optimizer = f"{prefix}.pdopt"
        self.counters = f"{prefix}.pdstates"
        self.shared = self.params, self.optimizer, self.counters
        self.rank_params = Series(f"{prefix}_rank", ".pdparams")
        self.rank_optimizers = Series(f"{prefix}_rank", ".pdopt")


@dataclass(frozen=True, kw_only=True)
class _Record(Record):
    prefix: str = "latest"
    # The centres' name in the model, and their variable's name in the optimizer.
    key: str = _KEY
    variable: str = _VARIABLE
    # The head's group in the optimizer, and its state there that is not per class.
    group: Group
    scalars: Entry = field(default_factory=dict)
    # The shared files' trees, without the head.
    params: dict[str, Any] = field(default_factory=lambda: {NAME_TABLE: {}})
    optimizer: dict[str, Any] = field(default_factory=dict)

    def to_tree(self) -> Any:
        return {
            "prefix": self.prefix,
            "key": self.key,
            "variable": self.variable,
            "group": self.group,
            "scalars": self.scalars,
            "params": self.params,
            "optimizer": self.optimizer,
        }

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        return cls(
            prefix=tree["prefix"],
            key=tree["key"],
            variable=tree["variable"],
            group=tree["group"],
            scalars=tree["scalars"],
            params=tree["params"],
            optimizer=tree["optimizer"],
        )


def _default_record(head: Head) -> _Record:
    defaults = {"lr": 0.1} | (_ADAMW if "exp_avg_sq" in head.tensors else _MOMENTUM)
    group = {name: head.settings.get(name, value) for name, value in defaults.items()}
    return _Record(group=group | {"lr_func": None, "grad_clip": None, "exp_avg_force_fp32": False})


@dataclass
class _Rank:
    """The head, as one rank's files hold it."""

    key: str
    variable: str
    tensors: dict[str, Shard]
    group: Group = field(default_factory=dict)
    scalars: Entry = field(default_factory=dict)

    @property
    def schedule(self) -> dict[str, Any]:
        rate = self.group.get("lr")
        return rate.state if isinstance(rate, Instance) and isinstance(rate.state, dict) else {}

    @property
    def settings(self) -> dict[str, Any]:
        rate = self.schedule.get("last_lr", self.group.get("lr"))
        return plain_settings({**self.group, "lr": rate})

    @property
    def step(self) -> int | None:
        return step_count(self.scalars.get("step"))


def _take_weight(file: SourceFile, params: Any, key: str) -> _Rank:
    """Removes the head from `params`."""
    with file.parsing("a PLSC checkpoint"):
        if key not in checked(params, dict):
            problem = f"{file.location} has no {key}, and no files for each rank lie beside it."
            raise ambiguous(problem, "key", "if the head has another name")
        variable = checked(params.get(NAME_TABLE, {}).pop(key, _VARIABLE), str)
        return _Rank(key, variable, {"weight": Shard(file, unwrap(params.pop(key)))})


def _take_state(file: SourceFile, tree: Any, rank: _Rank) -> OptimizerState:
    """Adds the head's optimizer state to `rank`, and returns the rest."""
    with file.parsing("a PLSC optimizer"):
        optimizer, state = OptimizerState(tree).take_head(
            rank.variable, lambda value: is_matrix(unwrap(value))
        )
        rank.scalars = state.others
        if state.group:
            others = [name for name in state.group["params"] if name != rank.variable]
            rank.group = {**state.group, "params": others}
        ours = {theirs: name for name, theirs in _PLSC_NAMES.items()}
        if "exp_avg_sq" in state.per_class:
            del ours["exp_avg"]
        for name, value in state.per_class.items():
            rank.tensors[ours.get(name, name)] = Shard(file, unwrap(value))
        return optimizer.without([rank.variable]).without_empty_groups()


def _read_rank(folder: Folder, names: _Names, number: int, has_state: bool) -> _Rank:
    file = folder.file(names.rank_params.name(number))
    with file.parsing("a PLSC checkpoint"):
        params = checked(folder.load(file.name), dict)
    keys = [key for key in params if key != NAME_TABLE]
    if len(keys) != 1:
        raise file.error(f"should hold the head alone, but holds: {listed(keys)}.")
    rank = _take_weight(file, params, keys[0])
    if rank.variable not in (_VARIABLE, _renumbered(rank.variable, number)):
        raise file.error(f"holds {rank.variable}, which is another rank's shard.")
    if has_state:
        file = folder.file(names.rank_optimizers.name(number))
        if others := _take_state(file, folder.load(file.name), rank).entries:
            raise file.error(
                f"holds the state of {listed(others)}, but its centres are called "
                f"{rank.variable}. It is from another rank or run."
            )
    return rank


def _read_ranks(folder: Folder, names: _Names) -> list[_Rank]:
    has_state = bool(folder.members(names.rank_optimizers))
    series = [names.rank_params, names.rank_optimizers] if has_state else [names.rank_params]
    ranks, steps = [], []
    for number in range(folder.world_size(*series)):
        rank = _read_rank(folder, names, number, has_state)
        ranks.append(rank)
        counts = [rank.step, step_count(rank.schedule.get("last_epoch"))]
        steps.append((folder.file(series[-1].name(number)), counts))
    require_same(steps, "the optimizer and scheduler steps")
    return ranks


@dataclass(frozen=True)
class _Files:
    """What the files hold. The shared trees are without the head, and empty if absent."""

    ranks: list[_Rank]
    params: dict[str, Any]
    optimizer: dict[str, Any]
    counters: dict[str, Any]

    @property
    def model(self) -> dict[str, LazyArray]:
        return {key: array for key, value in self.params.items() if (array := unwrap(value))}


def _read_files(folder: Folder, names: _Names, is_sharded: bool, key: str) -> _Files:
    if is_sharded:
        params = folder.companion(names.params)
        optimizer = folder.companion(names.optimizer)
        ranks = _read_ranks(folder, names)
    else:
        params = folder.load(names.params)
        optimizer = folder.load(names.optimizer) if names.optimizer in folder else None
        ranks = [_take_weight(folder.file(names.params), params, key)]
        if optimizer:
            optimizer = _take_state(folder.file(names.optimizer), optimizer, ranks[0]).tree
    counters = folder.companion(names.counters)
    for name, tree in zip(names.shared, (params, optimizer, counters), strict=True):
        if not isinstance(tree, dict | None):
            raise folder.file(name).error("is not what PLSC saves under that name.")
    return _Files(ranks, params or {}, optimizer or {}, counters or {})


class Plsc(WritableFormat):
    framework = "paddle"
    tensors = ("weight", "master_weight", "momentum", "exp_avg", "exp_avg_sq")
    dtypes = ("float32", "float16", "bfloat16")

    def __init__(self, name: str, class_axis: int, rule: shards.Rule) -> None:
        self.name = name
        self.class_axis = class_axis
        self.rule = rule
        self.automatic = class_axis == 0  # One of the two finds the files, and reads either.

    @property
    def origin(self) -> str:
        return "plsc"

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return require_no_empty_rank(self.rule(num_classes, world_size), self.name)

    def convention(self, base: Contents, head: Head, dtype: np.dtype[Any]) -> Convention:
        record = base.record(_Record)
        return _convention(record, self.class_axis) if record else frozenset()

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        prefixes = {match[1] for match in folder.matching(r"(.+)\.pdstates")}
        prefixes |= {match[1] for match in folder.matching(r"(.+)_rank\d+\.pdopt")}
        for match in folder.matching(r"(.+)_rank\d+\.pdparams"):
            if _Names(match[1]).params in folder:
                prefixes.add(match[1])
        found = {}
        for prefix in sorted(prefixes):
            names = _Names(prefix)
            of_ranks = folder.members(names.rank_params, names.rank_optimizers)
            found[prefix] = of_ranks + folder.present(*names.shared)
        return found

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        names = _Names(prefix)
        is_sharded = bool(folder.members(names.rank_params, names.rank_optimizers))
        files = _read_files(folder, names, is_sharded, options.key or _KEY)
        first = files.ranks[0]
        record = _Record(
            prefix=prefix,
            key=first.key,
            variable=first.variable,
            group=first.group,
            scalars=first.scalars,
            params=files.params,
            optimizer=files.optimizer,
        )
        found = shards.collect([rank.tensors for rank in files.ranks])
        axis = self._find_axis(found["weight"], files, options)
        format = FORMATS[axis]
        head = replace(
            shards.join(found, axis),
            convention=_convention(record, axis),
            step=first.step,
            settings=first.settings,
        )
        shards.require_rule(head, found["weight"], format.rule, options.num_classes)

        lost = []
        if is_sharded and files.optimizer.get("state") and not head.optimizer_state:
            absent = names.rank_optimizers.name(0)
            lost.append(f"There is no {absent}, so the head has no optimizer state.")
        # By the ceil rule, only the last rank can be short.
        is_whole = not is_sharded or (axis == 1 and len(set(head.partition.sizes)) > 1)
        if _LAYOUT in files.counters:  # It is written afresh, since the layout may change.
            del folder.companions[names.counters]
        return format.reading(
            folder,
            {DEFAULT_HEAD: head},
            state={"model": files.model or None},
            record=record,
            next_file=None if is_whole else names.rank_params.name(len(files.ranks)),
            lost=lost,
        )

    def _find_axis(self, weights: list[Shard], files: _Files, options: ReadOptions) -> int:
        file, shard = weights[0]
        if (axis := shards.uneven_axis(weights)) is not None:
            if options.class_axis not in (None, axis):
                raise file.error(f"and the other shards show that class_axis is {axis}.")
            return axis
        if options.class_axis is not None:
            return options.class_axis
        if options.format:
            return self.class_axis
        recorded = files.counters.get(_LAYOUT)
        if type(recorded) is int and recorded in (0, 1):
            return recorded
        # The backbone's last layer has the embedding size.
        widths = [array.shape[-1] for array in files.model.values() if array.shape]
        if widths and shard.shape.count(widths[-1]) == 1:
            return 1 if shard.shape[0] == widths[-1] else 0
        problem = f"{file.location} has shape {shard.shape}, which fits both of PLSC's layouts."
        raise ambiguous(problem, "class_axis", "as 1 for PLSC 2.3, or 0 for later releases")

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        record = contents.record(_Record) or _default_record(contents.head)
        names = _Names(record.prefix)
        optimizer = OptimizerState({"state": {}, "param_groups": []} | record.optimizer)
        if contents.world_size == 1:
            files = self._files_of_one_rank(contents, record, optimizer)
        else:
            files = self._files_of_ranks(contents, record)
        shared = {
            names.params: record.params,
            names.optimizer: optimizer.tree,
            names.counters: {"epoch": 0, "metric": 0.0, "global_step": 0, _LAYOUT: self.class_axis},
        }
        for name, tree in shared.items():
            if name not in contents.companions and name not in files:
                files[name] = tree
        sink.save_all(files, paddle_file.save)

    def _files_of_ranks(self, contents: Contents, record: _Record) -> dict[str, Any]:
        names = _Names(record.prefix)
        template = record.variable if "@rank@" in record.variable else _VARIABLE
        params_files, optimizer_files = {}, {}
        for rank in range(contents.world_size):
            variable = _renumbered(template, rank)
            weight, entry = self._shard(contents.head, rank, record, variable)
            params = {record.key: weight, NAME_TABLE: {record.key: variable}}
            params_files[names.rank_params.name(rank)] = params
            if entry:
                group = {**record.group, "is_distributed": True, "params": [variable]}
                optimizer = OptimizerState.of({variable: entry}, [group])
                optimizer_files[names.rank_optimizers.name(rank)] = optimizer.tree
        # Files of a size share the threads best.
        return params_files | optimizer_files

    def _files_of_one_rank(
        self, contents: Contents, record: _Record, optimizer: OptimizerState
    ) -> dict[str, Any]:
        """The shared files with the head in them, in the backbone's first group."""
        variable = _LONE_VARIABLE if "@rank@" in record.variable else record.variable
        if contents.leftovers is not None and variable != record.variable:
            warn(
                "On one GPU, PLSC fuses the head's optimizer state with the backbone's, and will "
                "not find it."
            )
        weight, entry = self._shard(contents.head, 0, record, variable)
        table = record.params.get(NAME_TABLE, {}) | {record.key: variable}
        params = record.params | {record.key: weight, NAME_TABLE: table}

        if not optimizer.groups:
            settings = {k: v for k, v in record.group.items() if k != "is_distributed"}
            optimizer = optimizer.with_group(settings, [])
        optimizer = optimizer.with_parameter_in_first_group(variable).put_head(variable, entry)
        names = _Names(record.prefix)
        return {names.params: params, names.optimizer: optimizer.tree}

    def _shard(
        self, head: Head, rank: int, record: _Record, variable: str
    ) -> tuple[Writable, Entry]:
        """A rank's centres, and their entry in the optimizer, which is empty if there is none."""
        shard: dict[str, Writable] = {}
        for name, array in head.shard(rank).items():
            shard[name] = Columns(array) if self.class_axis == 1 else array
        weight = shard.pop("weight")
        if not shard:
            return weight, {}
        entry = dict(record.scalars)
        if "exp_avg_sq" in shard:
            entry["step"] = head.step or 0
        for name, state in shard.items():
            entry[_PLSC_NAMES.get(name, name)] = paddle_file.dynamic(f"{variable}_{name}", state)
        return weight, entry


def _convention(record: _Record, class_axis: int) -> Convention:
    # With fp16, PLSC 2.3's configurations leave the head's gradient scaled.
    if class_axis == 1 and record.optimizer.get("scaler_state"):
        return frozenset(["loss_scale"])
    return frozenset()


def _renumbered(variable: str, rank: int) -> str:
    return re.sub(r"(?<=@rank@)\d{5}", f"{rank:05}", variable)


# In the order of their class axis.
FORMATS = [Plsc("plsc", 0, Partition.balanced), Plsc("plsc-2.3", 1, Partition.ceil)]

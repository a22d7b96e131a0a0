"""Takes the head out of PLSC's files: each rank's, or the shared ones if it is not sharded."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from pyshard.checkpoint.formats.common.folder import Folder, RankPattern, require_same
from pyshard.checkpoint.formats.common.shards import StoredShard, require_matrices
from pyshard.checkpoint.formats.common.tensor_names import centres_key, likeliest_matrices
from pyshard.checkpoint.formats.plsc import fused, schedules
from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.containers.paddle_file import NAME_TABLE, unwrap
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.tree import checked
from pyshard.checkpoint.optimizer_state import (
    Entry,
    Group,
    OptimizerState,
    is_matrix,
    plain_settings,
    step_count,
)
from pyshard.errors import ambiguous, listed

KEY = "head.weight"
VARIABLE = "partialfc@dist@rank@00000.w"
# Momentum calls its buffer exp_avg too.
PLSC_NAMES = {"momentum": "exp_avg", "master_weight": "master_param"}


class FileNames:
    """The names of one checkpoint's files."""

    def __init__(self, prefix: str) -> None:
        self.params = f"{prefix}.pdparams"
        self.optimizer = f"{prefix}.pdopt"
        self.counters = f"{prefix}.pdstates"
        self.shared = self.params, self.optimizer, self.counters
        # Until December 2022 PLSC saved this too, and did not resume without it.
        self.scheduler = f"{prefix}.pdlr"
        self.rank_params = RankPattern(f"{prefix}_rank", ".pdparams")
        self.rank_optimizers = RankPattern(f"{prefix}_rank", ".pdopt")


def renumbered(variable: str, rank: int) -> str:
    return re.sub(r"(?<=@rank@)\d{5}", f"{rank:05}", variable)


def module_of(key: str) -> str:
    """Return a key's module, such as "head.", or "" if it is in none."""
    return key[: key.rfind(".") + 1]


def arrays(params: dict[str, Any]) -> dict[str, LazyArray]:
    return {key: array for key, value in params.items() if (array := unwrap(value))}


def parameters(params: dict[str, Any]) -> dict[str, LazyArray]:
    """Return each parameter once, as the optimizer has them, though it may have two names."""
    table = params.get(NAME_TABLE, {})
    first_keys: dict[str, str] = {}
    stored = arrays(params)
    for key in stored:
        variable = table.get(key)
        first_keys.setdefault(variable if type(variable) is str else key, key)
    return {key: stored[key] for key in first_keys.values()}


def without_copies(params: dict[str, Any], key: str, variable: str) -> dict[str, Any]:
    """Drop the centres' other names, such as `sub_weight`, which PLSC never loads."""
    table = checked(params.get(NAME_TABLE, {}), dict)
    copies = {name for name, other in table.items() if other == variable} - {key}
    copies.add(f"{module_of(key)}sub_weight")
    kept = {name: value for name, value in params.items() if name not in copies - {key}}
    kept[NAME_TABLE] = {name: other for name, other in table.items() if name not in copies - {key}}
    return kept


def settings_of(group: Group) -> dict[str, Any]:
    rate = schedules.attributes(group.get("lr")).get("last_lr", group.get("lr"))
    return plain_settings({**group, "lr": rate})


def checked_optimizer(tree: Any) -> OptimizerState:
    """Check that a tree has the form that the writer relies on. An empty tree passes."""
    optimizer = OptimizerState({"state": {}, "param_groups": []} | checked(tree, dict))
    for entry in checked(optimizer.entries, dict).values():
        checked(entry, dict)
    for group in checked(optimizer.groups, list):
        for parameter in checked(checked(group, dict)["params"], list):
            checked(parameter, str)
    return optimizer


@dataclass
class RankHead:
    """The head, as one rank's files hold it."""

    key: str
    variable: str
    tensors: dict[str, StoredShard]
    # The head's other entries, and the variables of those that have one.
    others: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    # Whether the centres are the last entry of their file, as in all of PLSC's models.
    is_last: bool = True
    group: Group = field(default_factory=dict)
    scalars: Entry = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)

    @property
    def schedule(self) -> dict[str, Any]:
        return schedules.attributes(self.group.get("lr"))

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.group)

    @property
    def step(self) -> int | None:
        return step_count(self.scalars.get("step"))


def _take_weight(
    file: SourceFile, params: dict[str, Any], key: str
) -> tuple[RankHead, dict[str, Any]]:
    """Split the centres off `params`, and return the head and the rest."""
    variable = checked(params.get(NAME_TABLE, {}).get(key, VARIABLE), str)
    rest = without_copies(params, key, variable)
    rest[NAME_TABLE].pop(key, None)
    is_last = list(arrays(rest))[-1:] == [key]
    weight = StoredShard(file, unwrap(rest.pop(key)))
    require_matrices([weight])
    return RankHead(key, variable, {"weight": weight}, is_last=is_last), rest


def _take_others(rank: RankHead, params: dict[str, Any], keys: list[str]) -> None:
    for key in keys:
        value = params.pop(checked(key, str))
        rank.others[key] = unwrap(value) or value
        if key in params[NAME_TABLE]:
            rank.variables[key] = checked(params[NAME_TABLE].pop(key), str)


def _take_state(file: SourceFile, optimizer: OptimizerState, rank: RankHead) -> OptimizerState:
    """Move the head's optimizer state into `rank`, and return the rest."""
    optimizer, state = optimizer.take_head(rank.variable, lambda value: is_matrix(unwrap(value)))
    rank.scalars = state.others
    if state.group:
        others = [name for name in state.group["params"] if name in rank.variables.values()]
        rank.group = {**state.group, "params": others}
    ours = {theirs: name for name, theirs in PLSC_NAMES.items()}
    if "exp_avg_sq" in state.per_class:
        del ours["exp_avg"]
    for name, value in state.per_class.items():
        rank.tensors[ours.get(name, checked(name, str))] = StoredShard(file, unwrap(value))
    if dropped := [
        key for key, variable in rank.variables.items() if variable in optimizer.entries
    ]:
        rank.lost.append(
            f"The optimizer state of {listed(dropped)} is left out, and starts again from zero."
        )
    return optimizer.without([rank.variable, *rank.variables.values()]).without_empty_groups()


def _read_rank(
    folder: Folder, names: FileNames, number: int, key: str | None, has_state: bool
) -> RankHead:
    file = folder.file(names.rank_params.name(number))
    with file.parsing("a PLSC checkpoint"):
        params = checked(folder.load(file.name), dict)
        candidates = {k: v for k, v in arrays(params).items() if not str(k).endswith("sub_weight")}
        rank, rest = _take_weight(file, params, centres_key(file, candidates, KEY, key))
        _take_others(rank, rest, [name for name in rest if name != NAME_TABLE])
    if rank.variable not in (VARIABLE, renumbered(rank.variable, number)):
        raise file.error(f"holds {rank.variable}, which is another rank's shard.")
    if has_state:
        file = folder.file(names.rank_optimizers.name(number))
        with file.parsing("a PLSC optimizer"):
            others = _take_state(file, OptimizerState(folder.load(file.name)), rank).entries
        if others:
            raise file.error(
                f"holds the state of {listed(others)}, but its centres are called "
                f"{rank.variable}. It is from another rank or run."
            )
    return rank


def _read_ranks(folder: Folder, names: FileNames, key: str | None) -> list[RankHead]:
    has_state = bool(folder.members(names.rank_optimizers))
    series = [names.rank_params, names.rank_optimizers] if has_state else [names.rank_params]
    ranks, steps = [], []
    for number in range(folder.world_size(*series)):
        rank = _read_rank(folder, names, number, key, has_state)
        ranks.append(rank)
        key = rank.key
        counts = [rank.step, step_count(rank.schedule.get("last_epoch"))]
        steps.append((folder.file(series[-1].name(number)), counts))
    require_same(steps, "the optimizer and scheduler steps")
    return ranks


def _read_unsharded(file: SourceFile, params: Any, key: str) -> tuple[RankHead, dict[str, Any]]:
    with file.parsing("a PLSC checkpoint"):
        if key not in checked(params, dict):
            problem = f"{file.location} has no {key}, and no files for each rank lie beside it."
            named = {name: array for name, array in arrays(params).items() if type(name) is str}
            if matrices := likeliest_matrices(named):
                problem += f" Its matrices are: {listed(matrices)}."
            raise ambiguous(problem, "key", "if the head has another name")
        rank, rest = _take_weight(file, params, key)
        module = module_of(key)
        _take_others(rank, rest, [k for k in rest if module and str(k).startswith(module)])
    return rank, rest


def _unfused(
    file: SourceFile, optimizer: OptimizerState, rank: RankHead, params: dict[str, Any]
) -> OptimizerState:
    """Give the head's fused state an entry of its own, or else drop the buffers that hold it."""
    weight = rank.tensors["weight"].array
    backbone = list(parameters(params).values())
    if rank.is_last and (taken := fused.take_head(optimizer, backbone, weight)):
        settings = optimizer.groups[0]
        rest, entry = taken
        return rest.with_group(settings, [rank.variable]).with_entry(rank.variable, entry)
    size = math.prod(weight.shape)
    if long := [name for name in fused.buffers(optimizer) if fused.length(optimizer, name) >= size]:
        rank.lost.append(
            f"{file.name} has the head's optimizer state somewhere in {listed(long)}, fused with "
            "the backbone's. All of that is left out, and starts again from zero."
        )
    rank.group = {**optimizer.groups[0], "params": []}
    return optimizer.without_entries(long)


@dataclass(frozen=True)
class StoredFiles:
    """What the files hold. The shared trees are without the head, and empty if absent."""

    ranks: list[RankHead]
    params: dict[str, Any]
    optimizer: dict[str, Any]
    counters: dict[str, Any]


def read(folder: Folder, names: FileNames, is_sharded: bool, key: str | None) -> StoredFiles:
    if is_sharded:
        params = folder.sidecar(names.params)
        optimizer = folder.sidecar(names.optimizer)
        ranks = _read_ranks(folder, names, key)
    else:
        file = folder.file(names.params)
        rank, params = _read_unsharded(file, folder.load(file.name), key or KEY)
        ranks = [rank]
        optimizer = folder.load(names.optimizer) if names.optimizer in folder else None
        if optimizer:
            file = folder.file(names.optimizer)
            with file.parsing("a PLSC optimizer"):
                state = OptimizerState(optimizer)
                if fused.buffers(state) and rank.variable not in state.parameters:
                    state = _unfused(file, state, rank, params)
                optimizer = _take_state(file, state, rank).tree
    counters = folder.sidecar(names.counters)
    folder.sidecar(names.scheduler)
    for name, tree in zip(names.shared, (params, optimizer, counters), strict=True):
        if not isinstance(tree, dict | None):
            raise folder.file(name).error("is not what PLSC saves under that name.")
    if params:
        with folder.file(names.params).parsing("a PLSC checkpoint"):
            checked(params.get(NAME_TABLE, {}), dict)
    if optimizer:
        with folder.file(names.optimizer).parsing("a PLSC optimizer"):
            checked_optimizer(optimizer)
    return StoredFiles(ranks, params or {}, optimizer or {}, counters or {})

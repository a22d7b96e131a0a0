"""PLSC 2.3 and later: `<prefix>.pdparams` and `.pdopt`, shared and for each rank.

Two layouts have the same file names. With one rank, the head is in the shared files.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from typing_extensions import Self

from pyshard.checkpoint.backbones.families import PLSC_23, PLSC_IRESNET, PLSC_MBF, Family
from pyshard.checkpoint.contents import (
    DEFAULT_HEAD,
    Contents,
    Convention,
    FormatRecord,
    PerRankState,
    RankState,
    ReadResult,
    StoredHead,
    is_extra,
)
from pyshard.checkpoint.formats.common import head_entries, shards
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.formats.common.format import ReadOptions, WriteOptions
from pyshard.checkpoint.formats.common.format import WritableFormat as WritableFormat
from pyshard.checkpoint.formats.common.paddle_run import PaddleFormat, sidecar_tree
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.formats.plsc import fused, rank_files, shared_files
from pyshard.checkpoint.formats.plsc.rank_files import (
    KEY,
    PLSC_NAMES,
    VARIABLE,
    FileNames,
    StoredFiles,
    arrays,
    renumbered,
)
from pyshard.checkpoint.io.arrays import Columns, LazyArray, Writable
from pyshard.checkpoint.io.containers import paddle_file
from pyshard.checkpoint.io.containers.paddle_file import NAME_TABLE
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.io.tree import checked, dotted
from pyshard.checkpoint.optimizer_state import Entry, Group, OptimizerState
from pyshard.checkpoint.run import Run, Tensors
from pyshard.errors import ambiguous, listed, require_allowed, warn
from pyshard.partition import Partition, require_no_empty_rank

# With no backbone to show the layout, what we write says it here. PLSC ignores the entry.
_LAYOUT = "pyshard_class_axis"


@dataclass(frozen=True, kw_only=True)
class _PlscRecord(FormatRecord):
    prefix: str = "latest"
    # The centres' name in the model, and their variable's name in the optimizer.
    key: str = KEY
    variable: str = VARIABLE
    # The same for the head's other entries.
    places: head_entries.EntryLayouts = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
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
            "places": head_entries.layouts_to_tree(self.places),
            "variables": self.variables,
            "group": self.group,
            "scalars": self.scalars,
            "params": self.params,
            "optimizer": self.optimizer,
        }

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        key, variable = checked(tree["key"], str), checked(tree["variable"], str)
        rank_files.checked_optimizer(tree["optimizer"])
        checked(tree["group"].get("params", []), list)
        return cls(
            prefix=checked(tree["prefix"], str),
            key=key,
            variable=variable,
            places=head_entries.layouts_from_tree(tree.get("places", {})),
            variables={k: checked(v, str) for k, v in tree.get("variables", {}).items()},
            group=tree["group"],
            scalars=checked(tree["scalars"], dict),
            # Release 0.1.0 kept `sub_weight` with the backbone.
            params=rank_files.without_copies(tree["params"], key, variable),
            optimizer=tree["optimizer"],
        )


def _new_record(contents: Contents) -> _PlscRecord:
    """Build the record for another trainer's head, with or without its run."""
    head, run = contents.head, contents.run
    if run is None:
        return _PlscRecord(
            group=shared_files.default_group(head.settings, "exp_avg_sq" in head.tensors)
        )
    return _PlscRecord(
        group=shared_files.group(run.for_head(head.settings)),
        params=shared_files.params(run),
        optimizer=shared_files.optimizer(run).tree,
    )


class Plsc(PaddleFormat):
    options = ("key", "class_axis")
    tensors = ("weight", "master_weight", "momentum", "exp_avg", "exp_avg_sq")
    dtypes = ("float32", "float16", "bfloat16")

    def __init__(
        self, name: str, class_axis: int, rule: shards.PartitionRule, families: Sequence[Family]
    ) -> None:
        self.name = name
        self.families = families
        self.class_axis = class_axis
        self.rule = rule
        self.automatic = class_axis == 0  # One of the two finds the files, and reads either.

    @property
    def origin(self) -> str:
        return "plsc"

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return require_no_empty_rank(self.rule(num_classes, world_size), self.name)

    def convention(self, base: Contents, head: StoredHead, dtype: np.dtype[Any]) -> Convention:
        record = base.record(_PlscRecord)
        return _convention(record, self.class_axis) if record else frozenset()

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        prefixes = {match[1] for match in folder.matching(r"(.+)\.pdstates")}
        prefixes |= {match[1] for match in folder.matching(r"(.+)_rank\d+\.pdopt")}
        for match in folder.matching(r"(.+)_rank\d+\.pdparams"):
            if FileNames(match[1]).params in folder:
                prefixes.add(match[1])
        found = {}
        for prefix in sorted(prefixes):
            names = FileNames(prefix)
            of_ranks = folder.members(names.rank_params, names.rank_optimizers)
            found[prefix] = of_ranks + folder.present(*names.shared, names.scheduler)
        return found

    def backbone_files(self, prefix: str) -> list[str]:
        return [FileNames(prefix).params]

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        names = FileNames(prefix)
        is_sharded = bool(folder.members(names.rank_params, names.rank_optimizers))
        files = rank_files.read(folder, names, is_sharded, options.key)
        first = files.ranks[0]
        found = shards.collect([rank.tensors for rank in files.ranks])
        axis = self._find_axis(found["weight"], files, options)
        format = FORMATS[axis]
        head = shards.join(found, axis, options.sub_centres)
        shards.require_partition_rule(head, found["weight"], format.rule, options.num_classes)
        module = rank_files.module_of(first.key)
        others: list[head_entries.Entries] = [
            {(key,): value for key, value in rank.others.items()} for rank in files.ranks
        ]
        extras = head_entries.split_entries(head, others, options, prefix=module, class_axis=axis)
        record = _PlscRecord(
            prefix=prefix,
            key=first.key,
            variable=first.variable,
            places=extras.places,
            variables=first.variables,
            group=first.group,
            scalars=first.scalars,
            params=files.params,
            optimizer=files.optimizer,
        )
        head = replace(
            extras.head,
            convention=_convention(record, axis),
            step=first.step,
            settings=first.settings,
        )

        left_out = []
        model = arrays(files.params)
        has_backbone_state = is_sharded and bool(files.optimizer.get("state"))
        if has_backbone_state and not folder.members(names.rank_optimizers):
            absent = names.rank_optimizers.name(0)
            left_out.append(f"There is no {absent}, so the head has no optimizer state.")
        buffers = extras.buffers_by_rank
        per_rank = PerRankState(
            read=lambda rank: RankState(buffers={DEFAULT_HEAD: buffers[rank % len(buffers)]}),
            differences="the head's buffers" if head.buffers and is_sharded else "",
        )
        # By the ceil rule, only the last rank can be short.
        is_whole = not is_sharded or (axis == 1 and len(set(head.partition.sizes)) > 1)
        if _LAYOUT in files.counters:  # It is written afresh, since the layout may change.
            del folder.sidecars[names.counters]
        return format.read_result(
            folder,
            {DEFAULT_HEAD: head},
            state={"model": model or None},
            record=record,
            per_rank=per_rank,
            next_file=None if is_whole else names.rank_params.name(len(files.ranks)),
            lost=extras.lost + first.lost,
            left_out=left_out,
        )

    def _find_axis(
        self, weights: list[StoredShard], files: StoredFiles, options: ReadOptions
    ) -> int:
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
        widths = [array.shape[-1] for array in arrays(files.params).values() if array.shape]
        if widths and shard.shape.count(widths[-1]) == 1:
            return 1 if shard.shape[0] == widths[-1] else 0
        problem = f"{file.location} has shape {shard.shape}, which fits both of PLSC's layouts."
        raise ambiguous(problem, "class_axis", "as 1 for PLSC 2.3, or 0 for later releases")

    def read_run(self, contents: Contents, weights: Tensors) -> Run:
        record = contents.record(_PlscRecord) or _new_record(contents)
        counters = sidecar_tree(contents, FileNames(record.prefix).counters)
        run = shared_files.read_run(weights, record.params, _backbone_optimizer(record), counters)
        return replace(run, settings=run.settings or contents.head.settings)

    def report_schedule(self, run: Run, strict: bool) -> None:
        if run.schedule is not None:
            return super().report_schedule(run, strict)
        loss = (
            "The source records no polynomial learning-rate schedule, so none carries over. PLSC "
            "takes its schedule from the checkpoint, so a resumed run stays at "
            f"{run.describe_rate()} for good. PLSC follows its own configuration if it loads the "
            "output as pretrained_model."
        )
        return require_allowed([loss], strict)

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        record = contents.record(_PlscRecord) or _new_record(contents)
        names = FileNames(record.prefix)
        optimizer = _backbone_optimizer(record)
        if contents.world_size == 1:
            files = self._files_of_one_rank(contents, record, optimizer, options.strict)
        else:
            files = self._files_of_ranks(contents, record)
        shared = {
            names.params: record.params,
            names.optimizer: optimizer.tree,
            names.counters: {"epoch": 0, "metric": 0.0, "global_step": 0, _LAYOUT: self.class_axis},
        }
        if (run := contents.run) is not None:
            shared[names.counters] = shared_files.counters(run)
            if self.class_axis == 1:
                shared[names.scheduler] = {"last_epoch": run.position, "last_lr": run.rate or 0.0}
        for name, tree in shared.items():
            if name not in contents.sidecars and name not in files:
                files[name] = tree
        sink.save_all(files, paddle_file.save)

    def _files_of_ranks(self, contents: Contents, record: _PlscRecord) -> dict[str, Any]:
        names = FileNames(record.prefix)
        template = record.variable if "@rank@" in record.variable else VARIABLE
        # PLSC resumes only if it finds the head's group, even with no state.
        has_group = bool(record.group and record.optimizer)
        params_files, optimizer_files = {}, {}
        for rank in range(contents.world_size):
            variable = renumbered(template, rank)
            head = contents.for_rank(rank).head
            params_files[names.rank_params.name(rank)] = self._params(head, rank, record, variable)
            entry = self._entry(head, rank, record, variable)
            if entry or has_group:
                parameters = [variable, *_other_parameters(record, rank)]
                group = {**record.group, "is_distributed": True, "params": parameters}
                optimizer = OptimizerState.of({variable: entry} if entry else {}, [group])
                optimizer_files[names.rank_optimizers.name(rank)] = optimizer.tree
        # Files of a size share the threads best.
        return params_files | optimizer_files

    def _files_of_one_rank(
        self, contents: Contents, record: _PlscRecord, optimizer: OptimizerState, strict: bool
    ) -> dict[str, Any]:
        """Return the shared files with the head in them, in the backbone's first group."""
        head, variable = contents.head, renumbered(record.variable, 0)
        own = self._params(head, 0, record, variable)
        table = record.params.get(NAME_TABLE, {}) | own[NAME_TABLE]
        params = record.params | own | {NAME_TABLE: table}

        if fused.buffers(optimizer):
            optimizer = self._fused(head, record, optimizer, strict)
        else:
            if not optimizer.groups:
                settings = {k: v for k, v in record.group.items() if k != "is_distributed"}
                optimizer = optimizer.with_group(settings, [])
            for parameter in (variable, *_other_parameters(record, 0)):
                optimizer = optimizer.with_parameter_in_first_group(parameter)
            optimizer = optimizer.put_head(variable, self._entry(head, 0, record, variable))
        names = FileNames(record.prefix)
        return {names.params: params, names.optimizer: optimizer.tree}

    def _fused(
        self, head: StoredHead, record: _PlscRecord, optimizer: OptimizerState, strict: bool
    ) -> OptimizerState:
        """Return the optimizer with the head's state where PLSC keeps it on one GPU."""
        names = head.optimizer_state
        whole_shard = head.shard(0)
        state = {PLSC_NAMES.get(name, name): whole_shard[name] for name in names}
        if self.class_axis == 1:  # Its state would have to be streamed a column at a time.
            state = {}
        backbone = list(rank_files.parameters(record.params).values())
        whole = None
        if not record.places:
            whole = fused.put_head(optimizer, backbone, whole_shard["weight"], state)
        if whole is None:
            loss = (
                "On one GPU, PLSC fuses the head's optimizer state with the backbone's, in a way "
                "that these files do not show. Both are left out, and start again from zero."
            )
            require_allowed([loss], strict)
            return optimizer.without_entries(fused.buffers(optimizer))
        if names and not state:
            loss = (
                "On one GPU, PLSC fuses the head's optimizer state with the backbone's. In the "
                f"{self.name} format, the head's {listed(names)} starts again from zero."
            )
            require_allowed([loss], strict)
        return whole

    def _laid_out(self, array: LazyArray) -> Writable:
        return Columns(array) if self.class_axis == 1 else array

    def _params(
        self, head: StoredHead, rank: int, record: _PlscRecord, variable: str
    ) -> dict[str, Any]:
        """Return a rank's part of the model, without `sub_weight`, which PLSC makes itself."""
        params = {record.key: self._laid_out(head.shard(rank)["weight"])}
        for path, value in head_entries.join_entries(
            head, rank, record.places, beside=(record.key,)
        ).items():
            params[dotted(path)] = value
        table = {k: renumbered(v, rank) for k, v in record.variables.items() if k in params}
        return {**params, NAME_TABLE: {record.key: variable} | table}

    def _entry(self, head: StoredHead, rank: int, record: _PlscRecord, variable: str) -> Entry:
        """Return a rank's optimizer entry for the centres, which is empty if they have no state."""
        shard = head.shard(rank)
        names = [name for name in shard if name != "weight" and not is_extra(name)]
        if not names:
            return {}
        entry = dict(record.scalars)
        if "exp_avg_sq" in names:
            entry["step"] = head.step or 0
        for name in names:
            state = paddle_file.dynamic(f"{variable}_{name}", self._laid_out(shard[name]))
            entry[PLSC_NAMES.get(name, name)] = state
        return entry


def _other_parameters(record: _PlscRecord, rank: int) -> list[str]:
    """Return the parameters in the head's group besides the centres."""
    in_group = record.group.get("params", ())
    return [renumbered(name, rank) for name in record.variables.values() if name in in_group]


def _backbone_optimizer(record: _PlscRecord) -> OptimizerState:
    """Return the backbone's optimizer, without a head's fused state that 0.1.0 left in it."""
    optimizer = rank_files.checked_optimizer(record.optimizer)
    buffers = fused.buffers(optimizer)
    length = sum(fused.length(optimizer, buffer) for buffer in buffers)
    room = sum(map(fused.padded_length, arrays(record.params).values()))
    if not record.group and 0 < room < length:
        warn(
            "The head's optimizer state is fused with the backbone's, and may be for other "
            "classes. Both are left out. To keep them, start from PLSC's own files."
        )
        return optimizer.without_entries(buffers)
    return optimizer


def _convention(record: _PlscRecord, class_axis: int) -> Convention:
    # With fp16, PLSC 2.3's configurations leave the head's gradient scaled.
    if class_axis == 1 and record.optimizer.get("scaler_state"):
        return frozenset(["loss_scale"])
    return frozenset()


# In the order of their class axis.
FORMATS = [
    Plsc("plsc", 0, Partition.balanced, [PLSC_IRESNET, PLSC_MBF]),
    Plsc("plsc-2.3", 1, Partition.ceil, [PLSC_23]),
]

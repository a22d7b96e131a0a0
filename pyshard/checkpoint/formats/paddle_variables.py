"""arcface_paddle, PLSC 2.2 and PLSC 0.1, which write `meta.json` and a file for each variable."""

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from pyshard.checkpoint.backbones.families import (
    ARCFACE_PADDLE,
    ARCFACE_PADDLE_STATIC,
    MOBILEFACENET_128,
    PLSC_22,
    PLSC_22_STATIC,
    PLSC_22_STATIC_NCHW,
    Family,
)
from pyshard.checkpoint.contents import (
    DEFAULT_HEAD,
    Contents,
    Convention,
    FormatRecord,
    ReadResult,
    StoredHead,
)
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, RankPattern
from pyshard.checkpoint.formats.common.format import ReadOptions, WriteOptions
from pyshard.checkpoint.formats.common.paddle_run import PaddleFormat, sidecar_tree
from pyshard.checkpoint.formats.common.shards import StoredShard
from pyshard.checkpoint.io.arrays import Columns, LazyArray, Writable, zeros
from pyshard.checkpoint.io.containers import paddle_binary, paddle_file
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.io.source import SourceFile
from pyshard.checkpoint.io.tree import checked
from pyshard.checkpoint.optimizer_state import plain_settings, step_count
from pyshard.checkpoint.run import Run, Tensors
from pyshard.errors import CheckpointError, listed, probing, warn
from pyshard.partition import Partition, require_no_empty_rank

_VELOCITY = "_velocity_0"
_MASTER = "_fp32_master_0"

_META = "meta.json"
_MASTER_WEIGHTS = "master_weights.pdopt"
_SHARDED = (
    r"(?P<layer>.*dist@.*rank@)\d{5}"
    r"(?P<ending>\.(?P<kind>[wb])(?:_0|\.[wb]_0)?(?P<state>\w*)%s)"
)
_RANK_DIGITS = 5
# By whether it belongs to the weight or the bias, and what the optimizer has appended.
_TENSORS = {
    ("w", ""): "weight",
    ("w", "_velocity_0"): "momentum",
    ("w", "_fp32_master_0"): "master_weight",
    ("w", "_fp32_master_0_velocity_0"): "momentum",
    ("b", ""): "bias",
    ("b", "_velocity_0"): "bias_momentum",
}
_NOT_WEIGHTS = re.compile(r"\.pdopt$|_velocity_\d+$|^@|^learning_rate")
# The keys of meta.json: arcface_paddle's spelling, and then PLSC 0.1's.
_WORLD_SIZE = ("pretrain_world_size", "pretrain_nranks")
_EMBEDDING_SIZE = ("embedding_size", "emb_dim")


def _read_run(contents: Contents, weights: Tensors, meta: dict[str, Any]) -> Run:
    def state(name: str, ending: str) -> LazyArray | None:
        array = paddle_file.unwrap(sidecar_tree(contents, f"{name}{ending}.pdopt"))
        return array if array is not None and array.shape == weights[name].shape else None

    moments = {}
    for name in weights:
        if velocity := state(name, _VELOCITY) or state(name, _MASTER + _VELOCITY):
            moments[name] = {"momentum": velocity}
    rate = meta.get("lr_state")
    rate = rate if isinstance(rate, dict) else {}
    # It is the number of the last epoch, from 0.
    epoch = step_count(meta.get("epoch"))
    return Run(
        weights={name: state(name, _MASTER) or array for name, array in weights.items()},
        moments=moments,
        settings=plain_settings({"lr": rate.get("last_lr")}),
        epochs=None if epoch is None else epoch + 1,
        steps=step_count(rate.get("last_epoch")),
    )


def _scheduler_state(run: Run) -> dict[str, Any]:
    state = {"last_epoch": run.steps or 0, "last_lr": run.rate or 0.0}
    # With a warm-up, the scheduler reads this too. It then works out its own step.
    return state | {"LinearWarmup_LR": dict(state)}


def _run_meta(run: Run) -> dict[str, Any]:
    return {"epoch": (run.epochs or 0) - 1, "lr_state": _scheduler_state(run)}


def _run_files(run: Run, is_static: bool) -> dict[str, Any]:
    """Return the tree of each file that holds part of the run, by the file's name."""

    def tree(variable: str, array: LazyArray) -> Any:
        return paddle_file.static(array) if is_static else paddle_file.dynamic(variable, array)

    trees = {f"{name}.pdparam": tree(name, array) for name, array in run.weights.items()}
    for name, moments in run.moments.items():
        trees[f"{name}{_VELOCITY}.pdopt"] = tree(name + _VELOCITY, moments["momentum"])
    if not is_static:
        trees["LR_Scheduler.pdopt"] = _scheduler_state(run)
    return trees


@dataclass(frozen=True, kw_only=True)
class _VariablesRecord(FormatRecord):
    meta: dict[str, Any] | None
    # Whether a static graph saved the tensors.
    is_static: bool = False
    # Each tensor's files.
    series: dict[str, RankPattern]

    def to_tree(self) -> Any:
        names = {tensor: list(each) for tensor, each in self.series.items()}
        return {"meta": self.meta, "static": self.is_static, "names": names}

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        series = {tensor: RankPattern.from_tree(parts) for tensor, parts in tree["names"].items()}
        meta = None if tree["meta"] is None else checked(tree["meta"], dict)
        return cls(meta=meta, is_static=bool(tree["static"]), series=series)


class _Sizes(NamedTuple):
    """The sizes that meta.json records."""

    world_size: int | None = None
    embedding_size: int | None = None
    num_classes: int | None = None


def _recorded_size(meta: dict[str, Any], *spellings: str) -> int | None:
    size = None
    for key in spellings:
        if key in meta:
            size = meta[key]
            if type(size) is not int or size < 1:
                raise ValueError("its sizes are not positive integers")
    return size


def _read_meta(folder: Folder) -> tuple[dict[str, Any] | None, _Sizes]:
    if _META not in folder:
        return None, _Sizes()
    with folder.file(_META).parsing("the trainer's meta.json"):
        meta = checked(folder.json(_META), dict)
        sizes = _Sizes(
            world_size=_recorded_size(meta, *_WORLD_SIZE),
            embedding_size=_recorded_size(meta, *_EMBEDDING_SIZE),
            num_classes=_recorded_size(meta, "num_classes"),
        )
    return meta, sizes


def _require_sizes(folder: Folder, sizes: _Sizes, head: StoredHead, weights: RankPattern) -> None:
    for key, recorded, actual in (
        ("num_classes", sizes.num_classes, head.num_classes),
        ("embedding_size", sizes.embedding_size, head.embedding_size),
    ):
        if recorded not in (None, actual):
            last = weights.name(head.partition.world_size - 1)
            raise folder.file(_META).error(
                f"has {key} {recorded}, but {weights.name(0)} to {last} have {actual}. They are "
                "from different runs."
            )


def _shard(file: SourceFile, tree: Any, rank: int) -> StoredShard:
    variable = paddle_file.variable_name(tree) or ""
    if "@rank@" in variable and f"@rank@{rank:05}" not in variable:
        raise file.error(f"holds {variable}, which is another rank's shard.")
    return StoredShard(file, paddle_file.unwrap(tree))


class _VariablesFormat(PaddleFormat):
    # A pattern for the end of a shard's name.
    _EXTENSION: str
    _CONTAINER: Any

    @abstractmethod
    def _is_variable(self, folder: Folder, name: str) -> bool: ...

    @abstractmethod
    def _default_record(self, head: StoredHead) -> _VariablesRecord: ...

    @abstractmethod
    def _tree(self, array: Writable, file_name: str, is_static: bool) -> Any: ...

    def _convention(self, record: _VariablesRecord, dtype: np.dtype[Any]) -> Convention:
        return frozenset()

    def convention(self, base: Contents, head: StoredHead, dtype: np.dtype[Any]) -> Convention:
        return self._convention(base.record(_VariablesRecord) or self._default_record(head), dtype)

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return require_no_empty_rank(Partition.ceil(num_classes, world_size), self.name)

    def _sharded(self, folder: Folder) -> list[re.Match[str]]:
        return folder.matching(_SHARDED % self._EXTENSION)

    def _shared(self, folder: Folder) -> list[str]:
        sharded = {match[0] for match in self._sharded(folder)}
        others = [name for name in folder.names if name not in sharded]
        return [name for name in others if self._is_variable(folder, name)]

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        sharded = [match[0] for match in self._sharded(folder)]
        return {"": sharded + self._shared(folder) + folder.present(_META)} if sharded else {}

    def _series(self, folder: Folder) -> dict[str, RankPattern]:
        found: dict[str, RankPattern] = {}
        for match in self._sharded(folder):
            series = RankPattern(match["layer"], match["ending"], _RANK_DIGITS)
            tensor = _TENSORS.get((match["kind"], match["state"]))
            if tensor is None:
                raise CheckpointError(
                    f"{folder.location / match[0]} is a sharded variable of an unknown kind, which "
                    "cannot be resharded. Move such files away to do without them."
                )
            if found.setdefault(tensor, series) != series:
                raise CheckpointError(
                    f"{folder.location} has two sets of shards for the {tensor}: {match[0]} and "
                    f"{found[tensor].name(0)}. The trainer would mix them. Move one set away."
                )
        if "weight" not in found:
            raise CheckpointError(
                f"{folder.location} has shards of {listed(found)}, but no centres."
            )
        return found

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        series = self._series(folder)
        meta, sizes = _read_meta(folder)
        world_size = folder.world_size(*series.values(), recorded=sizes.world_size)
        found: dict[str, list[StoredShard]] = {tensor: [] for tensor in series}
        is_static = False
        for tensor, each in series.items():
            for rank in range(world_size):
                tree = folder.load(each.name(rank))
                found[tensor].append(_shard(folder.file(each.name(rank)), tree, rank))
                if (tensor, rank) == ("weight", 0):
                    is_static = paddle_file.is_static(tree)

        record = _VariablesRecord(meta=meta, is_static=is_static, series=series)
        head = shards.join(found, class_axis=1, sub_centres=options.sub_centres)
        head = replace(head, convention=self._convention(record, head.tensors["weight"].dtype))
        shards.require_partition_rule(head, found["weight"], Partition.ceil, options.num_classes)
        _require_sizes(folder, sizes, head, series["weight"])
        left_out = []
        if _MASTER_WEIGHTS in self._shared(folder):
            left_out.append(
                f"{_MASTER_WEIGHTS} holds the float32 master weights of rank 0 only. It is left "
                "out."
            )
        return self.read_result(
            folder,
            {DEFAULT_HEAD: head},
            state={"model": self._read_backbone(folder) or None},
            record=record,
            next_file=None if any(sizes) else series["weight"].name(world_size),
            left_out=left_out,
        )

    def _read_backbone(self, folder: Folder) -> dict[str, LazyArray]:
        """Keep all shared variables as sidecars, and return those that are weights."""
        model = {}
        for name in self._shared(folder):
            if name != _MASTER_WEIGHTS:
                array = paddle_file.unwrap(folder.sidecar(name))
                if array is not None and not _NOT_WEIGHTS.search(name):
                    model[name.removesuffix(".pdparam")] = array
        return model

    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        head, run = contents.head, contents.run
        if run is not None:  # The trainer fails at its first step unless all have a velocity.
            nothing = zeros(head.tensors["weight"].shape, head.tensors["weight"].dtype)
            head = replace(head, tensors={"momentum": nothing} | head.tensors)
        default = self._default_record(head)
        record = contents.record(_VariablesRecord) or default
        if unnamed := [tensor for tensor in head.tensors if tensor not in record.series]:
            raise CheckpointError(
                f"The checkpoint's record of its {self.name} files has none for {listed(unnamed)}."
            )
        files = {}
        for rank in range(contents.world_size):
            for tensor, array in head.shard(rank).items():
                name = record.series[tensor].name(rank)
                files[name] = self._tree(Columns(array), name, record.is_static)
        meta = dict(record.meta or default.meta or {}, num_classes=head.num_classes)
        if run is not None:
            files |= _run_files(run, record.is_static)
            meta |= _run_meta(run)
        sink.save_all(files, self._CONTAINER.save)

        for key in meta:
            if key in _WORLD_SIZE:
                meta[key] = contents.world_size
            elif key in _EMBEDDING_SIZE:
                meta[key] = head.embedding_size
        try:
            text = json.dumps(meta)
        except (TypeError, ValueError) as error:
            raise CheckpointError(
                f"The checkpoint's settings do not fit {_META}: {error}."
            ) from error
        sink.write(_META, text.encode())


class ArcfacePaddle(_VariablesFormat):
    name = "arcface-paddle"
    tensors = ("weight", "momentum")
    dtypes = ("float32", "float16")
    families: Sequence[Family] = (ARCFACE_PADDLE, ARCFACE_PADDLE_STATIC, MOBILEFACENET_128)
    _EXTENSION = r"\.pd(?:param|opt)"
    _CONTAINER = paddle_file

    def _is_variable(self, folder: Folder, name: str) -> bool:
        return name.endswith((".pdparam", ".pdopt"))

    def read_run(self, contents: Contents, weights: Tensors) -> Run:
        record = contents.record(_VariablesRecord)
        return _read_run(contents, weights, (record and record.meta) or {})

    def report_schedule(self, run: Run, strict: bool) -> None:
        warn(
            "The learning-rate schedule does not carry over. The trainer follows the one in its "
            f"configuration from step {run.steps or 0:,}, where the source had "
            f"{run.describe_rate()}."
        )

    def _convention(self, record: _VariablesRecord, dtype: np.dtype[Any]) -> Convention:
        factors = set()
        if dtype == np.float16:
            factors.add("loss_scale")
        if record.is_static:
            factors.add("inverse_world_size")
        return frozenset(factors)

    def _default_record(self, head: StoredHead) -> _VariablesRecord:
        rate = {"last_epoch": 0, "last_lr": head.settings.get("lr", 0.0)}
        return _VariablesRecord(
            meta={"pretrain_world_size": 0, "embedding_size": 0, "epoch": 0, "lr_state": rate},
            series={
                "weight": RankPattern("dist@fc@rank@", ".w.pdparam", _RANK_DIGITS),
                "momentum": RankPattern("dist@fc@rank@", ".w_velocity_0.pdopt", _RANK_DIGITS),
            },
        )

    def _tree(self, array: Writable, file_name: str, is_static: bool) -> Any:
        if is_static:
            return paddle_file.static(array)
        return paddle_file.dynamic(file_name.rpartition(".")[0], array)


class Plsc22(ArcfacePaddle):
    """PLSC 2.2, which has arcface_paddle's files and other networks. It is read as that."""

    automatic = False

    def __init__(self, name: str, families: Sequence[Family], *, is_static: bool) -> None:
        self.name = name
        self.families = families
        self.is_static = is_static

    @property
    def origin(self) -> str:
        return ArcfacePaddle.name

    @property
    def read_as(self) -> str:
        return ArcfacePaddle.name

    def _default_record(self, head: StoredHead) -> _VariablesRecord:
        record = super()._default_record(head)
        if not self.is_static:
            return record
        series = {
            "weight": RankPattern("dist@fc@rank@", ".w.w_0.pdparam", _RANK_DIGITS),
            "momentum": RankPattern("dist@fc@rank@", ".w.w_0_velocity_0.pdopt", _RANK_DIGITS),
        }
        return replace(record, is_static=True, series=series)


class Plsc01(_VariablesFormat):
    name = "plsc-0.1"
    tensors = ("weight", "momentum", "bias", "bias_momentum")
    _EXTENSION = ""
    _CONTAINER = paddle_binary

    def _is_variable(self, folder: Folder, name: str) -> bool:
        if name.endswith((".bak", "~")) or "dist@" in name:
            return False
        with probing():
            file = SourceFile(folder.location / name)
            if paddle_binary.recognises(file, file.start(21)):
                return True
        return bool(re.search(r"\.[wb]_\d+(_velocity_\d+)?$", name))  # Perhaps a damaged one.

    def _default_record(self, head: StoredHead) -> _VariablesRecord:
        layer = "dist@softmax@rank@" if "bias" in head.tensors else "dist@arcface@rank@"
        return _VariablesRecord(
            meta={"pretrain_nranks": 0, "emb_dim": 0},
            series={
                "weight": RankPattern(layer, ".w_0", _RANK_DIGITS),
                "momentum": RankPattern(layer, ".w_0_velocity_0", _RANK_DIGITS),
                "bias": RankPattern(layer, ".b_0", _RANK_DIGITS),
                "bias_momentum": RankPattern(layer, ".b_0_velocity_0", _RANK_DIGITS),
            },
        )

    def _tree(self, array: Writable, file_name: str, is_static: bool) -> Any:
        return array


FORMATS = [
    ArcfacePaddle(),
    Plsc22("plsc-2.2", [PLSC_22, MOBILEFACENET_128], is_static=False),
    Plsc22("plsc-2.2-static", [PLSC_22_STATIC, PLSC_22_STATIC_NCHW], is_static=True),
    Plsc01(),
]

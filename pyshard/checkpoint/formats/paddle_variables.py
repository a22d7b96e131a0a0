"""One file for each variable, and `meta.json`: arcface_paddle, PLSC 2.2, and PLSC 0.1."""

import json
import re
from abc import abstractmethod
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from pyshard.checkpoint.containers import paddle_binary, paddle_file
from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents, Convention, Head
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, Series
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.streaming.lazy import Columns, Writable
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import CheckpointError, PyshardError, listed
from pyshard.partition import Partition, require_no_empty_rank

_META = "meta.json"
_SHARDED = r"(.*dist@.*rank@)\d{5}(\.[wb](?:_0|\.[wb]_0)?)(\w*)"
_TENSORS = {
    ("w", ""): "weight",
    ("w", "_velocity_0"): "momentum",
    ("w", "_fp32_master_0"): "master_weight",
    ("w", "_fp32_master_0_velocity_0"): "momentum",
    ("b", ""): "bias",
    ("b", "_velocity_0"): "bias_momentum",
}
# Each has two spellings.
_WORLD_SIZE, _WIDTH = ("pretrain_world_size", "pretrain_nranks"), ("embedding_size", "emb_dim")


class _Variables(WritableFormat):
    """`native` has `meta`, whether tensors are `static`, and each tensor's file `names`."""

    framework = "paddle"
    _EXTENSION: str
    _CONTAINER: Any

    @abstractmethod
    def _is_variable(self, folder: Folder, name: str) -> bool: ...

    @abstractmethod
    def _default_native(self, head: Head) -> dict[str, Any]: ...

    @abstractmethod
    def _tree(self, array: Writable, name: str, static: bool) -> Any: ...

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return require_no_empty_rank(Partition.ceil(num_classes, world_size), self.name)

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        sharded = {match[0] for match in folder.matching(_SHARDED + self._EXTENSION)}
        if not sharded:
            return {}
        others = [n for n in folder.names if n not in sharded and self._is_variable(folder, n)]
        return {"": [*sorted(sharded), *others, *folder.present(_META)]}

    def _series(self, folder: Folder) -> dict[str, Series]:
        found: dict[str, Series] = {}
        for match in folder.matching(_SHARDED + self._EXTENSION):
            series = Series(match[1], match[0][match.start(2) :], 5)
            name = _TENSORS.get((match[2][1], match[3]))
            if name is None:
                raise CheckpointError(
                    f"{folder.path / match[0]} is a sharded variable of an unknown kind, which "
                    "cannot be resharded. Move such files away to do without them."
                )
            if found.setdefault(name, series) != series:
                raise CheckpointError(
                    f"{folder.path} has two sets of shards for the {name}: {match[0]} and "
                    f"{found[name].name(0)}. The trainer would mix them. Move one set away."
                )
        if "weight" not in found:
            raise CheckpointError(f"{folder.path} has shards of {listed(found)}, but no centres.")
        return found

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        series = self._series(folder)
        meta, recorded = self._read_meta(folder)
        ranks = range(folder.world_size(*series.values(), recorded=recorded.get(_WORLD_SIZE[0])))
        trees = {k: [folder.load(each.name(r)) for r in ranks] for k, each in series.items()}
        found = {
            name: [
                Shard(folder.file(each.name(r)), paddle_file.unwrap(trees[name][r])) for r in ranks
            ]
            for name, each in series.items()
        }
        for name, rank in product(series, ranks):
            own = paddle_file.variable_name(trees[name][rank]) or ""
            if "@rank@" in own and f"@rank@{rank:05}" not in own:
                raise found[name][rank].file.error(f"holds {own}, which is another rank's shard.")
        static = paddle_file.is_static(trees["weight"][0])
        native = {"meta": meta, "static": static, "names": {k: list(v) for k, v in series.items()}}
        head = shards.join(found, 1)
        head = Head(
            head.partition, head.tensors, self._convention(native, head.tensors["weight"].dtype)
        )
        shards.require_rule(head, found["weight"], Partition.ceil, options.num_classes)
        for key, actual in (("num_classes", head.num_classes), (_WIDTH[0], head.embedding_size)):
            if recorded.get(key, actual) != actual:
                raise folder.file(_META).error(
                    f"has {key} {recorded[key]}, but {series['weight'].name(0)} to "
                    f"{series['weight'].name(ranks[-1])} have {actual}. They are from different "
                    "runs."
                )
        lost, model = self._read_shared(folder, series)
        return self.contents(
            folder,
            {DEFAULT_HEAD: head},
            state={"model": model or None},
            native=native,
            next_file=None if recorded else series["weight"].name(len(ranks)),
            lost=lost,
        )

    def _read_meta(self, folder: Folder) -> tuple[dict[str, Any] | None, dict[str, int]]:
        if _META not in folder:
            return None, {}
        meta = folder.json(_META)
        with folder.file(_META).parsing("the trainer's meta.json"):
            spellings = _WORLD_SIZE, _WIDTH, ("num_classes",)
            recorded = {
                keys[0]: meta[key] for keys in spellings for key in keys if key in dict.keys(meta)
            }
            if not all(type(value) is int and value > 0 for value in recorded.values()):
                raise ValueError("its sizes are not positive integers")
        return meta, recorded

    def _read_shared(
        self, folder: Folder, series: dict[str, Series]
    ) -> tuple[list[str], dict[str, Any]]:
        lost, model = [], {}
        sharded = {_META, *folder.members(*series.values())}
        for name in (name for name in self.detect(folder)[""] if name not in sharded):
            if name == "master_weights.pdopt":
                lost.append(
                    f"{name} holds the float32 master weights of rank 0 only. It is left out."
                )
                continue
            array = paddle_file.unwrap(folder.companion(name))
            if array and not re.search(r"\.pdopt$|_velocity_\d+$|^@|^learning_rate", name):
                model[name.removesuffix(".pdparam")] = array
        return lost, model

    def _convention(self, native: Any, dtype: np.dtype[Any]) -> Convention:
        return frozenset()

    def convention(self, base: Contents, head: Head, dtype: np.dtype[Any]) -> Convention:
        return self._convention(base.native or self._default_native(head), dtype)

    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        head = contents.head
        default = self._default_native(head)
        native = contents.native or default
        files = {}
        for rank in range(contents.world_size):
            for name, array in head.shard(rank).items():
                file_name = Series(*native["names"][name]).name(rank)
                files[file_name] = self._tree(Columns(array), file_name, native["static"])
        sink.save_all(files, self._CONTAINER.save)
        meta = dict(native["meta"] or default["meta"], num_classes=head.num_classes)
        for keys, value in ((_WORLD_SIZE, contents.world_size), (_WIDTH, head.embedding_size)):
            meta |= {key: value for key in keys if key in meta}
        sink.write(_META, json.dumps(meta).encode())


class ArcfacePaddle(_Variables):
    name = "arcface-paddle"
    tensors, dtypes = ("weight", "momentum"), ("float32", "float16")
    _EXTENSION, _CONTAINER = r"\.pd(?:param|opt)", paddle_file

    def _is_variable(self, folder: Folder, name: str) -> bool:
        return name.endswith((".pdparam", ".pdopt"))

    def _convention(self, native: Any, dtype: np.dtype[Any]) -> Convention:
        factors = {"loss_scale": dtype == np.float16, "inverse_world_size": native["static"]}
        return frozenset(factor for factor, applies in factors.items() if applies)

    def _default_native(self, head: Head) -> dict[str, Any]:
        endings = {"weight": ".w.pdparam", "momentum": ".w_velocity_0.pdopt"}
        rate = {"last_epoch": 0, "last_lr": head.settings.get("lr", 0.0)}
        return {
            "meta": {_WORLD_SIZE[0]: 0, _WIDTH[0]: 0, "epoch": 0, "lr_state": rate},
            "static": False,
            "names": {name: ["dist@fc@rank@", ending, 5] for name, ending in endings.items()},
        }

    def _tree(self, array: Writable, name: str, static: bool) -> Any:
        variable = name.rpartition(".")[0]
        return paddle_file.static(array) if static else paddle_file.dynamic(variable, array)


class Plsc01(_Variables):
    name = "plsc-0.1"
    tensors = ("weight", "momentum", "bias", "bias_momentum")
    _EXTENSION, _CONTAINER = "", paddle_binary

    def _is_variable(self, folder: Folder, name: str) -> bool:
        if name.endswith((".bak", "~")) or "dist@" in name:
            return False
        with suppress(PyshardError):
            file = SourceFile(folder.path / name)
            if paddle_binary.recognises(file, file.read(0, min(file.size, 21))):
                return True
        return bool(re.search(r"\.[wb]_\d+(_velocity_\d+)?$", name))  # Perhaps a damaged one.

    def _default_native(self, head: Head) -> dict[str, Any]:
        layer = f"dist@{'softmax' if 'bias' in head.tensors else 'arcface'}@rank@"
        endings = {
            name: f".{kind}_0{end}" for (kind, end), name in _TENSORS.items() if "master" not in end
        }
        return {
            "meta": {_WORLD_SIZE[1]: 0, _WIDTH[1]: 0},
            "static": False,
            "names": {name: [layer, ending, 5] for name, ending in endings.items()},
        }

    def _tree(self, array: Writable, name: str, static: bool) -> Any:
        return array


FORMATS = [ArcfacePaddle(), Plsc01()]

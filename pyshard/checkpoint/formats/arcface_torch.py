"""insightface's arcface_torch since May 2022: all of a rank's state in `checkpoint_gpu_<r>.pt`."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from pyshard.checkpoint import containers, torch_state
from pyshard.checkpoint.containers import torch_file
from pyshard.checkpoint.contents import DEFAULT_HEAD, Contents, Head
from pyshard.checkpoint.formats.common import shards
from pyshard.checkpoint.formats.common.folder import Folder, Series, require_same
from pyshard.checkpoint.formats.common.format import ReadOptions, WritableFormat
from pyshard.checkpoint.formats.common.shards import Shard
from pyshard.checkpoint.inert.tree import StateDict, updated
from pyshard.checkpoint.streaming.lazy import LazyArray
from pyshard.checkpoint.streaming.sink import OutputFile, Sink
from pyshard.checkpoint.streaming.source import SourceFile
from pyshard.errors import listed, warn
from pyshard.partition import Partition

_FILES = Series("checkpoint_gpu_", ".pt")
_MODEL = "model.pt"
_HEAD = "state_dict_softmax_fc"
# A parsed rank takes a few MB, and a tenth of a second to parse again.
_KEPT_RANKS = 16
_ROLES = {
    "state_dict_backbone": "model",
    "state_optimizer": "optimizer",
    "state_lr_scheduler": "scheduler",
}


class _Rank:
    """One file, taken apart into the head's tensors and the rest."""

    def __init__(self, file: SourceFile) -> None:
        tree = containers.load(file)
        with file.parsing("an arcface_torch checkpoint"):
            self.state = {_ROLES.get(key, key): value for key, value in dict.items(tree)}
            self.buffers = updated(self.state.pop(_HEAD), {})
            self.tensors = {"weight": Shard(file, self.buffers.pop("weight"))}
            shards.require_matrices([self.tensors["weight"]])
            self.fields: dict[str, Any] = {"buffers": self.buffers}
            if optimizer := self.state.get("optimizer"):
                self._take_optimizer_state(optimizer, file)
            self.checksums = {
                name: array.payload.crcs
                for name, array in dict.items(self.state.get("model", {}))
                if isinstance(array, torch_file.Tensor)
            }
            # The first generation of heads overrides state_dict, which leaves this entry out.
            self.is_v1 = "" not in (getattr(self.buffers, "attributes", None) or {}).get(
                "_metadata", ()
            )

    def _take_optimizer_state(self, optimizer: Any, file: SourceFile) -> None:
        group = optimizer["param_groups"][-1]
        if len(group["params"]) != 1:
            raise file.error("has no optimizer group for the head alone, which must be the last.")
        (index,) = group["params"]
        entry = optimizer["state"].get(index, {})
        for name in [name for name, value in entry.items() if torch_state.is_per_class(value)]:
            self.tensors[torch_state.our_name(name)] = Shard(file, entry.pop(name))
        step = torch_state.step_count(entry.get("step"))
        self.fields |= {"parameter": index, "step": step}
        self.fields["settings"] = torch_state.plain_settings(group)


class ArcfaceTorch(WritableFormat):
    name, framework = "arcface-torch", "torch"
    tensors = ("weight", "momentum", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    roles = ("model", "optimizer", "scheduler", "epoch", "global_step")
    repeats_state = True

    def detect(self, folder: Folder) -> dict[str, list[str]]:
        names = folder.members(_FILES)
        return {"": names + folder.present(_MODEL)} if names else {}

    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        files = [folder.file(_FILES.name(rank)) for rank in range(folder.world_size(_FILES))]
        parse = lru_cache(_KEPT_RANKS)(_Rank)
        first = parse(files[0])
        parameters = set(torch_state.parameter_names(first.state.get("model")))
        tensors, counters, strangers, statistics_differ = [], [], [], False
        for file in files:
            rank = parse(file)
            tensors.append(rank.tensors)
            counters.append((file, (rank.state.get("epoch"), rank.state.get("global_step"))))
            differing = {k for k, crcs in first.checksums.items() if rank.checksums.get(k) != crcs}
            statistics_differ |= bool(differing - parameters)
            if not _same_backbone(first, rank, sorted(differing & parameters)):
                strangers.append(file)
        require_same(((file, _numbers(pair)) for file, pair in counters), "the epoch and step")

        lost = []
        sampled = (
            s.array.rows < each["weight"].array.rows for each in tensors for s in each.values()
        )
        if first.is_v1 and any(sampled):
            names = listed(name for name in first.tensors if name != "weight")
            lost.append(
                f"The head's optimizer state ({names}) covers only the last sampled rows, and the "
                "files do not say which. It is left out; the trainer discards it too."
            )
            tensors = [{"weight": each["weight"]} for each in tensors]
        by_name = shards.collect(tensors)
        head = shards.join(by_name, **first.fields)
        shards.require_rule(head, by_name["weight"], Partition.balanced, options.num_classes)
        if strangers:
            odd, like = (
                (files[0], files[1])
                if len(strangers) > len(files) / 2
                else (strangers[0], files[0])
            )
            raise odd.error(f"has other backbone weights than {like.name}: it is from another run.")

        folder.companion(_MODEL)
        return self.contents(
            folder,
            {DEFAULT_HEAD: head},
            state=first.state,
            rank_tree=lambda rank: parse(files[rank % len(files)]).state,
            rank_differences="the backbone's BatchNorm statistics" if statistics_differ else "",
            next_file=_FILES.name(len(files)),
            lost=lost,
        )

    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        head = contents.head
        optimizer = torch_state.rebuilt_optimizer(contents)
        if contents.origin != self.origin and (count := len(optimizer["param_groups"])) != 2:
            warn(
                f"The backbone's optimizer has {count - 1} parameter groups. arcface_torch builds "
                "one, so give it the same groups before it resumes."
            )

        def save(rank: int, file: OutputFile) -> None:
            state = contents.rank_tree(rank) if contents.rank_tree else contents.state
            # The trainer copies what it loads to its own device, so "cpu" is right on any machine.
            torch_file.save(self._tree(replace(contents, state=state), head, rank, optimizer), file)

        sink.save_all({_FILES.name(rank): rank for rank in range(contents.world_size)}, save)
        if (
            _MODEL not in contents.companions
            and contents.origin != self.origin
            and contents.role("model")
        ):
            with sink.create(_MODEL) as file:
                torch_file.save(contents.role("model"), file)

    def _tree(self, contents: Contents, head: Head, rank: int, optimizer: Any) -> dict[str, Any]:
        shard = head.shard(rank)
        layer = StateDict(weight=shard["weight"], **head.buffers)
        layer.attributes = {"_metadata": StateDict({"": {"version": 2}})}
        extras = {}
        if contents.origin == self.origin:
            layer.attributes = getattr(head.buffers, "attributes", layer.attributes)
            extras = {k: v for k, v in contents.state.items() if k not in self.roles}
        (index,) = optimizer["param_groups"][-1]["params"]
        state = dict(optimizer["state"])
        if head.optimizer_state:
            state[index] = state[index] | {
                torch_state.torch_name(k): shard[k] for k in head.optimizer_state
            }
        return {
            "epoch": contents.role("epoch", 0),
            "global_step": contents.role("global_step", 0),
            "state_dict_backbone": contents.role("model", StateDict()),
            _HEAD: layer,
            "state_optimizer": {**optimizer, "state": state},
            "state_lr_scheduler": contents.role("scheduler", {}),
            **extras,
        }


def _numbers(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value if type(value) in (int, float) else None for value in values)


def _same_backbone(first: _Rank, other: _Rank, suspects: list[str]) -> bool:
    """Ranks of one run can differ by rounding, and in buffers that we take for parameters."""

    def close(a: Any, b: Any) -> bool:
        if not isinstance(b, LazyArray) or a.shape != b.shape:
            return False
        a, b = (x.load().astype(np.float64) for x in (a, b))
        return not np.linalg.norm(a - b) > 1e-3 * np.linalg.norm(a)

    ours, theirs = first.state.get("model", {}), other.state.get("model", {})
    matrices = [k for k in suspects if k.endswith("weight") and len(ours[k].shape) > 1]
    return all(close(ours[name], theirs.get(name)) for name in matrices[:4])


FORMATS = [ArcfaceTorch()]
